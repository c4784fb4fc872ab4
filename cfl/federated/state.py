"""Everything that a run needs in order to continue."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from cfl.callbacks.base import Callback
from cfl.data.base import RowIndex
from cfl.defences.buffers import Buffers
from cfl.federated.server import Server
from cfl.metrics.fgt import ratio


@dataclass
class Losses:
    """The loss sum of every held-out example at every checkpoint so far, in the order of `index.rows`."""

    index: RowIndex
    sums: list[np.ndarray] = field(default_factory=list)
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Loss sums and counts, as [checkpoint, window − 1]."""
        column, size = self.index.labels()[1] - 1, self.index.windows
        sums = np.array([np.bincount(column, sums, size) for sums in self.sums], float)
        return sums, np.broadcast_to(np.bincount(column, self.counts, size).astype(np.int64), sums.shape)

    def matrix(self) -> np.ndarray:
        """Mean losses, as [checkpoint, window − 1]. A window with no examples is NaN."""
        return ratio(*self.totals())

    def pooled(self) -> np.ndarray:
        """The mean loss over all windows' examples, by checkpoint."""
        sums, counts = self.totals()
        return ratio(sums.sum(1), counts.sum(1))


@dataclass
class State:
    """Randomness is derived from the position, so there is no generator to save."""

    server: Server
    callbacks: list[Callback]
    buffers: Buffers
    losses: Losses
    validation: Losses
    window: int = 1
    rounds: list[dict[str, Any]] = field(default_factory=list)
    """One record for each round done."""
    origins: list[np.ndarray] = field(default_factory=list)
    """For each window done: how many buffered rows came from each window."""
    anchor: Tensor | None = None
    """The previous window's final weights, when there is a regulariser."""
    seconds: float = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.server.weights.flat(),
            "optimizer": self.server.optimizer.state_dict(),
            "callbacks": dict(
                zip(self._callback_names(), (c.state_dict() for c in self.callbacks), strict=True)
            ),
            "buffers": (self.buffers.rows, self.buffers.offsets),
            "losses": (self.losses.sums, self.losses.counts),
            "validation": (self.validation.sums, self.validation.counts),
            "window": self.window,
            "rounds": self.rounds,
            "origins": self.origins,
            "anchor": self.anchor,
            "seconds": self.seconds,
        }

    def load_state_dict(self, saved: dict[str, Any], device: Any) -> None:
        self.server.weights.load(saved["weights"].to(device))
        self.server.optimizer.load_state_dict(saved["optimizer"])
        for name, callback in zip(self._callback_names(), self.callbacks, strict=True):
            if name in saved["callbacks"]:
                callback.load_state_dict(saved["callbacks"][name])
        self.buffers = Buffers(*saved["buffers"])
        self.losses.sums, self.losses.counts = saved["losses"]
        self.validation.sums, self.validation.counts = saved["validation"]
        self.window, self.rounds, self.origins = saved["window"], saved["rounds"], saved["origins"]
        self.anchor = None if saved["anchor"] is None else saved["anchor"].to(device)
        self.seconds = saved["seconds"]

    def _callback_names(self) -> list[str]:
        """By class, not position: W&B's callback may come and go between attempts."""
        names = [type(callback).__name__ for callback in self.callbacks]
        return [f"{name}.{names[:i].count(name)}" for i, name in enumerate(names)]
