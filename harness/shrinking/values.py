"""Shrink a case's values to round numbers, and to runs of equal ones."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..core.dtypes import Array, count_runs, wide
from ..core.signatures import TABLE
from . import interventions
from .shrinker import Shrinker
from .simplicity import FEW_VALUES, in_use

ROUND_SIZES = (
    *(0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000),
    *(10.0**power for power in (4, 5, 6, 7, 8, 9, 10, 12, 16, 20, 30, 38, 39, 100, 300, 308)),
)


def simplify(shrinker: Shrinker) -> None:
    if shrinker.op.logits:
        shrinker.offer(interventions.plain_sides(shrinker.space, shrinker.case))
        for change in (
            interventions.ordinary,
            interventions.unmasked,
            interventions.recentred,
            interventions.calmed,
        ):
            shrinker.offer(change(shrinker.space, shrinker.case))
        _move_offset(shrinker)
    for name, role in shrinker.case.roles.items():
        shrinker.first(
            shrinker.case.with_arrays(**{name: each}) for each in role.simpler(shrinker.case[name])
        )
        if not role.dtype:
            flatten(shrinker, name)
            _round_values(shrinker, name)
    if shrinker.op.signature.by_rows:
        order = np.argsort(wide(shrinker.case["x"][0]), kind="stable")
        shrinker.first(shrinker.case.take("n", sorting) for sorting in (order, order[::-1]))
    if (before := shrinker.case.before) and shrinker.op.logits:
        shape = shrinker.op.view.table(before).shape
        shrinker.first(
            replace(
                shrinker.case,
                before=shrinker.space.with_logits(before, np.full(shape, float(size))),
            )
            for size in ROUND_SIZES[: ROUND_SIZES.index(1000) + 1]
        )


def _move_offset(shrinker: Shrinker) -> None:
    """Slide the rows to a round maximum, gaps kept."""
    case, peak = shrinker.case, float(interventions.peaks(shrinker.space, shrinker.case).flat[0])
    centred = interventions.shifted(shrinker.space, case, peak)
    if case.n > 1 or case.rows > 1:
        shrinker.first(interventions.shifted(shrinker.space, centred, -to) for to in _rounder(peak))


def flatten(shrinker: Shrinker, name: str) -> None:
    """Replace stretches of different values by runs of one. Channels that are clear stay so."""
    values, axes = wide(shrinker.case[name]), shrinker.case.roles[name].axes
    if count_runs(values) <= 2:
        return
    clear = np.zeros(values.shape, bool)
    if axes[-1] in shrinker.op.inputs.fixed_axes:
        clear |= ~in_use(shrinker.case, name, axes[-1])
    if clear.all():
        return
    typical = np.sort(values[~clear])[np.count_nonzero(~clear) // 2]
    fills = list(dict.fromkeys((0.0, 1.0, typical, values.min(), values.max())))

    def fill_around(spared: Array) -> bool:
        return shrinker.first(
            shrinker.holding(name, np.where(spared, values, fill)) for fill in fills
        )

    if fill_around(clear):
        return
    if axes == TABLE:
        rows, columns = shrinker.notable("rows"), shrinker.notable("n")
        for count in (1, 2, len(columns)):
            spared = np.zeros(values.shape, bool)
            spared[np.ix_(rows[:count], columns[:count])] = True
            if fill_around(spared):
                break
    for pieces in (2, 4, 8, 16):
        for piece in np.array_split(np.flatnonzero(~clear), pieces):
            values = wide(shrinker.case[name])
            if len(piece) > 1 and count_runs(values[~clear]) > FEW_VALUES // 2:
                stretch = np.sort(values.flat[piece])
                for fill in (stretch[len(piece) // 2], stretch[-1]):
                    values.flat[piece] = fill
                    if shrinker.offer(shrinker.holding(name, values)):
                        break


def _round_values(shrinker: Shrinker, name: str) -> None:
    values = wide(shrinker.case[name])
    if len(np.unique(values)) > 2:
        small = np.abs(values) < 1e15
        rounded = (np.round(np.where(small, values, 0), places) + 0.0 for places in range(3))
        shrinker.first(shrinker.holding(name, np.where(small, each, values)) for each in rounded)
    tried: set[str] = set()
    for _ in range(FEW_VALUES):  # the largest value not yet tried, among those that remain
        values = wide(shrinker.case[name])
        distinct = np.unique(values).tolist()
        value = max((each for each in distinct if str(each) not in tried), key=abs, default=None)
        if value is None:
            break
        here = np.isnan(values) if math.isnan(value) else values == value
        choices = (0.0, *(distinct if len(distinct) <= 4 else ()), *_rounder(value))
        if not shrinker.first(shrinker.holding(name, np.where(here, to, values)) for to in choices):
            tried.add(str(value))


def _rounder(value: float) -> Iterator[float]:
    """Round numbers of the same sign, smallest first; then the value to more and more digits."""
    if math.isnan(value):
        return
    for size in ROUND_SIZES:
        yield math.copysign(size, value) + 0.0
        if size > 4 * abs(value):
            break
    if value and math.isfinite(value):
        for digits in (0, 1, 2, 4):
            mantissa, exponent = f"{value:.15e}".split("e")
            for rounding in (math.floor, math.ceil):
                near = float(f"{rounding(float(mantissa) * 10**digits)}e{int(exponent) - digits}")
                if math.isfinite(near):
                    yield near
