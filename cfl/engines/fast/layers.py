"""Layer types for packed rows of several devices. Each reads a device's weights and records its gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfl.engines.fast import products
from cfl.engines.fast.gradients import Dense, Factored, Gradient, LookUps, Scaled, Tied, total_of
from cfl.engines.fast.segments import Segments, send, wide
from cfl.runtime import hardware


@dataclass
class Layers:
    """The state of one forward and backward pass.

    Args:
        trained: The parameters whose gradients are recorded.
        server: Values that stand in for parameters on every device: a teacher's, or narrow copies.
        copies: Each device's own value of a parameter, as [device, ...].
        past: The steps that the devices have added to the server's value of a parameter.
        autocast: The dtype of the matrix products, if not the weights'.
        for_norms: Whether the gradients' norms will be taken.
    """

    trained: Collection[Tensor] = ()
    server: Mapping[Tensor, Tensor] = field(default_factory=dict)
    copies: Mapping[Tensor, Tensor] = field(default_factory=dict)
    past: Mapping[Tensor, Sequence[Scaled]] = field(default_factory=dict)
    autocast: torch.dtype | None = None
    for_norms: bool = False

    def __post_init__(self) -> None:
        self.uses: dict[Tensor, list[Gradient]] = defaultdict(list)
        self.root = torch.zeros((), requires_grad=True)
        """Stands in for the trained parameters in autograd's graph."""

    def gradients(self) -> dict[Tensor, Gradient]:
        """Hand over what the backward pass recorded, the deepest parameter last."""
        found: dict[Tensor, Gradient] = {}
        for parameter in list(self.uses):
            first, *others = uses = self.uses.pop(parameter)
            if len(others) == 1 and isinstance(first, Dense | Factored) and isinstance(others[0], LookUps):
                found[parameter] = Tied(first, others[0])
            else:
                found[parameter] = (
                    total_of([(use, _ones(use, parameter)) for use in uses]) if others else first
                )
        return found

    def write_out(self) -> None:
        """Free the factors recorded so far, by summing each parameter's into one dense gradient."""
        for parameter, (first, *others) in self.uses.items():
            total = first.written_out() if isinstance(first, Factored) else first
            assert isinstance(total, Dense)
            for use in others:
                use.add_to_each(total.values, _ones(use, parameter))
            self.uses[parameter] = [total]

    def value(self, parameter: Tensor) -> Tensor:
        return (
            self.copies[parameter]
            if parameter in self.copies
            else self.server.get(parameter, parameter).detach()
        )

    def root_for(self, *parameters: Tensor | None) -> Tensor | None:
        return self.root if any(each in self.trained for each in parameters if each is not None) else None

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments, transposed: bool
    ) -> Tensor:
        """x W + bias, or with W `transposed`, as in nn.Linear."""
        x = x.to(self.autocast or torch.promote_types(x.dtype, weight.dtype))
        return _Linear.apply(x, self.root_for(weight, bias), self, (weight, bias), segments, transposed)

    def affine(self, x: Tensor, gain: Tensor, bias: Tensor | None, segments: Segments) -> Tensor:
        """A layer norm's gain and bias."""
        return _Affine.apply(x, self.root_for(gain, bias), self, (gain, bias), segments)

    def look_up(self, table: Tensor, ids: np.ndarray, segments: Segments, padding_id: int | None) -> Tensor:
        return _LookUp.apply(self.root, self, (table,), ids, segments, padding_id)

    def by_device(self, vector: Tensor, devices: int) -> Tensor:
        """Any other use of a trained vector starts from each device's value of it, as [device, width]."""
        return _ByDevice.apply(self.root, self, (vector,), devices)

    def multiply(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments, transposed: bool
    ) -> Tensor:
        matrix = self.value(weight).to(x.dtype)
        matrix = matrix.mT if transposed else matrix
        width = matrix.shape[-1]
        bias = None if bias is None else self.value(bias).to(x.dtype)
        shared = matrix.dim() == 2 and (bias is None or bias.dim() == 1)
        if shared and (width < hardware.ALIGNED_FROM or width == hardware.aligned(width)):
            result = products.product(x, matrix, bias)
        else:
            result = hardware.aligned_rows(x, len(x), width)
            if bias is not None:
                segments.spread_into(result, bias)
            if matrix.dim() == 2:
                products.add_product(result, x, matrix, beta=int(bias is not None))
            else:
                segments.add_product(result, x, matrix, beta=int(bias is not None))
        for step, rates in self.past.get(weight, ()):
            step.add_product(result, x, segments, rates, transposed)
        return result

    def record(self, parameter: Tensor | None, rows: Tensor, segments: Segments) -> None:
        """A vector's gradient, from each row's."""
        if parameter is not None and parameter in self.trained:
            self.uses[parameter].append(Dense(segments.sum(rows).to(parameter.dtype)))


