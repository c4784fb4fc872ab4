"""Bytes to text: compression and encoding."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from cfl.data.notes import Notes
from cfl.data.options import MAX_LINE_CHARACTERS
from cfl.errors import CflError, require

BLOCK = 1 << 20
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Western text has no long run of accents, and none that happens to be valid UTF-8.
NOT_WESTERN = re.compile(rb"[\xc0-\xff]{5}|[\xc2-\xc5\xd0\xd1][\x80-\xbf]|[\xe2-\xe8\xea-\xf0][\x80-\xbf]{2}")


def open_bytes(path: Path) -> Any:
    """The file's content, unpacked if its first bytes say that it is compressed."""
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        return io.BufferedReader(pa.CompressedInputStream(path.open("rb"), "zstd"))
    if magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
        return bz2.open(path)
    return lzma.open(path) if magic.startswith(b"\xfd7zXZ") else path.open("rb")


def find_encoding(path: Path, given: str | None, notes: Notes) -> str:
    """What a byte-order mark says, else `given`, else UTF-8 if the file is that, else Windows-1252."""
    with open_bytes(path) as file:
        head = file.read(4)
    for mark, name in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return name
    if given:
        return given
    if head.count(0) == 2 and 0 in (head[0] + head[2], head[1] + head[3]):
        return "utf-16-le" if head[0] else "utf-16-be"
    line = _first_line_not_utf8(path)
    if line is None:
        return "utf-8"
    with open_bytes(path) as file:
        western = not any(NOT_WESTERN.search(block) for block in iter(lambda: file.read(BLOCK), b""))
    require(
        western,
        f"{path}, line {line}: this is not UTF-8, and the file does not look like Windows-1252. "
        "Mend the line, save the file as UTF-8, or name its encoding with --data.encoding.",
    )
    notes.warn("Read text that is not UTF-8 as Windows-1252. If that is wrong, set --data.encoding.")
    return "cp1252"


def _first_line_not_utf8(path: Path) -> int | None:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    with open_bytes(path) as file:
        try:
            while block := file.read(BLOCK):
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
    return None


def open_text(path: Path, encoding: str) -> IO[str]:
    """The file as text. Every kind of line end becomes a line feed, inside quoted fields too."""
    return io.TextIOWrapper(open_bytes(path), encoding)


def lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise CflError(
                f"{path}, line {number}: the line is longer than the limit of {MAX_LINE_CHARACTERS:,} "
                "characters. Put one example on each line."
            )
        yield line
