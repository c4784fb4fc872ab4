"""The tensors of a module that training moves. The set can grow, as when a layer is unfrozen."""

from __future__ import annotations

from collections.abc import Container, Iterable

import torch
from torch import Tensor, nn

from cfl.errors import require
from cfl.runtime.weights import Weights

MAX_FROZEN_COPIED = 1 << 24
"""Up to this many frozen parameters are copied, so that they can be followed if something moves them."""


class TrackedWeights(Weights):
    """The named tensors as one flat vector of at least 32 bits, whether or not they are trainable now."""

    def __init__(self, module: nn.Module, names: Iterable[str]) -> None:
        parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers())
        known: dict[str, Tensor] = {**parameters, **buffers, **as_used(module)}
        self.tensors = {name: known[name] for name in names if name in known}
        self.parameters = {name: tensor for name, tensor in self.tensors.items() if name not in buffers}
        self.buffers = {name: tensor for name, tensor in self.tensors.items() if name in buffers}
        self.sizes = [tensor.numel() for tensor in self.tensors.values()]

    def flat(self) -> Tensor:
        flat = super().flat()
        return flat.to(torch.promote_types(flat.dtype, torch.float32))


def is_pruned(name: str, parameters: Container[str], buffers: Container[str]) -> bool:
    """Whether `torch.nn.utils.prune` has replaced this parameter by an original and a mask."""
    return f"{name}_orig" in parameters and f"{name}_mask" in buffers


def as_used(module: nn.Module) -> dict[str, Tensor]:
    """The parameters, a tied one once. A pruned one has its mask applied, and keeps the name that it had."""
    parameters, buffers, found = (
        dict(module.named_parameters()),
        dict(module.named_buffers()),
        dict[str, Tensor](),
    )
    for name, parameter in parameters.items():
        if is_pruned(own := name.removesuffix("_orig"), parameters, buffers):
            found[own] = (parameter.detach() * buffers[f"{own}_mask"]).requires_grad_(parameter.requires_grad)
        else:
            found[name] = parameter
    return found


def trainable(module: nn.Module) -> dict[str, Tensor]:
    """The parameters that take a gradient."""
    return {name: parameter for name, parameter in as_used(module).items() if parameter.requires_grad}


def frozen(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: each
        for name, each in as_used(module).items()
        if not each.requires_grad and each.is_floating_point()
    }


def resting(module: nn.Module) -> dict[str, Tensor]:
    """A copy of what no optimiser moves but could lie on a path: not counters, and not masks."""
    parameters, buffers, still = dict(module.named_parameters()), Weights(module).buffers, frozen(module)
    tensors = {
        n: b for n, b in buffers.items() if not is_pruned(n.removesuffix("_mask"), parameters, buffers)
    }
    tensors |= still if sum(map(torch.numel, still.values())) <= MAX_FROZEN_COPIED else {}
    return {name: tensor.detach().clone() for name, tensor in tensors.items() if tensor.isfinite().all()}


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
