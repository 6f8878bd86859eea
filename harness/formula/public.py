"""The steps that a formula is written with.

An op's arrays are `Bounded`, and are evaluated at once. A reference's are `Traced`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from ..core.dtypes import Array
from . import choices, cumulative, family, functions, moves, rearranging, special, steps, traced
from .bounded import Bounded
from .traced import Kind, Traced, lift

A = TypeVar("A", Bounded, Traced)
Axis: TypeAlias = int | Sequence[int] | None  # None for all

# A sum over several axes may be one running total of this many terms. A longer one goes an axis at
# a time, since the bound on one running total would let nearly anything pass.
LONGEST_FLAT_SUM = 2**15


def _pointwise(step: Callable[..., Bounded], first: A, *others: Any) -> A:
    """Any operand may be the array that decides the result's kind."""
    values: tuple[Any, ...] = (first, *others)
    known = [each.arithmetic for each in values if isinstance(each, Bounded)]
    result: Any = step(*map(known[0].lift, values)) if known else traced.pointwise(step, *values)
    return cast(A, result)


def _along(kind: Kind, step: Callable[[Bounded], Bounded], x: A, axis: int) -> A:
    if isinstance(x, Bounded):
        return moves.along(step, x, axis)
    return traced.along(kind, step, lift(x), axis)


def _axes(x: Bounded | Traced, axis: Axis) -> list[int]:
    if axis is None or not x.ndim:
        return list(range(x.ndim))
    return sorted(range(x.ndim)[each] for each in np.ravel(axis))


def _reduced(kind: Kind, step: Callable[[Bounded], Bounded], x: A, axis: Axis, keepdims: bool) -> A:
    if isinstance(x, Bounded):
        for each in reversed(_axes(x, axis)):
            x = moves.reduced(step, x, each, keepdims)
        return x
    x = lift(x)
    axes = _axes(x, axis)
    flat = math.prod(x.shape[each] for each in axes) <= LONGEST_FLAT_SUM
    for together in [axes] if flat else [[each] for each in reversed(axes)]:
        x = traced.reduction(kind, step, x, together, keepdims)
    return x


# The softmax family.


def softmax(x: A, axis: int = -1) -> A:
    return _along("softmax", family.softmax, x, axis)


def log_softmax(x: A, axis: int = -1) -> A:
    return _along("softmax", family.log_softmax, x, axis)


def logsumexp(x: A, axis: Axis = -1, keepdims: bool = False) -> A:
    return _reduced("softmax", family.logsumexp, x, axis, keepdims)


def logcumsumexp(x: A, axis: int = -1) -> A:
    return _along("softmax", cumulative.logcumsumexp, x, axis)


def logaddexp(a: A, b: A | Array | float) -> A:
    return _pointwise(special.logaddexp, a, b)


def sigmoid(x: A) -> A:
    return _pointwise(special.sigmoid, x)


def log_sigmoid(x: A) -> A:
    return _pointwise(special.log_sigmoid, x)


# Functions of each value.


def exp(x: A) -> A:
    return _pointwise(functions.exp, x)


def expm1(x: A) -> A:
    return _pointwise(special.expm1, x)


def log(x: A) -> A:
    return _pointwise(functions.log, x)


def log1p(x: A) -> A:
    return _pointwise(special.log1p, x)


def tanh(x: A) -> A:
    return _pointwise(functions.tanh, x)


def erf(x: A) -> A:
    return _pointwise(special.erf, x)


def sin(x: A) -> A:
    return _pointwise(special.sin, x)


def cos(x: A) -> A:
    return _pointwise(special.cos, x)


def power(x: A, exponent: float) -> A:
    return _pointwise(partial(special.power, exponent=exponent), x)


def sqrt(x: A) -> A:
    return power(x, 0.5)


def xlogy(x: A, y: A) -> A:
    """x·log(y), which is 0 where x is."""
    if x is y:
        return _pointwise(special.x_log_x, x)
    zero = _pointwise(partial(choices.compared, operator.eq), x, 0.0)
    return x * log(where(zero, 1.0, y))


def detach(x: A) -> A:
    """The same values, through which no gradient passes."""
    return _pointwise(lambda x: x.detached() if x.tracked else x, x)


# Sums.


def sum(x: A, axis: Axis = -1, keepdims: bool = False) -> A:
    if isinstance(x, Traced) and 0 in x.shape:
        axes = tuple(_axes(x, axis))
        return lift(np.zeros(x.shape).sum(axes, keepdims=keepdims))
    return _reduced("reduction", steps.sum, x, axis, keepdims)


def mean(x: A, axis: Axis = -1, keepdims: bool = False) -> A:
    return sum(x, axis, keepdims) / math.prod(x.shape[each] for each in _axes(x, axis))


def cumsum(x: A, axis: int = -1) -> A:
    return _along("reduction", special.cumsum, x, axis)


# Choices.


def where(condition: A | Array, chosen: A | Array | float, otherwise: A | Array | float) -> A:
    """`chosen` where the condition holds, and `otherwise` elsewhere."""
    branches: tuple[Any, Any] = (chosen, otherwise)
    if isinstance(condition, np.ndarray) and any(isinstance(each, Bounded) for each in branches):
        return moves.where(condition, *branches)  # type: ignore[return-value]
    return _pointwise(choices.select, cast(A, condition), chosen, otherwise)


def maximum(a: A, b: A | Array | float) -> A:
    return _pointwise(choices.maximum, a, b)


def minimum(a: A, b: A | Array | float) -> A:
    return _pointwise(choices.minimum, a, b)


def clamp(x: A, min: A | Array | float | None = None, max: A | Array | float | None = None) -> A:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def abs(x: A) -> A:
    return _pointwise(choices.absolute, x)


def amax(x: A, axis: Axis = -1, keepdims: bool = False) -> A:
    return _reduced("reduction", choices.amax, x, axis, keepdims)


def amin(x: A, axis: Axis = -1, keepdims: bool = False) -> A:
    return -amax(-x, axis, keepdims)


# Moves.


def take(x: A, labels: Array) -> A:
    """The entry of each row at its label."""
    if isinstance(x, Bounded):
        return moves.take(x, labels)
    x = lift(x)
    columns = np.broadcast_to(labels, x.shape[:-1])[..., None]
    return rearranging.gathered(x, x.ndim - 1, columns).reshape(x.shape[:-1])


def concatenate(parts: Sequence[A], axis: int = -1) -> A:
    if isinstance(parts[0], Bounded):
        return moves.concatenate(parts, axis)
    return rearranging.concatenated([lift(part) for part in parts], axis)


def stack(parts: Sequence[A], axis: int = -1) -> A:
    shape = list(parts[0].shape)
    shape.insert(axis % (len(shape) + 1), 1)
    return concatenate([part.reshape(tuple(shape)) for part in parts], axis)
