"""Run batches on kernels, count their errors, and keep the inputs on which they fail."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.dtypes import Array
from ..core.records import KINDS
from ..implementations.kernel import Outcome
from ..judging.expectation import Measure
from ..ops.case import Case
from ..ops.op import Arrays
from .sweep import Batch
from .tally import Tally
from .trial import Bench, failures

MOST_CRASHES = 3  # after this many, or one hang, a cell's search ends
LARGE = 2**13  # elements; the time of a smaller call says little about the next
SHORT = 8  # up to this length, a row's length is not what breaks it
PLAIN = 4.0  # an error of this many budgets does not look like noise


@dataclass(frozen=True)
class Suspect:
    kind: str
    used: float  # the share of budget
    case: Case
    row: int | None  # the row at fault, if one can be named
    origin: str
    outcome: Outcome
    previous: Case | None

    @property
    def rank(self) -> tuple[float, ...]:
        """The lower, the sooner it makes a good reproducer: grave, plain, short, and then worst."""
        size = max(self.case.n, SHORT)
        return KINDS.index(self.kind), self.used < PLAIN, size, -self.used, self.case.rows


class Hunt:
    """The search on one cell."""

    def __init__(self, bench: Bench, from_file: bool, timeout: float) -> None:
        self.bench, self.from_file, self.timeout = bench, from_file, timeout
        self.tally = Tally(bench.space.format, sampled=not from_file)
        # The best of each kind and regime in each class of length.
        self.suspects: dict[tuple[str, str, int], Suspect] = {}
        self.failures: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()  # rows, by reason
        self.seconds = 0.0
        self.pace = np.full(2, np.inf)  # the fewest seconds taken for a row, and for an element

    @property
    def halted(self) -> bool:
        return self.failures["crash"] >= MOST_CRASHES or self.failures["timeout"] > 0

    def accepts(self, case: Case) -> bool:
        """A slow kernel is not a hung one, so spare it a batch that it could not finish in time."""
        expected = (self.pace * (case.rows, case.x.size)).max()
        if self.timeout / 4 < expected < np.inf and case.x.size > LARGE:
            self.skipped["would take too long for --timeout"] += case.rows
            return False
        return not self.halted

    def score(self, batch: Batch) -> Array | None:
        """The share of budget that each row used, if the kernel answered."""
        return next(iter(run_batch([self], batch)), None)


class _Call:
    """One batch on one cell, while its pieces are judged."""

    def __init__(self, hunt: Hunt, batch: Batch, arguments: Arrays) -> None:
        self.hunt, self.batch, self.previous = hunt, batch, hunt.bench.previous
        start = time.perf_counter()
        self.outcome = hunt.bench.call(batch.case, arguments)
        seconds = time.perf_counter() - start
        hunt.seconds += seconds
        if self.outcome.values:
            hunt.pace = np.minimum(
                hunt.pace, seconds / np.array([batch.case.rows, batch.case.x.size])
            )
        self.names, counts = zip(*batch.regimes, strict=True)
        self.regime_of = np.repeat(np.arange(len(counts)), counts)
        self.used: list[Array] = []
        self.row = 0
        if reason := hunt.bench.refusal(batch.case, self.outcome):
            hunt.skipped[f"the kernel refused, with {reason}"] += len(self.regime_of)
        for kind in hunt.bench.other_faults(batch.case, self.outcome):
            hunt.failures[kind] += 1
            self._suspect(kind, np.inf, None)
        if self.outcome.values:
            groups = [hunt.tally.group(name, batch.case.n) for name in self.names]
            self.groups = np.array(groups)[self.regime_of]

    def add(self, measure: Measure) -> None:
        pooled = self.hunt.bench.space.op.pooled
        span = slice(self.row, self.row + len(measure.used))
        self.row = span.stop
        used = self.hunt.tally.add(measure, self.groups[span], len(self.groups) if pooled else 1)
        self.used.append(used)
        if used.max(initial=0) <= 1:
            return
        regimes = self.regime_of[span]
        for kind, table in failures(measure, self.hunt.bench.space.format).items():
            worst = table.max(axis=1)[: len(regimes)]
            for regime in np.unique(regimes[worst > 0]):
                row = int(np.where(regimes == regime, worst, 0).argmax())
                self._suspect(kind, float(worst[row]), None if pooled else span.start + row)

    def _suspect(self, kind: str, used: float, row: int | None) -> None:
        case, numbers = self.batch.case, self.batch.file_rows
        origin = name = self.names[self.regime_of[row or 0]]
        if numbers is not None and row is not None:
            origin = f"row {numbers[row]} of {name}"
        key = (kind, name + "".join(case.layouts), (case.n - 1).bit_length() // 2)
        suspect = Suspect(kind, used, case, row, origin, self.outcome, self.previous)
        kept = self.hunt.suspects.setdefault(key, suspect)
        if suspect.rank < kept.rank:
            self.hunt.suspects[key] = suspect


def run_batch(hunts: Sequence[Hunt], batch: Batch) -> list[Array]:
    """The cells share one op, dtype and space, and so one reference."""
    bench = hunts[0].bench
    arguments = bench.space.op.arguments(*batch.case.parts)
    calls = [_Call(hunt, batch, arguments) for hunt in hunts if hunt.accepts(batch.case)]
    calls = [call for call in calls if call.outcome.values]
    if not calls:
        return []
    start = time.perf_counter()
    results = [call.outcome.values for call in calls]
    for measures in bench.judge.pieces(
        arguments, results, "settle" if hunts[0].from_file else "screen"
    ):
        for call, measure in zip(calls, measures, strict=True):
            call.add(measure)
    for call in calls:
        call.hunt.seconds += (time.perf_counter() - start) / len(calls)
    return [np.concatenate(call.used) for call in calls]
