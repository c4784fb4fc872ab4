"""Progress of a step that may be long."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)
Item = TypeVar("Item")

LINE_SECONDS = 30


def progress(items: Sequence[Item], label: str) -> Iterator[Item]:
    """The items, with the time left: a bar on a terminal after two seconds, or else a line now and then."""
    quiet, started = None if log.isEnabledFor(logging.INFO) else True, time.monotonic()
    said = started
    with tqdm(total=len(items), desc=label, delay=2, leave=False, disable=quiet) as bar:
        for done, item in enumerate(items, 1):
            yield item
            bar.update()
            if bar.disable and done < len(items) and (now := time.monotonic()) - said >= LINE_SECONDS:
                said, left = now, (now - started) * (len(items) - done) / done
                log.info(f"{label}: {done / len(items):.0%} done, {tqdm.format_interval(left)} left.")
