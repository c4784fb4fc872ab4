"""Parquet and Arrow files, and tables handed over from Python."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from cfl.data.notes import quoted
from cfl.data.options import MAX_NESTING, MAX_ROWS, Reading
from cfl.data.readers.chunks import CHUNK_ROWS, Chunk, SourceFile, column_number, find, missing_columns
from cfl.errors import CflError, require
from cfl.runtime.files import cached

TOO_MANY_ROWS = (
    f"has more than {MAX_ROWS:,} rows, which is the limit. Export fewer devices or a shorter time."
)


def read_parquet(source: SourceFile, reading: Reading) -> Iterator[Chunk]:
    with source.path.open("rb") as file:
        parquet = pq.ParquetFile(file, coerce_int96_timestamp_unit="us")
        require(parquet.metadata.num_rows <= MAX_ROWS, f"{source.path} {TOO_MANY_ROWS}")
        paths = _locate(parquet.schema_arrow, source, reading)
        batches = parquet.iter_batches(CHUNK_ROWS, columns=sorted({path[0] for path in paths.values()}))
        yield from _chunks(batches, paths, source)


def read_arrow(source: SourceFile, reading: Reading, stream: bool) -> Iterator[Chunk]:
    with pa.memory_map(str(source.path)) as file:
        table = (pa.ipc.open_stream(file) if stream else pa.ipc.open_file(file)).read_all()
        yield from read_table(table, source, reading)


def read_table(table: pa.Table, source: SourceFile, reading: Reading) -> Iterator[Chunk]:
    require(len(table) <= MAX_ROWS, f"{source.path} {TOO_MANY_ROWS}")
    return _chunks(table.to_batches(CHUNK_ROWS), _locate(table.schema, source, reading), source)


def _locate(schema: pa.Schema, source: SourceFile, reading: Reading) -> dict[str, tuple[str, ...]]:
    """The path to each role's column, through any structs."""
    leaves = list(_leaves(schema, (), source))
    names = [".".join(path) for path in leaves]
    paths, absent = {}, {}
    for role, name in reading.columns.items():
        position, number = find(name, names, source.path), column_number(name)
        if position is None and number and number <= len(leaves):
            position = number - 1
        if position is not None:
            paths[role] = leaves[position]
        elif find(name, list(source.constants), source.path) is None:
            absent[role] = name
    if absent:
        raise missing_columns(source.path, absent, [*names, *source.constants])
    return paths


def _leaves(
    fields: Iterable[pa.Field], above: tuple[str, ...], source: SourceFile
) -> Iterator[tuple[str, ...]]:
    require(
        len(above) < MAX_NESTING, f"{source.path} is nested deeper than the limit of {MAX_NESTING} levels."
    )
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, (*above, field.name), source)
        else:
            yield (*above, field.name)


def _chunks(
    batches: Iterable[pa.RecordBatch], paths: dict[str, tuple[str, ...]], source: SourceFile
) -> Iterator[Chunk]:
    done = 0
    for batch in batches:
        columns = {role: _column(batch, path, role, source) for role, path in paths.items()}
        yield Chunk(columns, f"{source.path}, row", np.arange(done + 1, done + len(batch) + 1))
        done += len(batch)


def _column(batch: pa.RecordBatch, path: tuple[str, ...], role: str, source: SourceFile) -> pa.Array:
    array = batch.column(path[0])
    for name in path[1:]:
        array = pc.struct_field(array, [name])
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_floating(array.type):
        array = pc.if_else(pc.is_nan(array), None, array)
    kinds = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_integer, pa.types.is_floating)
    if role == "time" and any(is_kind(array.type) for is_kind in kinds):
        return array
    if isinstance(array.type, pa.UuidType):
        array = pa.array([value and str(value) for value in array.to_pylist()])
    try:
        if pa.types.is_floating(array.type) and pc.all(pc.equal(pc.floor(array), array)).as_py():
            array = array.cast(pa.int64())  # pandas turns whole numbers into floats around a missing one
        array = array.cast(pa.large_string())
        array.validate(full=True)  # Parquet does not check that its strings are UTF-8
        return array
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise CflError(
            f"{source.path}: column {quoted('.'.join(path))} holds {array.type}, which cannot be read as "
            f"UTF-8 text. Convert it, or choose another --data.{role}_column."
        ) from error


def store(table: Any) -> str:
    """Save a table in the cache under a hash of its content, and return the file's path."""
    sink = pa.BufferOutputStream()
    pq.write_table(_to_arrow(table).replace_schema_metadata(None), sink, compression="zstd")
    content = sink.getvalue()

    def build(folder: Any) -> None:
        (folder / "table.parquet").write_bytes(content)

    return str(cached("tables", xxhash.xxh3_128_hexdigest(content), build) / "table.parquet")


def _to_arrow(table: Any) -> pa.Table:
    library = type(table).__module__.partition(".")[0]
    if library == "datasets" and isinstance(table, dict):
        parts = [(name, _to_arrow(part)) for name, part in table.items()]
        return pa.concat_tables(
            part if "split" in part.column_names else part.append_column("split", pa.repeat(name, len(part)))
            for name, part in parts
        )
    if library == "datasets" and hasattr(table, "__len__"):
        return table.with_format("arrow")[:]
    if hasattr(table, "reset_index") and hasattr(table, "columns"):
        named = [name for name in table.index.names if name is not None and name not in table.columns]
        frame = table.reset_index(named) if named else table
        return pa.table(
            [_series(values) for _, values in frame.items()], [str(name) for name in frame.columns]
        )
    require(
        hasattr(table, "__arrow_c_stream__"),
        f"data.source must be a path, a pandas or Arrow table or a datasets.Dataset, not {type(table).__name__}.",
    )
    return pa.table(table)


def _series(values: Any) -> pa.Array:
    """A pandas column. One of mixed types, or of times with and without offsets, becomes text."""
    if values.dtype != object or not any(hasattr(value, "tzinfo") for value in values):
        try:
            array = pa.array(values, from_pandas=True)
            if not isinstance(array.type, pa.ExtensionType):  # periods would be read as their ordinals
                return array
        except (pa.ArrowException, OverflowError):
            pass
    return pa.array([None if absent else str(v) for v, absent in zip(values, values.isna(), strict=True)])
