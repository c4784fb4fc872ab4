"""Which devices train together, and which rows are evaluated together, within a memory budget."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cfl.data.tokens import TokenTable
from cfl.engines.base import DeviceJob
from cfl.engines.fast.architecture import Architecture
from cfl.weights import Weights

HISTORY_COST = 22
"""The multiply-adds per element and step that a private vocabulary matrix costs beyond a shared one."""
HISTORY_STEPS = 8
"""Corrections take launches by the square of the steps, however small those are."""


class Planner:
    """Plans from shapes alone. The budget and all costs count numbers, not bytes."""

    def __init__(self, table: TokenTable, model: Architecture, weights: Weights, budget: int) -> None:
        self.table, self.model, self.budget, self.size = table, model, budget, sum(weights.sizes)
        first = next(iter(weights.parameters.values()))
        self.tied = first is model.words.weight is model.head.decoder.weight

    def groups(
        self, jobs: Sequence[DeviceJob], pulled: bool, summed: bool
    ) -> Iterator[tuple[list[int], int]]:
        """Each group's job numbers, and how many leading weights its devices hold no copy of.

        The most steps come first, so the devices still training are always a prefix of their group. A device
        over the budget is a group alone.

        Args:
            jobs: The cohort.
            pulled: Whether the regulariser is on.
            summed: Whether only the sum of the deltas is wanted. If not, every device holds all weights.
        """
        plans: dict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
        for number, job in enumerate(jobs):
            if not job.steps:
                continue
            lengths = [self.table.lengths(step.rows) for step in job.steps]
            costs = [int(self._row_costs(step).sum()) for step in lengths]
            shared, held = 0, self.size * (2 if pulled else 1)
            if summed and len(job.steps) == 1:
                shared, held = self.size, 0
            elif summed and not pulled and self._history_pays(lengths):
                shared = self.model.words.weight.numel()
                past_rows = int(self._masked(np.concatenate(lengths[:-1])).sum())
                held += past_rows * len(self.model.words.weight) - shared
            plans[shared].append((-len(costs), -costs[-1], number, held + max(costs)))
        for shared, plan in sorted(plans.items()):
            _, _, numbers, needs = zip(*sorted(plan), strict=True)
            for part in self._cut(needs, len(needs)):
                yield list(numbers[part]), shared

    def batches(self, rows: np.ndarray, most: int) -> Iterator[np.ndarray]:
        """Places in `rows` by batch, with examples of similar length together."""
        lengths = self.table.lengths(rows)
        order = np.argsort(-lengths, kind="stable")
        return (order[part] for part in self._cut(self._row_costs(lengths[order]), most))

    def _cut(self, costs: Sequence[int] | np.ndarray, most: int) -> Iterator[slice]:
        ends, start = np.cumsum(costs), 0
        while start < len(ends):
            fitting = int(np.searchsorted(ends, ends[start] - costs[start] + self.budget, side="right"))
            stop = min(max(fitting, start + 1), start + most)
            yield slice(start, stop)
            start = stop

    def _history_pays(self, lengths: list[np.ndarray]) -> bool:
        """Whether correcting each step for all earlier ones costs less than a private vocabulary matrix."""
        if not self.tied or len(lengths) > HISTORY_STEPS:
            return False
        pieces, width = self.model.words.weight.shape
        pair = 2 * self._masked(lengths[0]).sum() ** 2 * pieces + 2 * int(lengths[0].sum()) ** 2 * width
        return (len(lengths) - 1) / 2 * pair < HISTORY_COST * pieces * width

    def _masked(self, lengths: np.ndarray) -> np.ndarray:
        """The expected masked tokens of each example, which has at least one."""
        chance = self.table.mask_probability
        return chance * (lengths - 2) + (1 - chance) ** (lengths - 2)

    def _row_costs(self, lengths: np.ndarray) -> np.ndarray:
        """About how many numbers each example keeps alive in a step: activations, gradients and logits."""
        model = self.model
        inner, width = model.blocks[0].up.weight.shape
        per_token = len(model.blocks) * (20 * width + 4 * inner + 4 * model.heads * lengths)
        return (lengths * per_token + self._masked(lengths) * 2 * len(model.words.weight)).astype(np.int64)
