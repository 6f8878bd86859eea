"""The functions that references use beyond those of the ops: powers, log1p, sigmoid and so on."""

import math
from collections.abc import Callable
from operator import itemgetter

import numpy as np

from ..core import program
from ..core.dtypes import Array, Floats
from ..core.program import Kind
from ..oracle.number import Number
from . import choices, elementary, family, moves
from .bounded import Bounded
from .recording import DTYPE, on_rows, pointwise, recorded

# The finer tiers lack erf, sin, cos and expm1, so these come from float64's, with this much error.
LIBRARY_ERROR = 2.0**-50
# A fast sine, and the common polynomials for erf, are off by this many units even near a zero.
ABSOLUTE_UNITS = 16


def _step(x: Bounded, value: Number, error: Floats, slope: Callable[[Bounded], Bounded]) -> Bounded:
    error = np.where(np.isfinite(x.slack) & (error >= 0), error, np.inf)
    return x.arithmetic.bounded(value, error, (x, slope))


def power(x: Bounded, exponent: float) -> Bounded:
    """It may be formed as exp(exponent·log x), which rounds that product."""
    if exponent == 0:
        return x.arithmetic.exact(np.ones(x.shape))
    if exponent == 1:
        return x
    if exponent == 2:
        return x * x
    return _power(x, exponent)


@recorded(lambda x, power: program.pointwise("pow", Kind.FUNCTION, lambda a: a**power, [x], DTYPE))
def _power(x: Bounded, exponent: float) -> Bounded:
    precision, operand = x.precision, x.value.rough
    plain = np.power(operand, float(exponent))
    size = np.abs(plain)
    edge = ~(np.isfinite(operand) & np.isfinite(plain) & x.value.nonzero)
    base = (x.value * np.sign(operand)).where(edge, 1.0)
    value = ((base.log() * float(exponent)).exp() * np.sign(plain)).where(edge, plain)

    slack = choices.read_error(x)
    share = slack / x.size
    ends = (np.log1p(share), np.log1p(-np.minimum(share, 1.0)))
    moved = size * np.maximum(*(np.abs(np.expm1(exponent * end)) for end in ends))
    if exponent > 0:  # the interval may reach across 0
        moved = np.where(share < 1, moved, (x.size + slack) ** exponent + size)
    logarithm = np.abs(exponent * np.log(np.maximum(x.size, precision.sum_floor)))
    rounded_exponent = x.arithmetic.lift(exponent).error / abs(exponent)
    relative = precision.call + abs(exponent) * precision.fast_log
    relative += (8 * precision.sums.unit + rounded_exponent) * logarithm
    error = moved + np.expm1(relative) * (size + moved) + precision.floor
    error = np.where(np.isinf(operand) | ((operand == 0) & (slack == 0)), 0.0, error)
    return _step(x, value, error, lambda g: g * (power(x, exponent - 1) * exponent))


@pointwise("log1p", Kind.FUNCTION, np.log1p)
def log1p(x: Bounded) -> Bounded:
    """Near 0 it keeps its relative accuracy, which is the reason to call it."""
    share = np.minimum(x.slack / np.abs((x.value + 1.0).rough), 1.0)
    return elementary.applied(
        x,
        np.log1p,
        carried=lambda size: -np.log1p(-share),
        relative=2 * x.precision.call,
        slope=lambda g, result: g / (1 + x),
    )


@pointwise("expm1", Kind.FUNCTION, np.expm1)
def expm1(x: Bounded) -> Bounded:
    precision, operand = x.precision, x.value.rough
    plain = np.expm1(operand)
    moved = np.exp(operand + x.slack) * -np.expm1(-x.slack)
    exponent = np.where(operand > 0, x.size, 0.0)
    relative = 2 * precision.call + 4 * precision.sums.unit * exponent + LIBRARY_ERROR
    error = moved + relative * (np.abs(plain) + moved) + precision.floor
    return _step(x, x.value.like(plain), error, lambda g: g * (expm1(x) + 1))


def _of_float64(
    x: Bounded, plain: Array, moved: Floats, slope: Callable[[Bounded], Bounded]
) -> Bounded:
    """A function whose values lie between −1 and 1."""
    precision = x.precision
    moved = np.minimum(moved, 2.0)
    error = moved + precision.call * (np.abs(plain) + moved)
    error += ABSOLUTE_UNITS * precision.sums.unit + LIBRARY_ERROR
    return _step(x, x.value.like(np.asarray(plain)), error, slope)


