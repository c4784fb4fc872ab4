"""Which devices train together, and which rows are evaluated together, within a memory budget."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from cfl.data.tokens import TokenTable
from cfl.engines.base import DeviceJob
from cfl.engines.fast.architecture import Architecture


class Planner:
    """Plans from shapes alone. The budget and all costs count numbers, not bytes."""

    def __init__(self, table: TokenTable, model: Architecture, budget: int) -> None:
        self.table, self.model, self.budget = table, model, budget

    def groups(self, jobs: Sequence[DeviceJob], private: int, always_private: bool) -> Iterator[list[int]]:
        """Job numbers by group, most steps first, so that the devices still training are always a prefix.

        A device with several steps also holds `private` numbers. One with a single step holds none, unless
        `always_private`, and the two kinds never share a group. A device over the budget is a group alone.
        """
        costs = {
            number: [int(self._row_costs(step.rows).sum()) for step in job.steps]
            for number, job in enumerate(jobs)
            if job.steps
        }
        order = sorted(costs, key=lambda number: (-len(costs[number]), -costs[number][-1]))
        own = [number for number in order if always_private or len(costs[number]) > 1]
        for numbers, held in ((own, private), (order[len(own) :], 0)):
            for part in self._cut([held + max(costs[number]) for number in numbers], len(numbers)):
                yield numbers[part]

    def batches(self, rows: np.ndarray, most: int) -> Iterator[np.ndarray]:
        """Places in `rows` by batch, with examples of similar length together."""
        order = np.argsort(-self.table.lengths(rows), kind="stable")
        return (order[part] for part in self._cut(self._row_costs(rows[order]), most))

    def _cut(self, costs: Sequence[int] | np.ndarray, most: int) -> Iterator[slice]:
        ends, start = np.cumsum(costs), 0
        while start < len(ends):
            fitting = int(np.searchsorted(ends, ends[start] - costs[start] + self.budget, side="right"))
            stop = min(max(fitting, start + 1), start + most)
            yield slice(start, stop)
            start = stop

    def _row_costs(self, rows: np.ndarray) -> np.ndarray:
        """About how many numbers each example keeps alive in a step: activations, gradients and logits."""
        model, lengths = self.model, self.table.lengths(rows)
        inner, width = model.blocks[0].up.weight.shape
        per_token = len(model.blocks) * (20 * width + 4 * inner + 4 * model.heads * lengths)
        masked = 0.5 + self.table.mask_probability * lengths
        return (lengths * per_token + masked * 2 * len(model.words.weight)).astype(np.int64)
