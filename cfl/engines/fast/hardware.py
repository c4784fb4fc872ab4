"""All that the engine does differently on a CPU and on an accelerator: two numbers, and where memory is from.

None of it depends on timing or on free memory, so a run repeats bit for bit.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

MB = 2**20
COPY_FLOPS = 30
"""Moving one number takes about as long as this many FLOPs of a matrix product."""


def launch_flops(device: torch.device) -> float:
    """The FLOPs that a matrix product does in the time that launching one more operator takes."""
    return 3e5 if device.type == "cpu" else 1e9


def automatic_budget(device: torch.device, model_bytes: int) -> int:
    """Bytes for one group. A GPU is filled; on a CPU a larger group only falls out of the cache."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory * 2 // 5
    return 128 * MB + 3 * model_bytes


class Scratch:
    """A large buffer that is used again and again, since first touching fresh memory is slow on a CPU.

    What it held before is never read.
    """

    def __init__(self) -> None:
        self.memory = torch.empty(0)

    def take(self, like: Tensor, *shape: int) -> Tensor:
        size = math.prod(shape)
        if size > len(self.memory) or (like.dtype, like.device) != (self.memory.dtype, self.memory.device):
            self.memory = torch.empty(0)  # free the old one first
            self.memory = like.new_empty(size)
        return self.memory[:size].view(shape)
