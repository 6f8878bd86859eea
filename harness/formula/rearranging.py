"""The steps of a reference that only move data, and what each needs for a region of its result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from operator import itemgetter, methodcaller
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.dtypes import Array
from ..core.errors import UsageError
from . import moves, traced

if TYPE_CHECKING:
    from .bounded import Bounded, Shape
    from .traced import Part, Region, Traced


def permuted(x: Traced, axes: Iterable[int]) -> Traced:
    order = [axis % x.ndim for axis in axes]
    if order == list(range(x.ndim)):
        return x
    inverse = np.argsort(order).tolist()

    def step(x: Bounded) -> Bounded:
        forth, back = methodcaller("transpose", order), methodcaller("transpose", inverse)
        return moves.moved(x, forth, lambda g: moves.moved(g, back))

    def part(region: Region) -> Part:
        return [tuple(region[axis] for axis in inverse)], step

    return traced.Traced("move", [x.shape[axis] for axis in order], [x], part)


def reshaped(x: Traced, lengths: Sequence[int]) -> Traced:
    shape = np.empty(x.shape, []).reshape(lengths).shape  # of no bytes; NumPy works out a -1
    if shape == x.shape:
        return x
    # The trailing axes that both shapes have are cut alike.
    pairs = zip(shape[::-1], x.shape[::-1], strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    before, after = x.shape[: x.ndim - shared], shape[: len(shape) - shared]

    def part(region: Region) -> Part:
        wanted, head, tail = traced.shape_of(region), region[: len(after)], region[len(after) :]
        first, last = (_flat([span[end] for span in head], after) for end in (0, -1))
        box = _covering(first, last, before)
        if math.prod(map(len, box)) == math.prod(map(len, head)):
            return [box + tail], lambda x: x.reshape(wanted)

        def step(x: Bounded) -> Bounded:
            positions = _flat(np.ix_(*head), after) - _flat([span[0] for span in box], before)
            return x.reshape((-1, *traced.shape_of(tail)))[positions].reshape(wanted)

        return [box + tail], step

    return traced.Traced("move", shape, [x], part)


def _flat(index: Sequence[Any], shape: Shape) -> Any:
    return sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(index))


def _covering(first: int, last: int, shape: Shape) -> Region:
    """The smallest region that holds every flat position from the first to the last."""
    if not shape:
        return ()
    step = math.prod(shape[1:])
    rest = traced.whole(shape[1:])
    if first // step == last // step:
        rest = _covering(first % step, last % step, shape[1:])
    return (range(first // step, last // step + 1), *rest)


def broadcast_to(x: Traced, shape: Shape) -> Traced:
    if shape == x.shape:
        return x

    def part(region: Region) -> Part:
        wanted = traced.shape_of(region)
        return [traced.broadcast_region(region, x.shape)], lambda x: moves.broadcast_to(x, wanted)

    return traced.Traced("move", np.broadcast_shapes(x.shape, shape), [x], part)


def _with(items: tuple[Any, ...], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def selected(x: Traced, axis: int, positions: range | Array) -> Traced:
    """These entries along one axis."""
    if isinstance(positions, range) and positions == range(x.shape[axis]):
        return x

    def part(region: Region) -> Part:
        taken = positions[traced.slices(region)[axis]]
        if isinstance(taken, range) and taken.step == 1:
            return [_with(region, axis, taken)], lambda x: x
        array = np.asarray(taken)
        span = range(int(array.min()), int(array.max()) + 1)
        index = (*[slice(None)] * axis, array - span.start)
        return [_with(region, axis, span)], itemgetter(index)

    return traced.Traced("move", _with(x.shape, axis, len(positions)), [x], part)


def gathered(x: Traced, axis: int, positions: Array) -> Traced:
    """NumPy's take_along_axis."""
    _check_range(positions, x.shape[axis])

    def part(region: Region) -> Part:
        taken = positions[traced.slices(region)]

        def step(x: Bounded) -> Bounded:
            if axis == x.ndim - 1 and taken.shape[-1] == 1:  # which has a quicker gradient
                return moves.take(x, taken[..., 0] % x.shape[-1]).reshape(taken.shape)
            return moves.moved(x, lambda array: np.take_along_axis(array, taken, axis))

        return [_with(region, axis, range(x.shape[axis]))], step

    return traced.Traced("move", positions.shape, [x], part)


