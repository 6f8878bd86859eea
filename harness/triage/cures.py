"""Changes that take one trigger out of a case. The one that makes it pass points to the cause."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..core.dtypes import Array, wide
from ..ops.case import Case
from ..search.space import Space

Cure = Callable[[Space, Case], Case]
NARROW_GAP = 4.0
DEEP_GAP = 2000.0  # exp of minus this is 0 in every dtype


def peaks(space: Space, case: Case) -> Array:
    """Each row's largest finite logit in view, or 0."""
    seen = space.op.visible(case)
    peak = np.where(np.isfinite(seen), seen, -np.inf).max(axis=1, keepdims=True)
    return np.where(np.isfinite(peak), peak, 0)


def contiguous(space: Space, case: Case) -> Case:
    return replace(case, strides={})


def without_nan(space: Space, case: Case) -> Case:
    x = space.op.logits(case)
    return space.with_logits(case, np.where(np.isnan(x), peaks(space, case), x))


def without_infinite_rows(space: Space, case: Case) -> Case:
    x, empty = space.op.logits(case), space.op.visible(case).max(axis=1, keepdims=True) == -np.inf
    case = space.with_logits(case, np.where(empty | (x == np.inf), peaks(space, case), x))
    return _keep(case, empty)


def _keep(case: Case, where: Array | bool) -> Case:
    masks = {name: array for name, array in case.arrays.items() if array.dtype == bool}
    return case.with_arrays(
        **{name: (a.reshape(-1, case.n) | where).reshape(a.shape) for name, a in masks.items()}
    )


def unmasked(space: Space, case: Case, depth: float = 0.0) -> Case:
    """Masked entries become ordinary ones, this far below their row's lowest."""
    seen = space.op.visible(case)
    lowest = np.where(np.isfinite(seen), seen, peaks(space, case)).min(axis=1, keepdims=True)
    return _keep(
        space.with_logits(case, np.where(seen == -np.inf, lowest - depth, space.op.logits(case))),
        True,
    )


def shifted(space: Space, case: Case, shift: Array | float) -> Case:
    x, largest = space.op.logits(case), space.format.largest
    with np.errstate(over="ignore"):
        return space.with_logits(
            case, np.where(np.isinf(x), x, (x - shift).clip(-largest, largest))
        )


def recentred(space: Space, case: Case) -> Case:
    return shifted(space, case, peaks(space, case))


def raised_to_zero(space: Space, case: Case) -> Case:
    return shifted(space, case, np.minimum(peaks(space, case), 0))


def narrowed(space: Space, case: Case) -> Case:
    """No finite logit stays far from its row's maximum."""
    x, peak = space.op.logits(case), peaks(space, case)
    # At a large offset, one step of the dtype is already a wide gap.
    gap = np.where(np.abs(peak) * space.format.unit < 0.5, NARROW_GAP, 0)
    return space.with_logits(case, np.where(np.isinf(x), x, x.clip(peak - gap, peak + gap)))


def calmed(space: Space, case: Case) -> Case:
    """Cotangents of ordinary size."""
    for name, role in list(case.roles.items())[1:]:
        if not role.dtype and not role.limited and name not in ("k", "W"):
            values = wide(case[name])
            size = np.abs(values).max(axis=-1, keepdims=True) if values.ndim > 1 else np.abs(values)
            odd = (size > 16) | ((size > 0) & (size < 2.0**-20))
            case = case.with_arrays(**{name: space.format.round(values / np.where(odd, size, 1))})
    return case


def in_range(space: Space, case: Case) -> Case:
    """Every value of a size that no dtype has trouble with."""
    return calmed(space, narrowed(space, recentred(space, case)))


def ordinary(space: Space, case: Case) -> Case:
    """Every trigger among the values taken out."""
    for cure in (without_nan, without_infinite_rows, unmasked, in_range):
        case = cure(space, case)
    return case
