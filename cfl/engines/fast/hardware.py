"""All that the engine does differently on a CPU and on an accelerator: two numbers, and where memory is from.

None of it depends on timing or on free memory, so a run repeats bit for bit.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

MB = 2**20
COPY_FLOPS = 30
"""Moving one number takes about as long as this many FLOPs of a matrix product."""


def launch_flops(device: torch.device) -> float:
    """The FLOPs that a matrix product does in the time that launching one more operator takes."""
    return 3e5 if device.type == "cpu" else 1e9


def automatic_budget(device: torch.device, model_bytes: int) -> int:
    """Bytes for one group. A GPU is filled; a CPU gains little from a larger group."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory * 2 // 5
    return 128 * MB + 3 * model_bytes


def empty(like: Tensor, *shape: int) -> Tensor:
    """Memory for a large tensor.

    On a CPU it comes from NumPy, which asks for huge pages: touching those for the first time is several
    times quicker. Its alignment is fixed, since a product's rounding can depend on it.
    """
    size = math.prod(shape) * like.element_size()
    if like.device.type != "cpu" or size < 4 * MB:
        return like.new_empty(shape)
    memory = torch.from_numpy(np.empty(size + 64, np.uint8))
    return memory[-memory.data_ptr() % 64 :][:size].view(like.dtype).view(shape)


def aligned(width: int) -> int:
    """The row stride to give a matrix. A product that writes to unaligned rows runs at half speed."""
    return -(-width // 16) * 16
