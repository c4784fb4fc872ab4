"""The replay buffers of a whole population."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cfl.data.base import RowIndex
from cfl.defences.replay import Holdings, ReplayStrategy, next_buffer
from cfl.runtime import rng


@dataclass(frozen=True)
class Buffers:
    """Device d holds `rows[offsets[d]:offsets[d + 1]]`: row numbers, not copies."""

    rows: np.ndarray
    offsets: np.ndarray

    @classmethod
    def empty(cls, devices: int) -> Buffers:
        return cls(np.zeros(0, np.int64), np.zeros(devices + 1, np.int64))

    def of(self, device: int) -> np.ndarray:
        return self.rows[self.offsets[device] : self.offsets[device + 1]]

    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    def after(
        self,
        window: int,
        train: RowIndex,
        strategy: ReplayStrategy,
        seed: int,
        device_key: Callable[[int], int | str],
        **context: Any,
    ) -> Buffers:
        """The buffers once `window` has ended. Every device updates its own, sampled or not.

        `context` is the `losses`, `data` and `model` that `Holdings` offers a strategy.
        """
        counts = train.counts()
        seen_before = counts[:, : window - 1].sum(1).tolist()
        kept, sizes = [self.rows[:0]], np.zeros(len(self.offsets), np.int64)
        for device in np.flatnonzero(counts[:, window - 1] + self.sizes()).tolist():
            new, old = train.of(device, window).copy(), self.of(device).copy()
            held = Holdings(new, old, seen_before[device], window, **context)
            kept.append(
                next_buffer(strategy, held, rng.generator(seed, "replay", window, device_key(device)))
            )
            sizes[device + 1] = len(kept[-1])
        return Buffers(np.concatenate(kept), np.cumsum(sizes))

    def origins(self, train: RowIndex) -> np.ndarray:
        """How many of the kept rows come from each window."""
        windows = train.labels()[1][np.isin(train.rows, self.rows)]
        return np.bincount(windows - 1, minlength=train.windows)
