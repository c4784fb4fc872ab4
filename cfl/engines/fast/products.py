"""Matrix products, each by the fastest library that this CPU has for its shape. Nothing here depends on timing."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

ONEDNN_FLOPS = 2**26
"""oneDNN compiles a kernel for each new shape, which a smaller product does not repay."""


def has_onednn() -> bool:
    """Its entry point for float32 is private to torch."""
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")


@cache
def has_quicker_onednn() -> bool:
    """`torch.mm` is MKL's, which leaves part of an AMD CPU's AVX-512 unused."""
    is_amd = "AMD" in getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and has_onednn()


def _takes_onednn(a: Tensor, b: Tensor) -> bool:
    large = a.numel() * b.shape[1] * 2 >= ONEDNN_FLOPS and min(*a.shape, b.shape[1]) >= 16
    dense = a.is_contiguous() and (b.is_contiguous() or b.T.is_contiguous())
    return large and dense and a.is_cpu and a.dtype == torch.float32 and has_quicker_onednn()


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a b + bias, as a new matrix."""
    if _takes_onednn(a, b):
        return onednn(a, b, bias)
    return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)


def add_product(target: Tensor, a: Tensor, b: Tensor, beta: int = 1) -> Tensor:
    """target = beta · target + a b, in place. The sum is in the target's dtype, however narrow the factors."""
    if target.dtype == a.dtype:
        return target.addmm_(a, b, beta=beta)
    return target.add_(a @ b) if beta else target.copy_(a @ b)
