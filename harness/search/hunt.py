"""Run batches on kernels, count their errors, and keep the inputs on which they fail."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from ..core.dtypes import Array
from ..implementations.kernel import Kernel, Outcome
from ..judging.expectation import Measure
from ..ops.case import Case
from ..ops.op import Arrays
from .failures import PROBE, STATE, FailedCall, Failure
from .hazards import Hazards
from .space import Space
from .sweep import Batch
from .tally import Tally
from .trial import FATAL_KINDS, VALUE_KINDS, Bench, Caller, Trial, wrong_values

# A cell that has failed already is not worth more restarts and time-outs than these.
MOST_DEATHS = {"crash": 3, "timeout": 1}
LARGE = 2**13  # elements; the time of a smaller call says little about the next
# A call that was likely to take this share of the time-out may be slow, and not hung.
SLOW_SHARE = 0.25
TALL = 1024  # rows; running out of memory on more is a limit of the machine, and no fault


class Reviewer(Protocol):
    """Tells the failures that a baseline knows from the others."""

    def saw(self, batch: Batch, arguments: Arrays) -> None: ...

    def review(self, call: FailedCall) -> Array:
        """Which of the call's failures are known."""

    def tolerates(self, kind: str) -> bool:
        """Whether the search must go on past any number of failures of this kind."""


class Hunt:
    """The search on one cell. It sees every call of the kernel, probes too."""

    def __init__(
        self,
        kernel: Kernel,
        space: Space,
        grade: str,
        timeout: float,
        from_file: bool,
        gate: Reviewer,
    ) -> None:
        self.bench = Bench(Caller(kernel), space, grade, self._probed)
        self.from_file, self.timeout, self.gate = from_file, timeout, gate
        self.tally = Tally(space.format, sampled=not from_file)
        self.hazards = Hazards(space)
        # The best failure of each kind and regime in each class of length.
        self.new: dict[tuple[str, str, int], Failure] = {}
        self.known: dict[tuple[str, str, int], Failure] = {}
        self.failed_calls: Counter[str] = Counter()  # by kind
        self.new_deaths: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()  # rows, by reason
        self.answered = 0  # rows of batches
        self.obstacle = ""  # why a batch could not be run, and the limit to declare
        self.seconds = 0.0
        self.pace = np.full(2, np.inf)  # the fewest seconds taken for a row, and for an element

    @property
    def halted(self) -> bool:
        caller = self.bench.caller
        restarted = bool(self.new) and caller.restarts >= MOST_DEATHS["crash"]
        spent = [kind for kind, count in self.new_deaths.items() if count >= MOST_DEATHS[kind]]
        if restarted:
            spent.append("exception")
        return bool(caller.stopped) or not all(map(self.gate.tolerates, spent))

    def score(self, batch: Batch) -> Array | None:
        """The share of budget that each row used, if the kernel answered."""
        return next(iter(run_batch([self], batch)), None)

    def runnable(self, batch: Batch) -> Batch | None:
        if self.halted:
            return None
        if self.obstacle and self._slow(batch.case):  # the cell can no longer pass
            self.skipped["would take too long for --timeout"] += _counted(batch)
            return None
        safe = self.hazards.safe_part(batch)
        if left_out := _counted(batch) - (_counted(safe) if safe else 0):
            self.skipped["are like those on which it crashed or hung"] += left_out
        return safe

    def call(self, batch: Batch, arguments: Arrays) -> Outcome:
        """Run a batch, and note all that can go wrong with it but for its values."""
        case, previous, start = batch.case, self.bench.caller.previous, time.perf_counter()
        outcome = self.bench.call(case, arguments)
        seconds = time.perf_counter() - start
        self.seconds += seconds
        if outcome.values:
            self.answered += _counted(batch)
            self.pace = np.minimum(self.pace, seconds / np.array([case.rows, case.rows * case.n]))
        if obstacle := self._obstacle(case, outcome):
            self.obstacle = self.obstacle or obstacle
            self.skipped["could not be run"] += _counted(batch)
            return outcome
        if reason := self.bench.refusal(case, outcome):
            self.skipped[f"the kernel refused, with {reason}"] += _counted(batch)
        for kind in self.bench.other_faults(case, outcome):
            self.note(FailedCall(kind, batch, outcome, previous, np.array([np.inf]), by_row=False))
            if kind in FATAL_KINDS and self.gate.tolerates(kind):
                self._learn_hazard(kind, batch)
        return outcome

    def note(self, call: FailedCall) -> None:
        self.failed_calls[call.kind] += 1
        known = self.gate.review(call)
        for kept, chosen in ((self.known, known), (self.new, ~known)):
            for failure, _ in replace(call, used=np.where(chosen, call.used, 0)).regimes():
                case = failure.case
                length_class = (case.n - 1).bit_length() // 2
                key = (call.kind, failure.regime + "".join(case.layouts), length_class)
                if key not in kept or failure.rank < kept[key].rank:
                    kept[key] = failure
        probe = call.batch.regimes[0][0] in (PROBE, STATE)
        if call.kind in FATAL_KINDS and not known.any() and not probe:
            self.new_deaths[call.kind] += 1

    def _probed(self, trial: Trial, previous: Case | None) -> None:
        if not self._obstacle(trial.case, trial.outcome):
            for call in failed_calls(self.bench.space, trial, previous):
                self.note(call)

    def _slow(self, case: Case) -> bool:
        expected = (self.pace * (case.rows, case.rows * case.n)).max()
        return bool(SLOW_SHARE * self.timeout < expected < np.inf) and case.rows * case.n > LARGE

    def _obstacle(self, case: Case, outcome: Outcome) -> str:
        """A batch too large for the machine says nothing about the kernel, for or against."""
        limit = f"--max-rows {case.rows - 1}" if case.rows > case.n else f"--max-n {case.n - 1}"
        batch = f"a batch of {case.rows} rows of {case.n}"
        if outcome.failure == "timeout" and self._slow(case):
            return f"{batch} takes over {self.timeout:g} s. Declare {limit}, or raise --timeout"
        error = outcome.message.partition(":")[0]
        if outcome.failure == "exception" and "MemoryError" in error and case.rows > TALL:
            return f"{batch} needs more memory than there is. Declare --max-rows {case.rows - 1}"
        return ""

    def _learn_hazard(self, kind: str, batch: Batch) -> None:
        """Ordinary rows at the same shape tell whether the values were to blame, or the shape."""
        case, (regime, _), *others = batch.case, *batch.regimes
        ordinary = np.sin(np.arange(case.rows * case.n)).reshape(case.rows, case.n)
        control = self.bench.attempt(self.bench.space.plain(ordinary), fresh=False)
        if others or control.outcome.failure in FATAL_KINDS:
            self.hazards.blame_shape(kind, case)
        else:
            self.hazards.blame_regime(kind, regime)


