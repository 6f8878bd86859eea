"""Which of two cases a reader would rather see."""

import functools
import math

import numpy as np

from ..core.dtypes import Array, Format, collapsed, count_runs, is_float, runs, wide
from ..inputs.case import Case
from ..ops.op import Op
from ..search.space import Space
from .interventions import averaged

FEW_VALUES = 12
UNREADABLE = 1e5  # the cost of an array with too many values to look at one by one
LAST_RESORT = 1e4  # of an infinity, or a mask


def in_use(case: Case, name: str, axis: str) -> Array:
    """Which entries along an axis of this argument hold anything but zeros."""
    array, position = case[name], case.roles[name].axes.index(axis)
    others = tuple(each for each in range(array.ndim) if each != position)
    return np.asarray((array != 0).any(axis=others))


def holders(case: Case, axis: str) -> list[str]:
    """The floating-point arguments that have this axis."""
    return [name for name, role in case.roles.items() if axis in role.axes and not role.dtype]


def used_channels(case: Case, axis: str) -> Array:
    return np.asarray(np.any([in_use(case, name, axis) for name in holders(case, axis)], axis=0))


def channel_axes(op: Op) -> list[str]:
    """The fixed axes along which the order of the entries means nothing."""
    return [axis for axis in op.inputs.fixed_axes if axis in ("d", "dv")]


@functools.lru_cache(4096)
def _cost(value: float, format: Format) -> float:
    """How far a value is from round: its digits, then its size, and then its sign."""
    if not math.isfinite(value):
        return LAST_RESORT
    if value == 0:
        return 0
    digits = format.shortest(abs(value)).partition("e")[0].replace(".", "").strip("0")
    size = math.log1p(abs(math.log2(abs(value)))) + (1 if abs(value) < 1 else 0)
    return 10 * len(digits) + size + (0.01 if value < 0 else 0)


def complexity(space: Space, case: Case) -> tuple[float, ...]:
    """Shrinking only ever lowers this, so it ends."""
    cost = 0.0
    for array in case.arguments:
        if array.ndim > 2:
            array = collapsed(array)[0]
        cost += (count := count_runs(array))
        if not is_float(array):
            cost += LAST_RESORT if array.dtype == bool and not array.all() else 0
        elif count > 4 * FEW_VALUES:
            cost += UNREADABLE
        else:
            values = set(wide(runs(array.ravel())[0]).tolist())
            cost += sum(_cost(value, space.format) for value in values)
    # An output of zeros shows a reader little, so the values that are averaged keep one channel.
    cost += sum(LAST_RESORT for name in averaged(space.op) if not case[name].any())
    channels = sum(
        max(1, int(in_use(case, name, axis).sum()))
        for axis in space.op.inputs.fixed_axes
        for name in holders(case, axis)
    )
    spread = sum(np.flatnonzero(used_channels(case, a)).sum() for a in channel_axes(space.op))
    earlier = complexity(space, case.before) if case.before else ()
    return (case.size, len(case.strides), channels, spread, cost, *earlier)
