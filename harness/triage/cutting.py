"""Shrink a case by dropping rows and columns."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..core.dtypes import Array
from ..ops.case import Case
from ..search.failures import SHORT
from ..search.onsets import first_failing
from .best import Best
from .rounding import flatten
from .simplicity import FEW_VALUES


def cut(best: Best) -> None:
    if best.case.rows > SHORT and not _keep_few(best, "rows"):
        _make_rows_alike(best)
    _cut_axis(best, "rows")
    if best.case.n > SHORT:
        _keep_few(best, "n")
    if best.case.n > SHORT:
        flatten(best, 0)  # first, since a flat row can then be cut anywhere
    for axis in dict.fromkeys(("n", *(axis for axes in best.op.axes for axis in axes))):
        _cut_axis(best, axis)


def _make_rows_alike(best: Best) -> None:
    """A batch of one row repeated can be cut anywhere."""
    case = best.case
    for at in best.notable("rows"):
        alike = best.op.take(case, "rows", np.full(case.rows, at))
        # Plain labels sit on the loser, which raises the loss.
        plain = replace(alike, parts=best.op.plain(best.space.format, alike.x).parts)
        if best.offer(alike) or best.offer(plain):
            return


def _keep_few(best: Best, axis: str) -> bool:
    first, *others = best.notable(axis)
    choices = [[first], *(sorted([first, other]) for other in others), *([at] for at in others)]
    return any(best.take(best.case, axis, kept) for kept in (*choices, sorted([first, *others])))


def _cut_axis(best: Best, axis: str) -> None:
    extent = best.space.extent(axis)
    if best.op.length(best.case, axis) == 1:
        return
    _keep_few(best, axis)
    for way in range(3):
        case, length = best.case, best.op.length(best.case, axis)
        notable = best.notable(axis)
        # From the most wanted position to the least: the notable ones, the start, or the end.
        everything = np.arange(length)
        notable_first = np.r_[notable, np.delete(everything, notable)]
        order = (notable_first, everything, everything[::-1])[way]

        def fails(size: int, case: Case = case, order: Array = order) -> bool:
            return size >= len(order) or best.take(case, axis, np.sort(order[:size]))

        edges = (2**power + step for power in range(length.bit_length()) for step in (0, 1))
        if extent.only:
            any(map(fails, sorted(extent.only)))
        elif length <= 64 or not _is_edge(fails, length):
            first_failing(fails, [*sorted({size for size in edges if size < length}), length])
    if best.op.length(best.case, axis) <= FEW_VALUES:
        for position in reversed(range(best.op.length(best.case, axis))):
            kept = np.delete(np.arange(best.op.length(best.case, axis)), position)
            best.take(best.case, axis, kept)


def _is_edge(fails: Callable[[int], bool], length: int) -> bool:
    """Whether a long case passes just below its length and at some far shorter ones."""
    return not any(map(fails, (3, 33, length // 2 + 1, length - 2, length - 1)))
