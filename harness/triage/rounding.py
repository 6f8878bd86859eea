"""Shrink a case's values to round numbers, and to runs of equal ones."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..core.dtypes import is_float, wide
from . import cures
from .best import Best
from .simplicity import FEW_VALUES, count_runs

ROUND_SIZES = (
    *(0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000),
    *(10.0**power for power in (4, 5, 6, 7, 8, 9, 10, 12, 16, 20, 30, 38, 39, 100, 300, 308)),
)


def simplify(best: Best) -> None:
    best.offer(replace(best.case, parts=best.op.plain(best.space.format, best.case.x).parts))
    for cure in (cures.ordinary, cures.unmasked, cures.recentred, cures.calmed):
        best.offer(cure(best.space, best.case))
    _move_offset(best)
    for position, part in enumerate(best.case.parts):
        if is_float(part):
            flatten(best, position)
            _round_values(best, position)
        else:
            best.offer(best.case.with_part(position, np.full_like(part, part.dtype == bool)))
    order = np.argsort(wide(best.case.x[0]), kind="stable")
    any(best.take(best.case, "n", sorting) for sorting in (order, order[::-1]))
    if before := best.case.before:
        for size in ROUND_SIZES[: ROUND_SIZES.index(1000) + 1]:
            if best.offer(
                replace(best.case, before=before.with_part(0, np.full(before.x.shape, size)))
            ):
                break


def _move_offset(best: Best) -> None:
    """Slide the rows to a round maximum, gaps kept."""
    case, peak = best.case, float(cures.peaks(best.space, best.case).flat[0])
    centred = cures.shifted(best.space, case, peak)
    if case.n > 1 or case.rows > 1:
        any(best.offer(cures.shifted(best.space, centred, -to)) for to in _rounder(peak))


def flatten(best: Best, position: int) -> None:
    """Replace stretches of different values by runs of one."""
    values = wide(best.case.parts[position])
    if count_runs(values) <= 2:
        return
    typical = np.sort(values, axis=None)[values.size // 2]
    fills = list(dict.fromkeys((0.0, 1.0, typical, values.min(), values.max())))
    if any(best.put(position, np.full_like(values, fill)) for fill in fills):
        return
    if values.shape == best.case.x.shape:
        rows, columns = best.notable("rows"), best.notable("n")
        for count in (1, 2, len(columns)):
            spared = np.zeros(values.shape, bool)
            spared[np.ix_(rows[:count], columns[:count])] = True
            if any(best.put(position, np.where(spared, values, fill)) for fill in fills):
                break
    for pieces in (2, 4, 8, 16):
        for piece in np.array_split(np.arange(values.size), pieces):
            values = wide(best.case.parts[position])
            if len(piece) > 1 and count_runs(values) > FEW_VALUES // 2:
                stretch = values.reshape(-1)[piece[0] : piece[-1] + 1]
                for fill in (np.sort(stretch)[len(piece) // 2], stretch.max()):
                    stretch[:] = fill
                    if best.put(position, values):
                        break


def _round_values(best: Best, position: int) -> None:
    values = wide(best.case.parts[position])
    if len(np.unique(values)) > 2:
        small = np.abs(values) < 1e15
        rounded = (np.round(np.where(small, values, 0), places) + 0.0 for places in range(3))
        any(best.put(position, np.where(small, each, values)) for each in rounded)
    tried: set[str] = set()
    for _ in range(FEW_VALUES):  # the largest value not yet tried, among those that remain
        values = wide(best.case.parts[position])
        distinct = np.unique(values).tolist()
        value = max((each for each in distinct if str(each) not in tried), key=abs, default=None)
        if value is None:
            break
        here = np.isnan(values) if math.isnan(value) else values == value
        choices = (0.0, *(distinct if len(distinct) <= 4 else ()), *_rounder(value))
        if not any(best.put(position, np.where(here, simpler, values)) for simpler in choices):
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
