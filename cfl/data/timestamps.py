"""Time as people write it, to whole seconds since 1970 UTC. What is ambiguous is refused."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfl.data import written_time
from cfl.data.notes import Notes, quoted
from cfl.data.options import NUMBER_FORMATS, Reading
from cfl.data.readers.chunks import Chunk
from cfl.data.written_time import DAY_AND_MONTH
from cfl.errors import CflError, require

MISSING = np.iinfo(np.int64).min
UNREADABLE = MISSING + 1
EARLIEST, LATEST = -30_610_224_000, 221_845_392_000  # the years 1000 and 9000; placeholders lie outside
EPOCH = datetime(1970, 1, 1)
SECOND = timedelta(seconds=1)
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
BLANKS = ["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n"]

# What a bare number means, by its size. No two of these overlap.
NUMBER_KINDS = {
    "%Y": ("years", 1900, 2200),
    "spreadsheet": ("spreadsheet days", 25_569, 73_051),
    "%Y%m": ("YYYYMM", 1900e2, 2200e2),
    "%Y%m%d": ("YYYYMMDD", 1900e4, 2200e4),
    "s": ("epoch seconds", 1e8, 1e10),
    "%Y%m%d%H%M": ("YYYYMMDDhhmm", 1900e8, 2200e8),
    "ms": ("epoch milliseconds", 2200e8, 1e13),
    "%Y%m%d%H%M%S": ("YYYYMMDDhhmmss", 1900e10, 2200e10),
    "us": ("epoch microseconds", 1e14, 1e16),
    "ns": ("epoch nanoseconds", 1e17, 1e19),
}
# A spreadsheet shows a long number as 1.7E+12. Such a number has lost its time, so it does not match.
NUMBER = r"^[+-]?\d+([.,]\d+)?$|^\d\.\d{7,}[eE]\+?\d+$"
ANY_NUMBER = r"^[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?$"


def read_times(chunks: Sequence[Chunk], reading: Reading, notes: Notes) -> list[np.ndarray]:
    """Each chunk's times, with `MISSING` for the rows that are dropped and counted."""
    day_first = reading.day_first
    if day_first is None and reading.time_format is None:
        day_first = _settle_order(chunks, notes)
    kinds: dict[str, str] = {}
    results, naive_rows, rows = [], 0, 0
    for chunk in chunks:
        seconds, naive = _read(chunk, reading.time_format, bool(day_first), kinds)
        notes.drop("no timestamp", int((seconds == MISSING).sum()))
        bad = np.flatnonzero((seconds != MISSING) & ((seconds < EARLIEST) | (seconds > LATEST)))
        if len(bad):
            notes.bad_rows(
                reading.skip_bad_rows, "an unreadable timestamp", _unreadable(chunk, bad[0]), len(bad)
            )
            seconds[bad] = MISSING
        naive &= seconds != MISSING
        if reading.timezone != "UTC" and naive.any():
            seconds[naive] = _localise(seconds[naive], reading.timezone, notes)
        naive_rows, rows = naive_rows + int(naive.sum()), rows + int((seconds != MISSING).sum())
        results.append(seconds)
    _check_kinds(kinds, results, notes)
    if naive_rows:
        message = f"Read {naive_rows:,} of {rows:,} times, which have no offset, in {reading.timezone}"
        (notes.say if naive_rows == rows else notes.warn)(f"{message} (--data.timezone).")
    return results


def _unreadable(chunk: Chunk, index: int) -> str:
    value = chunk.columns["time"].slice(index, 1).cast(pa.large_string())[0].as_py()
    return (
        f"{chunk.where(index)}: cannot read the timestamp {quoted(value)}. Mend it, choose another "
        f"--data.time_column, check --data.day_first, or give --data.time_format: {', '.join(NUMBER_FORMATS)} "
        "or a strptime pattern."
    )


def _settle_order(chunks: Sequence[Chunk], notes: Notes) -> bool | None:
    """Whether dates such as 01/02/2024 have the day first, going by those that can be read only one way."""
    seen: dict[str, str] = {}
    for chunk in chunks:
        values = chunk.columns["time"]
        if not pa.types.is_large_string(values.type):
            continue
        values = _tidy(values)
        rows = np.flatnonzero(_mask(pc.match_substring_regex(values, DAY_AND_MONTH)))
        parts = pc.extract_regex(values.take(rows), DAY_AND_MONTH)
        a, b, year = (parts.field(name).cast(pa.int64()).to_numpy() for name in ("a", "b", "year"))
        signs = {
            "day": (a > 12) & (a <= 31) & (b <= 12),
            "month": (b > 12) & (b <= 31) & (a <= 12),
            "either": (a <= 12) & (b <= 12) & (a != b),
            "full year": year > 31,
        }
        for sign, mask in signs.items():
            if sign not in seen and mask.any():
                row = rows[mask.argmax()]
                seen[sign] = f"{quoted(values[row])} ({chunk.where(row)})"
    if "day" in seen and "month" in seen:
        raise CflError(
            f"The dates mix two orders: {seen['day']} has the day first, and {seen['month']} the month. "
            "Write them all one way, best as 2024-01-31."
        )
    if "day" in seen and "full year" not in seen:
        raise CflError(
            f"The date {seen['day']} could start with the day or the year. Add --data.day_first true, "
            "or give a --data.time_format such as '%y/%m/%d'."
        )
    if "day" in seen or "month" in seen:
        notes.say(f"Read dates with the {'day' if 'day' in seen else 'month'} first, as some can only be.")
        return "day" in seen
    require(
        "either" not in seen,
        f"The date {seen.get('either')} could have the day or the month first, and no other row settles it. "
        "Add --data.day_first true or --data.day_first false.",
    )
    return None


