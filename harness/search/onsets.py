"""Where a kernel starts to fail, and what it does where libraries differ."""

import math
from collections.abc import Callable, Container, Iterable

import numpy as np

from ..core.dtypes import bits
from .sweep import LADDER, swept_shapes
from .trial import Bench


def first_failing(fails: Callable[[int], bool], steps: Iterable[int]) -> int | None:
    """Climb the steps to the first that fails, then bisect from the one before it."""
    passing = 0
    for failing in steps:
        if fails(failing):
            while failing - passing > 1:
                middle = (passing + failing) // 2
                passing, failing = (passing, middle) if fails(middle) else (middle, failing)
            return failing
        passing = failing
    return None


def value_onset(bench: Bench, row: Callable[[float], list[float]]) -> float | None:
    """The least c > 0 at which a row loses a finite answer. Positive floats sort as their bits."""
    space, format = bench.space, bench.space.format

    def value(pattern: int) -> float:
        return float(np.array(pattern, f"u{format.dtype.itemsize}").view(format.dtype))

    def fails(pattern: int) -> bool:
        return "nonfinite" in bench.attempt(space.plain(row(value(pattern)))).faults

    if not space.n.allows(2) or fails(0):
        return None
    onset = first_failing(fails, np.unique(bits(space.logits(np.array(LADDER)))).tolist())
    return None if onset is None else value(onset)


def length_onset(bench: Bench, passed: Container[int]) -> int | None:
    """The least length at which a row of zeros fails; at those in `passed`, it is known not to."""
    space = bench.space

    def fails(n: int) -> bool:
        if n in passed:
            return False
        rows = space.rows.nearest(2)  # one row would be contiguous along either axis
        return bool(
            bench.attempt(space.plain(np.zeros((rows, n)))).faults.keys() - {"mutated-input"}
        )

    lengths = sorted({n for _, n in swept_shapes(space)})
    return next(filter(fails, lengths), None) if space.n.only else first_failing(fails, lengths)


def conventions(bench: Bench) -> tuple[str, ...]:
    space, seen = bench.space, []
    measure = bench.attempt(space.plain([0, math.log(space.format.tiny / 4)])).measure
    if measure is not None:
        size = np.abs(measure.true)
        subnormal = (size < space.format.tiny) & (size > 8 * space.format.smallest)
        if subnormal.any():
            flushed = (measure.got[subnormal] == 0).all()
            seen.append(f"subnormal results: {'flushed to zero' if flushed else 'kept'}")
    rows = {
        "plus-inf": ("+inf logit", [0, np.inf]),
        "all-masked": ("fully masked row", [-np.inf] * 2),
    }
    for name, (label, row) in rows.items():
        measure = bench.attempt(space.plain(row)).measure if name in space.specials else None
        if measure is not None:
            seen.append(
                f"{label}: {', '.join(dict.fromkeys(f'{y:.3g}' for y in measure.got[0, :2]))}"
            )
    return tuple(seen)
