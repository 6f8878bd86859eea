"""Which of two cases a reader would rather see."""

import functools
import math

import numpy as np

from ..core.dtypes import Array, Format, bits, is_float, wide
from ..core.layouts import CONTIGUOUS
from ..ops.case import Case

FEW_VALUES = 12


def count_runs(array: Array) -> int:
    flat = bits(array).ravel()
    return int(np.count_nonzero(flat[1:] != flat[:-1])) + 1


@functools.lru_cache(4096)
def _cost(value: float, format: Format) -> float:
    """How far a value is from round: its digits, then its size. An infinity is a last resort."""
    if not math.isfinite(value):
        return 1e4
    if value == 0:
        return 0
    digits = format.shortest(abs(value)).partition("e")[0].replace(".", "").strip("0")
    return (
        10 * len(digits)
        + math.log1p(abs(math.log2(abs(value))))
        + (abs(value) < 1)
        + (value < 0) / 100
    )


def complexity(case: Case, format: Format) -> tuple[float, ...]:
    """Shrinking only ever lowers this, so it ends."""
    cost = 0.0
    for part in case.parts:
        if not is_float(part):
            cost += count_runs(part) + (part.dtype == bool and not part.all()) * 1e4
        elif (runs := count_runs(part)) > 4 * FEW_VALUES:
            cost += 1e5 + runs
        else:
            flat = bits(part).ravel()
            starts = flat[np.r_[True, flat[1:] != flat[:-1]]].view(part.dtype)
            cost += runs + sum(_cost(value, format) for value in set(wide(starts).tolist()))
    earlier = complexity(case.before, format) if case.before else ()
    strided = sum(layout != CONTIGUOUS for layout in case.layouts)
    return (sum(part.size for part in case.parts), strided, cost, *earlier)
