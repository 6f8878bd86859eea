"""The ways an argument may lie in memory. Each is written once, as the Python that builds it."""

import numpy as np

from .dtypes import Array

CONTIGUOUS = "contiguous"
LAYOUTS = {
    CONTIGUOUS: "{0}.copy()",
    "transposed": "np.array({0}, order='F')",
    "sliced": "np.stack([{0}, np.flip({0})], axis=-1).copy()[..., 0]",
    "padded": "np.concatenate([{0}, np.flip({0})], axis=-1).copy()[..., : {0}.shape[-1]]",
    # Heads after positions, as attention's projections leave them. Only for four axes.
    "interleaved": "{0}.swapaxes(1, 2).copy().swapaxes(1, 2)",
    # Only for an argument whose rows are all equal.
    "broadcast": "np.broadcast_to({0}[:1].copy(), {0}.shape)",
    # Only for one whose values are all equal, as the cotangent of a sum is.
    "expanded": "np.broadcast_to({0}.flat[:1].reshape(()), {0}.shape)",
}
_COMPILED = {name: compile(code.format("a"), name, "eval") for name, code in LAYOUTS.items()}


def folded(array: Array, axis: int = -1, shape: tuple[int, ...] = ()) -> Array:
    """A table of rows, or one value for each row, as a kernel has it.

    The kernel's logits have this shape, or else two axes, and its rows run along `axis`.
    """
    if not shape or not array.ndim:
        return array.T if axis == 0 else array
    rows = array.reshape((*np.delete(shape, axis), *array.shape[1:]))
    return np.moveaxis(rows, -1, axis) if array.ndim == 2 else rows


def arrange(array: Array, layout: str, axis: int = -1, shape: tuple[int, ...] = ()) -> Array:
    """A fresh copy of an argument as the kernel gets it."""
    array = folded(array, axis, shape)
    if axis == 0 and layout == "broadcast":  # its rows repeat along the last axis
        return arrange(array.T, layout).T
    arranged: Array = eval(_COMPILED[layout], {"np": np, "a": array})
    return arranged
