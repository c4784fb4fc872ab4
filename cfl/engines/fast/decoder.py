"""The decoder and its cross-entropy. The [masked, vocabulary] tensor is a step's largest, so there is one."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from cfl.engines.fast.layers import Layers
from cfl.engines.fast.segments import Segments
from cfl.runtime import hardware

LOG2_E = math.log2(math.e)


class CrossEntropy:
    """`losses` has each row's loss in float64. The logits turn into their own gradient, in place."""

    def __init__(
        self, layers: Layers, decoder: nn.Linear, x: Tensor, labels: Tensor, segments: Segments
    ) -> None:
        self.layers, self.decoder, self.segments = layers, decoder, segments
        self.x, self.labels = x, labels[:, None]
        pieces = len(decoder.weight)
        # The columns that align the rows get a bias of −∞, and so a probability of 0.
        bias = nn.functional.pad(
            layers.value(decoder.bias), (0, hardware.aligned(pieces) - pieces), value=-math.inf
        )
        self.wide = segments.spread(bias.expand(len(segments), -1))
        self.narrow = layers.add_product(self.wide[:, :pieces], decoder.weight, x, segments)

        top = self.wide.amax(1, keepdim=True)
        shortfall = top - self.wide.gather(1, self.labels)
        # exp(logit − top), in base 2, which is quicker on a CPU.
        torch.add(top * -LOG2_E, self.wide, alpha=LOG2_E, out=self.wide).exp2_()
        self.sums = self.wide.sum(1, keepdim=True)
        self.losses = (shortfall.double() + self.sums.double().log())[:, 0]

    def backward(self, scales: Tensor) -> Tensor:
        """Record the decoder's gradients of Σ scale · loss over the rows, and return that of its input."""
        layers, decoder, segments, g = self.layers, self.decoder, self.segments, self.narrow
        self.wide.scatter_(1, self.labels, self.wide.gather(1, self.labels) - self.sums)
        by_row = scales[:, None] / self.sums  # the logits' gradient is by_row · g
        layers.record_matrix(decoder.weight, g, self.x * by_row, segments)
        layers.record_vector(decoder.bias, segments.sum(self.wide, by_row[:, 0])[:, : g.shape[1]])
        if layers.autocast is None:
            return layers.backward_product(decoder.weight, g, segments).mul_(by_row)
        # The loss scale must be in before the cast.
        return layers.backward_product(decoder.weight, g * by_row, segments).to(g.dtype)
