"""Local SGD for a group of devices in lock step: step k of all of them is one packed batch."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cfl.data.tokens import TokenTable
from cfl.engines.base import LocalTraining
from cfl.engines.fast.batch import Batch
from cfl.engines.fast.gradients import Dense, Gradient
from cfl.engines.fast.history import PastStep, past_step
from cfl.engines.fast.layers import Layers
from cfl.engines.fast.network import Network
from cfl.engines.jobs import DeviceJob, LocalStep
from cfl.runtime import hardware


def by_parameter(parameters: Collection[Tensor], flat: Tensor) -> dict[Tensor, Tensor]:
    """Views of [..., weight] by parameter, as [..., *shape]."""
    parts = flat.split([parameter.numel() for parameter in parameters], -1) if parameters else []
    return {each: part.unflatten(-1, each.shape) for each, part in zip(parameters, parts, strict=True)}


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
    parameters: list[Tensor]
    training: LocalTraining
    anchor: Tensor | None
    mu: float

    def __post_init__(self) -> None:
        self.like = self.network.model.words.weight.detach()

    @cached_property
    def server_offset(self) -> Tensor:
        assert self.anchor is not None
        return self._copies(self.parameters, 1)[0].sub_(self.anchor)

    def add(self, jobs: Sequence[DeviceJob], copied: list[Tensor], total: Tensor) -> Tally:
        """Add Σ weight · delta to `total`. The devices hold copies of the `copied` parameters only."""
        tally, totals = self._tally(jobs), by_parameter(self.parameters, total)
        shares, copies = total.new_tensor([job.weight for job in jobs]), self._copies(copied, len(jobs))
        past: dict[Tensor, list[PastStep]] = {}
        if len(jobs[0].steps) > 1:
            past = {parameter: [] for parameter in set(self.parameters) - set(copied)}
        for k in range(len(jobs[0].steps)):
            move = self._step_privately(jobs, k, copied, copies, past, tally)
            weighted = shares[: len(move.rates)] * move.rates
            while move.gradients:  # each factor is freed as soon as it has been used
                parameter, gradient = move.gradients.popitem()
                gradient.add_to_sum(totals[parameter], weighted)
                if k + 1 < len(jobs[0].steps):
                    past[parameter].append(past_step(gradient, move.rates))
                del gradient
            if self.mu and not copied:
                total.addcmul_(self.server_offset, shares @ move.pulls)
        for parameter, copy in by_parameter(copied, copies).items():
            Dense(copy.sub_(parameter)).add_to_sum(totals[parameter], shares)
        return tally

    def deltas(self, jobs: Sequence[DeviceJob]) -> tuple[Tensor, Tally]:
        """Each device's delta, unweighted, as [device, weight]."""
        tally, copies = self._tally(jobs), self._copies(self.parameters, len(jobs))
        for k in range(len(jobs[0].steps)):
            self._step_privately(jobs, k, self.parameters, copies, {}, tally)
        for parameter, copy in by_parameter(self.parameters, copies).items():
            copy -= parameter
        return copies, tally

    def _tally(self, jobs: Sequence[DeviceJob]) -> Tally:
        return Tally(len(jobs), self.like, self.training.loss_scale)

    def _copies(self, parameters: list[Tensor], devices: int) -> Tensor:
        """The server's values of `parameters`, as [device, weight]."""
        copies = _rows(self.like, devices, sum(parameter.numel() for parameter in parameters))
        for parameter, copy in by_parameter(parameters, copies).items():
            copy.copy_(parameter)
        return copies

    def _step_privately(
        self,
        jobs: Sequence[DeviceJob],
        k: int,
        copied: list[Tensor],
        copies: Tensor,
        past: Mapping[Tensor, list[PastStep]],
        tally: Tally,
    ) -> Move:
        """Take step k on the `copies`. Return the rest of the move: the gradients of the shared parameters."""
        steps = [job.steps[k] for job in jobs if k < len(job.steps)]
        copies = copies[: len(steps)]
        own, offset = by_parameter(copied, copies), self._offset(copies if k else None)
        move = self._move(steps, own if k else {}, past, offset, tally)
        for parameter, copy in own.items():
            if parameter in move.gradients:
                move.gradients.pop(parameter).add_to_each(copy, move.rates)
        if offset is not None and copied:
            copies.addcmul_(offset, move.pulls[:, None])
        return move

    def _offset(self, copied: Tensor | None) -> Tensor | None:
        """w − anchor for devices with `copied` weights, or for the server. None without a regulariser."""
        if self.anchor is None or not self.mu:
            return None
        if copied is None:
            return self.server_offset
        return torch.sub(copied, self.anchor, out=_rows(copied, *copied.shape))

    def _move(
        self,
        steps: list[LocalStep],
        own: dict[Tensor, Tensor],
        past: Mapping[Tensor, list[PastStep]],
        offset: Tensor | None,
        tally: Tally,
    ) -> Move:
        """Work out one step of the group's first devices, and count it in `tally`."""
        training, devices = self.training, slice(len(steps))
        batch = Batch(
            self.table,
            self.network.model,
            [s.rows for s in steps],
            [s.key for s in steps],
            steps[0].draws_by_number,
        )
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
                offsets = by_parameter(self.parameters, offset)
                dots = torch.stack([g.dots(offsets[parameter]) for parameter, g in gradients.items()]).sum(0)
                squares += 2 * pulls * dots / scales + (pulls * distances) ** 2
            rates *= (training.clip_norm / (squares.clamp(min=0).sqrt() + 1e-6)).clamp(max=1)
        return Move(gradients, rates / scales, rates * pulls)


def _rows(like: Tensor, count: int, width: int) -> Tensor:
    return like.new_empty(count, hardware.aligned(width))[:, :width]


def _norms(flat: Tensor, piece: int = 4096) -> Tensor:
    """Norms along the last axis, in pieces: one float32 sum over millions of squares would lose digits."""
    whole, norm = flat.shape[-1] // piece * piece, torch.linalg.vector_norm
    pieces = norm(flat[..., :whole].unflatten(-1, (whole // piece, piece)), dim=-1)
    return torch.hypot(norm(pieces.double(), dim=-1).to(flat.dtype), norm(flat[..., whole:], dim=-1))
