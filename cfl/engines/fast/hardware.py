"""All that the engine does differently on a CPU and on an accelerator: two numbers, and where memory is from.

None of it depends on timing or on free memory, so a run repeats bit for bit.
"""

from __future__ import annotations

import ctypes
import os
import platform
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # `cfl inspect` reads the CPU's budget without loading torch
    import torch

MB = 2**20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
COPY_FLOPS = 30
"""Moving one number takes about as long as this many FLOPs of a matrix product."""

_reserved = 0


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


def reserve_heap(size: int) -> None:
    """Have glibc's allocator keep at least `size` bytes of heap, on huge pages. Elsewhere it does nothing.

    By default it hands each step's tensors back to the kernel, and faulting them in again, 4 KB at a time,
    is slow. The reserve is address space: only the pages that get used count as memory. A user who has set
    any of these options in the environment keeps them all.
    """
    global _reserved
    size = min(size, 2**31 - 64 * MB)
    tuned = any(name.startswith(("MALLOC_TRIM_", "MALLOC_MMAP_")) for name in os.environ)
    tuned |= "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    if tuned or size <= _reserved or platform.libc_ver()[0] != "glibc":
        return
    _reserved, mallopt = size, ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, 32 * MB)  # the value that glibc works up to, when left alone
    mallopt(M_TRIM_THRESHOLD, min(2 * size, 2**31 - 1))
    mallopt(M_MMAP_MAX, 0)
    try:
        with suppress(MemoryError):
            np.empty(size, np.uint8)  # grows the heap, and NumPy asks for huge pages there
    finally:
        mallopt(M_MMAP_MAX, 65_536)


def aligned(width: int) -> int:
    """The row stride to give a matrix. A product that writes to unaligned rows runs at half speed."""
    return -(-width // 16) * 16
