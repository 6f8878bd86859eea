"""Run batches on kernels, count their errors, and keep the inputs on which they fail."""

import re
import time
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from ..core.dtypes import Array
from ..implementations.kernel import Outcome
from ..inputs.case import Case
from ..judging.expectation import Measure
from ..judging.judge import Judge
from .batches import Batch, rows_in
from .effects import Effects
from .hazards import Hazards
from .inside import Inside
from .magnitudes import Magnitudes
from .runner import KernelRunner
from .space import Space
from .tally import Tally
from .tester import Tester
from .trial import FATAL_KINDS, PLAIN, Failure, Trial, wrong_values

# A cell that has failed already is not worth more restarts and time-outs than these.
MOST_DEATHS = {"crash": 3, "timeout": 1}
ENOUGH_FAILURES = 2
LONG_CALL = 2**13  # elements; the time of a smaller call says little about the next
# A call that was likely to take this share of the time-out may be slow, and not hung.
SLOW_SHARE = 0.25
AVOIDED = "are like those on which it crashed or hung"
REFUSED = "the kernel refused, with "
# In the words of Python, PyTorch and JAX.
OUT_OF_MEMORY = re.compile(
    "MemoryError|RESOURCE_EXHAUSTED|[Oo]ut of memory|can't allocate memory|died: Killed"
)
TALL = 1024  # rows; running out of memory on more is a limit of the machine, and no fault


class SearchObserver(Protocol):
    """Sees every batch and every failure, as a baseline needs to."""

    def saw(self, batch: Batch) -> None: ...

    def failed(self, trial: Trial) -> None: ...


class Hunt:
    """The search on one cell. It sees every call of the kernel, probes too."""

    def __init__(
        self,
        runner: KernelRunner,
        space: Space,
        judge: Judge,
        timeout: float,
        from_file: bool,
        watcher: SearchObserver | None = None,
        tolerated: Container[str] = (),
    ) -> None:
        """It goes on past any number of failures of the `tolerated` kinds."""
        self.tester = Tester(runner, space, judge, self.probed)
        self.from_file, self.timeout = from_file, timeout
        self.watcher, self.tolerated = watcher, tolerated
        self.tally = Tally(space.format, sampled=not from_file)
        self.hazards, self.effects = Hazards(space), Effects(judge)
        # The best failure of each kind and regime in each class of length.
        self.failures: dict[tuple[str, str, int], Failure] = {}
        self.failed_calls: Counter[str] = Counter()  # by kind
        self.deaths: Counter[str] = Counter()  # of batches, by kind
        self.skipped: Counter[str] = Counter()  # rows, by reason
        self.answered = 0  # rows of batches
        self.obstacle = ""  # why a batch could not be run, and the limit to declare
        self.in_first_sweep = True
        self.finished = False  # its first round
        self.inside = Inside(judge)
        self.seconds = self.kernel_seconds = 0.0
        self.pace = np.full(3, np.inf)  # the fewest seconds taken for a call, a row and a logit
        self.tallest = 0  # of the batches that it answered

    @property
    def halted(self) -> bool:
        spent = (kind for kind, count in self.deaths.items() if count >= MOST_DEATHS[kind])
        return bool(self.tester.runner.stopped) or any(kind not in self.tolerated for kind in spent)

    @property
    def has_enough(self) -> bool:
        """Whether more failures would add time and no finding. A baseline needs them all."""
        op = self.tester.space.op
        if self.watcher or self.failed_calls.total() < ENOUGH_FAILURES:
            return False
        if op.inputs.costly:
            return True
        # Examples get one finding for wrong values, and ordinary ones make the best.
        ordinary = (x for x in self.failures.values() if x.regime == "ordinary")
        return not op.logits and any(x.used > PLAIN for x in ordinary)

    def score(self, batch: Batch) -> Array | None:
        """The share of budget that each row used, if the kernel answered."""
        return next(iter(run_batch([self], batch)), None)

    def runnable(self, batch: Batch) -> Batch | None:
        self.tester.runner.stop_unless_there_is_time(self._expected_seconds(batch.case))
        if self.halted:
            return None
        if self.obstacle and self._slow(batch.case):  # the cell can no longer pass
            self.skipped["would take too long for --timeout"] += batch.rows
            return None
        safe = self.hazards.safe_part(batch)
        if left_out := batch.rows - (safe.rows if safe else 0):
            self.skipped[AVOIDED] += left_out
        return safe

    def call(self, batch: Batch) -> Trial:
        """Run a batch. The trial has all that went wrong with it but for its values."""
        case, start = batch.case, time.perf_counter()
        trial = replace(self.tester.call(case), batch=batch)
        seconds = time.perf_counter() - start
        self.seconds += seconds
        self.kernel_seconds += seconds
        if trial.outcome.values:
            self.answered += batch.rows
            self.pace = np.minimum(self.pace, seconds / _work(case))
            self.tallest = max(self.tallest, batch.rows)
        if obstacle := self._obstacle(case, trial.outcome):
            self.obstacle = self.obstacle or obstacle
            self.skipped["could not be run"] += batch.rows
            return replace(trial, shares={})
        if trial.refusal:
            self.skipped[REFUSED + trial.refusal] += batch.rows
        return trial

    def note(self, trial: Trial) -> None:
        if not trial.faults:
            return
        if self.watcher:
            self.watcher.failed(trial)
        vetted = not self.failed_calls
        self.failed_calls.update(trial.faults.keys())
        for failure, _ in trial.failures():
            key = kept_as(failure)
            if key not in self.failures or failure.rank < self.failures[key].rank:
                self.failures[key] = failure
            # A confirmed failure is also kept under a key of its own, since a later one that
            # replaces it above may turn out to be a fluke of the noise.
            if vetted:
                self.failures.setdefault((failure.kind, "", -1), failure)
        for kind in (kind for kind in trial.faults if kind in FATAL_KINDS):
            if trial.batch:
                self.deaths[kind] += 1
            if trial.batch and kind in self.tolerated:
                self._learn_hazard(kind, trial.batch)

    def probed(self, trial: Trial) -> None:
        if not self._obstacle(trial.case, trial.outcome):
            self.note(trial)

    def seconds_at_its_best(self, case: Case) -> float:
        return float((self.pace * _work(case)).max())

    def _expected_seconds(self, case: Case) -> float:
        """0 for a case too small for the kernel's pace to tell."""
        is_telling = self.tallest and _work(case)[-1] > LONG_CALL
        return self.seconds_at_its_best(case) if is_telling else 0.0

    def _slow(self, case: Case) -> bool:
        return self._expected_seconds(case) > SLOW_SHARE * self.timeout

    def _obstacle(self, case: Case, outcome: Outcome) -> str:
        """A batch too large for the machine says nothing about the kernel, for or against."""
        limit = f"--max-rows {case.rows - 1}" if case.rows > case.n else f"--max-n {case.n - 1}"
        batch = f"a batch of {case.rows} rows of {case.n}"
        if outcome.failure == "timeout" and self._slow(case):
            return f"{batch} takes over {self.timeout:g} s. Declare {limit}, or raise --timeout"
        large = case.rows > TALL or _work(case)[-1] > LONG_CALL
        if outcome.failure == "exception" and large and OUT_OF_MEMORY.search(outcome.message):
            return f"{batch} needs more memory than there is. Declare {limit}"
        return ""

    def _learn_hazard(self, kind: str, batch: Batch) -> None:
        """Ordinary rows at the same shape tell whether the values were to blame, or the shape."""
        case, (regime, _), *others = batch.case, *batch.regimes
        ordinary = np.sin(np.arange(case.rows * case.n)).reshape(case.rows, case.n)
        control = self.tester.attempt(self.tester.space.plain(ordinary), fresh=False)
        if others or control.outcome.failure in FATAL_KINDS:
            self.hazards.blame_shape(kind, case)
        else:
            self.hazards.blame_regime(kind, regime)


