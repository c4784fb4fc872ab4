"""When forgetting happened: running totals over steps, in bounded memory."""

from __future__ import annotations

from dataclasses import dataclass, field

from cfl.attribution.integral import Shares

MAX_POINTS = 512


@dataclass
class Series:
    """Running totals at every `stride`-th step. When it is full, every other point goes.

    The points are totals and not differences, so those that stay are exact.
    """

    stride: int = 1
    points: list[list[float]] = field(default_factory=lambda: [[0, 0.0]])
    """Each is [step, true change, the first tensor's share, the second's, ...]."""

    def add(self, shares: Shares) -> None:
        if shares.steps % self.stride == 0:
            self.points.append(_point(shares))
            if len(self.points) > MAX_POINTS:
                self.points, self.stride = self.points[::2], 2 * self.stride

    def until(self, shares: Shares) -> list[list[float]]:
        """The points, ending with the latest step. A tensor's share is 0 until it is first tracked."""
        last = _point(shares)
        points = [*(point for point in self.points if point[0] < shares.steps), last]
        return [point + [0.0] * (len(last) - len(point)) for point in points]


def _point(shares: Shares) -> list[float]:
    return [shares.steps, shares.true_change, *shares.by_tensor.tolist()]
