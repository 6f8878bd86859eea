"""One call of a kernel, and what was wrong with it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..core.dtypes import Array, Format, bits, wide
from ..core.errors import UnsupportedError, UsageError
from ..core.layouts import CONTIGUOUS
from ..implementations.kernel import Kernel, Outcome
from ..judging.expectation import Measure
from ..judging.judge import Depth, Judge
from ..ops.case import Case
from ..ops.op import Arrays
from .space import Space

VALUE_KINDS = ("nonfinite", "inaccurate", "special-value")
FATAL_KINDS = ("crash", "timeout")
SPOILT = (
    "after one call raised, so did every call in this process. Check it from the command line, "
    "where it can have a fresh one"
)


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
    known: bool = False  # it is also grossly wrong in a way that a baseline knows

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
        return self.measure is not None and not self.wrong and not self.known


def gross(format: Format) -> float:
    """The share of budget at which an error is over about 10%: a mistake, and not a rounding."""
    return 0.01 / format.unit


def check_float_mode(format: Format) -> None:
    """The oracle works in float64, and needs its subnormal values to judge that dtype."""
    if format.name == "float64" and sys.float_info.min / 2 == 0:
        raise UsageError(
            "This process flushes subnormal values to zero, so float64 cannot be judged in it. "
            "torch.set_flush_denormal(True) does that, as does loading a -ffast-math library. "
            "Turn it off, or use `softfuzz check`, which gives the kernel a process of its own."
        )


def wrong_values(measure: Measure, format: Format) -> dict[str, Array]:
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


def arguments_of(space: Space, case: Case) -> Arrays:
    return space.op.arguments(*case.parts)


def layouts_of(case: Case, arguments: Arrays) -> tuple[str, ...]:
    """An argument whose rows have come to differ can no longer be broadcast."""
    return tuple(
        CONTIGUOUS if layout == "broadcast" and (bits(array) != bits(array[:1])).any() else layout
        for layout, array in zip(
            case.layouts or [CONTIGUOUS] * len(arguments), arguments, strict=True
        )
    )


@dataclass
class Caller:
    """One cell's kernel, and what is known of its state. Several benches may share it."""

    kernel: Kernel
    previous: Case | None = None
    canary: Case | None = None  # the first case that it answered
    restarts: int = 0
    died: bool = False  # it has crashed or hung
    stopped: str = ""  # why it can be called no more

    def call(self, case: Case, arguments: Arrays) -> Outcome:
        if self.stopped:
            return Outcome(message=self.stopped)
        self.previous = case
        try:
            outcome = self.kernel(arguments, layouts_of(case, arguments))
        except UnsupportedError as error:
            self.stopped = str(error)
            return Outcome(message=self.stopped)
        self.died |= outcome.failure in FATAL_KINDS
        return outcome

    def restart(self) -> None:
        self.restarts += 1
        if not self.kernel.restart():
            self.stopped = SPOILT


class Bench:
    """Runs cases on one kernel. `watch` is told of each probe, and of the case before it."""

    def __init__(
        self,
        caller: Caller,
        space: Space,
        grade: str,
        watch: Callable[[Trial, Case | None], None] | None = None,
    ) -> None:
        check_float_mode(space.format)
        self.caller, self.space, self.watch = caller, space, watch
        self.judge = Judge(space.op, space.format, grade)

    @property
    def kernel(self) -> Kernel:
        return self.caller.kernel

    def arguments(self, case: Case) -> Arrays:
        return arguments_of(self.space, case)

    def call(self, case: Case, arguments: Arrays) -> Outcome:
        outcome = self._run(case, arguments)
        if outcome.values:
            self.caller.canary = self.caller.canary or case
        elif outcome.failure == "exception" and self.caller.canary:
            self._recover(self.caller.canary)
        return outcome

    def _run(self, case: Case, arguments: Arrays) -> Outcome:
        outcome = self.caller.call(case, arguments)
        check_float_mode(self.space.format)
        return outcome

    def _recover(self, canary: Case) -> None:
        """After an illegal access on a GPU, every call raises until the process is replaced."""
        previous = self.caller.previous
        outcome = self._run(canary, self.arguments(canary))
        if outcome.failure == "exception":
            self.caller.restart()
        elif self.watch:
            self.watch(self.judged(canary, outcome), previous)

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
        }
        return next((reason for reason, present in reasons.items() if present), None)

    def other_faults(self, case: Case, outcome: Outcome) -> list[str]:
        """The kinds of fault that are not about values."""
        if outcome.failure:
            return [] if self.refusal(case, outcome) else [outcome.failure]
        return ["mutated-input"] if outcome.mutated and not self.space.in_place else []

    def attempt(self, case: Case, depth: Depth = "screen", fresh: bool = True) -> Trial:
        """If `fresh`, a call at another shape comes first, which resets most stale buffers."""
        first, last = case.before or case, self.caller.previous
        if fresh and last and (last.rows, last.n) == (first.rows, first.n):
            self._prepare(self._other_shape(first))
        if case.before:
            self._prepare(case.before)
        return self._probe(case, depth)

    def _other_shape(self, case: Case) -> Case:
        """A small case; for a kernel that can crash or hang, one that it is known to survive."""
        safe = self.caller.canary
        if self.caller.died and safe and (safe.rows, safe.n) != (case.rows, case.n):
            return self.space.fit(safe)
        return self.space.plain(np.zeros((1, 2) if case.rows > 1 else (2, 3)))

    def _prepare(self, case: Case) -> None:
        """A call made for its effect on the next one. It counts all the same."""
        if self.watch:
            self._probe(case, "screen")
        else:
            self.call(case, self.arguments(case))

    def _probe(self, case: Case, depth: Depth) -> Trial:
        previous = self.caller.previous
        trial = self.judged(case, self.call(case, self.arguments(case)), depth)
        if self.watch:
            self.watch(trial, previous)
        return trial

    def judged(self, case: Case, outcome: Outcome, depth: Depth = "screen") -> Trial:
        kinds = self.other_faults(case, outcome)
        faults = {kind: Fault() for kind in kinds if self.heeded(kind, case, np.array([np.inf]))}
        if not outcome.values:
            return Trial(case, outcome, None, faults)
        measure = self.judge.measure(self.arguments(case), outcome.values, depth)
        if measure.used.max() > 1:
            for kind, table in wrong_values(measure, self.space.format).items():
                used = np.where(self.heeded(kind, case, table.max(axis=1))[:, None], table, 0)
                row, column = divmod(int(used.argmax()), used.shape[1])
                if used[row, column]:
                    faults[kind] = Fault(float(used[row, column]), row, column)
        return Trial(case, outcome, measure, faults)

    def heeded(self, kind: str, case: Case, used: Array) -> Array:
        """Which of a call's failures count, given each one's share of budget."""
        return np.ones(len(used), bool)
