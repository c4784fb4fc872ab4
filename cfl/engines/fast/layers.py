"""Layers for packed rows of several devices, which read each device's weights and record its gradients."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfl.engines.fast.gradients import Dense, Factored, Gradient, Rows, Tied
from cfl.engines.fast.segments import Segments, send


class Layers:
    """The state of one forward and backward pass.

    Args:
        private: Each device's own value of a parameter, as [device, ...]. The rest are the server's.
        autocast: The dtype of the layers' matrix products, if not the weights'.
        for_norms: Whether the gradients' norms will be taken.
    """

    def __init__(
        self, private: Mapping[Tensor, Tensor], autocast: torch.dtype | None, for_norms: bool
    ) -> None:
        self.private, self.autocast, self.for_norms = private, autocast, for_norms
        self.gradients: dict[Tensor, Gradient] = {}

    def value(self, parameter: Tensor) -> Tensor:
        return self.private[parameter] if parameter in self.private else parameter.detach()

    def low(self, x: Tensor) -> Tensor:
        return x if self.autocast is None else x.to(self.autocast)

    def look_up(self, table: nn.Embedding, ids: np.ndarray, segments: Segments) -> Tensor:
        weight, index = self.value(table.weight), send(ids, segments.device)
        return weight.index_select(0, index) if weight.dim() == 2 else weight[segments.owner, index]

    def record_look_up(self, table: nn.Embedding, ids: np.ndarray, segments: Segments, g: Tensor) -> None:
        if table.weight.requires_grad:
            rows, decoder = Rows(g, ids, segments, table.padding_idx), self.gradients.get(table.weight)
            self.gradients[table.weight] = (
                Tied(decoder, rows) if isinstance(decoder, Dense | Factored) else rows
            )

    def linear(self, layer: nn.Linear, x: Tensor, segments: Segments) -> Tensor:
        return _Linear.apply(x, self, layer, segments)

    def norm(self, layer: nn.LayerNorm, x: Tensor, segments: Segments) -> Tensor:
        x = nn.functional.layer_norm(x.to(layer.weight.dtype), layer.normalized_shape, eps=layer.eps)
        return _Affine.apply(x, self, layer, segments)

    def cross_entropy(
        self,
        layer: nn.Linear,
        x: Tensor,
        labels: Tensor,
        segments: Segments,
        scales: Tensor | None,
        out: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        """Each row's loss and, given each row's `scales`, the gradient of their scaled sum with respect to `x`.

        The [row, vocabulary] tensor is the largest of a step, so it lives in `out` and changes in place.
        """
        if self.autocast is None:
            logits = self.forward_product(layer, x, segments, out)
        else:
            logits = out.copy_(self.forward_product(layer, x, segments))
        labels, top = labels[:, None], logits.amax(1, keepdim=True)
        shortfall = top - logits.gather(1, labels)
        g = torch.add(top * -math.log2(math.e), logits, alpha=math.log2(math.e), out=logits).exp2_()
        sums = g.sum(1, keepdim=True)
        losses = (shortfall.double() + sums.double().log())[:, 0]
        if scales is None:
            return losses, None
        g.scatter_(1, labels, g.gather(1, labels) - sums)
        by_row = scales[:, None] / sums  # the logits' gradient is by_row · g
        self.record_linear(layer, g, x * by_row, segments, by_row[:, 0])
        if self.autocast is None:
            return losses, self.backward_product(layer, g, segments).mul_(by_row)
        return losses, self.backward_product(layer, g * by_row, segments).to(x.dtype)

    def forward_product(
        self, layer: nn.Linear, x: Tensor, segments: Segments, out: Tensor | None = None
    ) -> Tensor:
        x, weight, bias = self.low(x), self.low(self.value(layer.weight)), self.low(self.value(layer.bias))
        if weight.dim() == 2:
            return torch.addmm(_by_row(bias, segments), x, weight.T, out=out)
        return segments.product(x, weight.mT, bias.expand(len(segments), -1), out)

    def backward_product(self, layer: nn.Linear, g: Tensor, segments: Segments) -> Tensor:
        g, weight = self.low(g), self.low(self.value(layer.weight))
        return g @ weight if weight.dim() == 2 else segments.product(g, weight)

    def record_linear(
        self, layer: nn.Linear, g: Tensor, x: Tensor, segments: Segments, bias_inputs: Tensor | None = None
    ) -> None:
        """Weight gradients are in the weights' dtype, whatever that of the products."""
        g, x = g.to(layer.weight.dtype), x.to(layer.weight.dtype)
        if layer.weight.requires_grad:
            factored = Factored(g, x, segments)
            self.gradients[layer.weight] = factored.for_norms() if self.for_norms else factored
        if layer.bias.requires_grad:
            self.gradients[layer.bias] = Dense(segments.sum(g, bias_inputs))


def _by_row(vector: Tensor, segments: Segments) -> Tensor:
    return vector if vector.dim() == 1 else segments.spread(vector)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layers: Layers, layer: nn.Linear, segments: Segments) -> Tensor:
        ctx.save_for_backward(x)
        ctx.arguments = layers, layer, segments
        return layers.forward_product(layer, x, segments)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (layers, layer, segments) = ctx.saved_tensors, ctx.arguments
        layers.record_linear(layer, g, x.detach(), segments)
        return layers.backward_product(layer, g, segments), None, None, None


class _Affine(torch.autograd.Function):
    """A layer norm's gain and bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layers: Layers, layer: nn.LayerNorm, segments: Segments) -> Tensor:
        gain = _by_row(layers.value(layer.weight), segments)
        ctx.save_for_backward(x, gain)
        ctx.arguments = layers, layer, segments
        return torch.addcmul(_by_row(layers.value(layer.bias), segments), x, gain)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x, gain), (layers, layer, segments) = ctx.saved_tensors, ctx.arguments
        if layer.weight.requires_grad:
            layers.gradients[layer.weight] = Dense(segments.sum(g * x))
        if layer.bias.requires_grad:
            layers.gradients[layer.bias] = Dense(segments.sum(g))
        return g * gain, None, None, None
