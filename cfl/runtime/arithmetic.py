"""Context managers that keep torch from trading exact or repeatable arithmetic for speed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

backends: Any = torch.backends  # its modules' switches are not all typed
_SWITCHES = (
    backends,
    backends.cudnn,
    backends.cuda.matmul,
    backends.cudnn.conv,
    backends.cudnn.rnn,
    backends.mkldnn.matmul,
    backends.mkldnn.conv,
    backends.mkldnn.rnn,
)
"""Each has an `fp32_precision`. One that is set to "none" follows an earlier one."""


@contextmanager
def full_float32() -> Iterator[None]:
    """No TF32 or bfloat16 inside a float32 product, on a GPU or in oneDNN.

    torch has an older and a newer set of switches, and refuses to read the older while the two disagree.
    So both are set, and both put back.
    """
    saved = [switch.fp32_precision for switch in _SWITCHES]
    _pin()
    matmul, cudnn = torch.get_float32_matmul_precision(), _older_cudnn_switch()
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    _pin()
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for switch, value in zip(_SWITCHES, saved, strict=True):
            switch.fp32_precision = "none"
            if switch.fp32_precision != value:
                switch.fp32_precision = value


@contextmanager
def repeatable() -> Iterator[None]:
    """For a whole run: full float32, and convolutions that give the same bits every time."""
    saved = backends.cudnn.deterministic, backends.cudnn.benchmark
    backends.cudnn.deterministic, backends.cudnn.benchmark = True, False
    try:
        with full_float32():
            yield
    finally:
        backends.cudnn.deterministic, backends.cudnn.benchmark = saved


@contextmanager
def in_fixed_order(device: torch.device) -> Iterator[None]:
    """For any model's backward pass on a GPU: kernels that add in a fixed order. torch warns where it has none.

    Attention is spelled out, since the fused kernels keep an order only if a missing one is made an error.
    """
    if device.type == "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    settings: Any = torch.utils.deterministic
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fills


def _pin() -> None:
    for switch in _SWITCHES:
        switch.fp32_precision = "ieee"


def _older_cudnn_switch() -> bool:
    """With the newer switches pinned, torch refuses to read this one just when it is on."""
    try:
        return backends.cudnn.allow_tf32
    except RuntimeError:
        return True
