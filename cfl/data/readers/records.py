"""JSON Lines, JSON arrays and LEAF's JSON. Numbers are kept as they were written."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cfl.data.notes import Notes, quoted
from cfl.data.options import MAX_DOCUMENT_CHARACTERS, MAX_LINE_CHARACTERS, MAX_NESTING, Reading
from cfl.data.readers import leaf, plain
from cfl.data.readers.chunks import Chunk, SourceFile, column_number, find, gather, missing_columns
from cfl.errors import CflError, require

DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
ABSENT = object()
NOT_SPACE = re.compile(r"\S")
PROBE_RECORDS = 10_000
"""A field that none of this many first records has is taken to be misnamed."""

Records = Iterator[tuple[int, Any]]


def read(source: SourceFile, encoding: str, reading: Reading, notes: Notes) -> Iterator[Chunk]:
    by_line = _has_a_record_per_line(source.path, encoding)
    place = f"{source.path}, {'line' if by_line else 'record'}"
    records = (
        _lines(source.path, encoding, reading, notes)
        if by_line
        else _document(source.path, encoding, reading)
    )
    head = list(itertools.islice(records, PROBE_RECORDS))
    if not head:
        notes.warn(f"{source.path.name} is empty.")
        return
    absent = {
        role: name
        for role, name in reading.columns.items()
        if all(_field(record, name, source.path) is ABSENT for _, record in head)
    }
    if lacking := {r: n for r, n in absent.items() if find(n, list(source.constants), source.path) is None}:
        raise missing_columns(source.path, lacking, _paths(head[0][1]))
    wanted = {role: name for role, name in reading.columns.items() if role not in absent}
    rows = _rows(itertools.chain(head, records), wanted, place, reading, notes)
    yield from gather(rows, list(wanted), place, notes)


def _rows(
    records: Records, wanted: dict[str, str], place: str, reading: Reading, notes: Notes
) -> Iterator[tuple[int, list[str | None]]]:
    for number, record in records:
        cells: list[str | None] = []
        for role, name in wanted.items():
            value = _field(record, name, place)
            if isinstance(value, dict | list):
                inner = next(iter(_paths(value)), "FIELD")
                notes.bad_rows(
                    reading.skip_bad_rows,
                    "a list or object where a value belongs",
                    f"{place} {number}: {quoted(name)} holds a list or object, not one value. Give "
                    f"--data.{role}_column a path into it, such as {quoted(f'{name}.{inner}')}.",
                )
                break
            cells.append(None if value is ABSENT else json.dumps(value) if isinstance(value, bool) else value)
        else:
            yield number, cells


def _field(value: Any, name: str, origin: object) -> Any:
    """The value at a name, a dotted path, or a position in a list."""
    if isinstance(value, dict):
        if name in value:
            return value[name]
        first, dot, rest = name.partition(".")
        if dot and first in value:
            return _field(value[first], rest, origin)
        keys = list(value)
        if (position := find(name, keys, origin)) is not None:
            return value[keys[position]]
        if dot and (position := find(first, keys, origin)) is not None:
            return _field(value[keys[position]], rest, origin)
    elif isinstance(value, list):
        first, dot, rest = name.partition(".")
        if 1 <= (number := column_number(first) or 0) <= len(value):
            return _field(value[number - 1], rest, origin) if dot else value[number - 1]
    return ABSENT


def _paths(value: Any) -> list[str]:
    """The names of the fields in a record."""
    if not isinstance(value, dict | list):
        return []
    items = value.items() if isinstance(value, dict) else enumerate(value[:8], 1)
    return [path for key, item in items for path in [f"{key}.{p}" for p in _paths(item)] or [str(key)]]


def _has_a_record_per_line(path: Path, encoding: str) -> bool:
    """Whether the first line is a whole value with more after it, or the name says JSON Lines."""
    with plain.open_text(path, encoding) as file:
        pieces = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
        first, second = [*itertools.islice(filter(str.strip, pieces), 2), "", ""][:2]
    try:
        DECODER.decode(first)
    except (ValueError, RecursionError):
        named = bool({".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes)))
        return named and first.strip() != "{" and not first.lstrip().startswith("[")
    return bool(second)


def _lines(path: Path, encoding: str, reading: Reading, notes: Notes) -> Records:
    with plain.open_text(path, encoding) as file:
        for number, line in enumerate(plain.lines(file, path), 1):
            if line.isspace():
                notes.leave_out("blank")
                continue
            try:
                yield number, _decode(line.lstrip("\ufeff"), path, number)
            except json.JSONDecodeError as error:
                notes.bad_rows(
                    reading.skip_bad_rows,
                    "not valid JSON",
                    f"{path}, line {number}, column {error.pos + 1}: not valid JSON ({error.msg}). "
                    "Each line must hold one whole record.",
                )


def _document(path: Path, encoding: str, reading: Reading) -> Records:
    blocks, size = [], 0
    with plain.open_text(path, encoding) as file:
        while block := file.read(plain.BLOCK):
            blocks.append(block)
            size += len(block)
            require(
                size <= MAX_DOCUMENT_CHARACTERS,
                f"{path} is one JSON value of more than {MAX_DOCUMENT_CHARACTERS:,} characters, which is the "
                "limit. Save it as JSON Lines or Parquet, or as a folder of smaller files.",
            )
    text = "".join(blocks)
    blocks.clear()
    try:
        document = _decode(text, path, None, _values)
    except json.JSONDecodeError as error:
        raise CflError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "The file must hold one array of records, or one whole record on each line."
        ) from error
    if leaf.recognises(document):
        return enumerate(leaf.records(document, path), 1)
    if isinstance(document, dict):
        document = _unwrap(document, reading.text_column, path)
    require(isinstance(document, list), f"{path} holds a single value. It must hold an array of records.")
    return enumerate(document, 1)


def _values(text: str) -> Any:
    """The value in `text`, or a list if there are several in a row, as jq prints them."""
    values, position = [], 0
    while start := NOT_SPACE.search(text, position):
        value, position = DECODER.raw_decode(text, start.start())
        values.append(value)
    return values[0] if len(values) == 1 else values


def _unwrap(document: dict[str, Any], text_column: str, path: Path) -> list[Any]:
    """The records in an object: one of pandas' layouts, or an array under a key such as `data`."""
    names, parts = list(document), list(document.values())
    if isinstance(columns := document.get("columns"), list) and isinstance(
        rows := document.get("data"), list
    ):
        return [
            dict(zip(map(str, columns), row, strict=False)) if isinstance(row, list) else row for row in rows
        ]
    if (text := find(text_column, names, path)) is not None:
        if all(isinstance(part, dict) for part in parts):
            return [{name: part.get(key) for name, part in document.items()} for key in parts[text]]
        if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
            return [dict(zip(names, row, strict=True)) for row in zip(*parts, strict=True)]
        return [document]
    arrays = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
    if len(arrays) == 1:
        return arrays[0]
    alike = all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts)
    return parts if alike else [document]


def _decode(text: str, path: Path, line: int | None, decode: Callable[[str], Any] = DECODER.decode) -> Any:
    try:
        value = decode(text)
        if text.count("{") + text.count("[") <= MAX_NESTING or not _too_deep(value):
            return value
    except RecursionError:
        pass
    where = f"{path}, line {line}" if line else path
    raise CflError(f"{where}: the JSON is nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)
