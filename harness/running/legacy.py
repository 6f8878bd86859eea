"""Baselines of format 1 hold reproducers, and nothing of what passed.

So they can only tell that a kernel has newly gone wrong on ordinary rows, or in a new way.
"""

import numpy as np

from ..core.dtypes import Array, is_float, wide
from ..core.records import Known, Reproducer
from ..inputs.case import Case
from ..search.space import Space
from ..search.trial import VALUE_KINDS
from ..triage.describe import restored
from .regions import Hardness, family

UPGRADE = "Its baseline is of format 1, which can hide new faults; upgrade with --update-baseline."
# An ordinary row has its maximum this near to 0, and its minimum this near to that.
ORDINARY_SIZE, ORDINARY_GAP = 4.0, 8.0
ORDINARY_OTHERS = 8.0  # no value of its other arguments is larger
LONG = 1024  # from here on, a sum of ordinary terms can overflow 16 bits
FAINT = 100.0  # budgets; a fault of large logits may reach this far on ordinary ones
ONSET_MARGIN = 4  # a fault of size may start this many times sooner than its reproducer shows
NEEDS_ODD_ROWS = (
    *("no-shift", "wrong-shift", "offset-absorption", "log-of-softmax"),
    *("masking", "nan-swallowed", "layout"),
)
OF_ROUNDING = ("low-precision", "narrow-accumulator", "epsilon-or-clip")


class Legacy:
    def __init__(self, known: Known, space: Space) -> None:
        self.space = space
        self.faults = [
            (each, restored(space.op, each.arguments, each.before)) for each in known.reproducers
        ]

    def covered(self, kind: str, case: Case, used: Array, by_row: bool) -> Array:
        hardness = Hardness.of(self.space, case)
        odd = (np.maximum(hardness.high, hardness.low) > ORDINARY_SIZE) | hardness.strided
        odd |= hardness.gap > ORDINARY_GAP
        arguments = case.arguments
        others = filter(is_float, arguments[1:] if self.space.op.signature.by_rows else arguments)
        odd |= any(np.abs(wide(array)).max() > ORDINARY_OTHERS for array in others)
        known = np.zeros(len(used), bool)
        for fault, saved in self.faults:
            if family(fault.kind) == family(kind):
                # A fault that needs several rows lets an odd row spoil its neighbours.
                known |= odd[: len(used)] if by_row and saved.rows == 1 else odd.any()
                known |= self._reaches_ordinary_rows(fault, saved.n, kind, hardness.n, used)
        return known

    def _reaches_ordinary_rows(
        self, fault: Reproducer, onset: int, kind: str, n: int, used: Array
    ) -> Array | bool:
        if fault.cause == "size-boundary":
            return n * ONSET_MARGIN >= onset
        if kind not in VALUE_KINDS:
            return fault.cause not in NEEDS_ODD_ROWS
        if fault.cause in NEEDS_ODD_ROWS:
            overflows = fault.kind == "nonfinite" and self.space.format.name == "float16"
            return (overflows and n >= LONG) or used <= FAINT
        if fault.cause in OF_ROUNDING:
            return kind in ("inaccurate", fault.kind) or n >= LONG
        return True
