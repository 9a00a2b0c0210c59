"""A device that computes on the CPU, but refuses to meet CPU tensors or NumPy as a GPU does.

It shows on any machine that each tensor is where it should be. It says nothing of CUDA's own kernels or generators.
Importing it changes torch for good, so only processes of their own do.
"""

import dataclasses

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from covey.runtime.machine import Machine

_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin:0")
aten = torch.ops.aten
MAY_MIX = {aten.copy_, aten._to_copy, aten._has_compatible_shallow_copy_type}
TAKE_CPU_INDICES = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
READING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.is_nonzero}
operations = [0]
waits = []
"""Each call for which a GPU would first finish its queue: a read, or a copy that is not `non_blocking`."""


class Placed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        placed = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        placed.on_cpu = values
        return placed

    def __repr__(self):
        return f"Placed({self.on_cpu})"

    def data_ptr(self):
        return self.on_cpu.data_ptr()

    def tolist(self):
        waits.append("tolist")
        return self.on_cpu.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert a standin tensor to numpy")
        waits.append("numpy")
        return self.on_cpu.numpy(force=True)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), named=None):
        operations[0] += 1
        named, checked = dict(named or {}), [arguments, named]
        if function.overloadpacket in TAKE_CPU_INDICES:
            checked = [arguments[0], arguments[2:]]
        on_cpu = [own for own in tree_leaves(checked) if type(own) is not cls and getattr(own, "ndim", 0)]
        if (on_cpu and function.overloadpacket not in MAY_MIX) or named.get("generator"):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {function}")
        leaves_device = named.get("device") == torch.device("cpu") or (
            function is aten.copy_.default and type(arguments[0]) is not cls
        )
        is_upload = function is aten.copy_.default and type(arguments[1]) is not cls and not any(arguments[2:])
        if leaves_device or is_upload or function.overloadpacket in READING:
            waits.append(function.__name__)
        plain, plain_named = tree_map_only(cls, lambda own: own.on_cpu, (arguments, named))
        result = function(*plain, **plain_named | ({"device": "cpu"} if "device" in named else {}))
        if leaves_device:
            return result
        return return_and_correct_aliasing(function, arguments, named, tree_map_only(torch.Tensor, cls, result))


def _made_on_cpu(function, *arguments, **named):
    return tree_map_only(torch.Tensor, Placed, function(*arguments, **named | {"device": "cpu"}))


def _copy_from(source, target, non_blocking=False):
    waits.extend([] if non_blocking else ["_copy_from"])
    target.on_cpu.copy_(source)
    return target


library = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start_step):
    library.impl(factory, lambda *given, own=factory, **named: _made_on_cpu(own, *given, **named), "PrivateUse1")
library.impl("_copy_from", _copy_from, "PrivateUse1")

_detect = Machine.detect
Machine.detect = lambda: dataclasses.replace(_detect(), gpus={str(DEVICE): 10**10})
