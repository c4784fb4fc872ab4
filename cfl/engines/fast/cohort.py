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
from cfl.engines.fast import hardware
from cfl.engines.fast.batch import Batch
from cfl.engines.fast.gradients import Gradient
from cfl.engines.fast.history import PastStep
from cfl.engines.fast.layers import Layers
from cfl.engines.fast.network import Network
from cfl.weights import Weights


def by_parameter(weights: Weights, flat: Tensor) -> dict[Tensor, Tensor]:
    """Views by parameter, as [..., *shape], of the last weights, which `flat` holds as [..., weight]."""
    views, end = {}, flat.shape[-1]
    for parameter in reversed(weights.parameters.values()):
        if end:
            views[parameter] = flat[..., end - parameter.numel() : end].unflatten(-1, parameter.shape)
            end -= parameter.numel()
    return views


@dataclass(frozen=True)
class Move:
    """One SGD step of each device d: rates[d] · gradient + pulls[d] · (w − anchor)."""

    gradients: dict[Tensor, Gradient]
    rates: Tensor
    pulls: Tensor


class Tally:
    """The loss sums, counts and loss scales of a group's devices."""

    def __init__(self, devices: int, like: Tensor, loss_scale: float) -> None:
        self.loss_sums = like.new_zeros(devices, dtype=torch.float64)
        self.counts = np.zeros(devices, np.int64)
        self.scales = like.new_full((devices,), loss_scale)


@dataclass
class Cohort:
    """Trains the groups of one round. A group's jobs come in falling order of their steps."""

    network: Network
    table: TokenTable
    weights: Weights
    training: LocalTraining
    anchor: Tensor | None

    def __post_init__(self) -> None:
        regularizer = None if self.anchor is None else self.training.regularizer
        self.mu = regularizer.mu if isinstance(regularizer, ModelRegularizer) else 0
        self.like = self.network.model.words.weight.detach()

    @cached_property
    def server(self) -> Tensor:
        parts = [parameter.flatten() for parameter in self.weights.parameters.values()]
        return torch.cat(parts, out=hardware.empty(self.like, sum(self.weights.sizes)))

    @cached_property
    def server_offset(self) -> Tensor:
        assert self.anchor is not None
        return torch.sub(self.server, self.anchor, out=_rows(self.anchor, 1)[0])

    def add(self, jobs: Sequence[DeviceJob], shared: int, total: Tensor) -> Tally:
        """Add Σ weight · delta to `total`. The devices hold no copy of the first `shared` weights."""
        shares = total.new_tensor([job.weight for job in jobs])
        deltas, tally = self._train(jobs, shared, total, shares)
        total[shared:].addmv_(deltas.T, shares)
        return tally

    def deltas(self, jobs: Sequence[DeviceJob]) -> Tensor:
        """Each device's delta, unweighted, as [device, weight]."""
        return self._train(jobs, 0, self.like.new_empty(0), self.like.new_ones(len(jobs)))[0]

    def _train(
        self, jobs: Sequence[DeviceJob], shared: int, total: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tally]:
        """Return the deltas of the private weights. Steps of the shared ones go straight into `total`."""
        tally = Tally(len(jobs), self.like, self.training.loss_scale)
        totals = by_parameter(self.weights, total)
        server, words = self.server[shared:], self.network.model.words.weight
        private = _rows(server, len(jobs)).copy_(server)
        past: dict[Tensor, list[PastStep]] = {words: []} if shared and len(jobs[0].steps) > 1 else {}
        for k in range(len(jobs[0].steps)):
            steps = [job.steps[k] for job in jobs if k < len(job.steps)]
            active = private[: len(steps)]
            own, offset = by_parameter(self.weights, active), self._offset(active if k else None)
            move = self._step(steps, own if k else {}, past, offset, tally)
            weighted = shares[: len(steps)] * move.rates
            for parameter, gradient in move.gradients.items():
                if parameter in own:
                    gradient.add_to_each(own[parameter], move.rates)
                else:
                    gradient.add_to_sum(totals[parameter], weighted)
            if offset is not None and own:
                active.addcmul_(offset, move.pulls[:, None])
            elif offset is not None:
                total.addcmul_(offset, shares @ move.pulls)
            if past and k + 1 < len(jobs[0].steps):
                past[words].append(PastStep(move.gradients[words], move.rates))
            del move, gradient  # free the factors before the next step makes its own
        return private.sub_(server), tally

    def _offset(self, private: Tensor | None) -> Tensor | None:
        """w − anchor for devices with `private` weights, or for the server. None without a regulariser."""
        if self.anchor is None or not self.mu:
            return None
        if private is None:
            return self.server_offset
        return torch.sub(private, self.anchor, out=_rows(self.anchor, len(private)))

    def _step(
        self,
        steps: list[Step],
        own: dict[Tensor, Tensor],
        past: dict[Tensor, list[PastStep]],
        offset: Tensor | None,
        tally: Tally,
    ) -> Move:
        """Work out one step of the group's first devices, and count it in `tally`."""
        training, devices = self.training, slice(len(steps))
        batch = Batch(self.table, self.network.model, [s.rows for s in steps], [s.key for s in steps])
        masked, scales = batch.masked.segments, tally.scales[devices]
        counts = torch.from_numpy(masked.sizes).to(scales, non_blocking=True)
        for_norms = training.clip_norm is not None or training.loss_scale > 1
        while True:
            layers = Layers(own, past, training.autocast, for_norms)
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

        pulls, rates = torch.zeros_like(scales), torch.full_like(scales, -training.lr)
        if offset is not None:
            distances = _norms(offset)
            pulls = (self.mu / distances).where(distances != 0, 0)
        if training.clip_norm is not None:
            squares = squares / scales / scales
            if offset is not None:
                offsets = by_parameter(self.weights, offset)
                dots = torch.stack([g.dots(offsets[parameter]) for parameter, g in gradients.items()]).sum(0)
                squares += 2 * pulls * dots / scales + (pulls * distances) ** 2
            rates *= (training.clip_norm / (squares.clamp(min=0).sqrt() + 1e-6)).clamp(max=1)
        return Move(gradients, rates / scales, rates * pulls)


def _rows(like: Tensor, count: int) -> Tensor:
    """Room for `count` vectors like this one."""
    return hardware.empty(like, count, hardware.aligned(len(like)))[:, : len(like)]


def _norms(flat: Tensor, piece: int = 4096) -> Tensor:
    """Norms along the last axis, in pieces: one float32 sum over millions of squares would lose digits."""
    whole, norm = flat.shape[-1] // piece * piece, torch.linalg.vector_norm
    pieces = norm(flat[..., :whole].unflatten(-1, (whole // piece, piece)), dim=-1)
    return torch.hypot(norm(pieces.double(), dim=-1).to(flat.dtype), norm(flat[..., whole:], dim=-1))
