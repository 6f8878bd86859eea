"""Fit one positive constant."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..core.dtypes import Array, Format

BISECTIONS = 20  # which leave a constant within 0.1% over float64's whole range
NEWTON_STEPS, NUDGE, SETTLED = 16, 1e-5, 1e-14
ROUNDED_CONSTANT = 32  # units by which a kernel's own roundings may move a constant
WORSE = 10  # times the least sum of squares is what dropping digits may cost


def mildest(is_enough: Callable[[float], bool], mild: float, harsh: float) -> float | None:
    """The constant nearest to `mild` that is enough, if `harsh` is."""
    if not is_enough(harsh):
        return None
    for _ in range(BISECTIONS):
        middle = math.sqrt(mild) * math.sqrt(harsh)
        mild, harsh = (mild, middle) if is_enough(middle) else (middle, harsh)
    return harsh


def least_squares(
    misses: Callable[[float], Array], starts: Sequence[float], format: Format
) -> float | None:
    """By Newton's method; then to as few digits as fit."""
    rounding = ROUNDED_CONSTANT * format.accumulator.unit

    def size(miss: Array) -> float:
        return float(np.nan_to_num(miss @ miss, nan=np.inf))

    value, miss = min(((each, misses(each)) for each in starts), key=lambda pair: size(pair[1]))
    for _ in range(NEWTON_STEPS):
        slope = (misses(value * (1 + NUDGE)) - miss) / NUDGE
        step = -float(slope @ miss) / (float(slope @ slope) or math.nan)
        if not math.isfinite(step):
            return None
        value *= 1 + min(max(step, -0.9), 9)
        miss = misses(value)
        if abs(step) < max(SETTLED, rounding / 16):
            break
    for short in (float(f"{value:.{digits}g}") for digits in range(1, 17)):
        if abs(short - value) <= rounding * value or size(misses(short)) <= WORSE * size(miss):
            return short
    return value
