"""The ways an argument may lie in memory. Each is written once, as the Python that builds it."""

import functools
import math
import re
from collections.abc import Sequence
from types import CodeType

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
# An example's own strides, in values, as in "strides 1 12 4".
_STRIDES = re.compile(r"strides( \d{1,8})+")
LARGEST_SPAN = 2**25  # values between the first and the last of such an array


def layout_with(shape: tuple[int, ...], strides: Sequence[int]) -> str:
    """The name of these strides. Values that overlap or lie in reverse are copied out plainly."""
    steps = sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1)
    span, plain = 1, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for stride, size in steps:
        if stride < span:
            return CONTIGUOUS
        span += stride * (size - 1)
    ordinary = all(size == 1 or a == b for size, a, b in zip(shape, strides, plain, strict=True))
    return (
        CONTIGUOUS if ordinary or span > LARGEST_SPAN else f"strides {' '.join(map(str, strides))}"
    )


def layout_code(layout: str, name: str, shape: tuple[int, ...]) -> str:
    """Python that builds the named array in this layout. Raises ValueError if it is unknown."""
    if layout in LAYOUTS:
        return LAYOUTS[layout].format(name)
    strides = list(map(int, layout.split()[1:])) if _STRIDES.fullmatch(layout) else []
    if len(strides) != len(shape) or layout_with(shape, strides) != layout:
        raise ValueError(f"an array of {shape} has the layout {layout!r}")
    span = 1 + sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))
    memory = f"np.zeros({span}, {name}.dtype)"
    steps = f"[{name}.itemsize * s for s in {strides}]"
    empty = f"np.ndarray({shape}, {name}.dtype, {memory}, 0, {steps})"
    return f"(lambda into: np.copyto(into, {name}) or into)({empty})"


@functools.cache
def _compiled(code: str) -> CodeType:
    return compile(code, "layout", "eval")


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
    arranged: Array = eval(_compiled(layout_code(layout, "a", array.shape)), {"np": np, "a": array})
    return arranged
