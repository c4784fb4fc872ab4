"""From a config to a task, built for its prepared data."""

from __future__ import annotations

import copy

import torch

from cfl.commands.keys import FitConfig
from cfl.data.base import FederatedData
from cfl.runtime import rng
from cfl.runtime.modes import seeded, start_training
from cfl.tasks.base import Task
from cfl.tasks.plain import as_task
from cfl.tasks.transformer import Transformer


def build_task(
    config: FitConfig,
    data: FederatedData,
    device: torch.device,
    dtype: torch.dtype,
    revision: str | None = None,
) -> Task:
    """This also prepares `data`, whose tokeniser is the model's. `revision` is the commit that a run began with."""
    with seeded(rng.key(config.warmup_seed, "initial weights"), device):
        task = as_task(copy.deepcopy(config.model.build()))  # never train a caller's object
        if revision and isinstance(task, Transformer):
            task.revision = revision
        data.prepare(task.network())
        task.setup_data(data)
    start_training(task.network())
    return task.place(device, dtype)