_erf = np.vectorize(math.erf, otypes=[np.float64])


@pointwise("erf", Kind.FUNCTION, _erf)
def erf(x: Bounded) -> Bounded:
    at_zero = 2 / math.sqrt(math.pi)
    steepest = at_zero * np.exp(-(np.maximum(x.size - x.slack, 0) ** 2))
    plain = _erf(x.value.rough)
    return _of_float64(x, plain, steepest * x.slack, lambda g: g * elementary.exp(-x * x) * at_zero)


def _turned(x: Bounded) -> Floats:
    """Taking whole turns out of an angle may round it."""
    return np.asarray(x.slack + 2 * x.precision.sums.unit * x.size)


@pointwise("sin", Kind.FUNCTION, np.sin)
def sin(x: Bounded) -> Bounded:
    return _of_float64(x, np.sin(x.value.rough), _turned(x), lambda g: g * cos(x))


@pointwise("cos", Kind.FUNCTION, np.cos)
def cos(x: Bounded) -> Bounded:
    return _of_float64(x, np.cos(x.value.rough), _turned(x), lambda g: -g * sin(x))


@pointwise("log", Kind.FUNCTION, lambda x: x * np.log(np.where(x == 0, 1, x)))
def x_log_x(x: Bounded) -> Bounded:
    """One step, since it is continuous at 0, where its two factors' errors would not be."""
    precision, operand = x.precision, x.value.rough
    edge = ~((operand > 0) & np.isfinite(operand))
    base = x.value.where(edge, 1.0)
    value = (base * base.log()).where(edge, np.where(operand < 0, np.nan, operand))
    slack = choices.read_error(x)
    # Over an interval of this width, the mean slope is within 2 of the log of its far end.
    moved = np.where(slack > 0, slack * (np.abs(np.log(x.size + slack)) + 2), 0.0)
    error = moved + (precision.call + 2 * precision.work_unit) * (np.abs(value.rough) + moved)
    error += precision.fast_log * x.size + precision.floor
    return _step(x, value, error, lambda g: g * (elementary.log(x) + 1))


# These are the softmax family on rows of two, and so have its budgets.


def _on_pairs(step: Callable[[Bounded], Bounded], a: Bounded, b: Bounded) -> Bounded:
    shape = np.broadcast_shapes(a.shape, b.shape)
    columns = [moves.broadcast_to(each, shape).reshape((1, -1)) for each in (a, b)]
    return step(moves.concatenate(columns, axis=0).mT).reshape(shape)


def logaddexp(a: Bounded, b: Bounded) -> Bounded:
    return _on_pairs(family.logsumexp, a, b)


def _first(pairs: Bounded) -> Bounded:
    return moves.take(pairs, np.zeros(pairs.shape[0], int))


def sigmoid(x: Bounded) -> Bounded:
    return _on_pairs(lambda pairs: _first(family.softmax(pairs)), x, x.arithmetic.lift(0.0))


def log_sigmoid(x: Bounded) -> Bounded:
    return _on_pairs(lambda pairs: _first(family.log_softmax(pairs)), x, x.arithmetic.lift(0.0))


@recorded(on_rows("cumsum", Kind.SUM, lambda x: x.cumsum(-1)))
def cumsum(x: Bounded) -> Bounded:
    """Each prefix in any order, in the accumulator."""
    precision, value, n = x.precision, x.value, x.shape[-1]
    for span in (2**level for level in range((n - 1).bit_length())):
        head, later, earlier = (
            value.view(itemgetter((..., part)))
            for part in (slice(span), slice(span, None), slice(-span))
        )
        value = head.joined([later + earlier], -1)
    whole, count = np.cumsum(x.size + x.slack, axis=-1), np.arange(1, n + 1)
    error = np.cumsum(np.broadcast_to(x.slack, x.shape), axis=-1)
    error += count * (2 * precision.sums.unit * whole + precision.sum_floor) + precision.floor
    error += 2 * precision.work_unit * np.where(np.isinf(value.rough), 0, np.abs(value.rough))
    error = np.where(whole <= precision.largest_sum, error, np.inf)
    return _step(x, value, error, lambda g: cumsum(g[..., ::-1])[..., ::-1])
