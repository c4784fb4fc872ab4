"""A source's rows, read once and then found in the cache by their content."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa

from cfl import __version__
from cfl.data import rows, synthetic
from cfl.data.notes import Notes
from cfl.data.options import Reading, Windowing
from cfl.data.readers import sources, tables
from cfl.data.readers.chunks import SourceFile
from cfl.errors import require
from cfl.runtime.files import cached

CACHE_FORMAT = 3
"""Raise this whenever the same input would give other cached rows or tokens."""


def from_files(source: str, reading: Reading, found: Notes) -> Path:
    """The cache folder of a source's rows. `found` gets what does not depend on the files' content."""
    files = sources.resolve(source, found)
    content = sources.digest(files)

    def build(folder: Path) -> None:
        notes = Notes()
        if len(files) > 1:
            notes.say(f"Joined {len(files):,} files.")
        chunks = (chunk for file in files for chunk in sources.read(file, reading, notes))
        rows.write(folder, chunks, source, reading, notes)
        require(sources.digest(files) == content, f"{source} changed while it was being read. Run again.")

    return _cached(content, reading, build)


def from_stream(
    options: synthetic.SyntheticOptions, seed: int, windowing: Windowing, chosen: Reading | None = None
) -> Path:
    """The cache folder of the synthetic stream's rows to the last window's end, with `chosen`'s label and group."""
    start, length = windowing.start_time(), windowing.window_length
    assert start is not None and length is not None
    end, chosen = length.after(start, windowing.windows), chosen or Reading()
    reading = Reading(label_column=chosen.label_column, group_column=chosen.group_column)

    def build(folder: Path) -> None:
        table = synthetic.generate(options, seed=seed, start=start, end=end, labelled=reading != Reading())
        chunks = tables.read_table(table, SourceFile(Path("synthetic")), reading)
        rows.write(folder, chunks, "The synthetic stream", reading, Notes())

    return _cached(
        [synthetic.VERSION, asdict(options), seed, start.isoformat(), end.isoformat()], reading, build
    )


def _cached(content: object, reading: Reading, build: Callable[[Path], None]) -> Path:
    unused = {f"{role}_column" for role in ("label", "group") if role not in reading.columns}
    settings = {key: value for key, value in asdict(reading).items() if key not in unused}
    folder = cached("rows", [CACHE_FORMAT, __version__, content, settings], build)
    pa.default_memory_pool().release_unused()
    return folder
