"""One call of a kernel, and what was wrong with it."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..core.dtypes import Array, Format, wide
from ..core.errors import OutOfTimeError, UnsupportedError, UsageError
from ..core.layouts import CONTIGUOUS
from ..implementations.kernel import Kernel, Outcome
from ..inputs.case import Case
from ..judging.expectation import Measure
from ..judging.judge import Depth, Judge
from ..ops.op import Op
from .batches import rows_in
from .space import Space

VALUE_KINDS = ("nonfinite", "inaccurate", "special-value")
FATAL_KINDS = ("crash", "timeout")
INTERRUPTED = "it was interrupted"
OUT_OF_TIME = "--time ran out in its first round. Allow more, or pass --quick"
SPOILT = (
    "after one call raised, so did every call in this process. Check it from the command line, "
    "where it can have a fresh one"
)


@dataclass(frozen=True)
class Fault:
    used: float = np.inf
    row: int = 0  # in the measure's tables
    column: int = 0


@dataclass(frozen=True, eq=False)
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

    def place(self, op: Op, kind: str) -> tuple[str, dict[str, int]]:
        """The output at fault, and the index along each of its axes."""
        if self.measure is None or kind not in VALUE_KINDS:
            return "", {}
        flat = self.faults[kind].row * self.measure.got.shape[1] + self.faults[kind].column
        for (name, axes), value in zip(
            op.signature.returns.items(), self.outcome.values, strict=True
        ):
            if flat < value.size:
                index = map(int, np.unravel_index(flat, value.shape) if axes else ())
                return name, dict(zip(axes, index, strict=True))
            flat -= value.size
        raise IndexError(flat)

    def failing_row(self, op: Op, kind: str) -> int:
        """The row of `op.logits` at fault; the first, as far as the output does not tell."""
        index, sizes, row = self.place(op, kind)[1], self.case.sizes, 0
        if "heads" in index:
            index["query_heads"] = index["heads"] * sizes["query_heads"] // sizes["heads"]
        for axis in ("batch", "query_heads", "rows"):
            row = row * sizes.get(axis, 1) + index.get(axis, 0)
        return row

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


@dataclass
class Caller:
    """One cell's kernel, and what is known of its state. Several benches may share it."""

    kernel: Kernel
    deadline: float = math.inf  # by time.monotonic
    rows: int = 0  # sent so far
    previous: Case | None = None
    canary: Case | None = None  # the first case that it answered
    restarts: int = 0
    died: bool = False  # it has crashed or hung
    stopped: str = ""  # why it can be called no more

    def call(self, case: Case) -> Outcome:
        if not self.stopped and time.monotonic() > self.deadline:
            self.stopped = OUT_OF_TIME
        if self.stopped:
            return Outcome(message=self.stopped)
        self.previous = case
        self.rows += rows_in(case.sizes)
        try:
            outcome = self.kernel(case.arguments, case.layouts)
        except (OutOfTimeError, UnsupportedError) as error:
            self.stopped = str(error) or OUT_OF_TIME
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
        judge: Judge,
        watch: Callable[[Trial, Case | None], None] | None = None,
    ) -> None:
        check_float_mode(space.format)
        self.caller, self.space, self.watch = caller, space, watch
        self.judge = judge

    @property
    def kernel(self) -> Kernel:
        return self.caller.kernel

    def call(self, case: Case) -> Outcome:
        outcome = self._run(case)
        if outcome.values:
            self.caller.canary = self.caller.canary or case
        elif outcome.failure == "exception" and self.caller.canary:
            self._recover(self.caller.canary)
        return outcome

    def _run(self, case: Case) -> Outcome:
        outcome = self.caller.call(case)
        check_float_mode(self.space.format)
        return outcome

    def _recover(self, canary: Case) -> None:
        """After an illegal access on a GPU, every call raises until the process is replaced."""
        previous = self.caller.previous
        outcome = self._run(canary)
        if outcome.failure == "exception":
            self.caller.restart()
        elif self.watch:
            self.watch(self.judged(canary, outcome), previous)

    def refusal(self, case: Case, outcome: Outcome) -> str | None:
        """What the kernel declined, if its exception is no fault."""
        if outcome.failure != "exception":
            return None
        seen = self.space.op.visible(case)
        logits = [wide(case[name]) for name in self.space.op.logit_names]
        reasons = {
            "NaN": any(np.isnan(each).any() for each in logits),
            "+inf": any((each == np.inf).any() for each in logits),
            "fully masked rows": any(
                (each.max(axis=1) == -np.inf).any() for each in (seen, *logits)
            ),
            "strided arrays": set(case.layouts) - {CONTIGUOUS},
            "shapes that the reference refuses": self.judge.is_undefined(case),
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
            self.call(case)

    def _probe(self, case: Case, depth: Depth) -> Trial:
        previous = self.caller.previous
        trial = self.judged(case, self.call(case), depth)
        if self.watch:
            self.watch(trial, previous)
        return trial

    def judged(self, case: Case, outcome: Outcome, depth: Depth = "screen") -> Trial:
        kinds = self.other_faults(case, outcome)
        faults = {kind: Fault() for kind in kinds if self.heeded(kind, case, np.array([np.inf]))}
        if not outcome.values:
            return Trial(case, outcome, None, faults)
        measure = self.judge.measure(case, outcome.values, depth)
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
