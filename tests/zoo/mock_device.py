"""A device named `mock`, whose tensors keep their values on the CPU. Importing this registers it.

It changes PyTorch for good, so only a process of its own may import it.
"""

from collections import Counter

import torch
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("mock")
DEVICE = torch.device("mock:0")
late_errors = []  # raised by the next copy to the CPU, as an asynchronous device's are
traffic = Counter()  # the times that the host has waited for it, and the bytes that came home


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.values_on_cpu = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.values_on_cpu})"

    def numpy(self, force=False):
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        def on_cpu(x):
            return (
                x.values_on_cpu
                if isinstance(x, cls)
                else "cpu"
                if isinstance(x, torch.device)
                else x
            )

        kwargs = kwargs or {}
        leaves = getattr(kwargs.get("device"), "type", "") == "cpu"
        if leaves and late_errors:
            raise late_errors.pop()
        result = operator(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs))
        if leaves or {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
            *operator.tags
        }:
            traffic.update(waits=1, bytes=result.nbytes if leaves else 0)
        if operator._schema.is_mutable:
            return args[0]
        return result if leaves else tree_map_only(torch.Tensor, cls, result)


_library = torch.library.Library("aten", "IMPL")
_library.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **rest: OnDevice(
        torch.empty_strided(size, stride, dtype=dtype)
    ),
    "PrivateUse1",
)
_library.impl(
    "empty.memory_format",
    lambda size, dtype=None, **rest: OnDevice(torch.empty(size, dtype=dtype)),
    "PrivateUse1",
)
