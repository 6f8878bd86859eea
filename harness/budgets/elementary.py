"""Functions of one value. Each carries its operand's error to the far end of its interval.

The intervals are worked out in forms that do not cancel, since float64's errors are themselves
below float64's precision.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..core.dtypes import Floats
from ..core.program import Kind
from ..oracle.number import Number
from .recording import pointwise

if TYPE_CHECKING:
    from .bounded import Bounded

# tanh may be formed as 2·sigmoid(2x) − 1, which is off by this many units even near 0.
TANH_UNITS = 8


def applied(
    x: Bounded,
    function: np.ufunc,
    *,
    carried: Callable[[Floats], Floats],
    relative: Floats | float,
    absolute: float = 0.0,
    slope: Callable[[Bounded, Bounded], Bounded],
) -> Bounded:
    """`carried` takes the size of the result; `slope` takes the gradient and the result."""
    operand, plain = x.value.rough, function(x.value.rough)
    # The finer tiers take ordinary operands only. float64 is exact on the others.
    edge = ~(np.isfinite(operand) & np.isfinite(plain) & x.value.nonzero)
    value: Number = getattr(
        x.value.where(edge, 1.0) if edge.any() else x.value, function.__name__
    )()
    size = np.abs(plain)
    moved = carried(size)
    error = moved + relative * (size + moved) + (absolute + x.precision.floor)
    if edge.any():
        value = value.where(edge, plain)
        exact = np.isinf(operand) | ((operand == 0) & (x.slack == 0))
        limit = np.where(np.isinf(plain) | (plain == 0), 0.0, relative * size + absolute)
        error = np.where(exact, limit, error)
    error = np.where(np.isfinite(x.slack) & (error >= 0), error, np.inf)
    result: Bounded = x.arithmetic.bounded(value, error, (x, lambda g: slope(g, result)))
    return result


def _share(x: Bounded) -> Floats:
    """The error as a share of the size; 1 where the interval reaches 0."""
    return np.minimum(x.slack / x.size, 1.0)


@pointwise("exp", Kind.FUNCTION, np.exp)
def exp(x: Bounded) -> Bounded:
    precision = x.precision
    return applied(
        x,
        np.exp,
        carried=lambda size: np.exp(x.value.rough + x.slack) * -np.expm1(-x.slack),
        # exp2(x·log2(e)) rounds the exponent.
        relative=precision.call + 4 * precision.sums.unit * x.size,
        slope=lambda g, result: g * result,
    )


@pointwise("log", Kind.FUNCTION, np.log)
def log(x: Bounded) -> Bounded:
    precision = x.precision
    flushed = np.where(x.size < precision.sum_floor, np.inf, 0.0)
    return applied(
        x,
        np.log,
        carried=lambda size: flushed - np.log1p(-_share(x)),
        relative=precision.call,
        absolute=precision.fast_log,
        slope=lambda g, result: g / x,
    )


@pointwise("tanh", Kind.FUNCTION, np.tanh)
def tanh(x: Bounded) -> Bounded:
    def carried(size: Floats) -> Floats:
        # The slope is greatest at the end nearer 0. Nothing moves a tanh by more than 2.
        decayed = np.exp(-2 * np.maximum(x.size - x.slack, 0))
        return np.asarray(np.minimum(x.slack * 4 * decayed / (1 + decayed) ** 2, 2.0))

    lost = TANH_UNITS * x.precision.sums.unit
    return applied(
        x,
        np.tanh,
        carried=carried,
        relative=x.precision.call + lost,
        absolute=lost,
        slope=lambda g, result: g * (1 - result * result),
    )


@pointwise("reciprocal", Kind.FUNCTION, np.reciprocal)
def reciprocal(x: Bounded) -> Bounded:
    precision, share = x.precision, _share(x)
    return applied(
        x,
        np.reciprocal,
        carried=lambda size: size * share / (1 - share),
        # An approximate reciprocal is off by one more unit in the last place.
        relative=2 * precision.work_unit + 2 * precision.sums.unit,
        slope=lambda g, result: -g * result * result,
    )
