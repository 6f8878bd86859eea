"""Where a kernel starts to fail, and what it does where libraries differ."""

import math
from collections.abc import Callable, Container, Iterable

import numpy as np

from ..core.dtypes import bits
from .batches import LADDER
from .sweep import swept_shapes
from .tester import Tester
from .trial import Trial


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


def find_onsets(tester: Tester, passed: Container[int]) -> dict[str, tuple[float, Trial]]:
    """Each onset's size, and the failure there. Zeros are known to pass at the lengths `passed`."""
    onsets = {
        "underflow": _value_onset(tester, lambda c: [-c, -c]),
        "overflow": _value_onset(tester, lambda c: [c, 0]),
        "length": _length_onset(tester, passed),
    }
    return {name: onset for name, onset in onsets.items() if onset}


def _value_onset(tester: Tester, row: Callable[[float], list[float]]) -> tuple[float, Trial] | None:
    """The least c > 0 at which a row loses a finite answer. Positive floats sort as their bits."""
    space, format = tester.space, tester.space.format
    onset = None

    def fails(pattern: int) -> bool:
        nonlocal onset
        value = float(np.array(pattern, f"u{format.dtype.itemsize}").view(format.dtype))
        trial = tester.attempt(space.plain(row(value)))
        if failed := "nonfinite" in trial.faults:
            onset = value, trial
        return failed

    if not space.n.allows(2) or fails(0):
        return None
    first_failing(fails, np.unique(bits(space.logits(np.array(LADDER)))).tolist())
    return onset


def _length_onset(tester: Tester, passed: Container[int]) -> tuple[float, Trial] | None:
    """The least length at which a row of zeros fails."""
    space, onset = tester.space, None

    def fails(n: int) -> bool:
        nonlocal onset
        if n in passed:
            return False
        rows = space.rows.nearest(2)  # one row would be contiguous along either axis
        trial = tester.attempt(space.plain(np.zeros((rows, n))))
        if failed := bool(trial.faults.keys() - {"mutated-input"}):
            onset = n, trial
        return failed

    lengths = sorted({n for _, n in swept_shapes(space)})
    if space.n.only:
        next(filter(fails, lengths), None)
    else:
        first_failing(fails, lengths)
    return onset


def conventions(tester: Tester) -> tuple[str, ...]:
    space, seen = tester.space, []
    if not space.op.logits:
        return ()
    measure = tester.attempt(space.plain([0, math.log(space.format.tiny / 4)])).measure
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
        measure = tester.attempt(space.plain(row)).measure if name in space.specials else None
        if measure is not None:
            seen.append(
                f"{label}: {', '.join(dict.fromkeys(f'{y:.3g}' for y in measure.got[0, :2]))}"
            )
    return tuple(seen)
