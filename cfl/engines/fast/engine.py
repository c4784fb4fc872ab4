"""The engine's four operations, each a loop over groups of devices or batches of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from cfl.data.base import FederatedData
from cfl.data.tokens import TokenBatches
from cfl.engines.base import Engine, Evaluation, LocalTraining, Work
from cfl.engines.fast.architecture import Architecture, why_not_stock
from cfl.engines.fast.batch import Batch
from cfl.engines.fast.cohort import Cohort, by_parameter
from cfl.engines.fast.groups import Planner
from cfl.engines.fast.layers import Layers
from cfl.engines.fast.network import Network
from cfl.engines.fast.segments import starts_of
from cfl.engines.jobs import CohortUpdate, DeviceJob
from cfl.engines.penalties import NormPull, Penalty
from cfl.engines.reference import ReferenceEngine
from cfl.runtime import hardware, heap
from cfl.runtime.stateful import overrides
from cfl.tasks.base import Task
from cfl.tasks.masked_lm import MaskedLM

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def why_not_fast(module: nn.Module, data: FederatedData) -> str | None:
    """What keeps the fast engine from computing the reference engine's update, or None if nothing does."""
    if not isinstance(module, MaskedLM):
        return f"{type(module).__name__} is not a MaskedLM"
    for method in ("make_batch", "loss", "scores", "forward", "training_step"):
        if overrides(module, MaskedLM, method):
            return f"{type(module).__name__} overrides {method}"
    if not isinstance(data, TokenBatches) or overrides(data, TokenBatches, "batch"):
        return f"{type(data).__name__} builds its own batches"
    for name, part in module.named_modules():
        if any(getattr(part, hooks) for hooks in HOOKS) or "forward" in vars(part):
            return f"{name or 'the module'} has a hook or a replaced forward"
    saved = module.state_dict().keys()
    if any(name in saved and buffer.is_floating_point() for name, buffer in module.named_buffers()):
        return "the module has buffers that are averaged"
    return why_not_stock(module.net)


class FastEngine(Engine):
    """For a run that `why_not_fast` has passed."""

    name = "fast"

    def __init__(
        self,
        task: Task,
        data: FederatedData,
        training: LocalTraining,
        eval_batch_size: int = 256,
        memory_budget_mb: int | None = None,
    ) -> None:
        super().__init__(task, data, training, eval_batch_size)
        assert isinstance(data, TokenBatches)
        self.table, self.memory_budget_mb = data.table, memory_budget_mb
        self.reference = ReferenceEngine(task, data, training, eval_batch_size)
        self.parameters = list(self.weights.parameters.values())
        self.network = Network(Architecture.of(task.net))
        model_bytes = sum(parameter.nbytes for parameter in self.parameters)
        # Under a small budget, trimming as often would fault each device's memory in anew.
        self.heap_allowance = max(self.budget_bytes, hardware.cpu_budget(model_bytes))
        if self.network.model.words.weight.is_cpu:
            # Twice the budget, since a block that finds no gap in the heap is faulted in anew at each step.
            heap.reserve(2 * self.budget_bytes + 2 * model_bytes)

    @property
    def budget_bytes(self) -> int:
        if self.memory_budget_mb is not None:
            return self.memory_budget_mb * hardware.MB
        model_bytes = sum(parameter.nbytes for parameter in self.task.parameters())
        return hardware.automatic_budget(self.network.model.words.weight.device, model_bytes)

    def train(self, jobs: Sequence[DeviceJob], penalties: Sequence[Penalty] = ()) -> CohortUpdate:
        if not self._covers(penalties):
            return self.reference.train(jobs, penalties)
        cohort, total, tallies = self._cohort(penalties), self.weights.zeros(), []
        with self._planning() as planner:
            for group in planner.groups(jobs, cohort.mu > 0, summed=True):
                heap.trim(self.heap_allowance)
                members = [jobs[number] for number in group.numbers]
                tallies.append((group.numbers, cohort.add(members, group.copied, total)))
        loss_sums, counts = np.zeros(len(jobs)), np.zeros(len(jobs), np.int64)
        for numbers, tally in tallies:
            loss_sums[numbers], counts[numbers] = tally.loss_sums.cpu().numpy(), tally.counts
        return CohortUpdate(total, sum(job.weight for job in jobs), loss_sums, counts)

    def deltas(
        self, jobs: Sequence[DeviceJob], penalties: Sequence[Penalty] = ()
    ) -> Iterator[tuple[list[int], CohortUpdate]]:
        if not self._covers(penalties):
            yield from self.reference.deltas(jobs, penalties)
            return
        cohort = self._cohort(penalties)
        with self._planning() as planner:
            groups = list(planner.groups(jobs, cohort.mu > 0, summed=False))
        for group in groups:
            heap.trim(self.heap_allowance)
            members = [jobs[number] for number in group.numbers]
            with self._planning():
                deltas, tally = cohort.deltas(members)
            shares = deltas.new_tensor([job.weight for job in members])
            losses = tally.loss_sums.cpu().numpy(), tally.counts
            yield group.numbers, CohortUpdate(shares @ deltas, float(shares.sum()), *losses, deltas=deltas)

    def work(self, jobs: Sequence[DeviceJob]) -> Work:
        with self._planning() as planner:
            return planner.work(jobs) if jobs else Work([])

    def evaluate(self, rows: np.ndarray, key: int | None = None) -> Evaluation:
        return (
            Evaluation(*self._packed_losses(rows, None, None))
            if key is None
            else self.reference.evaluate(rows, key)
        )

    def gradient(
        self, rows: np.ndarray, key: int | None = None, *, training: bool = False
    ) -> tuple[Evaluation, Tensor]:
        gradient = self.weights.zeros()
        sums, counts = self._packed_losses(rows, key, by_parameter(self.parameters, gradient))
        return Evaluation(sums, counts), gradient.div_(max(int(counts.sum()), 1))

    def _packed_losses(
        self, rows: np.ndarray, key: int | None, totals: dict[Tensor, Tensor] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's loss sum and count. The gradient of the sums' sum is added to `totals`."""
        sums, counts = np.zeros(len(rows)), np.zeros(len(rows), np.int64)
        one = self.network.model.words.weight.new_ones(1)
        with self._planning() as planner:
            for part in planner.batches(rows, self.eval_batch_size):
                heap.trim(self.heap_allowance)
                batch = Batch(self.table, self.network.model, [rows[part]], None if key is None else [key])
                layers = Layers()
                if totals is None:
                    losses = self.network.losses(batch, layers)
                else:
                    losses, _ = self.network.backward(batch, layers, one)
                    for parameter, gradient in layers.gradients.items():
                        gradient.add_to_sum(totals[parameter], one)
                sums[part] = np.add.reduceat(losses.cpu().numpy(), starts_of(batch.targets))
                counts[part] = batch.targets
        return sums, counts

    def _covers(self, penalties: Sequence[Penalty]) -> bool:
        return len(penalties) < 2 and all(isinstance(each, NormPull) for each in penalties)

    def _cohort(self, penalties: Sequence[Penalty]) -> Cohort:
        pull = next((penalty for penalty in penalties if isinstance(penalty, NormPull)), None)
        anchor, mu = (pull.centre, pull.strength) if pull else (None, 0.0)
        return Cohort(self.network, self.table, self.parameters, self.training, anchor, mu)

    @contextmanager
    def _planning(self) -> Iterator[Planner]:
        """A planner, with the caller's autograd and autocast modes set aside."""
        weight = self.network.model.words.weight
        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            yield Planner(
                self.table, self.network.model, self.weights, self.budget_bytes // weight.element_size()
            )
