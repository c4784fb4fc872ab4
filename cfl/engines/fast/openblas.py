"""SciPy's OpenBLAS on torch's memory. Its Python wrappers would copy a matrix whose rows are padded."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

_SCALARS = ctypes.c_float(0), ctypes.c_float(1)


def runs_alone() -> bool:
    """OpenBLAS has a thread pool of its own, which would fight torch's unless both have one thread."""
    threads = os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")
    return threads == "1" and torch.get_num_threads() == 1


def add_product(target: Tensor, a: Tensor, b: Tensor, beta: int) -> bool:
    """target = beta · target + a b, for float32 on the CPU. False, with nothing done, if BLAS has no such layout."""
    (rows, inner), columns, layouts = a.shape, b.shape[1], (_layout(b), _layout(a), _layout(target))
    assert target.shape == (rows, columns) and len(b) == inner
    (b_order, b_stride), (a_order, a_stride), (order, stride) = layouts
    if order != b"N" or not a_order or not b_order:
        return False
    sizes = (ctypes.c_int * 6)(columns, rows, inner, b_stride, a_stride, stride)
    at, one = ctypes.addressof(sizes), ctypes.addressof(_SCALARS[1])
    factors = b.data_ptr(), at + 12, a.data_ptr(), at + 16
    result = ctypes.addressof(_SCALARS[beta]), target.data_ptr(), at + 20
    _sgemm()(b_order, a_order, at, at + 4, at + 8, one, *factors, *result)  # by columns: bᵀ aᵀ
    return True


def _layout(matrix: Tensor) -> tuple[bytes, int]:
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    if across == 1 and columns <= down < 2**31:
        return b"N", down
    return (b"T", across) if down == 1 and rows <= across < 2**31 else (b"", 0)


@cache
def _sgemm() -> Callable[..., None]:
    from scipy import LowLevelCallable
    from scipy.linalg import cython_blas

    function = LowLevelCallable.from_cython(cython_blas, "sgemm")
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(
        function.function, function.signature.encode()
    )
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(address)
