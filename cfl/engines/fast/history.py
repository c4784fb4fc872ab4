"""A device's vocabulary matrix as the server's plus its past steps, so that a short device needs no copy."""

from __future__ import annotations

import torch
from torch import Tensor

from cfl.engines.fast.gradients import Factored, Gradient, Tied
from cfl.engines.fast.segments import Segments


class PastStep:
    """What one step added to the tied matrix of the group's first devices: Δ = GᵀX, plus `rows` at `ids`.

    Each tensor is [device, longest, ...]. The padding of `x` and `rows` is zero.
    """

    def __init__(self, gradient: Gradient, rates: Tensor) -> None:
        assert isinstance(gradient, Tied) and isinstance(gradient.decoder, Factored)
        decoder, lookups = gradient.decoder, gradient.lookups
        self.g = decoder.segments.pad(decoder.g)
        self.x = decoder.segments.pad(decoder.x, zeros=True).mul_(rates[:, None, None])
        self.ids = lookups.segments.pad(lookups.where[1][:, None])[:, :, 0]
        self.rows = lookups.segments.pad(lookups.rows, zeros=True).mul_(rates[:, None, None])

    def look_up(self, ids: Tensor, segments: Segments) -> Tensor:
        """Δ[ids]."""
        devices = slice(len(segments))
        matches = (segments.spread(self.ids) == ids[:, None]).to(self.rows.dtype)
        decoded = segments.product(self.g[segments.owner, :, ids], self.x[devices])
        return segments.add_product(decoded, matches, self.rows[devices])

    def add_forward(self, logits: Tensor, x: Tensor, segments: Segments) -> None:
        """logits += x Δᵀ."""
        devices = slice(len(segments))
        segments.add_product(logits, segments.product(x, self.x[devices].mT), self.g[devices])
        # A device's ids are distinct but for padding, which adds zeros, so the order of the sum is fixed.
        logits.scatter_add_(1, segments.spread(self.ids), segments.product(x, self.rows[devices].mT))

    def backward(self, g: Tensor, segments: Segments) -> Tensor:
        """g Δ."""
        devices = slice(len(segments))
        decoded = segments.product(segments.product(g, self.g[devices].mT), self.x[devices])
        return segments.add_product(
            decoded, torch.gather(g, 1, segments.spread(self.ids)), self.rows[devices]
        )
