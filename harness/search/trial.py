"""One call of a kernel, and what was wrong with it."""

import time
from dataclasses import dataclass, field

import numpy as np

from ..core.dtypes import Array, Format, bits, wide
from ..core.layouts import CONTIGUOUS
from ..implementations.kernel import Kernel, Outcome
from ..judging.expectation import Measure
from ..judging.judge import Depth, Judge
from ..ops.case import Case
from ..ops.op import Arrays
from .space import Space

VALUE_KINDS = ("nonfinite", "inaccurate", "special-value")
FATAL_KINDS = ("crash", "timeout")
# Each crash or hang costs a restart, so a cell stops calling once they have taken this long.
PATIENCE_SECONDS = 15.0


@dataclass(frozen=True)
class Fault:
    used: float = np.inf
    row: int = 0  # in the measure's tables
    column: int = 0


@dataclass(frozen=True)
class Trial:
    case: Case
    outcome: Outcome
    measure: Measure | None = None
    faults: dict[str, Fault] = field(default_factory=dict)

    @property
    def wrong(self) -> float:
        """The largest share of budget among wrong values; 0 if there is none."""
        return max(
            (self.faults[kind].used for kind in VALUE_KINDS if kind in self.faults), default=0
        )

    def failing_row(self, kind: str) -> int:
        """The row of logits at fault; the first, if the op pools them."""
        by_rows = self.measure is not None and len(self.measure.used) == self.case.rows
        return self.faults[kind].row if by_rows else 0

    @property
    def sound(self) -> bool:
        """Whether it returned the right values."""
        return self.measure is not None and not self.wrong


def failures(measure: Measure, format: Format) -> dict[str, Array]:
    """For each kind of wrong value, its share of budget where it occurs, and 0 elsewhere."""
    failed = measure.used > 1
    special = measure.special | ~(np.abs(measure.true) <= format.largest)
    nonfinite = ~np.isfinite(measure.got)
    masks = (failed & ~special & nonfinite, failed & ~special & ~nonfinite, failed & special)
    return {
        kind: np.where(mask, measure.used, 0)
        for kind, mask in zip(VALUE_KINDS, masks, strict=True)
        if mask.any()
    }


def visible(space: Space, case: Case) -> Array:
    """The logits in float64, with −inf where the op's own mask hides them."""
    return np.where(space.op.hidden(case), -np.inf, wide(case.x))


def layouts_of(case: Case, arguments: Arrays) -> tuple[str, ...]:
    """An argument whose rows have come to differ can no longer be broadcast."""
    return tuple(
        CONTIGUOUS if layout == "broadcast" and (bits(array) != bits(array[:1])).any() else layout
        for layout, array in zip(
            case.layouts or [CONTIGUOUS] * len(arguments), arguments, strict=True
        )
    )


class Bench:
    """Runs cases on one kernel."""

    def __init__(self, kernel: Kernel, space: Space, grade: str) -> None:
        self.kernel, self.space = kernel, space
        self.judge = Judge(space.op, space.format, grade)
        self.previous: Case | None = None
        self.lost_seconds = 0.0
        self.floor = 1.0  # triage raises this, to look past the inaccuracy that it has explained

    @property
    def exhausted(self) -> bool:
        return self.lost_seconds > PATIENCE_SECONDS

    def call(self, case: Case, arguments: Arrays) -> Outcome:
        start = time.perf_counter()
        outcome = self.kernel(arguments, layouts_of(case, arguments))
        if outcome.failure in FATAL_KINDS:
            self.lost_seconds += time.perf_counter() - start
        self.previous = case
        return outcome

    def refusal(self, case: Case, outcome: Outcome) -> str | None:
        """What the kernel declined, if its exception is no fault."""
        if outcome.failure != "exception":
            return None
        peaks = visible(self.space, case).max(axis=1)
        reasons = {
            "NaN": np.isnan(wide(case.x)).any(),
            "+inf": (wide(case.x) == np.inf).any(),
            "fully masked rows": (peaks == -np.inf).any(),
            "strided arrays": set(case.layouts) - {CONTIGUOUS},
            "too little memory for them": case.rows > 1024
            and "MemoryError" in outcome.message[:30],
        }
        return next((reason for reason, present in reasons.items() if present), None)

    def other_faults(self, case: Case, outcome: Outcome) -> list[str]:
        """The kinds of fault that are not about values."""
        if outcome.failure:
            return [] if self.refusal(case, outcome) else [outcome.failure]
        return ["mutated-input"] if outcome.mutated and not self.space.in_place else []

    def attempt(self, case: Case, depth: Depth = "screen", fresh: bool = True) -> Trial:
        """If `fresh`, a call at another shape comes first, which resets most stale buffers."""
        if self.exhausted:
            return Trial(case, Outcome())
        op, first = self.space.op, case.before or case
        if fresh and self.previous and self.previous.x.shape == first.x.shape:
            other = self.space.plain(np.zeros((1, 2) if first.rows > 1 else (2, 3)))
            self.call(other, op.arguments(*other.parts))
        if case.before:
            self.call(case.before, op.arguments(*case.before.parts))
        return self.judged(case, self.call(case, op.arguments(*case.parts)), depth)

    def judged(self, case: Case, outcome: Outcome, depth: Depth = "screen") -> Trial:
        faults = dict.fromkeys(self.other_faults(case, outcome), Fault())
        if not outcome.values:
            return Trial(case, outcome, None, faults)
        measure = self.judge.measure(self.space.op.arguments(*case.parts), outcome.values, depth)
        if measure.used.max() > 1:
            for kind, used in failures(measure, self.space.format).items():
                row, column = divmod(int(used.argmax()), used.shape[1])
                if kind != "inaccurate" or used[row, column] > self.floor:
                    faults[kind] = Fault(float(used[row, column]), row, column)
        return Trial(case, outcome, measure, faults)
