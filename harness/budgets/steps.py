"""Sums and products: a running error analysis, with each rounding counted twice.

After Higham, "Accuracy and Stability of Numerical Algorithms", chapter 3.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from ..core.arrays import row_sums
from ..core.dtypes import Array, Floats
from ..core.errors import UsageError
from ..core.program import Kind, matrix_product
from ..oracle.number import Number
from . import bounded, moves
from .precision import FLOAT8_CHUNK, FLOAT8_SUM_UNIT, underflow_allowance
from .recording import DTYPE, on_rows, pointwise, recorded

if TYPE_CHECKING:
    from .bounded import Bounded

# A matrix unit takes a float32 operand as two TF32 parts, which keep 21 bits of it, and leaves out
# the product of the small parts. This many units cover both, for each operand.
SPLIT_OPERAND = 16


@pointwise("neg", Kind.MOVE, np.negative)
def negative(x: Bounded) -> Bounded:
    return x.arithmetic.bounded(-x.value, x.error, (x, lambda g: -g))


@pointwise("add", Kind.ARITHMETIC, np.add)
def add(a: Bounded, b: Bounded) -> Bounded:
    precision, value = a.precision, a.value + b.value
    carried = a.slack + b.slack
    # An addition loses no more than its smaller operand, so adding 0 is exact.
    smaller = np.minimum(np.abs(a.value.rough) + a.slack, np.abs(b.value.rough) + b.slack)
    rounding = 2 * precision.work_unit * (np.abs(value.rough) + carried) + precision.floor
    error = carried + np.minimum(rounding, 2 * smaller)
    if not (a.finite and b.finite):
        infinite = np.isinf(a.value.rough) | np.isinf(b.value.rough)
        error = np.where(infinite & np.isfinite(carried), 0.0, error)
    error = _with_overflow(value, error, a, b)
    return a.arithmetic.bounded(value, error, (a, lambda g: g), (b, lambda g: g))


def _product(a: Array, b: Array) -> Array:
    """A zero weight gives 0 beside an infinity."""
    product = np.asarray(a * b)
    if np.isnan(product).any():
        return np.where(((a == 0) & np.isinf(b)) | ((b == 0) & np.isinf(a)), 0, product)
    return product


@pointwise("mul", Kind.ARITHMETIC, _product)
def multiply(a: Bounded, b: Bounded) -> Bounded:
    precision, value = a.precision, a.value * b.value
    size = a.size * b.size
    carried = _carried(a, b)
    for operand in (a, b):
        if (operand.size < precision.sum_floor).any():  # a subnormal may be read as zero
            carried = carried + np.where(operand.size < precision.sum_floor, size, 0.0)
    size += carried
    error: Floats = 2 * precision.work_unit * size
    error += carried
    size *= 2
    error += np.minimum(size, precision.floor)  # underflow loses no more than the whole product
    if precision.steps.name == "float64" and not size.all():
        # That bound can underflow too, and a later factor can bring the lost product back.
        error += np.where((size == 0) & (a.size > 0) & (b.size > 0), math.ulp(0.0), 0.0)
    if not error.max() < np.inf or not (a.finite and b.finite):
        error = _with_overflow(value, error, a, b)
        for weight, other in ((a, b), (b, a)):
            # A weight that may have underflowed, times an infinity, may be anything.
            vanishes = weight.size <= weight.slack + precision.sum_floor
            vanishes &= np.isfinite(weight.value.rough)
            error = np.where(vanishes & np.isinf(other.value.rough), np.inf, error)
        for weight, other in () if a.arithmetic.ieee else ((a, b), (b, a)):
            # A zero weight gives 0 beside an infinity, but rescues nothing outside the domain. A
            # forward pass can skip a term that overflows; autograd cannot.
            zero = ~weight.value.nonzero & (weight.slack == 0) & np.isfinite(other.error)
            if a.arithmetic.backward:
                zero = zero & (np.isfinite(other.slack) | ~np.isfinite(other.value.rough))
            value, error = value.where(zero, 0.0), np.where(zero, 0.0, error)
    return a.arithmetic.bounded(value, error, (a, lambda g: g * b), (b, lambda g: g * a))


def _carried(a: Bounded, b: Bounded) -> Floats:
    """What the operands' errors do to their product."""
    if b.slack is bounded.EXACT:
        return b.slack if a.slack is bounded.EXACT else a.slack * b.size
    if a.slack is bounded.EXACT:
        return a.size * b.slack
    return a.size * b.slack + a.slack * (b.size + b.slack)


