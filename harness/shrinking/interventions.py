"""Changes that each take one possible trigger out of a case's values or strides."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..core.dtypes import Array, row_sizes, wide
from ..inputs.case import Case
from ..inputs.roles import Cotangent, DenseValues, Weights
from ..ops.op import Op
from ..ops.views import Argument
from ..search.ordinary import with_masks_open
from ..search.space import Space

Intervention = Callable[[Space, Case], Case]
NARROW_GAP = 4.0
DEEP_GAP = 2000.0  # exp of minus this is 0 in every dtype
LEAST_ORDINARY, LARGEST_ORDINARY = 2.0**-20, 16.0  # an ordinary cotangent lies between these


def peaks(space: Space, case: Case) -> Array:
    """Each row's largest finite logit in view, or 0."""
    seen = space.op.visible(case)
    peak = np.where(np.isfinite(seen), seen, -np.inf).max(axis=1, keepdims=True)
    return np.where(np.isfinite(peak), peak, 0)


def views(space: Space) -> list[Space]:
    """One for each array of logits, of which a divergence has two."""
    op = space.op
    if len(op.logit_names) < 2 or not op.signature.by_rows:
        return [space]
    return [replace(space, op=replace(op, logits=Argument(name))) for name in op.logit_names]


def most_extreme_view(space: Space, case: Case) -> Space:
    """Shrinking leaves the logits that are to blame the furthest from 0."""
    return max(
        views(space),
        key=lambda view: np.nan_to_num(np.abs(view.op.view.table(case)).max(), nan=np.inf),
    )


def in_every_view(change: Callable[..., Case]) -> Callable[..., Case]:
    @functools.wraps(change)
    def changed(space: Space, case: Case, *more: float) -> Case:
        for view in views(space):
            case = change(view, case, *more)
        return case

    return changed


def contiguous(space: Space, case: Case) -> Case:
    return replace(case, strides={})


@in_every_view
def without_nan(space: Space, case: Case) -> Case:
    x = space.op.view.table(case)
    return space.with_logits(case, np.where(np.isnan(x), peaks(space, case), x))


@in_every_view
def without_infinite_rows(space: Space, case: Case) -> Case:
    x = space.op.view.table(case)
    empty = space.op.visible(case).max(axis=1, keepdims=True) == -np.inf
    case = space.with_logits(case, np.where(empty | (x == np.inf), peaks(space, case), x))
    return with_masks_open(case, empty)


@in_every_view
def unmasked(space: Space, case: Case, depth: float = 0.0) -> Case:
    """Masked entries become ordinary ones, this far below their row's lowest."""
    seen = space.op.visible(case)
    lowest = np.where(np.isfinite(seen), seen, peaks(space, case)).min(axis=1, keepdims=True)
    return with_masks_open(
        space.with_logits(
            case, np.where(seen == -np.inf, lowest - depth, space.op.view.table(case))
        ),
        True,
    )


def shifted(space: Space, case: Case, shift: Array | float) -> Case:
    x, largest = space.op.view.table(case), space.format.largest
    with np.errstate(over="ignore"):
        return space.with_logits(
            case, np.where(np.isinf(x), x, (x - shift).clip(-largest, largest))
        )


@in_every_view
def recentred(space: Space, case: Case) -> Case:
    return shifted(space, case, peaks(space, case))


@in_every_view
def raised_to_zero(space: Space, case: Case) -> Case:
    return shifted(space, case, np.minimum(peaks(space, case), 0))


@in_every_view
def narrowed(space: Space, case: Case) -> Case:
    """No finite logit stays far from its row's maximum."""
    x, peak = space.op.view.table(case), peaks(space, case)
    # At a large offset, one step of the dtype is already a wide gap.
    gap = np.where(np.abs(peak) * space.format.unit < 0.5, NARROW_GAP, 0)
    return space.with_logits(case, np.where(np.isinf(x), x, x.clip(peak - gap, peak + gap)))


def averaged(op: Op) -> list[str]:
    """The arguments whose entries are mixed into the output, such as attention's v."""
    ends = {axes[-1:] for axes in (op.forward or op).signature.returns.values() if "rows" in axes}
    return [
        n
        for n, role in op.roles.items()
        if isinstance(role, DenseValues) and role.axes[-1:] in ends
    ]


def calmed(space: Space, case: Case) -> Case:
    """Cotangents, weights and the values that are averaged, at an ordinary size."""
    for name, role in case.roles.items():
        if isinstance(role, Cotangent | Weights) or name in averaged(space.op):
            values, size = wide(case[name]), row_sizes(case[name])
            odd = (size > LARGEST_ORDINARY) | ((size > 0) & (size < LEAST_ORDINARY))
            case = case.with_arrays(**{name: space.format.round(values / np.where(odd, size, 1))})
    return case


def in_range(space: Space, case: Case) -> Case:
    """Every value of a size that no dtype has trouble with."""
    return calmed(space, narrowed(space, recentred(space, case)))


def ordinary(space: Space, case: Case) -> Case:
    """Every trigger among the values taken out."""
    for change in (without_nan, without_infinite_rows, unmasked, in_range):
        case = change(space, case)
    return case


def plain_sides(space: Space, case: Case) -> Case:
    """The same logits, with plain values in every other argument."""
    if not space.op.signature.by_rows:
        return case
    return case.with_arrays(
        **space.op.plain(space.format, space.format.round(space.op.view.table(case))).arrays
    )


def moved(space: Space, case: Case, change: Intervention) -> Case | None:
    """The changed case; None if it had no such trigger, and was at most written another way."""
    changed = change(space, case)
    if space.op.signature.by_rows or change in (contiguous, calmed):
        return None if changed.same_as(case) else changed
    rewritten = space.with_logits(case, space.op.view.table(case))
    return None if changed.sizes == rewritten.sizes and changed.same_as(rewritten) else changed
