"""The plain loop: one device at a time, on a copy of the model. It takes any module and regulariser."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from cfl.engines.base import CohortUpdate, DeviceJob, Engine, LocalStep
from cfl.runtime.modes import seeded
from cfl.runtime.weights import Weights, norm
from cfl.tasks.losses import batch_loss


class ReferenceEngine(Engine):
    name = "reference"

    @cached_property
    def client(self) -> nn.Module:
        """The model that each device trains in turn."""
        return copy.deepcopy(self.module).train()

    def train(self, jobs: Sequence[DeviceJob], anchor: Tensor | None = None) -> CohortUpdate:
        total = self.weights.zeros()
        loss_sums, counts = np.zeros(len(jobs)), np.zeros(len(jobs), np.int64)
        for i, (delta, loss_sum, count) in enumerate(self._client_deltas(jobs, anchor)):
            total.add_(delta, alpha=jobs[i].weight)
            loss_sums[i], counts[i] = loss_sum, count
        return CohortUpdate(total, sum(job.weight for job in jobs), loss_sums, counts)

    def project(self, jobs: Sequence[DeviceJob], anchor: Tensor | None, directions: Tensor) -> np.ndarray:
        products = np.zeros((len(jobs), len(directions)))
        for i, (delta, _, _) in enumerate(self._client_deltas(jobs, anchor)):
            dots = torch.stack([(direction * delta).sum(dtype=torch.float64) for direction in directions])
            products[i] = jobs[i].weight * dots.cpu().numpy()
        return products

    def _client_deltas(
        self, jobs: Sequence[DeviceJob], anchor: Tensor | None
    ) -> Iterator[tuple[Tensor, float, int]]:
        """Each device's delta, loss sum and count."""
        server, client = self.weights.flat(), Weights(self.client)
        anchors = None if anchor is None else client.views(anchor)
        for job in jobs:
            client.load(server)
            for mine, theirs in zip(self.client.buffers(), self.module.buffers(), strict=True):
                mine.copy_(theirs)
            loss_sum, count, scale = 0.0, 0, self.training.loss_scale
            for step in job.steps:
                step_sum, step_count, scale = self._client_step(client.parameters, step, anchors, scale)
                loss_sum, count = loss_sum + step_sum, count + step_count
            yield client.flat().sub_(server), loss_sum, count

    def _client_step(
        self, parameters: dict[str, Tensor], step: LocalStep, anchors: dict[str, Tensor] | None, scale: float
    ) -> tuple[float, int, float]:
        """Take one SGD step. Return its loss sum and count, and the device's loss scale after it."""
        training, tensors = self.training, list(parameters.values())
        device = tensors[0].device
        while True:
            with (
                seeded(step.key, device),
                torch.autocast(device.type, training.autocast, enabled=training.autocast is not None),
            ):
                sums, counts = batch_loss(self.client, self.data, step.rows, step.key)
            loss = sums.sum() / counts.sum()
            if training.regularizer is not None and anchors is not None:
                loss = loss + training.regularizer.penalty(parameters, anchors)
            grads = torch.autograd.grad(loss * scale, tensors, materialize_grads=True)
            size = float(norm(grads)) / scale
            if math.isfinite(size) or scale <= 1:
                break
            scale /= 2

        clip = 1.0 if training.clip_norm is None else min(1.0, training.clip_norm / (size + 1e-6))
        with torch.no_grad():
            torch._foreach_add_(tensors, grads, alpha=-training.lr * clip / scale)
        return float(sums.detach().sum()) if math.isfinite(size) else math.nan, int(counts.sum()), scale
