"""A synthetic stream of requests to a voice assistant. No person said or wrote any row of it.

`population` decides who speaks and when, `world` what is popular in a given week, and `stream` turns the
two into text with the templates in `grammar.yaml`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from cfl.errors import require

__all__ = ["LABEL_COLUMNS", "START", "VERSION", "SyntheticOptions", "generate"]

START = datetime(2024, 1, 1, tzinfo=UTC)
"""The default start of window 1."""

LABEL_COLUMNS = ("intent", "domain")

VERSION = 1
"""Part of every cache key. Raise it whenever the same options and seed would give other rows."""


@dataclass
class SyntheticOptions:
    """The built-in synthetic voice-assistant stream.

    Args:
        devices: The size of the population. A quiet device may never speak.
        drift: How fast seasons, trends and fashions move. At 0 they stand still and no device comes or
            goes, so every week's text has the same distribution.
        rate: The mean number of requests in a week from a device that is in use. The median device makes
            about half as many.
        warmup_weeks: Weeks of text before window 1, for the vocabulary and the warm-up.
    """

    devices: int = 1000
    drift: float = 1.0
    rate: float = 4.0
    warmup_weeks: int = 10

    def __post_init__(self) -> None:
        for name, low, high in (("devices", 1, 1_000_000), ("drift", 0, 10), ("warmup_weeks", 0, 520)):
            value = getattr(self, name)
            require(low <= value <= high, f"--data.synthetic.{name} must be {low} to {high:,}, not {value}.")
        require(0 < self.rate < math.inf, f"--data.synthetic.rate must be above 0, not {self.rate}.")


def generate(
    options: SyntheticOptions, *, seed: int, start: datetime, end: datetime, labelled: bool = False
) -> Any:
    """A `pyarrow.Table` of (device_id, timestamp, text), from `warmup_weeks` before `start` up to `end`.

    Rows are in time order, and a week's do not depend on `end` or `warmup_weeks`. Times without a zone are
    taken as UTC. `labelled` adds each request's intent and domain.
    """
    from cfl.data.synthetic.stream import stream

    start, end = (time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC) for time in (start, end))
    return stream(options, seed, start, end, labelled)
