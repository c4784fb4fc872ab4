"""Has glibc's allocator reuse a step's memory, but not hoard it. Under another allocator this does nothing.

No library does this, and a round of a small model takes about 6 % longer without it.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
from contextlib import suppress
from pathlib import Path

import numpy as np

from cfl.runtime.hardware import MB

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
STATM = Path("/proc/self/statm")

_reserved = 0
_floor = 0
"""The resident bytes when the heap last held nothing unused."""


def reserve(size: int) -> None:
    """Keep at least `size` bytes of heap, on huge pages.

    By default glibc hands each step's tensors back to the kernel, and faulting them in again, 4 KB at a time,
    is slow. The reserve is address space: only the pages that get used count as memory. A user who has set
    any of these options in the environment keeps them all.
    """
    global _reserved
    size = min(size, 2**31 - 64 * MB)
    tuned = any(name.startswith(("MALLOC_TRIM_", "MALLOC_MMAP_")) for name in os.environ)
    tuned |= "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    if tuned or size <= _reserved or platform.libc_ver()[0] != "glibc" or not STATM.exists():
        return
    _reserved, mallopt = size, ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, 32 * MB)  # the value that glibc works up to, when left alone
    mallopt(M_TRIM_THRESHOLD, min(2 * size, 2**31 - 1))
    _renew()


def trim(allowance: int) -> None:
    """Give unused pages back if the process has grown by more than `allowance` bytes since that was last done.

    Small blocks pin the gaps between large ones, so a heap that is never trimmed far outgrows its contents.
    """
    if _reserved and _resident() > _floor + allowance:
        _renew()


def _renew() -> None:
    global _floor
    libc = ctypes.CDLL(None)
    libc.malloc_trim(ctypes.c_size_t(0))
    libc.mallopt(M_MMAP_MAX, 0)
    try:
        with suppress(MemoryError):
            np.empty(_reserved, np.uint8)  # grows the heap, and NumPy asks for huge pages there
    finally:
        libc.mallopt(M_MMAP_MAX, 65_536)
    _floor = _resident()


def _resident() -> int:
    return int(STATM.read_text().split()[1]) * mmap.PAGESIZE
