"""The tensors of a module that training moves. The set can grow, as when a layer is unfrozen."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cfl.errors import require
from cfl.runtime.weights import Weights


class TrackedWeights(Weights):
    """The named tensors as one flat vector of at least 32 bits, whether or not they are trainable now."""

    def __init__(self, module: nn.Module, names: Iterable[str]) -> None:
        parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers())
        known: dict[str, Tensor] = {**parameters, **buffers}
        self.tensors = {name: known[name] for name in names if name in known}
        self.parameters = {name: tensor for name, tensor in self.tensors.items() if name in parameters}
        self.buffers = {name: tensor for name, tensor in self.tensors.items() if name in buffers}
        self.sizes = [tensor.numel() for tensor in self.tensors.values()]

    def flat(self) -> Tensor:
        flat = super().flat()
        return flat.to(torch.promote_types(flat.dtype, torch.float32))


def trainable(module: nn.Module) -> dict[str, Tensor]:
    """The parameters that take a gradient, a tied one once."""
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def float_buffers(module: nn.Module) -> dict[str, Tensor]:
    """A copy of the buffers that could lie on a path: not counters, and not masks that hold infinities."""
    buffers = Weights(module).buffers
    return {name: buffer.detach().clone() for name, buffer in buffers.items() if buffer.isfinite().all()}


def check_trackable(module: nn.Module) -> None:
    require(
        not any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()),
        "The module has lazy layers that are not built yet. Run one batch through it before fit().",
    )
    require(trainable(module), "The module has no trainable parameter, so there is nothing to attribute.")
    require(
        not any(parameter.is_complex() for parameter in trainable(module).values()),
        "Attribution does not cover complex parameters. Store them as pairs of real numbers.",
    )
