"""Parquet and Arrow files, and tables handed over from Python."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from cfl.data.notes import ROUNDED_IDS, Notes
from cfl.data.options import MAX_NESTING, MAX_ROWS, TOO_MANY_ROWS, Reading
from cfl.data.readers.chunks import Chunk, SourceFile, find
from cfl.errors import CflError, require
from cfl.runtime.files import cached

CHUNK_ROWS = 65_536


def read(
    table: pa.Table | pq.ParquetFile, source: SourceFile, reading: Reading, notes: Notes
) -> Iterator[Chunk]:
    stored, done = isinstance(table, pq.ParquetFile), 0
    require((table.metadata if stored else table).num_rows <= MAX_ROWS, f"{source.path} {TOO_MANY_ROWS}")
    leaves = list(_leaves(table.schema_arrow if stored else table.schema))
    names = [".".join(path) for path in leaves]
    places = {role: find(name, names, len(names)) for role, name in reading.columns.items()}
    paths = {role: leaves[place] for role, place in places.items() if place is not None}
    source.require(reading, paths, names)
    tops = sorted({path[0] for path in paths.values()})
    for batch in table.iter_batches(CHUNK_ROWS, columns=tops) if stored else table.to_batches(CHUNK_ROWS):
        columns = {role: _column(batch, path, role, source.path, notes) for role, path in paths.items()}
        yield Chunk(columns, f"{source.path}, row", np.arange(done + 1, (done := done + len(batch)) + 1))


def _leaves(fields: Iterable[pa.Field], *above: str) -> Iterator[tuple[str, ...]]:
    require(len(above) < MAX_NESTING, f"The table is nested deeper than the limit of {MAX_NESTING} levels.")
    for field in fields:
        path = (*above, field.name)
        yield from _leaves(field.type, *path) if pa.types.is_struct(field.type) else [path]


def _column(batch: pa.RecordBatch, path: tuple[str, ...], role: str, file: Path, notes: Notes) -> pa.Array:
    array = pc.struct_field(batch[path[0]], list(path[1:])) if path[1:] else batch[path[0]]
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    if floating := pa.types.is_floating(kind := array.type):
        array = pc.if_else(pc.is_nan(array), None, array)
    dated = pa.types.is_timestamp(kind) or pa.types.is_date(kind)
    if role == "time" and (floating or pa.types.is_integer(kind) or dated):
        return array
    if floating and pc.all(pc.equal(pc.floor(array), array)).as_py():  # as pandas keeps ids beside a gap
        largest = pc.max(pc.abs(array)).as_py()
        if role == "device" and largest >= 2 ** (53 if kind.bit_width == 64 else 24):
            notes.warn(ROUNDED_IDS)
        array = array.cast(pa.int64()) if largest < 2**63 else array
    array = pa.array([v and str(v) for v in array.to_pylist()]) if isinstance(kind, pa.UuidType) else array
    try:
        (array := array.cast(pa.large_string())).validate(full=True)  # Parquet does not check its UTF-8
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        message = f"{file}: column {'.'.join(path)!r} holds {kind}, which cannot be read as UTF-8 text."
        raise CflError(f"{message} Convert it, or choose another --data.{role}_column.") from None
    return array


def store(table: Any) -> str:
    """Save a table in the cache under a hash of its content, and return the file's path."""
    sink = pa.BufferOutputStream()
    pq.write_table(_to_arrow(table).replace_schema_metadata(None), sink, compression="zstd")
    name, key = "table.parquet", xxhash.xxh3_128_hexdigest(content := sink.getvalue())
    return str(cached("tables", key, lambda folder: (folder / name).write_bytes(content)) / name)


def _to_arrow(table: Any) -> pa.Table:
    if type(table).__module__.startswith("datasets.") and isinstance(table, dict):
        return pa.concat_tables(_with_split(_to_arrow(part), name) for name, part in table.items())
    if type(table).__module__.startswith("datasets.") and hasattr(table, "__len__"):
        return table.with_format("arrow")[:]
    if hasattr(table, "reset_index") and hasattr(table, "columns"):
        frame = table.reset_index([n for n in table.index.names if n is not None and n not in table.columns])
        return pa.table([_series(values) for _, values in frame.items()], list(map(str, frame.columns)))
    kinds = "a path, a pandas or Arrow table or a datasets.Dataset"
    require(hasattr(table, "__arrow_c_stream__"), f"data.source must be {kinds}, not {type(table).__name__}.")
    return pa.table(table)


def _with_split(part: pa.Table, name: str) -> pa.Table:
    return part if "split" in part.column_names else part.append_column("split", pa.repeat(name, len(part)))


def _series(values: Any) -> pa.Array:
    """A pandas column. One of mixed types, of periods, or of times with and without offsets, becomes text."""
    if values.dtype != object or not any(hasattr(value, "tzinfo") for value in values):
        with suppress(pa.ArrowException, OverflowError):
            if not isinstance((array := pa.array(values, from_pandas=True)).type, pa.ExtensionType):
                return array
    return pa.array([None if absent else str(v) for v, absent in zip(values, values.isna(), strict=True)])
