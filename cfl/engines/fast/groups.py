"""Which devices train together, and which rows are evaluated together, within a memory budget."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from cfl.data.tokens import TokenTable
from cfl.engines.base import Work
from cfl.engines.fast.architecture import Architecture
from cfl.engines.fast.segments import starts_of
from cfl.engines.jobs import DeviceJob
from cfl.runtime import hardware
from cfl.runtime.weights import Weights

# A copied matrix costs about this many multiply-adds per element and step beyond a shared one, in the time of
# the corrections that would replace it. The decoder's have few rows, and so run at half the rate.
DECODER_COST = 22
ENCODER_COST = 45
CORRECTION_LAUNCHES = 5e6
"""The multiply-adds that a matrix's correction for one past step costs, however few its rows."""
HISTORY_STEPS = 8
# For balancing ranks, fitted on a CPU: the multiply-adds of a large product that take as long as ...
NUMBER_COST = 75  # the pointwise work on one activation
THIN_COST = 3  # one multiply-add of a device's own small products
READING_COST = 60  # one step's three passes over an element of a shared matrix
LAYER_LAUNCHES = 500


class Matrices:
    """Large matrices that are shared or copied together, and what either costs a device with `steps`."""

    def __init__(self, weights: list[Tensor], copy_cost: int) -> None:
        self.weights, self.copy_cost = weights, copy_cost
        self.size, self.edges = (
            sum(each.numel() for each in weights),
            sum(sum(each.shape) for each in weights),
        )

    def corrections(self, steps: Any, row_pairs: Any) -> Any:
        """`row_pairs` counts the ordered pairs of rows from different steps."""
        return row_pairs * self.edges + steps * (steps - 1) / 2 * len(self.weights) * CORRECTION_LAUNCHES

    def copies(self, steps: Any) -> Any:
        return self.copy_cost * (steps + 1) * self.size


@dataclass(frozen=True)
class Group:
    """Devices that train in lock step."""

    numbers: list[int]
    """Their places among the jobs, most steps first, so that those still training are always a prefix."""
    copied: list[Tensor]
    """The parameters that each holds a copy of, in the order of `Weights`."""


class Planner:
    """Plans from shapes alone. The budget and all costs count numbers, not bytes."""

    def __init__(self, table: TokenTable, model: Architecture, weights: Weights, budget: int) -> None:
        self.table, self.model, self.budget = table, model, budget
        everything, decoder = list(weights.parameters.values()), model.head.decoder.weight
        layers = [part for block in model.blocks for part in vars(block).values()]
        matrices: list[Tensor] = [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
        self.decoder, self.encoder = Matrices([decoder], DECODER_COST), Matrices(matrices, ENCODER_COST)
        last = model.blocks[-1]
        thin = {part.weight for part in (last.query, last.mix, last.up, last.down, model.head.dense)}
        # By level: all weights, all but the matrices that see masked rows only, no large matrix, nothing.
        shared = [set(), {decoder, *thin}, {decoder, *thin, *matrices}, set(everything)]
        self.copied = [[each for each in everything if each not in level] for level in shared]
        self.private_sizes = [sum(each.numel() for each in level) for level in self.copied]

    def groups(self, jobs: Sequence[DeviceJob], pulled: bool, summed: bool) -> Iterator[Group]:
        """A device over the budget is a group alone.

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
            level, history = 0, 0
            if summed and len(lengths) == 1:
                level = 3
            elif summed and not pulled and len(lengths) <= HISTORY_STEPS:
                level, history = self._history(lengths)
            need = self.private_sizes[level] * (2 if pulled else 1) + history + max(costs)
            plans[level].append((-len(costs), -costs[-1], number, need))
        if 2 in plans and self.private_sizes[2] < self.encoder.size / 10:
            # In a wide model, small copies cost devices of one step less than a pass of their own does.
            plans[2] += [(*plan[:3], plan[3] + self.private_sizes[2]) for plan in plans.pop(3, [])]
        for level, plan in sorted(plans.items()):
            _, _, numbers, needs = zip(*sorted(plan), strict=True)
            for part in self._cut(needs, len(needs)):
                one_step = summed and len(jobs[numbers[part.start]].steps) == 1
                yield Group(list(numbers[part]), [] if one_step else self.copied[level])

    def work(self, jobs: Sequence[DeviceJob]) -> Work:
        """The time that jobs take, in multiply-adds of a large product. A job's steps count as equally large."""
        rows = [np.concatenate([step.rows for step in job.steps]) for job in jobs]
        lengths, starts = self.table.lengths(np.concatenate(rows)), starts_of(np.array(list(map(len, rows))))
        by_row = lengths, self._masked(lengths), self._row_costs(lengths)
        tokens, masked, numbers = (np.add.reduceat(values.astype(float), starts) for values in by_row)
        steps, layers = np.array([len(job.steps) for job in jobs]), len(self.model.blocks)
        # Most of the last layer sees masked tokens only.
        encoded = tokens - (tokens - masked) * 5 / 6 / layers
        costs = 3 * (encoded * self.encoder.size + masked * self.decoder.size) + NUMBER_COST * numbers
        for kind, count in ((self.decoder, masked), (self.encoder, tokens)):
            corrections = kind.corrections(steps, count**2 * (1 - 1 / steps))
            costs += THIN_COST * np.minimum(corrections, kind.copies(steps))
        launches = LAYER_LAUNCHES * layers * hardware.launch_flops(self.model.words.weight.device)
        return Work(costs.tolist(), launches + READING_COST * (self.encoder.size + self.decoder.size))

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

    def _history(self, lengths: list[np.ndarray]) -> tuple[int, int]:
        """The level up to which past steps cost a device less than copies do, and the numbers they take."""
        level = size = 0
        masked, tokens = np.array([(self._masked(step).sum(), step.sum()) for step in lengths]).T
        for kind, rows in ((self.decoder, masked), (self.encoder, tokens)):
            if kind.corrections(len(rows), rows.sum() ** 2 - rows @ rows) > kind.copies(len(rows)):
                break
            level, size = level + 1, size + int(rows[:-1].sum() * kind.edges)
        return level, size

    def _masked(self, lengths: np.ndarray) -> np.ndarray:
        """The expected masked tokens of each example, which has at least one."""
        chance = self.table.mask_probability
        # Rounded, since a power's last bit differs between CPUs, and all ranks must reach the same plan.
        return np.rint(1024 * (chance * (lengths - 2) + (1 - chance) ** (lengths - 2))) / 1024

    def _row_costs(self, lengths: np.ndarray) -> np.ndarray:
        """About how many numbers each example keeps alive in a step: activations, gradients and logits."""
        model = self.model
        inner, width = model.blocks[0].up.weight.shape
        per_token = len(model.blocks) * (20 * width + 4 * inner + 4 * model.heads * lengths)
        return (lengths * per_token + self._masked(lengths) * 2 * len(model.words.weight)).astype(np.int64)
