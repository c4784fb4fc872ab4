"""All that the engine does differently on a CPU and on an accelerator: two numbers, and a row stride.

None of it depends on timing or on free memory, so a run repeats bit for bit.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `cfl inspect` reads the CPU's budget without loading torch
    import torch

MB = 2**20
COPY_FLOPS = 30
"""Moving one number takes about as long as this many FLOPs of a matrix product."""


def launch_flops(device: torch.device) -> float:
    """The FLOPs that a matrix product does in the time that launching one more operator takes."""
    return 3e5 if device.type == "cpu" else 1e9


def automatic_budget(device: torch.device, model_bytes: int) -> int:
    """Bytes for one group. A GPU is filled."""
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory * 2 // 5
    return cpu_budget(model_bytes)


def cpu_budget(model_bytes: int) -> int:
    """A CPU gains little from a larger group."""
    return 256 * MB + 3 * model_bytes


def aligned(width: int) -> int:
    """The row stride to give a matrix. A product that writes to unaligned rows runs at half speed."""
    return -(-width // 16) * 16
