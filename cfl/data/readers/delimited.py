"""CSV and TSV."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from cfl.data.notes import Notes, plural
from cfl.data.options import MAX_LINE_CHARACTERS, Reading
from cfl.data.readers import plain
from cfl.data.readers.chunks import Chunk, SourceFile, column_number, find, gather, missing_columns
from cfl.errors import CflError

SEPARATORS = ",\t;|"
HEAD_LINES, HEAD_CHARACTERS = 100, 200_000
"""The header is looked for in this many lines, and this much of each."""


@dataclass(frozen=True)
class Layout:
    separator: str
    positions: dict[str, int]
    width: int
    skip: int
    """Lines above the first row of data."""
    header: list[str] | None


def read(source: SourceFile, encoding: str, reading: Reading, notes: Notes) -> Iterator[Chunk]:
    previous_limit = csv.field_size_limit(MAX_LINE_CHARACTERS)
    try:
        with plain.open_text(source.path, encoding) as file:
            lines = plain.lines(file, source.path)
            head = list(itertools.islice(lines, HEAD_LINES))
            if not any(line.strip() for line in head):
                notes.warn(f"{source.path.name} is empty.")
                return
            layout = _layout(head, source, reading)
            if above := layout.skip - (layout.header is not None):
                notes.say(f"Skipped {plural(above, 'line')} above the table.")
            rows = _rows(itertools.chain(head[layout.skip :], lines), layout, source, reading, notes)
            yield from gather(rows, list(layout.positions), f"{source.path}, line", notes)
    finally:
        csv.field_size_limit(previous_limit)


def _reader(lines: Iterable[str], separator: str, reading: Reading, strict: bool) -> Any:
    quoting = csv.QUOTE_MINIMAL if reading.quoting else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)  # type: ignore[arg-type]


def _rows(
    lines: Iterable[str], layout: Layout, source: SourceFile, reading: Reading, notes: Notes
) -> Iterator[tuple[int, list[str]]]:
    reader = _reader(lines, layout.separator, reading, strict=True)
    positions = list(layout.positions.values())
    needed, width, end, spanning = max(positions) + 1, layout.width, layout.skip, 0
    try:
        for row in reader:
            line, end = end + 1, layout.skip + reader.line_num
            if not (row and row[0].strip()) and not "".join(row).strip():
                notes.leave_out("blank")
            elif row == layout.header:
                notes.leave_out("a repeat of the header")
            elif len(row) < needed or (len(row) > width and "".join(row[width:]).strip()):
                notes.bad_rows(
                    reading.skip_bad_rows,
                    "the wrong number of fields",
                    f"{source.path}, line {line}: {plural(len(row), 'field')} where the table has {width}. "
                    f"Put double quotes around any text that holds {layout.separator!r} or a line break.",
                )
            else:
                spanning += end > line
                yield line, [row[position] for position in positions]
    except csv.Error as error:
        raise CflError(
            f"{source.path}, line {end + 1}: a quoted field does not end properly ({error}). Double each "
            "quote inside a field. If quotes in this file are plain text, add --data.quoting false."
        ) from error
    if spanning:
        notes.say(f"Read {plural(spanning, 'row')} with a line break inside quotes.")


def _layout(head: list[str], source: SourceFile, reading: Reading) -> Layout:
    """Find the separator and the header together: they are the pair under which the columns exist."""
    declared = re.fullmatch(r'"?sep=([^"])"?\n', head[0], re.IGNORECASE)
    separators = reading.delimiter or (declared[1] if declared else SEPARATORS)
    wanted = reading.columns
    named = {
        role: name
        for role, name in wanted.items()
        if column_number(name) is None and find(name, list(source.constants), source.path) is None
    }
    # Each line is split alone, so that a stray quote in a title cannot swallow the header.
    tables: dict[str, list[list[str]]] = {
        s: [next(_reader([line[:HEAD_CHARACTERS]], s, reading, strict=False), []) for line in head]
        for s in separators
    }
    shapes = {separator: _usual_width(rows) for separator, rows in tables.items()}
    ranked = sorted(tables, key=lambda s: (shapes[s][1] < len(set(wanted.values())), -shapes[s][0]))
    if not named:
        return _numbered_layout(ranked[0], tables[ranked[0]], shapes[ranked[0]][1], source, wanted)

    nearest: tuple[dict[str, int], list[str]] = ({}, _first_full(tables[ranked[0]], shapes[ranked[0]][1]))
    for index, separator in itertools.product(range(len(head)), ranked):
        row = tables[separator][index]
        positions = _positions(wanted, row, source)
        if _absent(wanted, positions, source) == {}:
            width = max(i + 1 for i, name in enumerate(row) if name.strip() or i in positions.values())
            return Layout(separator, positions, width if row[-1].strip() else len(row), index + 1, row)
        if len(positions.keys() & named) > len(nearest[0].keys() & named):
            nearest = (positions, row)
    hint = " If it has no header, give column numbers from 1."
    if len(nearest[1]) < 2:
        hint += " If its separator is not a comma, tab, semicolon or bar, give --data.separator."
    raise missing_columns(source.path, _absent(wanted, nearest[0], source), nearest[1], hint)


def _numbered_layout(
    separator: str, rows: list[list[str]], width: int, source: SourceFile, wanted: dict[str, str]
) -> Layout:
    """With columns by number, data starts at the first full row whose time or window holds a digit."""
    positions = _positions(wanted, [""] * width, source)
    if absent := _absent(wanted, positions, source):
        hint = " If the separator is unusual, give --data.separator."
        raise missing_columns(source.path, absent, _first_full(rows, width), hint)
    when = positions.get("time", positions.get("window"))
    counting = [[str(i) for i in range(first, first + width)] for first in (0, 1)]

    def is_data(row: list[str]) -> bool:
        dated = when is None or (len(row) > when and re.search("[0-9]", row[when]))
        return bool(dated) and len(row) > max(positions.values(), default=0) and row not in counting

    skip = next((index for index, row in enumerate(rows) if is_data(row)), 0)
    return Layout(separator, positions, width, skip, None)


def _positions(wanted: dict[str, str], names: list[str], source: SourceFile) -> dict[str, int]:
    positions = {}
    for role, name in wanted.items():
        number = column_number(name)
        position = find(name, names, source.path) if number is None else number - 1
        if position is not None and 0 <= position < len(names):
            positions[role] = position
    return positions


def _absent(wanted: dict[str, str], positions: dict[str, int], source: SourceFile) -> dict[str, str]:
    return {
        role: name
        for role, name in wanted.items()
        if role not in positions and find(name, list(source.constants), source.path) is None
    }


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """How many rows have the most common width above 1, and that width."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    width, count = widths.most_common(1)[0] if widths else (1, 0)
    return count, width


def _first_full(rows: list[list[str]], width: int) -> list[str]:
    return next((row for row in rows if len(row) == width), [])
