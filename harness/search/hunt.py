"""Run batches on kernels, count their errors, and keep the inputs on which they fail."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from ..core.dtypes import Array
from ..implementations.kernel import Outcome
from ..inputs.case import Case
from ..judging.expectation import Measure
from ..judging.judge import Judge
from .batches import Batch, rows_in
from .failures import PROBE, STATE, FailedCall, Failure
from .hazards import Hazards
from .inside import Inside
from .magnitudes import Magnitudes
from .space import Space
from .tally import Tally
from .trial import FATAL_KINDS, OUT_OF_TIME, VALUE_KINDS, Bench, Caller, Trial, wrong_values

# A cell that has failed already is not worth more restarts and time-outs than these.
MOST_DEATHS = {"crash": 3, "timeout": 1}
LARGE = 2**13  # elements; the time of a smaller call says little about the next
# A call that was likely to take this share of the time-out may be slow, and not hung.
SLOW_SHARE = 0.25
TALL = 1024  # rows; running out of memory on more is a limit of the machine, and no fault


class Reviewer(Protocol):
    """Tells the failures that a baseline knows from the others."""

    in_first_sweep: bool

    def saw(self, batch: Batch) -> None: ...

    def review(self, call: FailedCall) -> Array:
        """Which of the call's failures are known."""

    def tolerates(self, kind: str) -> bool:
        """Whether the search must go on past any number of failures of this kind."""


class Hunt:
    """The search on one cell. It sees every call of the kernel, probes too."""

    def __init__(
        self,
        caller: Caller,
        space: Space,
        judge: Judge,
        timeout: float,
        from_file: bool,
        gate: Reviewer,
    ) -> None:
        self.bench = Bench(caller, space, judge, self._probed)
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
        self.finished = False  # its first round
        self.inside = Inside(judge)
        self.seconds = self.kernel_seconds = 0.0
        self.pace = np.full(3, np.inf)  # the fewest seconds taken for a call, a row and a logit
        self.tallest = 0  # of the batches that it answered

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
        caller = self.bench.caller
        if time.monotonic() + self._expected_seconds(batch.case) > caller.deadline:
            caller.stopped = caller.stopped or OUT_OF_TIME
        if self.halted:
            return None
        if self.obstacle and self._slow(batch.case):  # the cell can no longer pass
            self.skipped["would take too long for --timeout"] += batch.rows
            return None
        safe = self.hazards.safe_part(batch)
        if left_out := batch.rows - (safe.rows if safe else 0):
            self.skipped["are like those on which it crashed or hung"] += left_out
        return safe

    def call(self, batch: Batch) -> Outcome:
        """Run a batch, and note all that can go wrong with it but for its values."""
        case, previous, start = batch.case, self.bench.caller.previous, time.perf_counter()
        outcome = self.bench.call(case)
        seconds = time.perf_counter() - start
        self.seconds += seconds
        self.kernel_seconds += seconds
        if outcome.values:
            self.answered += batch.rows
            self.pace = np.minimum(self.pace, seconds / _work(case))
            self.tallest = max(self.tallest, batch.rows)
        if obstacle := self._obstacle(case, outcome):
            self.obstacle = self.obstacle or obstacle
            self.skipped["could not be run"] += batch.rows
            return outcome
        if reason := self.bench.refusal(case, outcome):
            self.skipped[f"the kernel refused, with {reason}"] += batch.rows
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

    def _expected_seconds(self, case: Case) -> float:
        """At the kernel's best pace so far; 0 for a case too small for that to tell."""
        work = _work(case)
        return float((self.pace * work).max()) if self.tallest and work[-1] > LARGE else 0.0

    def _slow(self, case: Case) -> bool:
        return self._expected_seconds(case) > SLOW_SHARE * self.timeout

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


def _work(case: Case) -> Array:
    rows = rows_in(case.sizes)
    return np.array([1, rows, rows * case.n])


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

    def __init__(self, hunt: Hunt, batch: Batch) -> None:
        self.hunt, self.batch, self.previous = hunt, batch, hunt.bench.caller.previous
        self.outcome = hunt.call(batch)
        self.used: list[Array] = []
        self.wrong: dict[str, Array] = {}  # by kind, each row's share of budget
        self.row = 0
        if self.outcome.values:
            names, counts = zip(*batch.regimes, strict=True)
            self.groups = np.repeat(
                [hunt.tally.group(name, batch.case.n) for name in names], counts
            )

    def add(self, measure: Measure, magnitudes: Magnitudes) -> None:
        space = self.hunt.bench.space
        span = slice(self.row, self.row + len(measure.used))
        self.row = span.stop
        rows_each = len(self.groups) if space.op.pooled else 1
        used = self.hunt.tally.add(measure, magnitudes[span], self.groups[span], rows_each)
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
        shares = np.concatenate(self.used)
        if self.hunt.gate.in_first_sweep:
            self.hunt.inside.watch(self.batch, self.outcome, shares)
        return shares


def run_batch(hunts: Sequence[Hunt], batch: Batch) -> list[Array]:
    """The cells share one op, dtype and space, and so one reference."""
    whole = []
    for hunt in hunts:
        hunt.gate.saw(batch)
        part = hunt.runnable(batch)
        if part is batch:
            whole.append(hunt)
        elif part:
            _run_together([hunt], part)
    return _run_together(whole, batch)


def _run_together(hunts: Sequence[Hunt], batch: Batch) -> list[Array]:
    calls = [_Call(hunt, batch) for hunt in hunts]
    calls = [call for call in calls if call.outcome.values]
    if not calls:
        return []
    start = time.perf_counter()
    results = [call.outcome.values for call in calls]
    judge, from_file = hunts[0].bench.judge, hunts[0].from_file
    magnitudes = Magnitudes.of(judge.op, batch.case)
    vets = not all(call.hunt.failed_calls for call in calls)
    for measures in judge.pieces(batch.case, results, "settle" if from_file else "screen", vets):
        for call, measure in zip(calls, measures, strict=True):
            call.add(measure, magnitudes)
    for call in calls:
        call.hunt.seconds += (time.perf_counter() - start) / len(calls)
    return [call.finish() for call in calls]
