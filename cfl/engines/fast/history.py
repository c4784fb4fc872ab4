"""A device's matrix as the server's plus its past steps, so that a device with few steps needs no copy."""

from __future__ import annotations

import torch
from torch import Tensor

from cfl.engines.fast.gradients import Factored, Gradient, Tied
from cfl.engines.fast.segments import Segments


class PastStep:
    """What one step added to a matrix of each of the group's first devices: Δ = GᵀX.

    Tensors are [device, longest, ...]. The padding of `x` is zero.
    """

    def __init__(self, gradient: Factored, rates: Tensor) -> None:
        self.g = gradient.segments.pad(gradient.g)
        self.x = gradient.segments.pad(gradient.x, zeros=True).mul_(rates[:, None, None])

    def add_forward(self, target: Tensor, x: Tensor, segments: Segments) -> None:
        """target += x Δᵀ."""
        segments.add_product(target, segments.product(x.to(self.x.dtype), self.x.mT), self.g)

    def add_backward(self, target: Tensor, g: Tensor, segments: Segments) -> None:
        """target += g Δ."""
        segments.add_product(target, segments.product(g.to(self.g.dtype), self.g.mT), self.x)


class PastTiedStep(PastStep):
    """The same for the word embeddings and decoder: Δ = GᵀX, plus `rows` at `ids`, padded with zero rows."""

    def __init__(self, gradient: Tied, rates: Tensor) -> None:
        assert isinstance(gradient.decoder, Factored)
        super().__init__(gradient.decoder, rates)
        lookups = gradient.lookups
        self.ids = lookups.segments.pad(lookups.where[1][:, None])[:, :, 0]
        self.rows = lookups.segments.pad(lookups.rows, zeros=True).mul_(rates[:, None, None])

    def add_look_up(self, target: Tensor, ids: Tensor, segments: Segments) -> None:
        """target += Δ[ids]."""
        segments.add_product(target, self.g[segments.owner, :, ids], self.x)
        segments.add_product(target, (segments.spread(self.ids) == ids[:, None]).to(target.dtype), self.rows)

    def add_forward(self, target: Tensor, x: Tensor, segments: Segments) -> None:
        super().add_forward(target, x, segments)
        # A device's ids are distinct but for padding, which adds zeros, so the order of the sum is fixed.
        target.scatter_add_(1, segments.spread(self.ids), segments.product(x, self.rows.mT))

    def add_backward(self, target: Tensor, g: Tensor, segments: Segments) -> None:
        super().add_backward(target, g, segments)
        segments.add_product(target, torch.gather(g, 1, segments.spread(self.ids)), self.rows)


def past_step(gradient: Gradient, rates: Tensor) -> PastStep:
    if isinstance(gradient, Tied):
        return PastTiedStep(gradient, rates)
    assert isinstance(gradient, Factored)
    return PastStep(gradient, rates)
