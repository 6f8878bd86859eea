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


def arrange(array: Array, layout: str, axis: int = -1) -> Array:
    """A fresh copy of an argument as the kernel gets it. Under axis 0, rows become columns."""
    if axis == 0 and layout == "broadcast":
        return arrange(array, layout).T
    arranged: Array = eval(_COMPILED[layout], {"np": np, "a": array.T if axis == 0 else array})
    return arranged
