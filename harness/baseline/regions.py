"""Where a kernel is known to fail, in terms that hold for any input, under any seed.

Faults grow with a row's length, with the size of its logits and with their spread. So a failure
is taken to stand for all that is at least as hard as a row one step easier than its own.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..core.dtypes import Array, is_float, wide
from ..core.records import VALUES, Region
from ..inputs.case import Case
from ..search.space import Space
from ..search.trial import PLAIN, VALUE_KINDS

# The steps along each measure. Whatever lies under the third is taken as ordinary.
LENGTHS = (0, 17, 65, 257, 1025, 4097, 16385, 65537, 262145)
SIZES = (0, 8, 16, 32, 64, 256, 1e3, 1e4, 1e6, 1e9, 1e15, 1e30, 1e100)
GAPS = (0, 16, 32, 64, 128, 512, 1e4, 1e6, 1e9, 1e15, 1e30, 1e100)
# Regions from format 1 start at these.
ORDINARY_SIZE, ORDINARY_GAP, ORDINARY_OTHERS = 4.0, 8.0, 8.0
GROWTH = 10  # a known error may be this many times larger on other inputs


class Spot(NamedTuple):
    """Where a kernel has failed, with each measure rounded down to a step."""

    kind: str  # or VALUES
    n: int
    high: float  # how far the row's maximum is above 0
    depth: float  # how far its lowest finite logit is below 0
    gap: float  # from its maximum to its minimum; a mask is an infinite gap
    special: bool  # it has no finite maximum, which is as hard as any row
    strided: bool
    others: float = 0.0  # the size of the largest value in its other arguments

    def lies_in(self, region: Region, used: float) -> bool:
        # What underflows in a row that is wholly low can do so in any row that reaches as low.
        sizes = region.n, region.high, region.low, region.gap
        bounds = *sizes, region.special, region.strided, region.others
        reached = all(own >= bound for own, bound in zip(self[1:], bounds, strict=True))
        return self.kind == region.kind and reached and used <= region.budgets


def family(kind: str) -> str:
    """One fault gives a wrong number on one row and NaN on the next."""
    return VALUES if kind in VALUE_KINDS else kind


def _hardness(space: Space, case: Case) -> Array:
    """For each row: its maximum, minus that, its spread and minus its lowest finite logit."""
    logits = space.op.visible(case)
    peak = logits.max(axis=1)
    with np.errstate(all="ignore"):
        lowest = logits.min(axis=1, where=np.isfinite(logits), initial=0)
        table = np.column_stack([peak, -peak, peak - logits.min(axis=1), -lowest])
    return np.where(np.isfinite(peak)[:, None], table.clip(min=0), np.inf)


def spots_of(
    space: Space, kind: str, case: Case, used: Array, by_row: bool
) -> tuple[list[Spot], Array]:
    """The spots of a call's rows, and each row's place among those.

    A call that fails as a whole is as hard as the hardest of its rows.
    """
    table = _hardness(space, case)
    table = table[: len(used)] if by_row else table.max(axis=0, keepdims=True)
    sizes, gaps = sorted({*SIZES, ORDINARY_SIZE}), sorted({*GAPS, ORDINARY_GAP})
    steps = [
        _reached(table[:, 0], sizes),
        _reached(table[:, 3], sizes),
        _reached(table[:, 2], gaps),
    ]
    distinct, places = np.unique(
        np.column_stack([*steps, np.isinf(table[:, 0])]), axis=0, return_inverse=True
    )
    others = [each for each in case.arguments[int(space.op.signature.by_rows) :] if is_float(each)]
    large = any(not np.abs(wide(each)).max() <= ORDINARY_OTHERS for each in others)
    n = int(_reached(np.array(case.n), LENGTHS))
    strided, size = bool(case.strides), ORDINARY_OTHERS if large else 0.0
    spots = [
        Spot(family(kind), n, high, depth, gap, bool(special), strided, size)
        for high, depth, gap, special in distinct.tolist()
    ]
    return spots, places.ravel()


def regions_of(space: Space, kind: str, case: Case, used: Array, by_row: bool) -> set[Region]:
    """Regions that cover a call's failures. In a whole call, the easiest row may be at fault."""
    hardness = _hardness(space, case)
    special = np.isinf(hardness[:, 0])
    steps = zip(hardness.T, (SIZES, SIZES, GAPS), strict=False)
    table = np.column_stack(
        [*(np.where(special, 0, _step_below(*each)) for each in steps), special]
    )
    table = table[: len(used)] if by_row else np.r_[table[:, :-1].min(axis=0), special.any()][None]
    with np.errstate(all="ignore"):
        most = GROWTH ** (np.ceil(np.log10(used)) + 1.0)
    table = np.column_stack([table, np.where(most > space.format.gross, np.inf, most)])[used > 0]
    n = int(_step_below(np.array(case.n), LENGTHS))
    return {
        Region(family(kind), n, high, low, gap, bool(special), bool(case.strides), budgets)
        for high, low, gap, special, budgets in np.unique(table, axis=0).tolist()
    }


def _reached(values: Array, steps: Sequence[float]) -> Array:
    return np.asarray(np.array(steps, float)[np.searchsorted(steps, values, "right") - 1])


def _step_below(values: Array, steps: tuple[float, ...]) -> Array:
    """For each value, the step before the last one that it has reached."""
    reached = np.searchsorted(steps, values, "right") - 1
    return np.asarray(np.array(steps, float)[np.maximum(reached - 1, 0)])


def extended(regions: Iterable[Region], more: Iterable[Region]) -> tuple[Region, ...]:
    """A short list that covers both, easiest first."""
    kept = list(regions)
    for region in sorted(more, key=_order):
        if not any(_contains(other, region) for other in kept):
            # Few long rows are tried, too few to say which values they need.
            kept.append(_at_any_values(region) if region.n else region)
    needed = (one for one in kept if all(o is one or not _contains(o, one) for o in kept))
    return tuple(sorted(needed, key=_order))


def faint_region() -> Region:
    """Beside a known inaccuracy, an error that is barely over its budget is the edge of it."""
    return Region(VALUES, budgets=PLAIN)


def _at_any_values(region: Region) -> Region:
    return Region(region.kind, region.n, 0, 0, 0, region.special, region.strided, math.inf)


def _bounds(region: Region) -> tuple[float, ...]:
    measures = (region.high, region.low, region.gap)
    return (region.n, region.special, region.strided, *measures, -region.budgets)


def _order(region: Region) -> tuple[str, tuple[float, ...]]:
    return region.kind, _bounds(region)


def _contains(outer: Region, inner: Region) -> bool:
    pairs = zip(_bounds(outer), _bounds(inner), strict=True)
    return outer.kind == inner.kind and all(first <= second for first, second in pairs)
