"""Any other LightningModule as a task.

It either has `loss(batch)`, as a task does, or only the usual `training_step`, which returns the batch's mean.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfl.errors import require
from cfl.tasks.base import Batch, Task

TERMS = "cfl.terms"


def as_task(module: nn.Module) -> Task:
    return module if isinstance(module, Task) else PlainModule(module)


class PlainModule(Task):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        self.has_loss = _needed_arguments(module, "loss") == 1
        self.step_arguments = _needed_arguments(module, "training_step")
        require(
            self.has_loss or self.step_arguments,
            f"{type(module).__name__} needs a method loss(batch) or training_step(batch, batch_idx).",
        )

    def network(self) -> nn.Module:
        return self.module

    def setup_data(self, data: Any) -> None:
        if hasattr(self.module, "setup_data"):
            self.module.setup_data(data)

    def make_batch(self, data: Any, rows: np.ndarray, key: int | None) -> Batch:
        batch = data.batch(rows, key)
        if self.has_loss or not isinstance(batch, Mapping):
            return batch
        return {**batch, TERMS: torch.tensor(int(data.targets(rows, key).sum()))}

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.has_loss:
            return self.module.loss(batch)
        given = {name: tensor for name, tensor in batch.items() if name != TERMS}
        output = self.module.training_step(*(given, 0)[: self.step_arguments])
        mean = output["loss"] if isinstance(output, Mapping) else output
        require(
            isinstance(mean, Tensor) and mean.numel() == 1,
            f"{type(self.module).__name__}.training_step must return the mean loss.",
        )
        return mean * batch[TERMS], batch[TERMS]


def _needed_arguments(module: nn.Module, name: str) -> int:
    """How many arguments the class's own method needs; 0 if it has none of that name."""
    method = getattr(type(module), name, None)
    if not inspect.isfunction(method) or method.__module__.startswith("lightning."):
        return 0
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return max(1, sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters))