def _ones(gradient: Any, like: Tensor) -> Tensor:
    return like.new_ones(len(gradient.values if isinstance(gradient, Dense) else gradient.segments))


class Spread(torch.autograd.Function):
    """[device, width] to [row, width]. Unlike a gather's, its gradient adds in a fixed order."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, segments: Segments) -> Tensor:
        ctx.segments = segments
        return segments.spread(values)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.segments.sum(g), None


# Parameters go to these functions in a tuple, which keeps them out of autograd's graph.


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        root: Tensor | None,
        layers: Layers,
        tensors: Any,
        segments: Segments,
        transposed: bool,
    ) -> Tensor:
        weight, bias = tensors
        ctx.save_for_backward(x if weight in layers.trained else None)
        ctx.arguments = layers, weight, bias, segments, transposed
        return layers.multiply(x, weight, bias, segments, transposed)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (layers, weight, bias, segments, transposed) = ctx.saved_tensors, ctx.arguments
        if x is not None:
            # Scaled by a rate, float16 factors would underflow.
            factors = [
                each.detach().to(weight.dtype if g.dtype == torch.float16 else g.dtype) for each in (g, x)
            ]
            factored = Factored(factors[not transposed], factors[transposed], segments)
            choose = layers.for_norms and weight not in layers.past
            layers.uses[weight].append(factored.for_norms() if choose else factored)
        layers.record(bias, g, segments)
        back = layers.multiply(g, weight, None, segments, not transposed) if ctx.needs_input_grad[0] else None
        return back, None, None, None, None, None


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, root: Tensor | None, layers: Layers, tensors: Any, segments: Segments
    ) -> Tensor:
        values = [layers.value(each) for each in tensors if each is not None]
        gain, *bias = (each if each.dim() == 1 else segments.spread(each) for each in values)
        ctx.save_for_backward(x, gain)
        ctx.arguments = layers, tensors, segments
        return torch.addcmul(bias[0], x, gain) if bias else x * gain

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x, gain), (layers, tensors, segments) = ctx.saved_tensors, ctx.arguments
        layers.record(tensors[0], g * x, segments)
        layers.record(tensors[1], g, segments)
        return g * gain, None, None, None, None


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        root: Tensor,
        layers: Layers,
        tensors: Any,
        ids: np.ndarray,
        segments: Segments,
        padding_id: Any,
    ) -> Tensor:
        (table,), index = tensors, send(ids, segments.device)
        ctx.arguments = layers, table, ids, segments, padding_id
        values = layers.copies.get(table, table)
        rows = values.index_select(0, index) if values.dim() == 2 else values[segments.owner, index]
        for step, rates in layers.past.get(table, ()):
            rows.addcmul_(step.rows_at(segments, ids), segments.spread(rates)[:, None])
        return rows

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[None, ...]:
        layers, table, ids, segments, padding_id = ctx.arguments
        layers.uses[table].append(LookUps(g.to(wide(g.dtype)), ids, segments.owners, padding_id))
        return (None,) * 6


class _ByDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, root: Tensor, layers: Layers, tensors: Any, devices: int) -> Tensor:
        ctx.arguments = layers, tensors[0]
        return layers.value(tensors[0]).expand(devices, -1).clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[None, ...]:
        layers, vector = ctx.arguments
        layers.uses[vector].append(Dense(g.clone()))
        return (None,) * 4
