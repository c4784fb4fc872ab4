"""Local SGD for a group of devices in lock step: step k of all of them is one packed batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cfl.continual.regularizer import ModelRegularizer
from cfl.data.tokens import TokenTable
from cfl.engines.base import DeviceJob, LocalTraining, Step
from cfl.engines.fast.batch import Batch
from cfl.engines.fast.gradients import Gradient
from cfl.engines.fast.hardware import Scratch
from cfl.engines.fast.layers import Layers
from cfl.engines.fast.network import Network
from cfl.weights import Weights


def by_parameter(weights: Weights, flat: Tensor) -> dict[Tensor, Tensor]:
    """Views of [..., weight] by parameter, as [..., *shape]."""
    parts = zip(weights.parameters.values(), flat.split(weights.sizes, -1), strict=True)
    return {parameter: part.view(*flat.shape[:-1], *parameter.shape) for parameter, part in parts}


@dataclass(frozen=True)
class Move:
    """One SGD step of each device d: rates[d] · gradient + pulls[d] · offset, where offset is w − anchor."""

    gradients: dict[Tensor, Gradient]
    rates: Tensor
    pulls: Tensor | None


class Tally:
    """The loss sums, counts and loss scales of a group's devices."""

    def __init__(self, devices: int, like: Tensor, loss_scale: float) -> None:
        self.loss_sums = like.new_zeros(devices, dtype=torch.float64)
        self.counts = np.zeros(devices, np.int64)
        self.scales = like.new_full((devices,), loss_scale)


@dataclass
class Cohort:
    """Trains the groups of one round."""

    network: Network
    table: TokenTable
    weights: Weights
    training: LocalTraining
    anchor: Tensor | None
    private: Scratch
    offsets: Scratch

    def __post_init__(self) -> None:
        regularizer = self.training.regularizer
        self.mu = (
            regularizer.mu if isinstance(regularizer, ModelRegularizer) and self.anchor is not None else 0
        )
        self.like = self.network.model.words.weight.detach()

    @property
    def private_size(self) -> int:
        """The numbers that a device with its own weights holds."""
        return sum(self.weights.sizes) * (2 if self.mu else 1)

    @cached_property
    def server(self) -> Tensor:
        return self.weights.flat()

    @cached_property
    def server_offset(self) -> Tensor:
        assert self.anchor is not None
        return self.server - self.anchor

    def add_single_steps(self, jobs: Sequence[DeviceJob], shares: Tensor, total: Tensor) -> Tally:
        """Add Σ share · delta to `total` for devices that take one step, and so need no weights of their own."""
        tally = Tally(len(jobs), self.like, self.training.loss_scale)
        offset = self.server_offset if self.mu else None
        move = self._step([job.steps[0] for job in jobs], {}, offset, tally)
        totals, rates = by_parameter(self.weights, total), shares * move.rates
        for parameter, gradient in move.gradients.items():
            gradient.add_to_sum(totals[parameter], rates)
        if offset is not None and move.pulls is not None:
            total.addcmul_(offset, shares @ move.pulls)
        return tally

    def deltas(self, jobs: Sequence[DeviceJob]) -> tuple[Tensor, Tally]:
        """[device, weight] deltas, valid until the next call, for jobs in falling order of their steps."""
        tally = Tally(len(jobs), self.like, self.training.loss_scale)
        private = self.private.take(self.like, len(jobs), len(self.server)).copy_(self.server)
        for k in range(len(jobs[0].steps)):
            steps = [job.steps[k] for job in jobs if k < len(job.steps)]
            self._private_step(steps, private[: len(steps)], k == 0, tally)
        return private.sub_(self.server), tally

    def _private_step(self, steps: list[Step], private: Tensor, first: bool, tally: Tally) -> None:
        own, offset = by_parameter(self.weights, private), None
        if self.mu and first:
            offset = self.server_offset
        elif self.mu and self.anchor is not None:
            offset = torch.sub(private, self.anchor, out=self.offsets.take(private, *private.shape))
        move = self._step(steps, {} if first else own, offset, tally)
        for parameter, gradient in move.gradients.items():
            gradient.add_to_each(own[parameter], move.rates)
        if offset is not None and move.pulls is not None:
            private.addcmul_(offset, move.pulls[:, None])

    def _step(
        self, steps: list[Step], own: dict[Tensor, Tensor], offset: Tensor | None, tally: Tally
    ) -> Move:
        """Work out one step of the group's first devices, and count it in `tally`."""
        training, devices = self.training, slice(len(steps))
        batch = Batch(self.table, self.network.model, [s.rows for s in steps], [s.key for s in steps])
        masked, scales = batch.masked.segments, tally.scales[devices]
        counts = torch.from_numpy(masked.sizes).to(scales, non_blocking=True)
        for_norms = training.clip_norm is not None or training.loss_scale > 1
        while True:
            layers = Layers(own, training.autocast, for_norms)
            losses, finite = self.network.backward(batch, layers, scales / counts)
            gradients = layers.gradients
            if for_norms:
                squares = torch.stack([g.square_norms() for g in gradients.values()]).sum(0)
                finite &= squares.isfinite()
            if training.loss_scale <= 1 or not (overflowed := ~finite & (scales > 1)).any():
                break
            scales /= 1 + overflowed  # the other devices repeat their step exactly
        tally.loss_sums[devices] += masked.sum(losses[:, None])[:, 0].where(finite, torch.nan)
        tally.counts[devices] += masked.sizes

        pulls, rates = None, torch.full_like(scales, -training.lr)
        if offset is not None:
            distances = _norms(offset)
            pulls = (self.mu / distances).where(distances != 0, 0)
        if training.clip_norm is not None:
            squares = squares / scales / scales
            if offset is not None and pulls is not None:
                offsets = by_parameter(self.weights, offset)
                dots = torch.stack([g.dots(offsets[parameter]) for parameter, g in gradients.items()]).sum(0)
                squares += 2 * pulls * dots / scales + (pulls * distances) ** 2
            rates *= (training.clip_norm / (squares.clamp(min=0).sqrt() + 1e-6)).clamp(max=1)
        return Move(gradients, rates / scales, None if pulls is None else rates * pulls)


def _norms(flat: Tensor, piece: int = 4096) -> Tensor:
    """Norms along the last axis, in pieces: one float32 sum over millions of squares would lose digits."""
    whole, norm = flat.shape[-1] // piece * piece, torch.linalg.vector_norm
    pieces = norm(flat[..., :whole].unflatten(-1, (whole // piece, piece)), dim=-1)
    return torch.hypot(norm(pieces.double(), dim=-1).to(flat.dtype), norm(flat[..., whole:], dim=-1))
