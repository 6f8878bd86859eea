"""The steps that a formula is written with."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from ..core.dtypes import Array
from . import choices, cumulative, elementary, family, moves, special, steps
from .bounded import Bounded, Operand

Axis: TypeAlias = int | Sequence[int] | None  # None for all


def _pointwise(step: Callable[..., Bounded], *operands: Operand) -> Bounded:
    known = [each.arithmetic for each in operands if isinstance(each, Bounded)]
    if not known:
        raise TypeError("A step of softfuzz.formula takes at least one array of the formula.")
    return step(*map(known[0].lift, operands))


def _along(step: Callable[[Bounded], Bounded], x: Bounded, axis: int) -> Bounded:
    return _pointwise(lambda x: moves.along(step, x, axis), x)


def _axes(x: Bounded, axis: Axis) -> list[int]:
    if axis is None or not x.ndim:
        return list(range(x.ndim))
    return sorted(range(x.ndim)[each] for each in np.ravel(axis))


def _reduced(step: Callable[[Bounded], Bounded], x: Bounded, axis: Axis, keepdims: bool) -> Bounded:
    for each in reversed(_axes(x, axis)):
        x = _pointwise(partial(moves.reduced, step, axis=each, keepdims=keepdims), x)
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


def sigmoid(x: Bounded) -> Bounded:
    return _pointwise(special.sigmoid, x)


def log_sigmoid(x: Bounded) -> Bounded:
    return _pointwise(special.log_sigmoid, x)


# Functions of each value.


def exp(x: Bounded) -> Bounded:
    return _pointwise(elementary.exp, x)


def expm1(x: Bounded) -> Bounded:
    return _pointwise(special.expm1, x)


def log(x: Bounded) -> Bounded:
    return _pointwise(elementary.log, x)


def log1p(x: Bounded) -> Bounded:
    return _pointwise(special.log1p, x)


def tanh(x: Bounded) -> Bounded:
    return _pointwise(elementary.tanh, x)


def erf(x: Bounded) -> Bounded:
    return _pointwise(special.erf, x)


def sin(x: Bounded) -> Bounded:
    return _pointwise(special.sin, x)


def cos(x: Bounded) -> Bounded:
    return _pointwise(special.cos, x)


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
    return _reduced(steps.sum, x, axis, keepdims)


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


def abs(x: Bounded) -> Bounded:
    return _pointwise(choices.absolute, x)


def amax(x: Bounded, axis: Axis = -1, keepdims: bool = False) -> Bounded:
    return _reduced(choices.amax, x, axis, keepdims)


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
