"""A device that is not the CPU, for machines without a GPU.

Its tensors are ordinary ones on torch's spare backend, which point at CPU memory. Each operator runs the CPU's
kernel, after refusing what CUDA refuses: a mix of devices, or a CPU generator. torch itself refuses `.numpy()`.
It knows nothing of CUDA's kernels, streams, memory or autocast. `install` cannot be undone, so call it in a
process of its own.
"""

import warnings
from functools import partial
from numbers import Number

import torch
from torch import Tensor
from torch.utils import backend_registration

aten = torch.ops.aten
NAME = "fake"
CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
COPIES = {aten.copy_.default, aten._to_copy.default}
TAKE_CPU_INDICES = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}
ALSO_WHOLE = ("convolution", "convolution_backward", "copy_", "_to_copy", "clone", "empty_like")
"""Operators with no kernel for the CPU alone, which are run whole rather than taken apart."""
_libraries, _generators = [], {}


class _Backend(backend_registration._DummyBackendModule):
    """Random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


class _Generator(torch.Generator):
    """A CPU generator that remembers the device that it was made for."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        if torch.device(device).type == NAME:
            _generators[generator._cdata] = generator
        return generator


def install():
    """Register the device, and return it."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)
    has_kernel, library = (
        torch._C._dispatch_has_kernel_for_dispatch_key,
        torch.library.Library("aten", "IMPL"),
    )
    _libraries.append(library)
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        is_plain = has_kernel(qualified, "CPU") and not has_kernel(qualified, "CompositeImplicitAutograd")
        if space == "aten" and (is_plain or name in ALSO_WHOLE):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            kernel = (
                partial(op.redispatch, CPU_KERNEL) if op.is_view or packet == "set_" else partial(_run, op)
            )
            with warnings.catch_warnings(action="ignore"):
                library.impl(name, kernel, "PrivateUse1")
    # As on CUDA, `module.to` keeps each parameter, and with it any tie or optimiser.
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", torch.library.fallthrough_kernel, "AutogradPrivateUse1")
    deepcopy = Tensor.__deepcopy__  # it would ask the backend for an allocator, which Python cannot give
    Tensor.__deepcopy__ = lambda self, memo: deepcopy(self, memo) if self.is_cpu else _copy(self, memo)
    torch.Generator = _Generator
    return torch.device(NAME, 0)


def _copy(tensor, memo):
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))


def _run(op, *args, **kwargs):
    pairs, strangers = [], []

    def lowered(value):
        if isinstance(value, Tensor):
            if value.is_cpu:
                strangers.append(value)
                return value
            pairs.append((value, _on_cpu(value)))
            return pairs[-1][1]
        if isinstance(value, torch._C.Generator) and value._cdata not in _generators:
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu', in {op}")
        if isinstance(value, list | tuple):
            return [lowered(each) for each in value]
        return CPU if isinstance(value, torch.device) else value

    def lifted(value):
        if isinstance(value, list | tuple):
            return type(value)(map(lifted, value))
        if not isinstance(value, Tensor) or any(value is each for each in strangers):
            return value
        for fake, plain in pairs:
            if value is plain:
                if fake.shape != plain.shape:  # an `out` that was resized
                    fake.data = _on_fake(plain)
                return fake
        return _on_fake(value)

    plain_args, plain_kwargs = lowered(args), {name: lowered(value) for name, value in kwargs.items()}
    if strangers and op not in COPIES:
        _refuse_mix(op, args, kwargs, strangers)
    # A number that torch had wrapped in a tensor arrives here as a number again.
    slots = zip(args, op._schema.arguments, strict=False)
    has_number = any(isinstance(value, Number) and str(slot.type) == "Tensor" for value, slot in slots)
    result = (op.overloadpacket if has_number else op)(*plain_args, **plain_kwargs)
    return result if kwargs.get("device") == CPU else lifted(result)


def _refuse_mix(op, args, kwargs, on_cpu):
    """CUDA takes a CPU tensor as a single number in elementwise arithmetic or a fill, and as an index."""
    written = kwargs.get("out", args[0] if op._schema.is_mutable else None)
    is_elementwise = torch.Tag.pointwise in op.tags or "fill" in op.__name__ or op in TAKE_CPU_INDICES
    for tensor in on_cpu:
        is_index = op in TAKE_CPU_INDICES and any(tensor is index for index in args[1])
        if not is_index and (tensor.dim() or tensor is written or not is_elementwise):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME} and cpu")


def _on_cpu(fake):
    plain, memory = torch.empty(0, dtype=fake.dtype), getattr(fake.untyped_storage(), "memory", None)
    return plain.set_(plain.untyped_storage() if memory is None else memory, *_layout(fake))


def _on_fake(plain):
    memory, fake = plain.untyped_storage(), torch._C._acc.create_empty_tensor((0,), plain.dtype)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), fake.device, memory.nbytes())
    storage.memory = memory
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, fake, storage, *_layout(plain))


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()
