"""The interface of an engine: the server's weights and device jobs in, the weighted delta sum out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from cfl.data.base import FederatedData
from cfl.defences.regularizer import Regularizer
from cfl.runtime.modes import evaluating, seeded
from cfl.runtime.weights import Weights
from cfl.tasks.losses import batch_loss


@dataclass(frozen=True)
class LocalStep:
    """One local SGD step. Its masks and its dropout are pure functions of `rows` and `key`."""

    rows: np.ndarray
    key: int


@dataclass(frozen=True)
class DeviceJob:
    """All that one device does in one round, every local epoch included."""

    device: int
    weight: float
    examples: int
    """Distinct rows trained on."""
    steps: Sequence[LocalStep]


@dataclass(frozen=True)
class LocalTraining:
    """A device's optimiser: plain SGD on the batch's mean loss plus the regulariser's penalty."""

    lr: float
    clip_norm: float | None = None
    """Bounds the norm of each step's whole gradient, the penalty's included, as `clip_grad_norm_` does."""
    regularizer: Regularizer | None = None
    autocast: torch.dtype | None = None
    """The dtype of the matrix products under mixed precision. Weights and deltas keep the module's."""
    loss_scale: float = 1.0
    """Above 1, every device starts every round at this scale. A step whose scaled gradient overflows is
    tried again at half the scale, which that device then keeps."""


@dataclass(frozen=True)
class CohortUpdate:
    """What a cohort did. The arrays have one entry per job, in the jobs' order."""

    delta: Tensor
    """Σ weight · (device's weights − server's), flat as `Weights` lays it out."""
    total_weight: float
    loss_sums: np.ndarray
    """Training loss over all steps, without the penalty. Not finite if the device's loss or gradient wasn't."""
    counts: np.ndarray


@dataclass(frozen=True)
class Work:
    """What training a cohort is expected to cost, in any one unit. Ranks are balanced by it."""

    by_job: list[float]
    per_step: float = 0.0
    """Paid once for each step of the longest job, however many jobs take that step."""


class Engine(ABC):
    """Trains and evaluates `module` at the weights that it holds at the call, and never changes them."""

    name: str

    def __init__(
        self, module: nn.Module, data: FederatedData, training: LocalTraining, eval_batch_size: int = 256
    ) -> None:
        self.module = module
        self.data = data
        self.training = training
        self.eval_batch_size = eval_batch_size
        self.weights = Weights(module)

    @abstractmethod
    def train(self, jobs: Sequence[DeviceJob], anchor: Tensor | None = None) -> CohortUpdate:
        """Run every job from the server's weights. Without a flat `anchor` the regulariser is off."""

    @abstractmethod
    def project(self, jobs: Sequence[DeviceJob], anchor: Tensor | None, directions: Tensor) -> np.ndarray:
        """Run the jobs as `train` does. Return direction · weight · delta, as float64 [job, direction]."""

    def work(self, jobs: Sequence[DeviceJob]) -> Work:
        """An estimate from shapes alone, so that every rank reaches the same one."""
        return Work([self.data.work(np.concatenate([step.rows for step in job.steps])) for job in jobs])

    def evaluate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's float64 loss sum and its count: test masks, no dropout, no mixed precision."""
        with torch.no_grad(), evaluating(self.module):
            return self._losses(rows, None, None)

    def gradient(self, rows: np.ndarray, key: int | None = None) -> tuple[np.ndarray, np.ndarray, Tensor]:
        """What `evaluate` returns, and the flat gradient of Σ sums / Σ counts. Buffers get zeros.

        With a `key` this is a central training step's gradient: the rows form one batch, with training masks
        and dropout, and BatchNorm's statistics move.
        """
        gradient = self.weights.zeros()
        with torch.enable_grad(), evaluating(self.module), seeded(key or 0, gradient.device):
            self.module.train(key is not None)
            sums, counts = self._losses(rows, key, gradient)
        return sums, counts, gradient.div_(max(int(counts.sum()), 1))

    def _losses(
        self, rows: np.ndarray, key: int | None, gradient: Tensor | None
    ) -> tuple[np.ndarray, np.ndarray]:
        sums, counts = np.zeros(len(rows)), np.zeros(len(rows), np.int64)
        parameters = self.weights.parameters
        for start, batch_sums, batch_counts in self._batches(rows, key):
            part = slice(start, start + len(batch_sums))
            sums[part] = batch_sums.detach().double().cpu().numpy()
            counts[part] = batch_counts.cpu().numpy()
            if gradient is not None:
                views = self.weights.views(gradient)
                grads = torch.autograd.grad(batch_sums.sum(), list(parameters.values()), allow_unused=True)
                for name, grad in zip(parameters, grads, strict=True):
                    if grad is not None:
                        views[name] += grad
        return sums, counts

    def _batches(self, rows: np.ndarray, key: int | None) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Losses by batch. In evaluation, a module that gives one loss per batch sees one example at a time."""
        size, start = self.eval_batch_size if key is None else len(rows), 0
        while start < len(rows):
            part = rows[start : start + size]
            sums, counts = batch_loss(self.module, self.data, part, key)
            if key is None and len(sums) != len(part) and size > 1:
                size = 1
                continue
            yield start, sums, counts
            start += size
