"""CSV, TSV and workbooks: rows of cells, under a header that need not come first."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import StringIO
from itertools import chain, islice, product
from operator import itemgetter
from typing import Any
from zipfile import ZipFile, is_zipfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
from python_calamine import CalamineWorkbook

from cfl.data.notes import Notes, plural
from cfl.data.options import MAX_DOCUMENT_CHARACTERS, MAX_LINE_CHARACTERS, Reading
from cfl.data.readers.chunks import Cells, Chunk, SourceFile, find, gather
from cfl.errors import CflError, require

HEAD_LINES, HEAD_CHARACTERS, BATCH_ROWS = 100, 200_000, 64
HINT = " If it has no header, give column numbers from 1. If its separator is unusual, give --data.separator."
Layout = tuple[str, int, dict[str, int], list[str]]
"""The separator or sheet, the lines above its data, each role's position, and the header."""


def read_csv(source: SourceFile, blocks: Iterator[str], reading: Reading, notes: Notes) -> Iterator[Chunk]:
    """Arrow reads while the lines are regular. It misreads an open quote and refuses a short row, so `csv` goes on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    quoting: Any = csv.QUOTE_MINIMAL if reading.quoting else csv.QUOTE_NONE
    split, top = partial(csv.reader, quoting=quoting, skipinitialspace=True), list[str]()
    while len(top) < HEAD_LINES and (block := next(blocks, None)) is not None:
        top += StringIO(block)
    head, place = top[:HEAD_LINES], f"{source.path}, line"
    declared = re.fullmatch(r'"?sep=([^"])"?\n', head[0], re.IGNORECASE)
    # Each line is split alone, so that a stray quote in a title cannot swallow the header.
    heads = {
        separator: [next(split([line[:HEAD_CHARACTERS]], delimiter=separator), []) for line in head]
        for separator in reading.delimiter or (declared[1] if declared else ",\t;|")
    }
    separator, skip, found, header = _layout(heads, source, reading, notes)
    for block in (blocks := filter(None, chain(["".join(top[skip:])], blocks))):
        if reading.quoting and (columns := _regular(block, separator, found, header)):
            numbers = np.arange(len(columns[min(found)]), dtype=np.uint32) + skip + 1
            skip += len(numbers)
            yield Chunk(columns, place, numbers)
        else:
            rows = split(
                chain.from_iterable(map(StringIO, chain([block], blocks))), delimiter=separator, strict=True
            )
            yield from gather(_usable(rows, skip, found, header, place, reading, notes), list(found), place)


def _regular(
    block: str, separator: str, found: dict[str, int], header: list[str]
) -> dict[str, pa.Array] | None:
    """The wanted columns, if each line is one full row as RFC 4180 has it, and none is blank or the header."""
    mark, names = rf"\x{{{ord(separator):x}}}", list(map(str, range(len(header))))
    cell, content = rf'("([^"\n]|"")*"|[^" \x{{feff}}{mark}\n][^{mark}\n]*)?', pa.array([block])
    with suppress(ValueError):  # a separator or a width that Arrow cannot take
        if pc.match_substring_regex(content, rf"^({cell}({mark}{cell}){{{len(header) - 1}}}\n)*$").true_count:
            table = arrow_csv.read_csv(
                content.buffers()[2],
                arrow_csv.ReadOptions(column_names=names, block_size=content.nbytes, use_threads=False),
                arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
            first = min(found.values())
            if not pc.any(
                pc.is_in(pc.utf8_trim_whitespace(table[first]), pa.array(["", header[first].strip()]))
            ).as_py():
                return {role: table[position].chunk(0) for role, position in found.items()}
    return None


def read_workbook(source: SourceFile, reading: Reading, notes: Notes) -> Iterator[Chunk]:
    size = sum(part.file_size for part in ZipFile(source.path).infolist()) if is_zipfile(source.path) else 0
    limit = f"unpacks to more than {MAX_DOCUMENT_CHARACTERS:,} bytes, which is the limit"
    require(
        size <= MAX_DOCUMENT_CHARACTERS,
        f"{source.path} {limit}. Save the sheet as CSV, or unpack the archive.",
    )
    with source.path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        sheets = {
            name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names
        }
    heads = {name: list(map(_shown, rows[:HEAD_LINES])) for name, rows in sheets.items()}
    name, skip, found, header = _layout(heads, source, reading, notes)
    if sum(map(bool, sheets.values())) > 1:
        notes.warn(f"Read only sheet {name!r} of {source.path.name}. Save others as files of their own.")
    rows, place = map(_shown, sheets[name][skip:]), f"{source.path}, row"
    return gather(_usable(rows, skip, found, header, place, reading, notes), list(found), place)


def _shown(row: list[Any]) -> list[str]:
    """Cells as text. A workbook keeps 15 digits, so a longer number is written as the rounded one that it is."""
    return [format(c, ".15g" if abs(c) < 1e15 else ".16e") if type(c) is float else str(c) for c in row]


def _layout(heads: dict[str, list[list[str]]], source: SourceFile, reading: Reading, notes: Notes) -> Layout:
    """The separator or sheet and the header are found together: they are the pair that has the columns."""
    wanted, needed = reading.columns, source.needs(reading)
    widths = {key: Counter(len(row) for row in rows if len(row) > 1) for key, rows in heads.items()}
    usual = {key: (counts.most_common(1) or [(1, 0)])[0] for key, counts in widths.items()}
    ranked = sorted(heads, key=lambda key: (usual[key][0] < len(set(wanted.values())), -usual[key][1]))
    rows, width = heads[key := ranked[0]], usual[key][0]

    def places(row: list[str]) -> dict[str, int]:
        found = {role: find(name, [] if name.isdecimal() else row, len(row)) for role, name in wanted.items()}
        return {role: place for role, place in found.items() if place is not None}

    header = next((row for row in rows if len(row) == width), [])
    if numbered := all(map(str.isdecimal, needed.values())):  # data starts where the time holds a digit
        found, counting = places([""] * width), [[str(i + first) for i in range(width)] for first in (0, 1)]
        when, last = found.get("time", found.get("window")), max(found.values(), default=0)
        dated = [
            len(r) > last and r not in counting and (when is None or re.search(r"\d", r[when])) for r in rows
        ]
        above = next((index for index, is_data in enumerate(dated) if is_data), 0)
    else:
        above, found = 0, {}
        for index, other in product(range(HEAD_LINES), ranked):
            row = heads[other][index] if index < len(heads[other]) else []
            if needed.keys() - found and len(needed.keys() & places(row)) > len(needed.keys() & found):
                key, above, header, found = other, index, row, places(row)
    source.require(reading, found, header, HINT)
    if above:
        notes.say(f"Skipped {plural(above, 'line')} above the table.")
    return (key, above, found, [""] * width) if numbered else (key, above + 1, found, header)


def _usable(
    rows: Any, skip: int, found: dict[str, int], header: list[str], place: str, reading: Reading, notes: Notes
) -> Iterator[Cells]:
    """The wanted cells. Rows are looked at one by one only where a batch of them is not plainly regular."""
    width, needed, line, spanning, batch = (
        len(header),
        max(found.values()) + 1,
        skip + 1,
        0,
        list[list[str]](),
    )
    pick = itemgetter(*found.values()) if len(found) > 1 else itemgetter(slice(needed - 1, needed))
    try:
        for first in rows:
            batch.append(first)
            batch += islice(rows, BATCH_ROWS)
            spans = hasattr(rows, "line_num") and skip + rows.line_num >= line + len(batch)
            full = set(map(len, batch)) == {width} and all(map(str.strip, map(itemgetter(needed - 1), batch)))
            if full and not spans and header not in batch:
                yield range(line, line := line + len(batch)), list(chain.from_iterable(map(pick, batch)))
                batch.clear()
            for row in batch:
                breaks = spans * (joined := "".join(row)).count("\n")
                if not joined.strip() or row == header:
                    notes.leave_out("a repeat of the header" if joined.strip() else "blank")
                elif len(row) < needed or "".join(row[width:]).strip():
                    message = f"{place} {line}: {plural(len(row), 'field')} where the table has {width}."
                    message += " Put double quotes around any text that holds the separator or a line break."
                    notes.bad_rows(reading.skip_bad_rows, "the wrong number of fields", message)
                else:
                    spanning += breaks > 0
                    yield [line], pick(row)
                line += 1 + breaks
            batch.clear()
    except csv.Error as error:
        line += len(batch) + "".join(chain(*batch)).count("\n")
        raise CflError(
            f"{place} {line}: a quoted field does not end properly ({error}). Double each "
            "quote inside a field. If quotes in this file are plain text, add --data.quoting false."
        ) from error
    if spanning:
        notes.say(f"Read {plural(spanning, 'row')} with a line break inside quotes.")
