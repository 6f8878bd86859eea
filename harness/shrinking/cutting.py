"""Shrink a case by dropping rows, columns and heads, and by clearing channels."""

import itertools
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

LONG_AXIS = 64  # past this, a few probes first ask whether the length itself is the fault


def cut(shrinker: Shrinker) -> None:
    """The axes that are cheapest to lose go first: batches and heads, then rows, then columns."""
    sizes, fixed = shrinker.case.sizes, shrinker.op.inputs.fixed_axes
    if shrinker.reshapes:  # the examples' axes have no meaning, so the longest goes first
        for axis in sorted(sizes, key=sizes.__getitem__)[::-1]:
            _cut_axis(shrinker, axis)
    axes = [axis for axis in sizes if axis not in fixed]
    for axis in axes:
        if axis not in ("rows", "n", "d"):
            _cut_axis(shrinker, axis)
    if "rows" in axes:
        if shrinker.case.rows > SHORT and not _keep_few(shrinker, "rows"):
            _make_alike(shrinker, "rows")
        _cut_axis(shrinker, "rows")
    if "n" in axes and shrinker.case.n > SHORT:
        _keep_few(shrinker, "n")

    for axis in fixed:
        _clear_channels(shrinker, axis)
    for axis in channel_axes(shrinker.op):
        _used_channels_first(shrinker, axis)

    # A row that is still long needs its length. Once it is flat, it can be cut anywhere.
    if "n" in axes and shrinker.case.n > SHORT:
        if shrinker.op.signature.by_rows:
            flatten(shrinker, "x")
        else:
            _make_alike(shrinker, "n")
    for axis in sorted(axes, key=lambda axis: axis != "n"):
        _cut_axis(shrinker, axis)


def _make_alike(shrinker: Shrinker, axis: str) -> None:
    """Fill the axis with one notable entry; or in a row, with one, and a second at either end."""
    case, notable = shrinker.case, shrinker.notable(axis)
    length = case.sizes[axis]
    for at in notable:
        alike = case.take(axis, np.full(length, at))
        # A plain label points at the lowest logit. Its loss is large, and so may keep the failure.
        if shrinker.offer(alike) or shrinker.offer(plain_sides(shrinker.space, alike)):
            return
    if axis != "n":
        return
    for single, repeated in itertools.permutations(notable, 2):
        filler = [repeated] * (length - 1)
        orders = [*filler, single], [single, *filler]
        if shrinker.first(case.take(axis, np.array(order)) for order in orders):
            return


def _keep_few(shrinker: Shrinker, axis: str) -> bool:
    """Keep only the most notable position; or it and another; or another alone; or all of those."""
    first, *others = shrinker.notable(axis)
    pairs = [sorted([first, other]) for other in others]
    choices = [[first], *pairs, *([other] for other in others), sorted([first, *others])]
    return any(shrinker.take(shrinker.case, axis, kept) for kept in choices)


def _cut_axis(shrinker: Shrinker, axis: str) -> None:
    if shrinker.case.sizes[axis] == 1:
        return
    _keep_few(shrinker, axis)

    def positions() -> Array:
        return np.arange(shrinker.case.sizes[axis])

    notable = shrinker.notable(axis)
    _keep_fewest(shrinker, axis, np.r_[notable, np.delete(positions(), notable)])
    _keep_fewest(shrinker, axis, positions())
    _keep_fewest(shrinker, axis, positions()[::-1])
    if len(positions()) <= FEW_VALUES:
        for position in positions()[::-1]:
            shrinker.take(shrinker.case, axis, np.delete(positions(), position))


def _keep_fewest(shrinker: Shrinker, axis: str, order: Array) -> None:
    """Keep as few positions from the start of this order as still fail."""
    case, length, declared = shrinker.case, len(order), shrinker.space.extent(axis).only

    def fails(size: int) -> bool:
        return size >= length or shrinker.take(case, axis, np.sort(order[:size]))

    if declared and not shrinker.reshapes:
        any(map(fails, sorted(declared)))
    elif length <= LONG_AXIS or not _is_edge(fails, length):
        # Kernels change their path at a power of two, or just past one.
        edges = {2**power + step for power in range(length.bit_length()) for step in (0, 1)}
        first_failing(fails, [*sorted(size for size in edges if size < length), length])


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