def _work(case: Case) -> Array:
    rows = rows_in(case.sizes)
    return np.array([1, rows, rows * case.n])


def kept_as(failure: Failure) -> tuple[str, str, int]:
    """Of the failures that share this, only the best makes a reproducer."""
    length_class = (failure.case.n - 1).bit_length() // 2
    return failure.kind, failure.regime + "".join(failure.case.layouts), length_class


class _Call:
    """One batch on one cell, while its pieces are judged."""

    def __init__(self, hunt: Hunt, batch: Batch) -> None:
        self.hunt, self.batch, self.trial = hunt, batch, hunt.call(batch)
        self.outcome = self.trial.outcome
        self.used: list[Array] = []
        self.wrong: dict[str, Array] = {}  # by kind, each row's share of budget
        self.row = 0
        if self.outcome.values:
            names, counts = zip(*batch.regimes, strict=True)
            self.groups = np.repeat(
                [hunt.tally.group(name, batch.case.n) for name in names], counts
            )

    def add(self, measure: Measure, magnitudes: Magnitudes) -> None:
        space = self.hunt.tester.space
        span = slice(self.row, self.row + len(measure.used))
        self.row = span.stop
        rows_each = len(self.groups) if space.op.pooled else 1
        used = self.hunt.tally.add(measure, magnitudes[span], self.groups[span], rows_each)
        self.used.append(used)
        results = 1 if space.op.pooled else len(self.groups)
        for kind, table in wrong_values(measure, space.format).items():
            shares = self.wrong.setdefault(kind, np.zeros(results))
            shares[span] = table.max(axis=1)[: len(used)]

    def finish(self) -> Array | None:
        """The share of budget that each row used, if the kernel answered."""
        trial = replace(self.trial, shares={**self.trial.shares, **self.wrong})
        self.hunt.note(trial)
        if not self.outcome.values:
            return None
        shares = np.concatenate(self.used)
        if not trial.wrong:
            self.hunt.effects.watch(trial.case, self.outcome.values)
        if self.hunt.in_first_sweep:
            self.hunt.inside.watch(trial, shares)
        return shares


def run_batch(hunts: Sequence[Hunt], batch: Batch) -> list[Array]:
    """The cells share one op, dtype and space, and so one reference."""
    whole = []
    for hunt in hunts:
        if hunt.watcher:
            hunt.watcher.saw(batch)
        part = hunt.runnable(batch)
        if part is batch:
            whole.append(hunt)
        elif part:
            _run_together([hunt], part)
    return _run_together(whole, batch)


def _run_together(hunts: Sequence[Hunt], batch: Batch) -> list[Array]:
    calls = [_Call(hunt, batch) for hunt in hunts]
    if answered := [call for call in calls if call.outcome.values]:
        _judge(answered, batch)
    return [shares for call in calls if (shares := call.finish()) is not None]


def _judge(calls: Sequence[_Call], batch: Batch) -> None:
    start = time.perf_counter()
    results = [call.outcome.values for call in calls]
    judge, from_file = calls[0].hunt.tester.judge, calls[0].hunt.from_file
    magnitudes = Magnitudes.of(judge.op, batch.case)
    vets = not all(call.hunt.failed_calls for call in calls)
    for measures in judge.pieces(batch.case, results, "settle" if from_file else "screen", vets):
        for call, measure in zip(calls, measures, strict=True):
            call.add(measure, magnitudes)
    for call in calls:
        call.hunt.seconds += (time.perf_counter() - start) / len(calls)
