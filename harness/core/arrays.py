"""NumPy's arrays and PyTorch's tensors alike: what the array API standard lacks for our steps."""

import functools
import importlib
import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .dtypes import Array, floats_as, is_float

AnyArray: TypeAlias = Any  # a NumPy array, or a tensor on any device


def is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


@functools.cache
def _torch_namespace() -> Any:
    return importlib.import_module("array_api_compat.torch")


def namespace(x: AnyArray) -> Any:
    """NumPy follows the standard as it is."""
    return np if isinstance(x, np.ndarray | np.generic) else _torch_namespace()


def is_on_host(x: AnyArray) -> bool:
    return not is_tensor(x) or bool(x.is_cpu)


def possibly(flags: AnyArray) -> bool:
    """Whether any is set. On a device the answer is yes, as looking would mean a wait."""
    return not is_on_host(flags) or bool(flags.any())


def possibly_not_finite(x: AnyArray) -> bool:
    return not is_on_host(x) or not math.isfinite(x.sum())


def as_array(value: Any) -> Array:
    """Bit for bit, from NumPy, PyTorch, JAX, any array with DLPack, or nested lists."""
    if (hasattr(value, "__dlpack_device__") and not hasattr(value, "__array__")) or _is_cupy(value):
        value = np.from_dlpack(value, device="cpu")
    if is_tensor(value):
        torch, name = sys.modules["torch"], str(value.dtype).removeprefix("torch.")
        if name != "bfloat16" and not name.startswith("float8"):
            return np.asarray(value.numpy(force=True))
        patterns = value.detach().view(torch.int16 if name == "bfloat16" else torch.int8)
        value = patterns.numpy(force=True).view(getattr(importlib.import_module("ml_dtypes"), name))
    return np.asarray(value)


def _is_cupy(value: Any) -> bool:
    """Or like CuPy's arrays: it has __array__ only to refuse a silent copy from its GPU."""
    return hasattr(value, "__cuda_array_interface__") and not is_tensor(value)


def as_tensor(value: Any) -> Any:
    """It shares the array's memory where it can."""
    torch = sys.modules["torch"]
    if is_tensor(value):
        return value
    if _is_cupy(value):
        return torch.from_dlpack(value)
    array = as_array(value)
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.isbuiltin == 1 or array.dtype.kind in "iubc":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def beside(other: AnyArray, value: Any) -> AnyArray:
    """The same values, in the other array's library and on its device."""
    return as_array(value) if namespace(other) is np else as_tensor(value).detach().to(other.device)


def share_memory(one: Any, other: Any) -> bool:
    if is_tensor(one) and is_tensor(other):
        return bool(one.untyped_storage()._cdata == other.untyped_storage()._cdata)
    are_numpys = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    return are_numpys and np.may_share_memory(one, other)


def holds_floats(x: AnyArray) -> bool:
    return is_float(x) if namespace(x) is np else bool(x.is_floating_point())


def is_complex(x: AnyArray) -> bool:
    return bool(x.dtype.kind == "c" if namespace(x) is np else x.is_complex())


def floats_in(x: AnyArray, dtype: str) -> AnyArray:
    """Integers stay as they are, and complex values get parts of this dtype."""
    if namespace(x) is np:
        return floats_as(np.asarray(x), dtype)
    wanted = getattr(sys.modules["torch"], dtype)
    if x.is_complex():
        return x.to(wanted.to_complex())
    return x.to(wanted) if x.is_floating_point() else x


def as_float64(x: AnyArray) -> AnyArray:
    """Of integers too."""
    xp = namespace(x)
    return xp.astype(x, xp.float64, copy=False)


def copy_of(x: AnyArray) -> AnyArray:
    return np.array(x) if namespace(x) is np else x.clone()


def permuted(x: AnyArray, order: Sequence[int]) -> AnyArray:
    return namespace(x).permute_dims(x, tuple(order))


def strided(flat: AnyArray, shape: Sequence[int], strides: Sequence[int]) -> AnyArray:
    """A view of a flat array. The strides are in values."""
    if namespace(flat) is np:
        return np.lib.stride_tricks.as_strided(flat, shape, [flat.itemsize * s for s in strides])
    return flat.as_strided(tuple(shape), tuple(strides))


def windows(table: AnyArray, shape: Sequence[int]) -> AnyArray:
    """A view of this shape. If the table is too short for it, its rows overlap.

    The table must have at least a row's length, and one more value for each row.
    """
    *leading, width = shape or (1,)
    rows = math.prod(leading)
    strides = [1, min(width, (len(table) - width) // max(rows, 1))]
    for length in reversed(leading[1:]):
        strides.append(strides[-1] * length)
    return strided(table, shape, strides[: len(shape)][::-1])


def as_table(x: AnyArray) -> AnyArray:
    """Rows along the last axis. A vector has one value for each row, and so makes a column."""
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]) if x.ndim > 1 else (-1, 1))


def row_sums(x: AnyArray) -> AnyArray:
    return x.sum(axis=-1, keepdims=True)


def row_maxima(x: AnyArray) -> AnyArray:
    if namespace(x) is np:
        return x.max(axis=-1, keepdims=True, initial=-np.inf)
    return x.amax(-1, keepdim=True)


def exponents(x: AnyArray) -> AnyArray:
    """The biased exponents of float64 values that are not negative: 0 to 2047."""
    return x.view(namespace(x).int64) >> 52


def group_sums(groups: AnyArray, values: AnyArray, count: int) -> AnyArray:
    """For each of `count` groups, the sum of the values whose group it is."""
    if is_on_host(values):
        return namespace(values).bincount(groups.ravel(), values.ravel(), count)
    return values.new_zeros(count).index_add_(0, groups.ravel(), values.ravel())  # with no wait


def numbers(*scalars: AnyArray) -> list[float]:
    """Several values of one device, for one wait."""
    if all(map(is_on_host, scalars)):
        return list(map(float, scalars))
    return list(namespace(scalars[0]).stack([as_float64(each) for each in scalars]).cpu().tolist())