def _read(
    chunk: Chunk, form: str | None, day_first: bool, kinds: dict[str, str]
) -> tuple[np.ndarray, np.ndarray]:
    """Seconds as the clock showed them or in UTC, and which of them are the former."""
    values = chunk.columns["time"]
    if pa.types.is_temporal(values.type):
        return _typed(values)
    seconds, naive = np.full(len(values), MISSING), np.zeros(len(values), bool)
    if form is None or form in NUMBER_FORMATS:
        if pa.types.is_large_string(values.type):
            values = _tidy(values)
            numeric = _mask(pc.match_substring_regex(values, ANY_NUMBER if form else NUMBER))
            numbers = pc.replace_substring(values.filter(numeric), ",", ".")
        else:
            numeric, numbers = _mask(values.is_valid()), values.drop_null()
        rows, floats = np.flatnonzero(numeric), numbers.cast(pa.float64(), safe=False).to_numpy()
        seconds[rows] = UNREADABLE
        for kind, (_, low, high) in NUMBER_KINDS.items():
            fits = np.full(len(rows), kind == form) if form else (low <= floats) & (floats < high)
            if fits.any():
                seconds[rows[fits]], naive[rows[fits]] = (
                    _from_numbers(floats[fits], kind),
                    kind not in PER_SECOND,
                )
                if not form:
                    kinds.setdefault(kind, chunk.where(rows[fits][0]))
        if not pa.types.is_large_string(values.type):
            return seconds, naive
        form = None
    else:
        values = _tidy(values.cast(pa.large_string()))
    blank = pc.is_in(pc.ascii_lower(values), pa.array(BLANKS, pa.large_string()))
    rows = np.flatnonzero((seconds == MISSING) & _mask(values.is_valid()) & ~_mask(blank))
    seconds[rows], naive[rows] = _from_strings(values.take(rows), form, day_first)
    return seconds, naive


def _tidy(values: pa.Array) -> pa.Array:
    if pc.all(pc.string_is_ascii(values)).as_py() is False:
        values = pc.replace_substring_regex(values, "[\u00a0\u202f]", " ")
    return pc.utf8_trim_whitespace(values)


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _typed(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("s"))
    ticks = values.cast(pa.int64()).fill_null(0).to_numpy()
    seconds = np.where(_mask(values.is_valid()), ticks // PER_SECOND[values.type.unit], MISSING)
    return seconds, np.full(len(values), values.type.tz is None)


def _from_numbers(numbers: np.ndarray, kind: str) -> np.ndarray:
    if kind.startswith("%"):
        return _from_strings(pa.array(numbers.astype(np.int64)).cast(pa.string()), kind, False)[0]
    if kind == "spreadsheet":
        seconds = np.round((numbers - 25_569) * 86_400)
    else:
        seconds = np.floor(np.round(numbers / PER_SECOND[kind], 6))
    return seconds.clip(EARLIEST - 1, LATEST + 1).astype(np.int64)


def _from_strings(values: pa.Array, form: str | None, day_first: bool) -> tuple[np.ndarray, np.ndarray]:
    if form is None:
        for zone in ("UTC", None):
            try:
                values[:1].cast(pa.timestamp("us", zone))  # a cast that fails on every row is slow
                return _typed(values.cast(pa.timestamp("us", zone)))
            except pa.ArrowInvalid:
                pass
    distinct = values.dictionary_encode()
    seconds, naive = np.full(len(distinct.dictionary), UNREADABLE), np.zeros(len(distinct.dictionary), bool)
    for index, text in enumerate(distinct.dictionary.to_pylist()):
        try:
            moment = datetime.strptime(text, form) if form else written_time.parse(text, day_first)
            seconds[index] = (moment - (EPOCH.replace(tzinfo=UTC) if moment.tzinfo else EPOCH)) // SECOND
            naive[index] = moment.tzinfo is None
        except (ValueError, OverflowError, re.error):
            pass
    order = distinct.indices.to_numpy()
    return seconds[order], naive[order]


def _localise(clock: np.ndarray, zone: str, notes: Notes) -> np.ndarray:
    """A time that a clock change repeats is its first pass. One that it skips is the moment of the change."""
    local = pa.array(clock, pa.timestamp("s"))
    chosen, other = (
        pc.assume_timezone(local, zone, ambiguous=ambiguous, nonexistent=skipped).cast(pa.int64()).to_numpy()
        for ambiguous, skipped in (("earliest", "latest"), ("latest", "earliest"))
    )
    notes.change(
        "a time that a clock change repeats or skips got its earliest reading", (chosen != other).sum()
    )
    return chosen


def _check_kinds(kinds: dict[str, str], results: list[np.ndarray], notes: Notes) -> None:
    """Epoch units may mix, as each fixes its own range. Other numbers must all be of one kind."""
    places = [f"{NUMBER_KINDS[kind][0]} ({place})" for kind, place in kinds.items()]
    require(
        len(kinds) < 2 or kinds.keys() <= PER_SECOND.keys(),
        f"The timestamps look like {' and like '.join(places)}. "
        f"Say what they are with --data.time_format: {', '.join(NUMBER_FORMATS)} or a strptime pattern.",
    )
    if list(kinds) == ["s"]:
        known = (seconds[seconds != MISSING] for seconds in results)
        require(
            not all(((s >= 1990e6) & (s < 2100e6) & (s % 100 < 24)).all() for s in known),
            f"The timestamps could be {places[0]} or YYYYMMDDhh. Give --data.time_format s or '%Y%m%d%H'.",
        )
    for kind in kinds:
        notes.say(f"Read numeric times as {NUMBER_KINDS[kind][0]} (--data.time_format).")
