"""Shrink a case by dropping rows, columns and heads, and by clearing channels."""

from collections.abc import Callable

import numpy as np

from ..core.dtypes import Array
from ..ops.case import Case
from ..search.failures import SHORT
from ..search.onsets import first_failing
from .best import Best
from .rounding import flatten, plain_sides
from .simplicity import FEW_VALUES, holders, in_use


def cut(best: Best) -> None:
    axes = [axis for axis in best.case.sizes if axis not in best.op.fixed_axes]
    for axis in (axis for axis in axes if axis not in ("rows", "n", "d")):
        _cut_axis(best, axis)
    if "rows" in axes:
        if best.case.rows > SHORT and not _keep_few(best, "rows"):
            _make_alike(best, "rows")
        _cut_axis(best, "rows")
    if "n" in axes and best.case.n > SHORT:
        _keep_few(best, "n")
    for axis in best.op.fixed_axes:
        _clear_channels(best, axis)
    if "n" in axes and best.case.n > SHORT:  # first, since a flat row can then be cut anywhere
        if best.op.signature.by_rows:
            flatten(best, "x")
        else:
            _make_alike(best, "n")
    for axis in sorted(axes, key=lambda axis: axis != "n"):
        _cut_axis(best, axis)


def _make_alike(best: Best, axis: str) -> None:
    """One entry repeated can be cut anywhere. Failing that, a second stays at one end."""
    case, notable = best.case, best.notable(axis)
    length = case.sizes[axis]
    for at in notable:
        alike = case.take(axis, np.full(length, at))
        # Plain labels sit on the loser, which raises the loss.
        if best.offer(alike) or best.offer(plain_sides(best, alike)):
            return
    for at in notable if axis == "n" else ():
        for other in notable:
            filler = [other] * (length - 1)
            if at != other and best.first(
                case.take(axis, np.array(kept)) for kept in ([*filler, at], [at, *filler])
            ):
                return


def _keep_few(best: Best, axis: str) -> bool:
    first, *others = best.notable(axis)
    choices = [[first], *(sorted([first, other]) for other in others), *([at] for at in others)]
    return any(best.take(best.case, axis, kept) for kept in (*choices, sorted([first, *others])))


def _cut_axis(best: Best, axis: str) -> None:
    extent = best.space.extent(axis)
    if best.case.sizes[axis] == 1:
        return
    _keep_few(best, axis)
    for way in range(3):
        case, length = best.case, best.case.sizes[axis]
        notable = best.notable(axis)
        # From the most wanted position to the least: the notable ones, the start, or the end.
        everything = np.arange(length)
        notable_first = np.r_[notable, np.delete(everything, notable)]
        order = (notable_first, everything, everything[::-1])[way]

        def fails(size: int, case: Case = case, order: Array = order) -> bool:
            return size >= len(order) or best.take(case, axis, np.sort(order[:size]))

        edges = (2**power + step for power in range(length.bit_length()) for step in (0, 1))
        if extent.only:
            next(filter(fails, sorted(extent.only)), None)
        elif length <= 64 or not _is_edge(fails, length):
            first_failing(fails, [*sorted({size for size in edges if size < length}), length])
    if best.case.sizes[axis] <= FEW_VALUES:
        for position in reversed(range(best.case.sizes[axis])):
            best.take(best.case, axis, np.delete(np.arange(best.case.sizes[axis]), position))


def _is_edge(fails: Callable[[int], bool], length: int) -> bool:
    """Whether a long case passes just below its length and at some far shorter ones."""
    return not any(map(fails, (3, 33, length // 2 + 1, length - 2, length - 1)))


def _clear_channels(best: Best, axis: str) -> None:
    """An axis that cannot be cut can still be mostly zeros: clear ever smaller stretches of it."""
    names = holders(best.case, axis)

    def used() -> Array:
        return np.flatnonzero(np.any([in_use(best.case, name, axis) for name in names], axis=0))

    def without(cleared: Array) -> Case:
        arrays = {name: best.case[name].copy() for name in names}
        for name, array in arrays.items():
            np.moveaxis(array, best.case.roles[name].axes.index(axis), 0)[cleared] = 0
        return best.case.with_arrays(**arrays)

    if not names:
        return
    # The channel at fault, or those that the first argument reads.
    read = np.flatnonzero(in_use(best.case, names[0], axis))
    best.first(without(np.setdiff1d(used(), kept)) for kept in (best.notable(axis)[:1], read))
    width = len(used())
    while width := width // 2:
        left = used()
        for start in range(0, len(left), width):
            best.offer(without(left[start : start + width]))
        if len(used()) > FEW_VALUES * width:  # it needs most of them
            return
