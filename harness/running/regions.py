"""Where a kernel is known to fail, in terms that hold for any input, under any seed.

Faults grow with a row's length, with the size of its logits and with their spread. So a failure
is taken to stand for all that is at least as hard as a row one step easier than its own.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..core.dtypes import Array, Format
from ..core.layouts import CONTIGUOUS
from ..core.records import VALUES, Region
from ..inputs.case import Case
from ..search.failures import PLAIN
from ..search.space import Space
from ..search.trial import VALUE_KINDS, gross

# The steps along each measure. Whatever lies under the third is taken as ordinary.
LENGTHS = (0, 17, 65, 257, 1025, 4097, 16385, 65537, 262145)
SIZES = (0, 8, 16, 32, 64, 256, 1e3, 1e4, 1e6, 1e9, 1e15, 1e30, 1e100)
GAPS = (0, 16, 32, 64, 128, 512, 1e4, 1e6, 1e9, 1e15, 1e30, 1e100)
GROWTH = 10  # a known error that grows more than this is news


class Hardness(NamedTuple):
    """What makes each row of a case hard. A row with no finite maximum is as hard as any."""

    high: Array  # how far its maximum is above 0
    low: Array  # or below 0
    gap: Array  # from its maximum to its minimum; a mask is an infinite gap
    depth: Array  # how far its lowest finite logit is below 0
    special: Array
    n: int
    strided: bool

    @classmethod
    def of(cls, space: Space, case: Case) -> "Hardness":
        logits = space.op.visible(case)
        peak = logits.max(axis=1)
        special = ~np.isfinite(peak)
        with np.errstate(all="ignore"):
            lowest = logits.min(axis=1, where=np.isfinite(logits), initial=0)
            measures = (peak, -peak, peak - logits.min(axis=1), -lowest)
        high, low, gap, depth = (np.where(special, np.inf, each.clip(min=0)) for each in measures)
        return cls(high, low, gap, depth, special, case.n, bool(set(case.layouts) - {CONTIGUOUS}))


def family(kind: str) -> str:
    """One fault gives a wrong number on one row and NaN on the next."""
    return VALUES if kind in VALUE_KINDS else kind


def covered(
    regions: Iterable[Region], kind: str, hardness: Hardness, used: Array, by_row: bool
) -> Array:
    """Which of a call's failures lie in the regions. A whole call does, if any of its rows does."""
    known = np.zeros(len(used), bool)
    for region in regions:
        if (
            region.kind != family(kind)
            or region.n > hardness.n
            or region.strided > hardness.strided
        ):
            continue
        # What underflows in a row that is wholly low can do so in any row that reaches as low.
        inside = (hardness.high >= region.high) & (hardness.depth >= region.low)
        inside &= (hardness.gap >= region.gap) & (hardness.special >= region.special)
        known |= (inside[: len(used)] if by_row else inside.any()) & (used <= region.budgets)
    return known


def regions_of(
    kind: str, hardness: Hardness, used: Array, by_row: bool, format: Format
) -> set[Region]:
    """Regions that cover a call's failures. In a whole call, the easiest row may be at fault."""
    steps = ((hardness.high, SIZES), (hardness.low, SIZES), (hardness.gap, GAPS))
    bounds = [np.where(hardness.special, 0, _step_below(*each)) for each in steps]
    table = np.column_stack([*bounds, hardness.special])
    if by_row:
        table = table[: len(used)]
    else:
        table = np.r_[table[:, :-1].min(axis=0), hardness.special.any()][None]
    with np.errstate(all="ignore"):
        most = GROWTH ** (np.ceil(np.log10(used)) + 1.0)
    table = np.column_stack([table, np.where(most > gross(format), np.inf, most)])[used > 0]
    n = int(_step_below(np.array(hardness.n), LENGTHS))
    return {
        Region(family(kind), n, high, low, gap, bool(special), hardness.strided, budgets)
        for high, low, gap, special, budgets in np.unique(table, axis=0).tolist()
    }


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
