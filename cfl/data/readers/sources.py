"""From `data.source` to its files, and from each file to its reader."""

from __future__ import annotations

import glob
import lzma
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import xxhash

from cfl.data.notes import Notes, listed
from cfl.data.options import Reading
from cfl.data.readers import delimited, plain, records, tables
from cfl.data.readers.chunks import Chunk, SourceFile, find
from cfl.errors import CflError, require

COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
TYPED = {".parquet", ".pq", ".arrow", ".feather"}
DELIMITED = {".csv", ".tsv", ".tab", ".psv"}
JSON = {".json", ".jsonl", ".ndjson"}
METADATA = {"state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
SPLIT_FOLDERS = {"train", "test", "validation", "valid", "val", "dev", "warmup"}


def resolve(source: str, notes: Notes) -> list[SourceFile]:
    """The files of a file, folder, glob or hub name."""
    if source.startswith("hf:"):
        name = source.removeprefix("hf:")
        return resolve(name, notes) if os.path.isdir(name) else _hub(name)
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return [SourceFile(path)]
    require(
        not os.path.exists(path) or path.is_dir(),
        f"--data.source {source} is a pipe or device. Save its content to a file first.",
    )
    matches = [path] if os.path.isdir(path) else sorted(map(Path, glob.glob(str(path), recursive=True)))
    require(
        any(map(os.path.exists, matches)),
        f"--data.source {source} matches no file (looked from {Path.cwd()}). "
        "Give a local file, folder or glob, hf:NAME, or synthetic.",
    )
    root = path if path.is_dir() else Path(*path.parts[: [*map(glob.has_magic, path.parts)].index(True)])
    found = (file for match in matches for file in (_folder(match, notes) if match.is_dir() else [match]))
    files = list({file.resolve(): file for file in found}.values())
    require(files, f"--data.source {source} holds no Parquet, Arrow, CSV, TSV or JSON file.")
    return [SourceFile(file, _constants(file.relative_to(root))) for file in files]


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def _folder(folder: Path, notes: Notes) -> list[Path]:
    """The data files under `folder`. Parquet and Arrow files, if there are any, exclude the rest."""
    visible = sorted(file for file in _walk(folder, set()) if file.name not in METADATA)
    visible = [file for file in visible if not file.match("cache-*.arrow")]  # left by datasets.map
    files = [file for file in visible if _suffix(file) in TYPED]
    files = files or [file for file in visible if _suffix(file) in DELIMITED | JSON]
    if others := sorted(file.name for file in set(visible) - set(files)):
        notes.warn(f"Did not read {listed(others, 5)} in the folder. To choose files, give a glob.")
    return files


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Every file that is not hidden. Unlike `rglob`, it follows links and reports a folder it cannot list."""
    seen.add(folder.resolve())
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise CflError(f"Cannot list {folder}: {error.strerror}.") from error
    for entry in entries:
        if entry.name.startswith((".", "_")) and "=" not in entry.name:
            continue
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in seen:
            yield from _walk(entry, seen)


def _constants(relative: Path) -> dict[str, str | None]:
    constants: dict[str, str | None] = {}
    for part in relative.parts[:-1]:
        name, equals, value = part.partition("=")
        if equals:
            constants[unquote(name)] = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        elif part.lower() in SPLIT_FOLDERS:
            constants["split"] = part
    return constants


def _hub(name: str) -> list[SourceFile]:
    """Every split of `NAME` or `NAME:CONFIG`, as the Arrow files that `datasets` keeps."""
    import datasets

    try:
        splits = datasets.load_dataset(*name.split(":", 1))
    except Exception as error:  # its builders raise errors of many kinds
        raise CflError(
            f"Cannot load --data.source hf:{name}: {' '.join(str(error).split())[:300]} "
            "Check the name and the network. To choose a configuration, write hf:NAME:CONFIG."
        ) from error
    return [
        SourceFile(Path(file), {"split": str(split)})
        for split, part in splits.items()
        for file in [entry["filename"] for entry in part.cache_files] or [tables.store(part)]
    ]


def digest(sources: list[SourceFile]) -> list[object]:
    """Changes with any byte of any file, whatever its size and date say."""
    result: list[object] = []
    for source in sources:
        content = xxhash.xxh3_128()
        try:
            with source.path.open("rb") as file:
                while block := file.read(plain.BLOCK):
                    content.update(block)
        except OSError as error:
            raise CflError(f"Cannot read {source.path}: {error.strerror}.") from error
        result.append([source.path.name, dict(source.constants), content.hexdigest()])
    return result


def read(source: SourceFile, reading: Reading, notes: Notes) -> Iterator[Chunk]:
    """The wanted columns of one file."""
    try:
        for chunk in _by_format(source, reading, notes):
            for role, name in reading.columns.items():
                if role not in chunk.columns:
                    value = [*source.constants.values()][find(name, list(source.constants), source.path) or 0]
                    chunk.columns[role] = pa.repeat(pa.scalar(value, pa.large_string()), len(chunk.numbers))
            yield chunk
    except UnicodeError as error:
        raise CflError(
            f"Cannot decode {source.path}: {error}. Save it as UTF-8, or name its encoding with --data.encoding."
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise CflError(f"Cannot read {source.path}: {error} (is it damaged or cut short?)") from error


def _by_format(source: SourceFile, reading: Reading, notes: Notes) -> Iterator[Chunk]:
    path, suffix = source.path, _suffix(source.path)
    with plain.open_bytes(path) as file:
        magic = file.read(64)
    require(
        not magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")),
        f"{path} is a workbook or a zip archive. Save the sheet as CSV, or unpack the archive.",
    )
    require(
        not magic.startswith(b"version https://git-lfs"),
        f"{path} is a Git LFS pointer, not the data. Fetch it with git lfs pull.",
    )
    if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")) or suffix in TYPED:
        with path.open("rb") as file:
            require(file.read(64) == magic, f"{path} is a compressed Parquet or Arrow file. Unpack it first.")
        if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            return tables.read_arrow(source, reading, stream=not magic.startswith(b"ARROW1"))
        return tables.read_parquet(source, reading)
    encoding = plain.find_encoding(path, reading.encoding, notes)
    with plain.open_text(path, encoding) as file:
        start = file.read(4096).lstrip()
    is_json = (
        suffix in JSON or start.startswith(('{"', '[{"')) or (suffix not in DELIMITED and start[:1] in "{[")
    )
    return (records if is_json else delimited).read(source, encoding, reading, notes)
