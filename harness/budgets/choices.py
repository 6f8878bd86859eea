"""Steps that compare values, where a rounding can send a sound kernel the other way.

A condition is an array of ones and zeros, with an error of 1 wherever it could go either way.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core import program
from ..core.dtypes import Array, Floats
from ..core.program import Kind, Step
from . import moves, steps
from .bounded import EXACT, Bounded
from .recording import DTYPE, on_rows, pointwise, recorded


def condition(like: Bounded, holds: Array, unsure: Array) -> Bounded:
    arithmetic = like.arithmetic
    value = arithmetic.tier(np.asarray(holds, np.float64))
    return arithmetic.bounded(value, np.asarray(unsure, np.float64) if unsure.any() else EXACT)


def read_error(x: Bounded) -> Floats:
    """A subnormal may also be read as zero."""
    return np.asarray(x.slack + np.where(x.size < x.precision.sum_floor, x.size, 0.0))


def _difference(a: Bounded, b: Bounded) -> Floats:
    """Equal infinities differ by 0."""
    infinite = np.isinf(a.value.rough) & (a.value.rough == b.value.rough)
    return np.where(infinite, 0.0, (a.value - b.value).rough)


def _comparison(relation: Callable[[Array, Any], Array], a: Step, b: Step) -> Step:
    kind = Kind.MOVE if relation in (operator.eq, operator.ne) else Kind.CHOICE
    return program.pointwise("compare", kind, lambda a, b: relation(a, b) * 1.0, [a, b], DTYPE)


@recorded(_comparison)
def compared(relation: Callable[[Array, float], Array], a: Bounded, b: Bounded) -> Bounded:
    if a is b:  # a test for NaN, which no rounding changes
        return condition(a, relation(_difference(a, a), 0.0), np.isinf(a.slack))
    difference, margin = _difference(a, b), read_error(a) + read_error(b)
    return condition(a, relation(difference, 0.0), (margin > 0) & ~(np.abs(difference) > margin))


@pointwise("not", Kind.MOVE, lambda holds: 1 - holds)
def negated(holds: Bounded) -> Bounded:
    return condition(holds, holds.value.rough == 0, holds.error > 0)


@pointwise("where", Kind.MOVE, np.where)
def select(holds: Bounded, chosen: Bounded, otherwise: Bounded) -> Bounded:
    """Where the condition is unsure, either branch is right. As ever, that bound is doubled."""
    plain = moves.where(holds.value.rough != 0, chosen, otherwise)
    unsure = holds.error > 0
    if not unsure.any():
        return plain
    apart = 2 * np.abs(_difference(chosen, otherwise)) + chosen.slack + otherwise.slack
    return holds.arithmetic.bounded(
        plain.value,
        np.where(unsure, np.where(np.isnan(apart), np.inf, apart), plain.error),
        (chosen, lambda g: _only(holds, g)),
        (otherwise, lambda g: _only(negated(holds), g)),
    )


def _only(holds: Bounded, g: Bounded) -> Bounded:
    return select(holds, g, g.arithmetic.lift(0.0))


@pointwise("maximum", Kind.MOVE, np.maximum)
def maximum(a: Bounded, b: Bounded) -> Bounded:
    """Exact, but the loser's error counts as far as it reaches past the winner."""
    difference = _difference(a, b)
    first = (difference >= 0) | np.isnan(a.value.rough)
    error = EXACT
    if a.error is not EXACT or b.error is not EXACT:
        reach = np.where(first, b.slack, a.slack) - np.abs(difference)
        error = np.maximum(np.where(first, a.slack, b.slack), reach)
        error = np.where(np.isnan(error), np.inf, error)

    def wins() -> Bounded:
        """At a tie, libraries give the gradient to either, or half to each."""
        unsure = ~(np.abs(difference) > read_error(a) + read_error(b))
        return a >= b if a.arithmetic.recording else condition(a, first, unsure)

    return a.arithmetic.bounded(
        b.value.where(first, a.value),
        error,
        (a, lambda g: _only(wins(), g)),
        (b, lambda g: _only(negated(wins()), g)),
    )


def minimum(a: Bounded, b: Bounded) -> Bounded:
    return -maximum(-a, -b)


def absolute(x: Bounded) -> Bounded:
    return maximum(x, -x)


@recorded(on_rows("amax", Kind.MOVE, lambda x: x.max(-1, keepdims=True), reduces=True))
def row_maximum(x: Bounded) -> Bounded:
    top = np.asarray(x.value.rough.argmax(axis=-1))  # NaN outranks all
    peak, column = moves.take(x, top), (*x.shape[:-1], 1)
    gap = _difference(peak.reshape(column), x)
    error = EXACT
    if x.error is not EXACT:
        reach = (x.slack - gap).max(axis=-1)
        error = np.where(np.isnan(reach), np.inf, reach)

    def gradient(g: Bounded) -> Bounded:
        if x.arithmetic.recording:  # which entry wins must follow the run's own values
            winners = compared(operator.eq, x, row_maximum(x.detached()).reshape(column))
            return g.reshape(column) * winners / steps.sum(winners, keepdims=True)
        rivals = ~(gap > read_error(x) + read_error(peak).reshape(column))
        unsure = rivals & (rivals.sum(axis=-1, keepdims=True) > 1)
        at_top = np.arange(x.shape[-1]) == top[..., None]
        return _only(condition(x, at_top, unsure), g.reshape(column))

    return x.arithmetic.bounded(peak.value, error, (x, gradient))
