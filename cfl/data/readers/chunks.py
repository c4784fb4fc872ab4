"""What every reader yields, and how it finds a column by name."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from cfl.data.notes import Notes, listed, quoted
from cfl.errors import CflError, require

CHUNK_ROWS = 65_536
PYTHON_CHUNK_ROWS = 8_192


@dataclass(frozen=True)
class SourceFile:
    """One file."""

    path: Path
    constants: Mapping[str, str | None] = field(default_factory=dict)
    """Columns that its folders stand for, such as `year=2024/` or `train/`."""


@dataclass(frozen=True)
class Chunk:
    """Some rows of one file, by role. Every column is text, except that time may keep the file's type."""

    columns: dict[str, pa.Array]
    place: str
    """Such as `a.csv, line`."""
    numbers: np.ndarray
    """Each row's line or row number, from 1."""

    def where(self, index: int) -> str:
        return f"{self.place} {self.numbers[index]}"


def gather(
    rows: Iterator[tuple[int, Sequence[str | None]]], roles: Sequence[str], place: str, notes: Notes
) -> Iterator[Chunk]:
    """Chunks from numbered rows of Python strings."""
    while block := list(itertools.islice(rows, PYTHON_CHUNK_ROWS)):
        numbers, cells = zip(*block, strict=True)
        columns = [_strings(values, notes) for values in zip(*cells, strict=True)]
        yield Chunk(dict(zip(roles, columns, strict=True)), place, np.array(numbers))


def _strings(values: Sequence[str | None], notes: Notes) -> pa.Array:
    try:
        return pa.array(values, pa.large_string())
    except UnicodeEncodeError:  # JSON can hold half of an emoji
        mended = [value and re.sub("[\ud800-\udfff]", "\ufffd", value) for value in values]
        changed = sum(old != new for old, new in zip(values, mended, strict=True))
        notes.change("half of a surrogate pair became U+FFFD", changed)
        return pa.array(mended, pa.large_string())


@functools.lru_cache(1024)
def loose(name: str) -> str:
    """`Device ID`, `deviceId` and `device_id` are one name."""
    return re.sub(r"[\s_\-\ufeff]", "", name).casefold()


def find(name: str, names: Sequence[str], origin: object) -> int | None:
    """The position of `name`: spelled exactly, or else loosely."""
    found = [i for i, other in enumerate(names) if other == name]
    found = found or [i for i, other in enumerate(names) if loose(other) == loose(name)]
    require(
        len(found) < 2,
        f"{origin} has {len(found)} columns that could be {quoted(name)}. "
        "Rename one, or give its exact name or its number.",
    )
    return found[0] if found else None


def column_number(name: str) -> int | None:
    return int(name) if re.fullmatch("[0-9]{1,6}", name) else None


def missing_columns(
    origin: object, wanted: Mapping[str, str], names: Iterable[str], hint: str = ""
) -> CflError:
    """The error for the roles in `wanted`."""
    absent = " or ".join(quoted(name) for name in wanted.values())
    flags = ", ".join(f"--data.{role}_column" for role in wanted)
    if "time" in wanted:
        hint += " Without timestamps, give --data.window_column."
    if "0" in wanted.values():
        hint += " Columns count from 1."
    found = listed([quoted(name) for name in names], 20) or "none"
    return CflError(f"{origin} has no column {absent}. It has {found}. Choose with {flags}.{hint}")
