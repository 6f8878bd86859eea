"""Turn whatever a kernel returns into NumPy arrays of the op's shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.arrays import as_array
from ..core.dtypes import Array, is_float
from ..core.errors import UsageError, describe
from ..core.layouts import folded
from ..core.signatures import Shape, Signature


class WrongOutputError(UsageError):
    """A result of the wrong shape or type, or one written to the wrong place."""


class MemoryFaultError(WrongOutputError):
    """A write outside an array, or none where one was due."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class WrongShapeError(WrongOutputError):
    """A result that is not the op's arrays of floats at all."""


def dequantised(result: Any, params: Mapping[str, Any]) -> Array:
    """The real values that a quantised kernel's levels stand for. Floats are real already."""
    array = as_array(result.int_repr() if getattr(result, "is_quantized", False) else result)
    if array.dtype.kind not in "iu":
        return array
    return np.asarray((array.astype(np.float64) - params["out_zero_point"]) * params["out_scale"])


def read_outputs(
    signature: Signature, result: Any, given: Sequence[Shape], axis: int = -1
) -> tuple[Array, ...]:
    """`given` has the shapes of the arguments by rows, and so does the result of this."""
    shapes = signature.shapes(given)
    if len(shapes) == 1 and not signature.weights:
        result = [result]
    elif not isinstance(result, tuple | list) or len(result) != len(shapes):
        raise WrongShapeError(f"returned {_type(result)}, not ({', '.join(signature.returns)})")
    outputs = []
    for name, value, shape in zip(signature.returns, result, shapes, strict=True):
        try:
            array = as_array(value)
        except (TypeError, ValueError) as error:  # any other is a device's late error
            raise WrongShapeError(f"returned {_type(value)} ({describe(error)})") from None
        if name in signature.integer_outputs:
            if array.dtype.kind not in "iub":
                raise WrongShapeError(f"returned {array.dtype} values for {name}, not integers")
        elif not is_float(array):
            found = _type(value) if array.dtype == object else f"{array.dtype} values"
            raise WrongShapeError(f"returned {found}, not floating-point values")
        if signature.shape:
            outputs.append(_unfolded(signature, array, shape, axis))
            continue
        by_rows = array.T if axis == 0 else array
        kept_axis = by_rows.shape == (*shape, 1) and len(shape) < len(given[0])
        if by_rows.shape != shape and not kept_axis and not (shape == () and array.size == 1):
            raise WrongShapeError(_wrong_shape(signature, array.shape, shape, given, axis))
        outputs.append(by_rows.reshape(shape))
    return tuple(outputs)


def _unfolded(signature: Signature, array: Array, shape: Shape, axis: int) -> Array:
    """One value for each row may keep the reduced axis, or come flat."""
    wanted = folded(np.empty(shape, []), axis, signature.shape).shape
    allowed = [wanted]
    if len(shape) < 2:
        kept = np.insert(wanted, axis % len(signature.shape), 1) if shape else [1]
        allowed += [shape, tuple(kept)]
    if array.shape not in allowed:
        raise WrongShapeError(
            f"returned shape {array.shape} for an input of shape {signature.shape}; "
            f"{signature.name} along axis {axis} returns {wanted}"
        )
    return (np.moveaxis(array, axis, -1) if len(shape) == 2 else array).reshape(shape)


def _type(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _wrong_shape(
    signature: Signature, found: Shape, wanted: Shape, given: Sequence[Shape], axis: int
) -> str:
    step = -1 if axis == 0 else 1
    message = (
        f"returned shape {found} for an input of shape {given[0][::step]}; "
        f"{signature.name} returns {wanted[::step]}"
    )
    for name, axes in signature.others.items():
        if replace(signature, returns={"y": axes}).shapes(given)[0][::step] == found:
            return f"{message}. If it computes {name}, pass --op {name}"
    return message
