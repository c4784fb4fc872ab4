"""How cfl asks any LightningModule for its loss.

A module either has `loss(batch)`, which returns each example's loss sum and count, or only the usual
`training_step`, which returns the batch's mean loss.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfl.data.base import FederatedData


def batch_loss(module: Any, data: FederatedData, rows: np.ndarray, key: int | None) -> tuple[Tensor, Tensor]:
    """Loss sums and counts for `rows`: one pair per example if the module can tell, else one in all."""
    parameter = next(module.parameters())
    batch = {
        name: tensor.to(parameter.device, parameter.dtype if tensor.is_floating_point() else None)
        for name, tensor in data.batch(rows, key).items()
    }
    if callable(getattr(type(module), "loss", None)):  # a criterion stored as `self.loss` does not count
        sums, counts = module.loss(batch)
        return sums.reshape(-1), torch.as_tensor(counts).reshape(-1)
    output = module.training_step(batch, 0)
    mean = output["loss"] if isinstance(output, Mapping) else output
    count = int(data.targets(rows, key).sum())
    return (mean * count).reshape(1), torch.tensor([count])


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Turn dropout off and freeze BatchNorm's statistics, then put every submodule's mode back."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


@contextmanager
def seeded(key: int, device: torch.device) -> Iterator[None]:
    """Seed torch's own generators for dropout or initialisation, then put their state back."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(key)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(key)
        yield
