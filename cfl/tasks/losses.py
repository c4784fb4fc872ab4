"""How cfl asks any LightningModule for its loss.

A module either has `loss(batch)`, which returns each example's loss sum and count, or only the usual
`training_step`, which returns the batch's mean loss.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfl.data.base import FederatedData
from cfl.errors import CflError, require


def batch_loss(module: Any, data: FederatedData, rows: np.ndarray, key: int | None) -> tuple[Tensor, Tensor]:
    """Loss sums and counts for `rows`: one pair per example if the module can tell, else one in all."""
    parameter = next(module.parameters())
    batch, name = data.batch(rows, key), type(module).__name__
    require(isinstance(batch, Mapping), f"{type(data).__name__}.batch must return a dict of tensors.")
    batch = {
        field: tensor.to(parameter.device, parameter.dtype if tensor.is_floating_point() else None)
        for field, tensor in batch.items()
    }
    cls: Any = type(module)
    loss_arguments, step_arguments = _arguments(cls)
    if loss_arguments == 1:
        with _explaining_batch_norm(name):
            return _checked(module.loss(batch), len(rows), name)
    require(step_arguments, f"{name} needs a method loss(batch) or training_step(batch, batch_idx).")
    with _explaining_batch_norm(name):
        output = module.training_step(*(batch, 0)[:step_arguments])
    mean = output["loss"] if isinstance(output, Mapping) else output
    require(
        isinstance(mean, Tensor) and mean.numel() == 1, f"{name}.training_step must return the mean loss."
    )
    count = int(data.targets(rows, key).sum())
    return (mean * count).reshape(1), torch.tensor([count])


@contextmanager
def _explaining_batch_norm(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not str(error).startswith("Expected more than 1 value per channel"):
            raise
        raise CflError(
            f"{name}'s BatchNorm cannot train on a batch of one example, and a device's last batch may be "
            "one. Use LayerNorm or GroupNorm in its place."
        ) from error


@cache
def _arguments(cls: type) -> tuple[int, int]:
    """How many arguments the class's own `loss` and `training_step` need; 0 for one that it lacks."""

    def needed(name: str) -> int:
        method = getattr(cls, name, None)
        if not inspect.isfunction(method) or method.__module__.startswith("lightning."):
            return 0
        parameters = list(inspect.signature(method).parameters.values())[1:]
        return max(1, sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters))

    return needed("loss"), needed("training_step")


def _checked(result: Any, examples: int, name: str) -> tuple[Tensor, Tensor]:
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Tensor):
        sums, counts = result[0].reshape(-1), torch.as_tensor(result[1]).reshape(-1)
        whole = not counts.is_floating_point() or torch.equal(counts, counts.round())
        if whole and len(sums) == len(counts) and len(sums) in (1, examples):
            return sums, counts.long()
    raise CflError(
        f"{name}.loss must return two tensors with one entry for each example: its loss sum, and the whole "
        "number of terms in that sum. For one term each, return `losses, torch.ones_like(losses)`."
    )
