"""The replay strategies of Dupuy et al., "Quantifying Catastrophic Forgetting in Continual Federated Learning".

`Unbounded` and stochastic rounding are ours. Quotas are exact fractions: in floats, (1 − 0.8) · 100 floors to 19.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from fractions import Fraction
from typing import Literal

import numpy as np

from cfl.defences.replay import Holdings, ReplayStrategy
from cfl.errors import require

Rounding = Literal["stochastic", "floor"]


def _sample(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return rows if count >= len(rows) else rng.choice(rows, count, replace=False, shuffle=False)


class NoReplay(ReplayStrategy):
    """Keep nothing: the no-memory baseline."""

    def select(self, held: Holdings, rng: np.random.Generator) -> np.ndarray:
        return held.new[:0]


class Unbounded(ReplayStrategy):
    """Keep everything: a ceiling on what replay can do."""

    def select(self, held: Holdings, rng: np.random.Generator) -> np.ndarray:
        return held.rows


class _Bounded(ReplayStrategy):
    """A buffer of limited size.

    Args:
        size: The most old examples that a device keeps.
        rounding: stochastic rounds quotas without bias and tops up from the other source when one is
            short; floor is the paper's rule to the letter.
    """

    def __init__(self, size: int = 100, rounding: Rounding = "stochastic") -> None:
        require(size >= 0, f"--replay.size must be 0 or more, not {size}.")
        require(rounding in ("stochastic", "floor"), "--replay.rounding must be stochastic or floor.")
        self.size = size
        self.rounding = rounding


class NaiveUniform(_Bounded):
    """Draw uniformly from the last window and the buffer together. There is no quota to round."""

    def select(self, held: Holdings, rng: np.random.Generator) -> np.ndarray:
        return _sample(held.rows, self.size, rng)


class _ByQuota(_Bounded):
    """Split the buffer between the last window and older rows."""

    @abstractmethod
    def new_share(self, held: Holdings) -> Fraction:
        """The share of the buffer that goes to the window that has just ended."""

    def select(self, held: Holdings, rng: np.random.Generator) -> np.ndarray:
        quota = self.size * self.new_share(held)
        if self.rounding == "floor":
            from_new, from_old = math.floor(quota), math.floor(self.size - quota)
        else:
            from_new = math.floor(quota) + int(rng.random() < quota % 1)
            from_new = min(len(held.new), max(from_new, self.size - len(held.buffer)))
            from_old = self.size - from_new
        return np.concatenate([_sample(held.buffer, from_old, rng), _sample(held.new, from_new, rng)])


class ApproximateUniform(_ByQuota):
    """Give the last window its share of all that the device has seen, so each example is as likely to stay."""

    def new_share(self, held: Holdings) -> Fraction:
        return Fraction(len(held.new), max(len(held.new) + int(held.seen_before), 1))


class FixedProportion(_ByQuota):
    """Give the last window a fixed share of the buffer.

    Args:
        p: The share of the buffer that goes to the window that has just ended.
    """

    def __init__(self, size: int = 100, p: float = 0.8, rounding: Rounding = "stochastic") -> None:
        super().__init__(size, rounding)
        require(0 <= p <= 1, f"--replay.p must be between 0 and 1, not {p}.")
        self.p = p

    def new_share(self, held: Holdings) -> Fraction:
        return Fraction(self.p).limit_denominator(10**9)


def keeps_all(
    strategy: ReplayStrategy, new: np.ndarray, old: np.ndarray, seen_before: np.ndarray
) -> np.ndarray:
    """From each device's numbers of rows: whether `select` is sure to keep all that it holds."""
    if type(strategy) is Unbounded:
        return np.ones(len(new), bool)
    if type(strategy) not in (NaiveUniform, ApproximateUniform, FixedProportion):
        return np.zeros(len(new), bool)  # a subclass may choose otherwise
    assert isinstance(strategy, _Bounded)
    sure = new + old <= strategy.size
    if isinstance(strategy, _ByQuota) and strategy.rounding == "floor":  # a quota may still be too small
        kinds, kind_of = np.unique(np.stack([new, old, seen_before], 1)[sure], axis=0, return_inverse=True)
        fits = np.zeros(len(kinds), bool)
        for kind, (n, o, seen) in enumerate(kinds.tolist()):
            quota = strategy.size * strategy.new_share(Holdings(np.arange(n), np.arange(o), seen))
            fits[kind] = n <= quota and o <= strategy.size - quota
        sure[sure.copy()] = fits[kind_of.ravel()]
    return sure