def _check_range(positions: Array, length: int) -> None:
    if positions.dtype.kind not in "iu":
        raise IndexError(f"an index holds integers, not {positions.dtype}")
    if positions.size and not -length <= positions.min() <= positions.max() < length:
        raise IndexError(
            f"indices from {positions.min()} to {positions.max()} do not fit an axis of {length}"
        )


def concatenated(parts: Sequence[Traced], axis: int) -> Traced:
    axis %= parts[0].ndim
    if len({_with(each.shape, axis, 0) for each in parts}) > 1:
        raise ValueError(f"arrays of {[each.shape for each in parts]} cannot be joined")
    starts = list(itertools.accumulate((each.shape[axis] for each in parts), initial=0))

    def step(*pieces: Bounded) -> Bounded:
        return moves.concatenate([piece for piece in pieces if piece.shape[axis]], axis)

    def part(region: Region) -> Part:
        wanted = region[axis]
        spans = [
            range(max(wanted.start, start) - start, min(wanted.stop, stop) - start)
            for start, stop in itertools.pairwise(starts)
        ]
        return [_with(region, axis, span) for span in spans], step

    return traced.Traced("move", _with(parts[0].shape, axis, starts[-1]), parts, part)


def indexed(x: Traced, index: Any) -> Traced:
    """NumPy's indexing."""
    items = _one_for_each_axis(index if isinstance(index, tuple) else (index,), x.shape)
    lengths = iter(x.shape)
    x = x.reshape([1 if item is None else next(lengths) for item in items])
    for axis, item in enumerate(items):
        if isinstance(item, slice):
            x = selected(x, axis, range(x.shape[axis])[item])
    picked = [axis for axis, item in enumerate(items) if isinstance(item, np.ndarray)]
    if not picked:
        return x
    for axis in picked:
        _check_range(items[axis], x.shape[axis])
    if x.ndim == len(picked) == 2 and _one_from_each_row(items[0], items[1], len(x)):
        return gathered(x, 1, items[1][:, None]).reshape(len(x))  # which goes in pieces of rows
    # The picked axes become one: where they stood if they are neighbours, and otherwise first.
    others = [axis for axis in range(x.ndim) if axis not in picked]
    at = picked[0] if picked[-1] - picked[0] < len(picked) else 0
    head, tail = ([x.shape[axis] for axis in axes] for axes in (others[:at], others[at:]))
    sizes = tuple(x.shape[axis] for axis in picked)
    flat = np.asarray(_flat([items[axis].astype(int) % x.shape[axis] for axis in picked], sizes))
    x = permuted(x, [*others[:at], *picked, *others[at:]]).reshape(*head, math.prod(sizes), *tail)
    return selected(x, at, flat.ravel()).reshape(*head, *flat.shape, *tail)


def _one_from_each_row(rows: Array, columns: Array, count: int) -> bool:
    return rows.shape == columns.shape and np.array_equal(rows, np.arange(count))


def _one_for_each_axis(index: tuple[Any, ...], shape: Shape) -> list[Any]:
    """Slices, arrays of integers, and None for a new axis."""
    items: list[Any] = []
    for item in index:
        if isinstance(item, traced.Traced):
            raise UsageError(
                "The reference indexes by a mask or an index that it computes from floats, so a "
                "rounding could change a shape. Choose with where() instead."
            )
        if item is None or item is ... or isinstance(item, slice):
            items.append(item)
        else:
            array = np.asarray(item)
            items += array.nonzero() if array.dtype == bool else [array]
    missing = len(shape) - sum(item is not None and item is not ... for item in items)
    if missing < 0:
        raise IndexError(f"too many indices for an array of {shape}")
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]
