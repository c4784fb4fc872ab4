"""A probe: a fixed sample of old data, whose loss and gradient are read without touching the module."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cfl.errors import require
from cfl.metrics.fgt import paired_error
from cfl.runtime.modes import evaluating, seeded
from cfl.runtime.weights import Weights

_WEIGHTED_LOSSES = (F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits, F.multi_margin_loss)


def loss_and_gradient(
    module: nn.Module, weights: Weights, flat: Tensor, terms: Callable[[], Iterable[Tensor]]
) -> tuple[float, Tensor]:
    """The sum of the scalars that `terms()` yields with `flat` as the module's weights, and its gradient.

    Each term is differentiated before the next is computed, so memory is that of one batch. BatchNorm's
    statistics get a gradient like any parameter. The module's tensors, `.grad`, modes and torch's random
    state are left as they were. No terms give a loss of 0 and a gradient of zeros.
    """
    leaves = {f"module.{name}": view.requires_grad_() for name, view in weights.views(flat.detach()).items()}

    def run() -> tuple[float, Tensor]:
        loss, total = 0.0, None
        for term in terms():
            loss += term.item()
            if term.requires_grad:
                parts = torch.autograd.grad(term, list(leaves.values()), materialize_grads=True)
                gradient = torch.cat([part.reshape(-1) for part in parts])
                total = gradient if total is None else total.add_(gradient)
        return loss, torch.zeros_like(flat) if total is None else total

    statistics = _DifferentiableStatistics() if weights.buffers else nullcontext()
    with observing(module, flat.device), torch.enable_grad(), statistics:
        pairs = zip(leaves.items(), weights.tensors.values(), strict=True)
        tensors = {name: leaf.to(tensor.dtype) for (name, leaf), tensor in pairs}
        return torch.func.functional_call(_Holder(module), tensors, (run,))


@contextmanager
def observing(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Dropout and autocast off, and the same random numbers every time, none of them training's."""
    with evaluating(module), seeded(0, device), torch.autocast(device.type, enabled=False):
        yield


def standard_error(
    before: ArrayLike, after: ArrayLike, counts: ArrayLike | None = None, population: int | None = None
) -> float:
    """The standard error of a probe's change in loss, from its examples' loss sums at both ends.

    `counts` holds each example's number of loss terms (1 by default); the change is then a ratio of two
    sums, and its error is that of a ratio estimator. With `population`, the size of the test set that the
    probe was drawn from, it is the error against that set's change. NaN for fewer than two examples.
    """
    first, last = np.asarray(before, np.float64), np.asarray(after, np.float64)
    terms = np.ones(len(first)) if counts is None else np.asarray(counts, np.float64)
    require(terms.sum() > 0, "The probe is empty. Give it at least one example with a target.")
    unsampled = 1.0 if population is None else max(0.0, 1 - len(first) / population)
    return float(math.sqrt(unsampled) * paired_error(first, last, terms))


class _Holder(nn.Module):
    """Lets `functional_call` run any function of a module, and not only its `forward`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class _DifferentiableStatistics(TorchFunctionMode):
    """Spells out normalisation by running statistics, for which torch's own kernels give no gradient."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.batch_norm, F.instance_norm):
            given = dict(zip(("input", "running_mean", "running_var"), args, strict=False)) | kwargs
            if not given.get("training") and not given.get("use_input_stats"):
                shape = (-1, *[1] * (given["input"].dim() - 2))
                scale = (given["running_var"] + given["eps"]).rsqrt()
                scale = scale if given["weight"] is None else scale * given["weight"]
                output = (given["input"] - given["running_mean"].view(shape)) * scale.view(shape)
                return output if given["bias"] is None else output + given["bias"].view(shape)
        if func in _WEIGHTED_LOSSES:  # a criterion's class weights are a buffer too, with no gradient
            kwargs = {
                k: v.detach() if k.endswith("weight") and v is not None else v for k, v in kwargs.items()
            }
        return func(*args, **kwargs)