def _counted(batch: Batch) -> int:
    """Rows that only fill a fixed shape are not counted."""
    return sum(count for _, count in batch.regimes)


def failed_calls(space: Space, trial: Trial, previous: Case | None = None) -> list[FailedCall]:
    """A probe's faults, as those of a batch."""
    batch = Batch.of(STATE if trial.case.before else PROBE, trial.case)
    tables = wrong_values(trial.measure, space.format) if trial.measure else {}
    return [
        FailedCall(
            kind,
            batch,
            trial.outcome,
            previous,
            tables[kind].max(axis=1) if kind in tables else np.array([np.inf]),
            by_row=kind in VALUE_KINDS and not space.op.pooled,
        )
        for kind in trial.faults
    ]


class _Call:
    """One batch on one cell, while its pieces are judged."""

    def __init__(self, hunt: Hunt, batch: Batch, arguments: Arrays) -> None:
        self.hunt, self.batch, self.previous = hunt, batch, hunt.bench.caller.previous
        self.outcome = hunt.call(batch, arguments)
        self.used: list[Array] = []
        self.wrong: dict[str, Array] = {}  # by kind, each row's share of budget
        self.row = 0
        if self.outcome.values:
            names, counts = zip(*batch.regimes, strict=True)
            self.groups = np.repeat(
                [hunt.tally.group(name, batch.case.n) for name in names], counts
            )

    def add(self, measure: Measure) -> None:
        space = self.hunt.bench.space
        span = slice(self.row, self.row + len(measure.used))
        self.row = span.stop
        rows_each = len(self.groups) if space.op.pooled else 1
        used = self.hunt.tally.add(measure, self.groups[span], rows_each)
        self.used.append(used)
        if measure.used.max() > 1:
            results = 1 if space.op.pooled else len(self.groups)
            for kind, table in wrong_values(measure, space.format).items():
                shares = self.wrong.setdefault(kind, np.zeros(results))
                shares[span] = table.max(axis=1)[: len(used)]

    def finish(self) -> Array:
        by_row = not self.hunt.bench.space.op.pooled
        for kind, used in self.wrong.items():
            if used.any():
                self.hunt.note(
                    FailedCall(kind, self.batch, self.outcome, self.previous, used, by_row)
                )
        return np.concatenate(self.used)


def run_batch(hunts: Sequence[Hunt], batch: Batch) -> list[Array]:
    """The cells share one op, dtype and space, and so one reference."""
    arguments = hunts[0].bench.arguments(batch.case)
    whole = []
    for hunt in hunts:
        hunt.gate.saw(batch, arguments)
        part = hunt.runnable(batch)
        if part is batch:
            whole.append(hunt)
        elif part:
            _run_together([hunt], part, hunt.bench.arguments(part.case))
    return _run_together(whole, batch, arguments)


def _run_together(hunts: Sequence[Hunt], batch: Batch, arguments: Arrays) -> list[Array]:
    calls = [_Call(hunt, batch, arguments) for hunt in hunts]
    calls = [call for call in calls if call.outcome.values]
    if not calls:
        return []
    start = time.perf_counter()
    results = [call.outcome.values for call in calls]
    judge, from_file = hunts[0].bench.judge, hunts[0].from_file
    for measures in judge.pieces(arguments, results, "settle" if from_file else "screen"):
        for call, measure in zip(calls, measures, strict=True):
            call.add(measure)
    for call in calls:
        call.hunt.seconds += (time.perf_counter() - start) / len(calls)
    return [call.finish() for call in calls]
