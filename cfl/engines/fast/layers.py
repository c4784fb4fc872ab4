"""Layers for packed rows of several devices, which read each device's weights and record its gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfl.engines.fast.gradients import Dense, Factored, Gradient, Rows, Tied
from cfl.engines.fast.history import PastStep, PastTiedStep
from cfl.engines.fast.segments import Segments, send


@dataclass
class Layers:
    """The state of one forward and backward pass.

    Args:
        copied: Each device's own value of a parameter, as [device, ...]. The rest are the server's.
        past: The steps that the devices have added to the server's value of a parameter.
        autocast: The dtype of the layers' matrix products, if not the weights'.
        for_norms: Whether the gradients' norms will be taken.
    """

    copied: Mapping[Tensor, Tensor] = field(default_factory=dict)
    past: Mapping[Tensor, Sequence[PastStep]] = field(default_factory=dict)
    autocast: torch.dtype | None = None
    for_norms: bool = False

    def __post_init__(self) -> None:
        self.gradients: dict[Tensor, Gradient] = {}

    def value(self, parameter: Tensor) -> Tensor:
        return self.copied[parameter] if parameter in self.copied else parameter.detach()

    def low(self, x: Tensor) -> Tensor:
        return x if self.autocast is None else x.to(self.autocast)

    def look_up(self, table: nn.Embedding, ids: np.ndarray, segments: Segments) -> Tensor:
        weight, index = self.value(table.weight), send(ids, segments.device)
        rows = weight.index_select(0, index) if weight.dim() == 2 else weight[segments.owner, index]
        for step in self.past.get(table.weight, ()):
            assert isinstance(step, PastTiedStep)
            step.add_look_up(rows, ids, segments)
        return rows

    def record_look_up(self, table: nn.Embedding, ids: np.ndarray, segments: Segments, g: Tensor) -> None:
        if table.weight.requires_grad:
            rows, decoder = Rows(g, ids, segments, table.padding_idx), self.gradients.get(table.weight)
            tied = Tied(decoder, rows) if isinstance(decoder, Dense | Factored) else None
            self.gradients[table.weight] = tied or rows

    def linear(self, layer: nn.Linear, x: Tensor, segments: Segments) -> Tensor:
        return _Linear.apply(x, self, layer, segments)

    def norm(self, layer: nn.LayerNorm, x: Tensor, segments: Segments) -> Tensor:
        x = nn.functional.layer_norm(x.to(layer.weight.dtype), layer.normalized_shape, eps=layer.eps)
        return _Affine.apply(x, self, layer, segments)

    def add_product(self, target: Tensor, weight: Tensor, x: Tensor, segments: Segments) -> Tensor:
        """target += x Wᵀ, with each device's W."""
        matrix = self.low(self.value(weight))
        if matrix.dim() == 3:
            segments.add_product(target, self.low(x), matrix.mT)
        elif target.dtype == matrix.dtype:
            target.addmm_(self.low(x), matrix.T)
        else:
            target += self.low(x) @ matrix.T
        for step in self.past.get(weight, ()):
            step.add_forward(target, x, segments)
        return target

    def backward_product(self, weight: Tensor, g: Tensor, segments: Segments) -> Tensor:
        """g W, with each device's W."""
        matrix = self.low(self.value(weight))
        back = self.low(g) @ matrix if matrix.dim() == 2 else segments.product(self.low(g), matrix)
        for step in self.past.get(weight, ()):
            step.add_backward(back, g, segments)
        return back

    def record_matrix(self, weight: Tensor, g: Tensor, x: Tensor, segments: Segments) -> None:
        if weight.requires_grad:
            factored = Factored(g, x, segments)
            choose = self.for_norms and weight not in self.past
            self.gradients[weight] = factored.for_norms() if choose else factored

    def record_vector(self, vector: Tensor, sums: Tensor) -> None:
        if vector.requires_grad:
            self.gradients[vector] = Dense(sums)


def _by_row(vector: Tensor, segments: Segments) -> Tensor:
    return vector if vector.dim() == 1 else segments.spread(vector)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layers: Layers, layer: nn.Linear, segments: Segments) -> Tensor:
        ctx.save_for_backward(x)
        ctx.arguments = layers, layer, segments
        bias = layers.low(layers.value(layer.bias)).expand(len(segments), -1)
        return layers.add_product(segments.spread(bias), layer.weight, x, segments)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (layers, layer, segments) = ctx.saved_tensors, ctx.arguments
        wide = g.to(layer.weight.dtype)  # weight gradients keep the weights' dtype under mixed precision
        layers.record_matrix(layer.weight, wide, x.detach().to(wide.dtype), segments)
        layers.record_vector(layer.bias, segments.sum(wide))
        return layers.backward_product(layer.weight, g, segments), None, None, None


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
        layers.record_vector(layer.weight, segments.sum(g * x))
        layers.record_vector(layer.bias, segments.sum(g))
        return g * gain, None, None, None
