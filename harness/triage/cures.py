"""Changes that take one trigger out of a case. The one that makes it pass points to the cause."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..core.dtypes import Array, is_float, wide
from ..ops.case import Case
from ..search.space import Space
from ..search.trial import visible

Cure = Callable[[Space, Case], Case]
NARROW_GAP = 4.0
DEEP_GAP = 2000.0  # exp of minus this is 0 in every dtype


def peaks(space: Space, case: Case) -> Array:
    """Each row's largest finite logit in view, or 0."""
    seen = visible(space, case)
    peak = np.where(np.isfinite(seen), seen, -np.inf).max(axis=1, keepdims=True)
    return np.where(np.isfinite(peak), peak, 0)


def contiguous(space: Space, case: Case) -> Case:
    return replace(case, layouts=())


def without_nan(space: Space, case: Case) -> Case:
    x = wide(case.x)
    return case.with_part(0, np.where(np.isnan(x), peaks(space, case), x))


def without_infinite_rows(space: Space, case: Case) -> Case:
    x, empty = wide(case.x), visible(space, case).max(axis=1, keepdims=True) == -np.inf
    case = case.with_part(0, np.where(empty | (x == np.inf), peaks(space, case), x))
    return _keep(case, empty)


def _keep(case: Case, where: Array | bool) -> Case:
    return replace(case, parts=tuple(p | where if p.dtype == bool else p for p in case.parts))


def unmasked(space: Space, case: Case, depth: float = 0.0) -> Case:
    """Masked entries become ordinary ones, this far below their row's lowest."""
    seen = visible(space, case)
    lowest = np.where(np.isfinite(seen), seen, peaks(space, case)).min(axis=1, keepdims=True)
    return _keep(case.with_part(0, np.where(seen == -np.inf, lowest - depth, wide(case.x))), True)


def shifted(space: Space, case: Case, shift: Array | float) -> Case:
    x, largest = wide(case.x), space.format.largest
    with np.errstate(over="ignore"):
        return case.with_part(0, np.where(np.isinf(x), x, (x - shift).clip(-largest, largest)))


def recentred(space: Space, case: Case) -> Case:
    return shifted(space, case, peaks(space, case))


def raised_to_zero(space: Space, case: Case) -> Case:
    return shifted(space, case, np.minimum(peaks(space, case), 0))


def narrowed(space: Space, case: Case) -> Case:
    """No finite logit stays far from its row's maximum."""
    x, peak = wide(case.x), peaks(space, case)
    # At a large offset, one step of the dtype is already a wide gap.
    gap = np.where(np.abs(peak) * space.format.unit < 0.5, NARROW_GAP, 0)
    return case.with_part(0, np.where(np.isinf(x), x, x.clip(peak - gap, peak + gap)))


def calmed(space: Space, case: Case) -> Case:
    """Cotangents of ordinary size."""
    for position, part in enumerate(case.parts[1:], 1):
        if is_float(part):
            size = np.abs(wide(part)).max(axis=-1, keepdims=True)
            odd = (size > 16) | ((size > 0) & (size < 2.0**-20))
            case = case.with_part(position, space.format.round(wide(part) / np.where(odd, size, 1)))
    return case


def in_range(space: Space, case: Case) -> Case:
    """Every value of a size that no dtype has trouble with."""
    return calmed(space, narrowed(space, recentred(space, case)))


def ordinary(space: Space, case: Case) -> Case:
    """Every trigger among the values taken out."""
    for cure in (without_nan, without_infinite_rows, unmasked, in_range):
        case = cure(space, case)
    return case
