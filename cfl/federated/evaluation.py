"""Held-out losses at every checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cfl.data.base import RowIndex
from cfl.engines.base import Engine
from cfl.metrics.fgt import ratio
from cfl.runtime.ranks import Ranks
from cfl.runtime.stateful import Stateful


@dataclass
class Losses(Stateful):
    """The loss sum of every held-out example at every checkpoint so far, in the order of `index.rows`."""

    index: RowIndex
    sums: list[np.ndarray] = field(default_factory=list)
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    scores: dict[str, list[np.ndarray]] = field(default_factory=dict)
    """The task's further scores, as `sums`."""

    def add_checkpoint(self, engine: Engine, ranks: Ranks) -> None:
        """Evaluate every window's rows, future windows' too. Every rank must call this together."""
        mine, rows = engine.evaluate(ranks.share(self.index.rows)), len(self.index)
        self.sums.append(ranks.gather(mine.sums, rows))
        self.counts = ranks.gather(mine.counts, rows)
        for name in ranks.broadcast(list(mine.scores)):  # a rank with no rows has no names
            self.scores.setdefault(name, []).append(ranks.gather(mine.scores.get(name, mine.sums), rows))

    def totals(self, score: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The sums of the loss, or of a score, and their counts, as [checkpoint, window − 1]."""
        column, size = self.index.labels()[1] - 1, self.index.windows
        by_row = self.sums if score is None else self.scores[score]
        sums = np.array([np.bincount(column, sums, size) for sums in by_row], float)
        return sums, np.broadcast_to(np.bincount(column, self.counts, size).astype(np.int64), sums.shape)

    def matrix(self, score: str | None = None) -> np.ndarray:
        """Means, as [checkpoint, window − 1]. A window with no examples is NaN."""
        return ratio(*self.totals(score))

    def pooled(self) -> np.ndarray:
        """The mean loss over all windows' examples, by checkpoint."""
        sums, counts = self.totals()
        return ratio(sums.sum(1), counts.sum(1))

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "counts": self.counts, "scores": self.scores}
