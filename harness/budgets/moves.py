"""Steps that only move, mask or select data, and so add no error."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from ..core import program
from ..core.dtypes import Array
from ..core.errors import UsageError
from ..core.program import Kind, Step
from . import bounded, recording, steps
from .recording import recorded

if TYPE_CHECKING:
    from .bounded import Bounded, Operand, Shape


@recorded(recording.moved)
def moved(
    x: Bounded, move: Callable[[Array], Array], back: Callable[[Bounded], Bounded] | None = None
) -> Bounded:
    """Any rearrangement. Without `back`, its gradient is found by moving the positions too."""

    def by_position(g: Bounded) -> Bounded:
        positions = np.arange(math.prod(x.shape)).reshape(x.shape)
        return added_at(g, np.ravel(move(positions)), x.shape)

    error = x.error if x.error is bounded.EXACT else move(x.error)
    return x.arithmetic.bounded(x.value.view(move), error, (x, back or by_position))


@recorded(program.reshaped)
def reshaped(x: Bounded, shape: Shape) -> Bounded:
    error = x.error if x.error is bounded.EXACT else x.error.reshape(shape)
    return x.arithmetic.bounded(x.value.reshape(shape), error, (x, lambda g: g.reshape(x.shape)))


def added_at(g: Bounded, positions: Array, shape: Shape) -> Bounded:
    """An array of this shape, with each entry of g added at its position."""
    order = np.argsort(positions, kind="stable")
    places = positions[order]
    repeat = np.arange(len(places)) - np.searchsorted(places, places)
    # A row for each position lists the entries that go there.
    table = np.full((math.prod(shape), repeat.max() + 1), -1)
    table[places, repeat] = order
    terms = where(table >= 0, g.reshape((-1,))[table], 0.0)
    return (terms if table.shape[1] == 1 else steps.sum(terms)).reshape(shape)


def broadcast_to(x: Bounded, shape: Shape) -> Bounded:
    # Reverse mode adds a gradient up over whichever axes are too long for its operand.
    return moved(x, lambda array: np.broadcast_to(array, shape), lambda g: g)


def where(condition: Array, chosen: Operand, otherwise: Operand) -> Bounded:
    """`chosen` where the condition holds, and `otherwise` elsewhere."""
    known = [each for each in (chosen, otherwise) if isinstance(each, bounded.Bounded)]
    if not known or isinstance(condition, bounded.Bounded):
        raise UsageError("where takes an array of booleans, and at least one array of the formula.")
    arithmetic = known[0].arithmetic
    return _chosen(condition, arithmetic.lift(chosen), arithmetic.lift(otherwise))


def _where_step(condition: Array, first: Step, second: Step) -> Step:
    operands = [program.given(np.asarray(condition)), first, second]
    return program.pointwise("where", Kind.MOVE, np.where, operands, recording.DTYPE)


@recorded(_where_step)
def _chosen(condition: Array, first: Bounded, second: Bounded) -> Bounded:
    exact = first.error is bounded.EXACT and second.error is bounded.EXACT
    return first.arithmetic.bounded(
        second.value.where(condition, first.value),
        bounded.EXACT if exact else np.where(condition, first.error, second.error),
        (first, lambda g: where(condition, g, 0.0)),
        (second, lambda g: where(condition, 0.0, g)),
    )


@recorded(recording.taken)
def take(x: Bounded, labels: Array) -> Bounded:
    """The entry of each row at its label."""
    columns = np.broadcast_to(labels, x.shape[:-1])[..., None]
    return moved(
        x,
        lambda array: np.take_along_axis(array, columns, -1)[..., 0],
        lambda g: where(np.arange(x.shape[-1]) == columns, g.reshape(columns.shape), 0.0),
    )


def concatenate(parts: Sequence[Bounded], axis: int = -1) -> Bounded:
    return _joined(axis, *parts) if parts[1:] else parts[0]


def _join_step(axis: int, *parts: Step) -> Step:
    def join(*arrays: Array) -> Array:
        return np.concatenate(arrays, axis)

    shape = join(*(np.empty(part.shape, []) for part in parts)).shape
    return Step("concatenate", Kind.MOVE, join, parts, shape, recording.DTYPE)


@recorded(_join_step)
def _joined(axis: int, *parts: Bounded) -> Bounded:
    first, *rest = parts
    error = bounded.EXACT
    if any(part.error is not error for part in parts):
        error = np.concatenate([np.broadcast_to(part.error, part.shape) for part in parts], axis)
    sources, start = [], 0
    for part in parts:
        span = slice(start, start + part.shape[axis])
        sources.append((part, itemgetter((*[slice(None)] * (axis % part.ndim), span))))
        start = span.stop
    value = first.value.joined([part.value for part in rest], axis)
    return first.arithmetic.bounded(value, error, *sources)


def moved_axis(x: Bounded, source: int, destination: int) -> Bounded:
    return moved(
        x,
        lambda array: np.moveaxis(array, source, destination),
        lambda g: moved_axis(g, destination, source),
    )


def along(step: Callable[[Bounded], Bounded], x: Bounded, axis: int) -> Bounded:
    """Run a step that works on the last axis along another."""
    return step(x.swapaxes(axis, -1)).swapaxes(axis, -1)


def reduced(step: Callable[[Bounded], Bounded], x: Bounded, axis: int, keepdims: bool) -> Bounded:
    """Run a step that removes the last axis along any."""
    axis %= x.ndim
    result = step(x if axis == x.ndim - 1 else moved_axis(x, axis, -1))
    return result.reshape((*x.shape[:axis], 1, *x.shape[axis + 1 :])) if keepdims else result
