"""Which window each row falls in, and whether it is for warm-up, training or test."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any

import numpy as np

from cfl.data.notes import Notes, listed, plural, quoted
from cfl.data.options import SECONDS, Length, Windowing, time_zone
from cfl.data.rows import TEST, TRAIN, WARMUP, SourceRows
from cfl.errors import CflError, require
from cfl.runtime import rng

UNUSED = -1
MAX_LABELS = 10_000
DAY = SECONDS["d"]
WARMUP_SHARE, WARMUP_ROWS = 0.05, 1_000
"""A chosen start leaves at least this share of the rows before it, or this many."""


@dataclass(frozen=True)
class Calendar:
    """Window t is [edges[t - 1], edges[t]). Its test part runs from tests[t - 1] to its end."""

    edges: list[datetime]
    tests: list[datetime]
    rule: dict[str, Any]
    """What builds it again, with more windows. Months counted from another edge could end on other days."""

    @classmethod
    def build(cls, anchor: datetime, first: int, length: Length, options: Windowing) -> Calendar:
        """Windows of which the first starts `first` lengths after `anchor`."""
        edges = [length.after(anchor, first + step) for step in range(options.windows + 1)]
        spans = list(pairwise(edges))
        tests = [(options.test_length or _fifth(start, end, length)).after(end, -1) for start, end in spans]
        require(
            all(start.timestamp() < test.timestamp() for start, test in zip(edges, tests, strict=False)),
            f"A test part of {options.test_length or '1s'} leaves no time for training in a window of {length}. "
            "Shorten --data.test_length, raise --data.window_length, or lower --data.windows.",
        )
        return cls(edges, tests, {"anchor": int(anchor.timestamp()), "first": first, "length": str(length)})

    @classmethod
    def extended(cls, rule: Mapping[str, Any], options: Windowing) -> Calendar:
        """An earlier run's calendar, wherever the options leave it open."""
        anchor, start = (
            datetime.fromtimestamp(rule["anchor"], time_zone(options.timezone)),
            options.start_time(),
        )
        length = Length.parse(rule["length"], "--data.window_length")
        if start and start != length.after(anchor, rule["first"]):
            return cls.build(start, 0, options.window_length or length, options)
        return cls.build(anchor, rule["first"], options.window_length or length, options)

    def place(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each time's window (0 before the first, one more than the last after it), and its part."""
        marks = [mark for pair in zip(self.edges, self.tests, strict=False) for mark in pair] + self.edges[
            -1:
        ]
        slot = np.searchsorted([int(mark.timestamp()) for mark in marks], times, side="right").astype(
            np.int16
        )
        return (slot + 1) // 2, np.where(slot % 2, np.int8(TRAIN), np.int8(TEST))


def _fifth(start: datetime, end: datetime, length: Length) -> Length:
    """A fifth of a window: whole days once that is five or more."""
    seconds = (end.date() - start.date()).days * DAY if length.unit in ("mo", "y") else length.seconds
    if seconds >= 25 * DAY or seconds % (5 * DAY) == 0:
        return Length(round(seconds / 5 / DAY), "d")
    return Length(max(1, round(seconds / 5)), "s")


def _grid(seconds: float) -> str:
    """The unit that chosen edges are rounded to, so that they do not depend on a timestamp's precision."""
    return next((unit for unit in ("d", "h", "min") if seconds >= 5 * SECONDS[unit]), "s")


def _floor(time: int, unit: str, options: Windowing) -> datetime:
    moment = datetime.fromtimestamp(time, time_zone(options.timezone))
    zeroed = {"d": ("hour", "minute", "second"), "h": ("minute", "second"), "min": ("second",), "s": ()}
    return moment.replace(**dict.fromkeys(zeroed[unit], 0))  # type: ignore[arg-type]


def choose_calendar(times: np.ndarray, options: Windowing, notes: Notes) -> Calendar:
    """The calendar that the options give, with what they leave open chosen from the data."""
    start, length, windows = options.start_time(), options.window_length, options.windows
    if start and length:
        return Calendar.build(start, 0, length, options)
    last, tenth = int(times.max()), int(np.partition(times, len(times) // 10)[len(times) // 10])
    extent = last - (int(start.timestamp()) if start else tenth)
    if length:
        unit = (
            "d" if length.seconds >= DAY and length.unit not in ("h", "min", "s") else _grid(length.seconds)
        )
    else:
        unit = _grid(extent / windows)
    end = Length(1, unit).after(_floor(last, unit, options))
    if length is None:
        require(extent >= 0, _nothing_in_range(times, options, f"from {options.start} on"))
        require(
            extent >= 2 * windows,
            f"The rows span {plural(extent, 'second')}, too little for {plural(windows, 'window')}. Check "
            "--data.time_column and --data.time_format, or give ready-made windows with --data.window_column.",
        )
        begin = start or _floor(tenth, unit, options)
        steps = (end - begin).total_seconds() if unit == "d" else end.timestamp() - begin.timestamp()
        steps /= SECONDS[unit] * windows
        # Round so that no row falls after the last window, and warm-up does not shrink.
        length = Length(int(np.ceil(steps) if start else steps), unit)
        notes.say(f"Chose windows of {length}, which divide the time evenly (--data.window_length).")
        if start:
            return Calendar.build(start, 0, length, options)
    calendar = Calendar.build(end, -windows, length, options)
    how, enough = "the windows end at the last row", min(len(times) * WARMUP_SHARE, WARMUP_ROWS)
    if (times < calendar.edges[0].timestamp()).sum() < enough:
        begin = _floor(tenth, unit, options)
        if (times < begin.timestamp()).sum() < enough:
            begin = Length(1, unit).after(begin)
        calendar, how = Calendar.build(begin, 0, length, options), "about a tenth of the rows come earlier"
    notes.say(f"Chose to start at {show(calendar.edges[0])}, so that {how} (--data.start).")
    return calendar


def show(moment: datetime) -> str:
    """ISO 8601, as `--data.start` takes it."""
    return moment.isoformat() if moment.hour or moment.minute or moment.second else moment.date().isoformat()


def span(windows: list[dict[str, str]]) -> str:
    first, last = windows[0], windows[-1]
    return f"{first.get('start') or first['label']} to {last.get('end') or last['label']}"


def _nothing_in_range(times: np.ndarray, options: Windowing, wanted: str) -> str:
    first, last = (show(_floor(int(time), "s", options)) for time in (times.min(), times.max()))
    return (
        f"No rows fall in the time range {wanted}: the data runs from {first} to {last}. "
        "Change --data.start, --data.windows or --data.window_length."
    )


@dataclass(frozen=True)
class Placement:
    """Each row's window and part. Warm-up rows have window 0, and rows that are left out part `UNUSED`."""

    window: np.ndarray
    part: np.ndarray
    windows: list[dict[str, str]]
    """Each window's edges, or its label."""
    layout: dict[str, Any]
    """The choices that more rows would change: the calendar's rule, and the most rows to set aside."""


def place(
    rows: SourceRows, options: Windowing, seed: int, notes: Notes, earlier: Mapping[str, Any] | None = None
) -> Placement:
    """`earlier` is the layout of a run that these rows continue."""
    times, given, layout = rows.column("time"), rows.column("split"), dict(earlier or {})
    if times is None:
        labels, window = _ready_made(rows, given, options, notes)
        windows = [{"label": label} for label in labels]
        if options.window_length or options.test_length:
            notes.say("With ready-made windows, --data.window_length and --data.test_length have no effect.")
        part = given
        if part is None:
            draws = rng.uniform(rng.mix(rows.table["hash"].to_numpy(), window), rng.key(seed, "split"))
            part = np.where(draws < 0.2, np.int8(TEST), np.int8(TRAIN))
            notes.say("Drew about a fifth of each window for its test set (--data.split_column).")
    else:
        rule = layout.get("calendar")
        calendar = Calendar.extended(rule, options) if rule else choose_calendar(times, options, notes)
        layout["calendar"] = calendar.rule
        window, part = calendar.place(times)
        part = part if given is None else given
        edges = zip(calendar.edges, calendar.tests, calendar.edges[1:], strict=False)
        windows = [{"start": show(a), "test_start": show(b), "end": show(c)} for a, b, c in edges]
        inside = (window > 0) & (window <= len(windows))
        require(inside.any(), _nothing_in_range(times, options, span(windows)))

    part = np.array(part)
    if given is not None:
        window[given == WARMUP] = 0
        held_out = (window == 0) & (given > TRAIN)
        notes.leave_out("marked test or validation, but before window 1", held_out.sum())
        part[held_out] = UNUSED
    part[(window == 0) & (part != UNUSED)] = WARMUP
    late = window > len(windows)
    notes.leave_out("after the last window (--data.windows)", late.sum())
    part[late] = UNUSED
    if not earlier:
        layout["set_aside"] = (
            -(-len(part) // 10) if options.start is None and not (part == WARMUP).any() else 0
        )
    if layout["set_aside"]:
        _set_aside(rows.table["hash"].to_numpy(), window, part, layout["set_aside"], notes)
    return Placement(window, part, windows, layout)


def _ready_made(
    rows: SourceRows, given: np.ndarray | None, options: Windowing, notes: Notes
) -> tuple[list[str], np.ndarray]:
    """The windows' labels in order, and each row's window."""
    require(
        len(rows.window_labels) <= MAX_LABELS
        and all(len(x) <= 40 and x.isprintable() for x in rows.window_labels),
        f"--data.window_column must hold at most {MAX_LABELS:,} different labels, each one line of at most 40 "
        "characters. For timestamps, use --data.time_column.",
    )
    codes = rows.table["window"].to_numpy()
    used = np.unique(codes if given is None else codes[given != WARMUP])
    keys = {code: _order_key(rows.window_labels[code]) for code in used}
    names = {key: rows.window_labels[code] for code, key in keys.items()}
    shapes = {shape for shape, _ in names}
    if len(shapes) > 1 or any(not numbers or (numbers[1:] and numbers[0] < 1000) for _, numbers in names):
        raise CflError(
            f"Cannot put the windows {listed([quoted(name) for name in names.values()], 6)} in order. Give "
            "--data.window_column numbers, or labels that start with the year, such as 2024-01 or 2024-Q1."
        )
    order = sorted(names)
    if options.start is not None:
        start = _order_key(options.start)
        require(
            start in names,
            f"With --data.window_column, --data.start must be one of its values "
            f"({listed([quoted(names[key]) for key in order])}), not {options.start}.",
        )
        earlier = order.index(start)
    elif earlier := sum(shape == "#" and numbers[0] < 1 for shape, numbers in order):
        notes.say("Windows below 1 are the warm-up text. To make window 0 the first, add --data.start 0.")
    labels = [names[key] for key in order[earlier : earlier + options.windows]]
    require(labels, "No rows fall in window 1 or later. Check --data.window_column and --data.split_column.")
    ranks = {key: min(max(rank - earlier + 1, 0), len(labels) + 1) for rank, key in enumerate(order)}
    window = np.zeros(len(rows.window_labels), np.int16)
    window[used] = [ranks[keys[code]] for code in used]
    if len(order) - earlier > len(labels):
        notes.warn(f"The data has {len(order) - earlier} windows. To use them all, raise --data.windows.")
    return labels, window[codes]


def _order_key(label: str) -> tuple[str, tuple[int, ...]]:
    """A label's shape and its numbers: `2024-Q1` is `#-q#` and (2024, 1)."""
    if match := re.fullmatch(r"([+-]?[0-9]{1,18})(\.0+)?", label):
        return "#", (int(match[1]),)
    return re.sub("[0-9]+", "#", label.lower()), tuple(map(int, re.findall("[0-9]{1,18}", label)))


def _set_aside(hashes: np.ndarray, window: np.ndarray, part: np.ndarray, most: int, notes: Notes) -> None:
    """With nothing earlier, move some of window 1's training rows to warm-up."""
    candidates = np.flatnonzero((window == 1) & (part == TRAIN))
    count = min(len(candidates) // 2, most)
    chosen = candidates[np.argsort(hashes[candidates])[:count]]
    window[chosen], part[chosen] = 0, WARMUP
    if count:
        notes.warn(
            f"No text comes before window 1, so {count:,} of its training rows were moved to the vocabulary "
            "and warm-up, which favours that window. To use whole windows instead, name the first one to "
            "study with --data.start."
        )
