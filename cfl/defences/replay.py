"""Replay buffers (Dupuy et al., "Quantifying Catastrophic Forgetting in Continual Federated Learning").

A device can only keep what it still holds: the next buffer is drawn from the window that has just ended
and from the current buffer, never from anything older.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from cfl.errors import CflError, require
from cfl.runtime import rng

Item = TypeVar("Item")


def _no_losses(_rows: np.ndarray) -> np.ndarray:
    raise CflError("This strategy needs losses. Pass a `losses` function to ReplayBuffer.end_window.")


@dataclass(frozen=True)
class Holdings:
    """What one device holds as a window ends. Examples are row numbers."""

    new: np.ndarray
    """The training rows of the window that has just ended."""
    buffer: np.ndarray
    """The older rows that it kept during that window."""
    seen_before: int
    """How many training rows it had in all earlier windows, kept or not."""
    window: int = 1
    """The window that has just ended, from 1."""
    losses: Callable[[np.ndarray], np.ndarray] = _no_losses
    """The current model's mean loss on each of some rows."""
    data: Any = None
    """The run's data: `data.batch(rows, None)`, and for text `data.texts(rows)`."""
    model: Any = None
    """The server's LightningModule. Read it; do not change it."""

    @property
    def rows(self) -> np.ndarray:
        """Everything that the device may keep."""
        return np.concatenate([self.buffer, self.new])


class ReplayStrategy(ABC):
    """Decides what a device keeps for the next window. It holds no state of its own."""

    @abstractmethod
    def select(self, held: Holdings, rng: np.random.Generator) -> np.ndarray:
        """The rows to keep, out of `held.rows`. Draw only from `rng`, so that runs repeat."""


def next_buffer(strategy: ReplayStrategy, held: Holdings, generator: np.random.Generator) -> np.ndarray:
    """The strategy's choice, sorted. A row that the device does not hold is refused."""
    kept = np.sort(np.asarray(strategy.select(held, generator), np.int64))
    distinct = set(kept.tolist())
    require(
        len(distinct) == len(kept) and distinct.issubset(held.rows.tolist()),
        f"{type(strategy).__name__}.select must return distinct row numbers out of `held.rows`, "
        "not positions in it.",
    )
    return kept


class ReplayBuffer(Generic[Item]):
    """One device's buffer of any kind of item, for use in a training loop of your own."""

    def __init__(self, strategy: ReplayStrategy, seed: int = 0) -> None:
        self.strategy = strategy
        self.seed = seed
        self.items: list[Item] = []
        self._seen = 0
        self._window = 0

    def end_window(
        self, new: Iterable[Item], losses: Callable[[list[Item]], Iterable[float]] | None = None
    ) -> list[Item]:
        """Offer the items of the window that has just ended. Return those kept for the next."""
        pool = [*self.items, *new]
        buffer, fresh = np.split(np.arange(len(pool)), [len(self.items)])

        def row_losses(rows: np.ndarray) -> np.ndarray:
            return np.fromiter(losses([pool[row] for row in rows]), float) if losses else _no_losses(rows)

        self._window += 1
        held = Holdings(fresh, buffer, self._seen, self._window, row_losses)
        kept = next_buffer(self.strategy, held, rng.generator(self.seed, "replay", self._window))
        self.items, self._seen = [pool[row] for row in kept], self._seen + len(fresh)
        return self.items
