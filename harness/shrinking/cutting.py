"""Shrink a case by dropping rows, columns and heads, and by clearing channels."""

from collections.abc import Callable

import numpy as np

from ..core.dtypes import Array
from ..inputs.case import Case
from ..search.onsets import first_failing
from ..search.trial import SHORT
from .interventions import plain_sides
from .shrinker import Shrinker
from .simplicity import FEW_VALUES, channel_axes, holders, in_use, used_channels
from .values import flatten


def cut(shrinker: Shrinker) -> None:
    sizes = shrinker.case.sizes
    for axis in sorted(sizes, key=sizes.__getitem__)[::-1] if shrinker.reshapes else ():
        _cut_axis(shrinker, axis)
    axes = [axis for axis in sizes if axis not in shrinker.op.inputs.fixed_axes]
    for axis in (axis for axis in axes if axis not in ("rows", "n", "d")):
        _cut_axis(shrinker, axis)
    if "rows" in axes:
        if shrinker.case.rows > SHORT and not _keep_few(shrinker, "rows"):
            _make_alike(shrinker, "rows")
        _cut_axis(shrinker, "rows")
    if "n" in axes and shrinker.case.n > SHORT:
        _keep_few(shrinker, "n")
    for axis in shrinker.op.inputs.fixed_axes:
        _clear_channels(shrinker, axis)
    for axis in channel_axes(shrinker.op):
        _used_channels_first(shrinker, axis)
    if "n" in axes and shrinker.case.n > SHORT:  # first, since a flat row can then be cut anywhere
        if shrinker.op.signature.by_rows:
            flatten(shrinker, "x")
        else:
            _make_alike(shrinker, "n")
    for axis in sorted(axes, key=lambda axis: axis != "n"):
        _cut_axis(shrinker, axis)


def _make_alike(shrinker: Shrinker, axis: str) -> None:
    """One entry repeated can be cut anywhere. Failing that, a second stays at one end."""
    case, notable = shrinker.case, shrinker.notable(axis)
    length = case.sizes[axis]
    for at in notable:
        alike = case.take(axis, np.full(length, at))
        # Plain labels sit on the loser, which raises the loss.
        if shrinker.offer(alike) or shrinker.offer(plain_sides(shrinker.space, alike)):
            return
    for at in notable if axis == "n" else ():
        for other in notable:
            filler = [other] * (length - 1)
            if at != other and shrinker.first(
                case.take(axis, np.array(kept)) for kept in ([*filler, at], [at, *filler])
            ):
                return


def _keep_few(shrinker: Shrinker, axis: str) -> bool:
    first, *others = shrinker.notable(axis)
    choices = [[first], *(sorted([first, other]) for other in others), *([at] for at in others)]
    return any(
        shrinker.take(shrinker.case, axis, kept) for kept in (*choices, sorted([first, *others]))
    )


def _cut_axis(shrinker: Shrinker, axis: str) -> None:
    extent = shrinker.space.extent(axis)
    if shrinker.case.sizes[axis] == 1:
        return
    _keep_few(shrinker, axis)
    for way in range(3):
        case, length = shrinker.case, shrinker.case.sizes[axis]
        notable = shrinker.notable(axis)
        # From the most wanted position to the least: the notable ones, the start, or the end.
        everything = np.arange(length)
        notable_first = np.r_[notable, np.delete(everything, notable)]
        order = (notable_first, everything, everything[::-1])[way]

        def fails(size: int, case: Case = case, order: Array = order) -> bool:
            return size >= len(order) or shrinker.take(case, axis, np.sort(order[:size]))

        edges = (2**power + step for power in range(length.bit_length()) for step in (0, 1))
        if extent.only and not shrinker.reshapes:
            next(filter(fails, sorted(extent.only)), None)
        elif length <= 64 or not _is_edge(fails, length):
            first_failing(fails, [*sorted({size for size in edges if size < length}), length])
    if shrinker.case.sizes[axis] <= FEW_VALUES:
        for position in reversed(range(shrinker.case.sizes[axis])):
            shrinker.take(
                shrinker.case, axis, np.delete(np.arange(shrinker.case.sizes[axis]), position)
            )


def _is_edge(fails: Callable[[int], bool], length: int) -> bool:
    """Whether a long case passes just below its length and at some far shorter ones."""
    return not any(map(fails, (3, 33, length // 2 + 1, length - 2, length - 1)))


def _clear_channels(shrinker: Shrinker, axis: str) -> None:
    """An axis that cannot be cut can still be mostly zeros: clear ever smaller stretches of it."""
    names = holders(shrinker.case, axis)

    def used() -> Array:
        return np.flatnonzero(used_channels(shrinker.case, axis))

    def without(cleared: Array) -> Case:
        arrays = {name: shrinker.case[name].copy() for name in names}
        for name, array in arrays.items():
            np.moveaxis(array, shrinker.case.roles[name].axes.index(axis), 0)[cleared] = 0
        return shrinker.case.with_arrays(**arrays)

    if not names:
        return
    # The channel at fault, or those that the first argument reads.
    read = np.flatnonzero(in_use(shrinker.case, names[0], axis))
    shrinker.first(
        without(np.setdiff1d(used(), kept)) for kept in (shrinker.notable(axis)[:1], read)
    )
    width = len(used())
    while width := width // 2:
        left = used()
        for start in range(0, len(left), width):
            shrinker.offer(without(left[start : start + width]))
        if len(used()) > FEW_VALUES * width:  # it needs most of them
            return


def _used_channels_first(shrinker: Shrinker, axis: str) -> None:
    used = used_channels(shrinker.case, axis)
    shrinker.offer(shrinker.case.take(axis, np.argsort(~used, kind="stable")))
