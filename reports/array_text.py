"""Arrays as a reader would write them, and as Python."""

import itertools

import numpy as np

from ..core.dtypes import FORMATS, Array, bits, collapsed, is_float, runs

LISTED = 12  # values or runs shown of one row
LONGEST_TEXT = 400  # characters


def _number(value: Array) -> str:
    return FORMATS[value.dtype.name].shortest(float(value)) if is_float(value) else str(value)


def array_text(array: Array, axis: int = -1) -> str:
    """Its values; or its shape and range, if they would fill the screen."""
    text = _listed(array, axis)
    if len(text) <= LONGEST_TEXT:
        return text
    return f"shape {array.shape}, from {_number(array.min())} to {_number(array.max())}"


def _listed(array: Array, axis: int = -1) -> str:
    if not array.ndim:
        return _number(array)
    if array.size > 4 and array.ndim >= 2 and is_float(array) and not bits(array).any():
        return f"zeros{array.shape}"
    if axis == 0 and array.ndim == 2 and array.size > LISTED:
        return f"{_listed(array.T)}.T"
    text = _number if array.ndim == 1 else _listed
    entries = []
    for entry, count in itertools.islice(zip(*runs(array), strict=True), LISTED + 1):
        entries += [text(entry)] * count if count < 4 else [f"{text(entry)} × {count}"]
    most = LISTED if array.ndim == 1 else 4
    return f"[{', '.join(entries[:most])}{f', ... {len(array)} in all' * (len(entries) > most)}]"


def array_code(array: Array) -> str:
    dtype = f"{'ml_dtypes' if array.dtype.isbuiltin == 2 else 'np'}.{array.dtype.name}"

    def listed(values: Array) -> str:
        if values.ndim > 1:
            return f"[{', '.join(map(listed, values))}]"
        text = _number if array.size < 200 else lambda value: repr(value.item())
        numbers = ", ".join(map(text, np.atleast_1d(values)))
        numbers = numbers.replace("inf", "np.inf").replace("nan", "np.nan")
        return f"[{numbers}]" if values.ndim else numbers

    if array.size <= LISTED:
        return f"np.array({listed(array)}, {dtype})"
    shape, (array, counts) = array.shape, collapsed(array)
    if array.size == 1:
        return f"np.full({shape}, {listed(array.reshape(()))}, {dtype})"
    repeats = (f".repeat({each}, {axis})" for axis, each in enumerate(counts) if max(each) > 1)
    return f"np.array({listed(array)}, {dtype}){''.join(repeats)}"
