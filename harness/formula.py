"""Write a reference as a formula, and softfuzz derives its true value, budget and gradient.

    from softfuzz.formula import log_softmax, take, tanh

    def capped_loss(x, labels):
        return -take(log_softmax(30 * tanh(x / 30)), labels)

A reference's floating-point arguments arrive as `Bounded` arrays, which have the arithmetic
operators, `**`, `@`, comparisons, indexing, `shape`, `reshape`, `swapaxes`, `T` and `mT`. Labels
and masks arrive as NumPy arrays. Reductions are over the last axis unless `axis` says otherwise.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from .budgets import choices, cumulative, elementary, family, moves, special, steps
from .budgets.bounded import Bounded as Bounded
from .budgets.bounded import Operand
from .core.dtypes import Array

Axis: TypeAlias = int | Sequence[int] | None  # None for all


def _pointwise(step: Callable[..., Bounded], *operands: Operand) -> Bounded:
    known = [each.arithmetic for each in operands if isinstance(each, Bounded)]
    if not known:
        raise TypeError("A step of softfuzz.formula takes at least one array of the formula.")
    return step(*map(known[0].lift, operands))


def _of_each_value(step: Callable[[Bounded], Bounded]) -> Callable[[Bounded], Bounded]:
    return functools.wraps(step)(lambda x: _pointwise(step, x))


def _along(step: Callable[[Bounded], Bounded], x: Bounded, axis: int) -> Bounded:
    return _pointwise(lambda x: moves.along(step, x, axis), x)


def _axes(x: Bounded, axis: Axis) -> list[int]:
    if axis is None or not x.ndim:
        return list(range(x.ndim))
    return sorted(range(x.ndim)[each] for each in np.ravel(axis))


def _reduced(step: Callable[[Bounded], Bounded], x: Bounded, axis: Axis, keepdims: bool) -> Bounded:
    for each in reversed(_axes(x, axis)):
        x = _pointwise(functools.partial(moves.reduced, step, axis=each, keepdims=keepdims), x)
    return x


# The softmax family.


def softmax(x: Bounded, axis: int = -1) -> Bounded:
    return _along(family.softmax, x, axis)


def log_softmax(x: Bounded, axis: int = -1) -> Bounded:
    return _along(family.log_softmax, x, axis)


def logsumexp(x: Bounded, axis: Axis = -1, keepdims: bool = False) -> Bounded:
    return _reduced(family.logsumexp, x, axis, keepdims)


def logcumsumexp(x: Bounded, axis: int = -1) -> Bounded:
    return _along(cumulative.logcumsumexp, x, axis)


def logaddexp(a: Bounded, b: Operand) -> Bounded:
    return _pointwise(special.logaddexp, a, b)


# Functions of each value.

sigmoid = _of_each_value(special.sigmoid)
log_sigmoid = _of_each_value(special.log_sigmoid)
exp = _of_each_value(elementary.exp)
expm1 = _of_each_value(special.expm1)
log = _of_each_value(elementary.log)
log1p = _of_each_value(special.log1p)
tanh = _of_each_value(elementary.tanh)
erf = _of_each_value(special.erf)
sin = _of_each_value(special.sin)
cos = _of_each_value(special.cos)
abs = _of_each_value(choices.absolute)


def power(x: Bounded, exponent: float) -> Bounded:
    return _pointwise(lambda x: special.power(x, exponent), x)


def sqrt(x: Bounded) -> Bounded:
    return power(x, 0.5)


def xlogy(x: Bounded, y: Bounded) -> Bounded:
    """x·log(y), which is 0 where x is."""
    if x is y:
        return _pointwise(special.x_log_x, x)
    return x * log(where(x == 0, 1.0, y))


def detach(x: Bounded) -> Bounded:
    """The same values, through which no gradient passes."""
    return _pointwise(lambda x: x.detached() if x.tracked else x, x)


# Sums.


def sum(x: Bounded, axis: Axis = -1, keepdims: bool = False) -> Bounded:
    return _reduced(steps.row_sum, x, axis, keepdims)


def mean(x: Bounded, axis: Axis = -1, keepdims: bool = False) -> Bounded:
    return sum(x, axis, keepdims) / math.prod(x.shape[each] for each in _axes(x, axis))


def cumsum(x: Bounded, axis: int = -1) -> Bounded:
    return _along(special.cumsum, x, axis)


# Choices.


def where(condition: Bounded | Array, chosen: Operand, otherwise: Operand) -> Bounded:
    """`chosen` where the condition holds, and `otherwise` elsewhere."""
    if isinstance(condition, np.ndarray):
        return moves.where(condition, chosen, otherwise)
    return _pointwise(choices.select, condition, chosen, otherwise)


def maximum(a: Bounded, b: Operand) -> Bounded:
    return _pointwise(choices.maximum, a, b)


def minimum(a: Bounded, b: Operand) -> Bounded:
    return _pointwise(choices.minimum, a, b)


def clamp(x: Bounded, min: Operand | None = None, max: Operand | None = None) -> Bounded:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def amax(x: Bounded, axis: Axis = -1, keepdims: bool = False) -> Bounded:
    return _reduced(choices.row_maximum, x, axis, keepdims)


def amin(x: Bounded, axis: Axis = -1, keepdims: bool = False) -> Bounded:
    return -amax(-x, axis, keepdims)


# Moves.


def take(x: Bounded, labels: Array) -> Bounded:
    """The entry of each row at its label."""
    return _pointwise(lambda x: moves.take(x, labels), x)


def concatenate(parts: Sequence[Bounded], axis: int = -1) -> Bounded:
    return _pointwise(lambda *arrays: moves.concatenate(arrays, axis), *parts)


def stack(parts: Sequence[Bounded], axis: int = -1) -> Bounded:
    shape = list(parts[0].shape)
    shape.insert(axis % (len(shape) + 1), 1)
    return concatenate([part.reshape(tuple(shape)) for part in parts], axis)
