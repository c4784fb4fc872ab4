"""Context managers for torch's global and per-module modes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from cfl.runtime.arithmetic import full_float32


def start_training(module: nn.Module) -> None:
    """Turn training mode on, but as a Trainer does, leave in eval mode a layer that was put there.

    A whole model in eval mode, as `from_pretrained` returns it, is no such layer unless it is frozen.
    """
    loaded = [part for part in module.modules() if part is module or hasattr(part, "from_pretrained")]
    whole = [m for m in loaded if not m.training and any(each.requires_grad for each in m.parameters())]
    held = {part for part in module.modules() if not part.training}.difference(*(m.modules() for m in whole))
    module.train()
    for part in held:
        part.training = False


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Turn dropout and TF32 off and freeze BatchNorm's statistics, then put every submodule's mode back."""
    modes = [(part, part.training) for part in module.modules()]
    cudnn = torch.backends.cudnn.enabled
    module.eval()
    try:
        if any(isinstance(part, nn.RNNBase) for part, _ in modes):
            torch.backends.cudnn.enabled = False  # cuDNN has no backward pass for an RNN in this mode
        with full_float32():
            yield
    finally:
        torch.backends.cudnn.enabled = cudnn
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


def random_state(device: torch.device) -> torch.Tensor:
    """Bytes that change with any draw from torch's own generators, on the CPU or on `device`."""
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_gpu])