def _with_overflow(value: Number, error: Floats, a: Bounded, b: Bounded) -> Floats:
    """An infinity from finite operands is float64's own overflow, and NaN is no bound."""
    if np.isfinite(value.rough).all() and not np.isnan(error).any():
        return error
    overflowed = ~np.isfinite(value.rough) & np.isfinite(a.value.rough) & np.isfinite(b.value.rough)
    return np.where(overflowed | np.isnan(error), np.inf, error)


def sum(x: Bounded, axis: int = -1, keepdims: bool = False) -> Bounded:
    """In any order, in the accumulator."""
    return moves.reduced(row_sum, x, axis, keepdims)


@recorded(on_rows("sum", Kind.SUM, row_sums, reduces=True))
def row_sum(x: Bounded) -> Bounded:
    precision, value = x.precision, x.value.total()
    terms = x.size + x.slack
    whole = terms.sum(axis=-1, keepdims=True)
    error = precision.summing(terms, whole)
    error += np.broadcast_to(x.slack, x.shape).sum(axis=-1, keepdims=True)
    error += np.minimum(2 * whole, x.shape[-1] * precision.sum_floor)  # terms read as zero
    error += 2 * precision.work_unit * np.where(np.isinf(value.rough), 0, np.abs(value.rough))
    error += np.where(whole > 0, precision.floor, 0.0)
    error = np.where(whole <= precision.largest_sum, error, np.inf)
    shape = x.shape[:-1]
    return x.arithmetic.bounded(
        value.reshape(shape),
        error.reshape(shape),
        (x, lambda g: moves.broadcast_to(g.reshape((*shape, 1)), x.shape)),
    )


@recorded(lambda a, b: matrix_product(a, b, DTYPE))
def matmul(a: Bounded, b: Bounded) -> Bounded:
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise UsageError(f"@ takes matrices that fit together, not {a.shape} and {b.shape}.")
    precision = a.precision
    (left, left_size, left_slack, left_bad), (right, right_size, right_slack, right_bad) = map(
        _matrix_operand, (a, b)
    )
    value, whole = left @ right, left_size @ right_size
    terms = np.minimum(
        np.count_nonzero(left_slack, axis=-1, keepdims=True),
        np.count_nonzero(right_slack, axis=-2, keepdims=True),
    )
    error = (left_size + left_slack) @ right_slack + left_slack @ right_size
    error += terms * (2 * precision.sums.unit * whole + precision.sum_floor)
    if precision.float8_inputs and a.error is b.error is bounded.EXACT:
        error += np.ceil(terms / FLOAT8_CHUNK) * 2 * FLOAT8_SUM_UNIT * whole
    error += 2 * precision.work_unit * np.abs(value.rough) + precision.floor
    bad = np.asarray(left_bad.any(axis=-1, keepdims=True) | right_bad.any(axis=-2, keepdims=True))
    if bad.any():
        value = value.where(bad, np.nan)
    error = np.where((whole <= precision.largest_sum) & ~bad & (error >= 0), error, np.inf)
    return a.arithmetic.bounded(value, error, (a, lambda g: g @ b.mT), (b, lambda g: a.mT @ g))


def _matrix_operand(x: Bounded) -> tuple[Number, Floats, Floats, Array]:
    """Its values, their sizes and errors, and where it is not finite, which the others omit."""
    precision, value, size = x.precision, x.value, x.size
    # A scale may be folded into either operand first.
    relative, floor = 2 * precision.work_unit, precision.floor
    if precision.inputs.name == "float32":
        relative += SPLIT_OPERAND * precision.sums.unit
    if x.error is not bounded.EXACT:  # a matrix unit takes its operands in the inputs' dtype
        relative += 2 * precision.inputs.unit
        floor += underflow_allowance(precision.inputs)
    if precision.operands:  # hardware may cut to TF32, but rounds to float8
        relative += precision.operands.unit * (1 if precision.operands.is_a_byte else 2)
        floor += precision.operand_floor(size)
    slack = relative * size
    if x.slack is not bounded.EXACT:
        slack += x.slack
    np.add(slack, floor, out=slack, where=slack > 0)
    if x.finite and slack.max() < np.inf:
        return value, size, slack, np.zeros((1, 1), bool)
    bad = ~np.isfinite(slack) | np.isinf(value.rough)
    return value.where(bad, 0.0), np.where(bad, 0, size), np.where(bad, 0, slack), bad
