"""Steps that compare values, where a rounding can send a sound kernel the other way.

A condition is an array of ones and zeros, with an error of 1 wherever it could go either way.
"""

from collections.abc import Callable

import numpy as np

from ..core.dtypes import Array, Floats
from . import moves
from .bounded import EXACT, Bounded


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


def compared(relation: Callable[[Array, float], Array], a: Bounded, b: Bounded) -> Bounded:
    if a is b:  # a test for NaN, which no rounding changes
        return condition(a, relation(_difference(a, a), 0.0), np.isinf(a.slack))
    difference, margin = _difference(a, b), read_error(a) + read_error(b)
    return condition(a, relation(difference, 0.0), (margin > 0) & ~(np.abs(difference) > margin))


def negated(holds: Bounded) -> Bounded:
    return condition(holds, holds.value.rough == 0, holds.error > 0)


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
        return condition(a, first, ~(np.abs(difference) > read_error(a) + read_error(b)))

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


def amax(x: Bounded, axis: int = -1, keepdims: bool = False) -> Bounded:
    return moves.reduced(_row_maximum, x, axis, keepdims)


def _row_maximum(x: Bounded) -> Bounded:
    top = np.asarray(x.value.rough.argmax(axis=-1))  # NaN outranks all
    peak, column = moves.take(x, top), (*x.shape[:-1], 1)
    gap = _difference(peak.reshape(column), x)
    error = EXACT
    if x.error is not EXACT:
        reach = (x.slack - gap).max(axis=-1)
        error = np.where(np.isnan(reach), np.inf, reach)

    def gradient(g: Bounded) -> Bounded:
        rivals = ~(gap > read_error(x) + read_error(peak).reshape(column))
        unsure = rivals & (rivals.sum(axis=-1, keepdims=True) > 1)
        at_top = np.arange(x.shape[-1]) == top[..., None]
        return _only(condition(x, at_top, unsure), g.reshape(column))

    return x.arithmetic.bounded(peak.value, error, (x, gradient))


class _Ranking:
    """Each row from its largest entry down. Entries that may change places are `unsure`."""

    def __init__(self, x: Bounded) -> None:
        self.order = np.argsort(-x.value.rough, axis=-1, kind="stable")
        self.sorted = moves.moved(x, lambda array: np.take_along_axis(array, self.order, -1))
        values, doubt = self.sorted.value.rough, 2 * read_error(self.sorted)
        lowest = np.minimum.accumulate(values - doubt, axis=-1)
        highest = np.maximum.accumulate((values + doubt)[..., ::-1], axis=-1)[..., ::-1]
        overlap = ~(lowest[..., :-1] > highest[..., 1:])
        self.unsure = np.zeros(x.shape, bool)
        self.unsure[..., :-1] |= overlap
        self.unsure[..., 1:] |= overlap
        # Whichever entry ends up in a place, it lies between these two.
        self.reach = np.where(np.isinf(values) & (doubt == 0), 0, highest - lowest)


def descending(x: Bounded) -> Bounded:
    ranking = _Ranking(x)
    error = ranking.sorted.error
    if error is not EXACT:
        reach = np.where(np.isnan(ranking.reach), np.inf, ranking.reach)
        error = np.where(ranking.unsure, np.maximum(error, reach), error)

    def gradient(g: Bounded) -> Bounded:
        any_other = 4 * (g.size + g.slack).max(axis=-1, keepdims=True)
        return g.allowing(np.where(ranking.unsure, any_other, 0))

    return x.arithmetic.bounded(ranking.sorted.value, error, (ranking.sorted, gradient))


def descending_order(x: Bounded) -> Bounded:
    """Column numbers. One that is unsure may be any other."""
    ranking = _Ranking(x)
    value = x.arithmetic.tier(ranking.order.astype(np.float64))
    return x.arithmetic.bounded(value, np.where(ranking.unsure, float(x.shape[-1]), 0.0))
