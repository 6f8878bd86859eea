"""The tester that triage works on. Its effort is limited, so that nothing on it can run away."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..core.dtypes import Array
from ..implementations.kernel import Outcome
from ..inputs.case import Case
from ..judging.judge import Depth
from ..search.batches import rows_in
from ..search.space import LARGEST_PROBE, QUICK_ROWS
from ..search.tester import Tester
from ..search.trial import FATAL_KINDS, Trial

# Takes a kind, a case and its rows' shares of budget, and tells which failures to pass over.
Ignored = Callable[[str, Case, Array], Array]

# These bound only how small a reproducer gets, and whether it has a cause: never the verdict.
MOST_ELEMENTS = 2**28
ROWS_FOR_DIAGNOSIS = 120  # are left over under --quick
MOST_SECONDS = 60.0  # inside the kernel
MOST_LOST_SECONDS = 15.0  # to crashes, hangs and restarts, for each finding


@dataclass
class TriageCost:
    """What all the findings of a cell have cost."""

    elements: int = 0
    seconds: float = 0.0


class LimitedTester(Tester):
    """For one finding. An inaccuracy of up to `floor` budgets belongs to an earlier one."""

    def __init__(
        self, tester: Tester, ignored: Ignored, effort: TriageCost, floor: float, resets: bool
    ) -> None:
        """If it `resets`, a call at another shape comes before each attempt."""
        super().__init__(tester.runner, tester.space, tester.judge)
        self.ignored, self.effort, self.floor, self.resets = ignored, effort, floor, resets
        self.lost_seconds = 0.0
        self._ignored_kinds: set[str] = set()  # in the trial that is being judged

    @property
    def rows_left(self) -> float:
        return QUICK_ROWS * self.space.rounds - self.runner.rows if self.space.quick else math.inf

    @property
    def exhausted(self) -> bool:
        spent = self.effort.elements > MOST_ELEMENTS or self.effort.seconds > MOST_SECONDS
        return spent or bool(self.runner.stopped) or self.lost_seconds > MOST_LOST_SECONDS

    def holds(self, rows: int, n: int) -> bool:
        """Whether a probe of this shape may be built. One row of a declared length always may."""
        return rows * n <= max(LARGEST_PROBE, 2 * self.space.n.nearest(1))

    def call(self, case: Case) -> Trial:
        if rows_in(case.sizes) > self.rows_left:
            return Trial(case, Outcome())
        start = time.perf_counter()
        trial = super().call(case)
        if trial.outcome.failure in FATAL_KINDS:
            self.lost_seconds += time.perf_counter() - start
        else:
            self.effort.seconds += time.perf_counter() - start
        self.effort.elements += max(case.size, case.rows * case.n)
        return trial

    def attempt(self, case: Case, depth: Depth = "screen", fresh: bool = True) -> Trial:
        if self.exhausted:
            return Trial(case, Outcome())
        return super().attempt(case, depth, fresh and self.resets)

    def repeats(self, trial: Trial, kind: str, times: int) -> bool:
        """Whether the same call fails each time. Only results that differ are judged again."""
        if trial.case.before:  # some state goes stale only once
            return len({self.attempt(trial.case).sound for _ in range(times)}) == 1
        for _ in range(0 if kind in FATAL_KINDS else times):
            if self.exhausted or rows_in(trial.case.sizes) > self.rows_left - ROWS_FOR_DIAGNOSIS:
                break
            again = self.call(trial.case)
            same = again.same_results_as(trial)
            if not same and self.measured(again).sound and kind not in again.faults:
                return False
        return True

    def measured(self, trial: Trial, depth: Depth = "screen") -> Trial:
        self._ignored_kinds.clear()
        trial = super().measured(trial, depth)
        return replace(trial, known=bool(self._ignored_kinds - {"mutated-input"}))

    def heeded(self, kind: str, case: Case, used: Array) -> Array:
        failed = used > (self.floor if kind == "inaccurate" else 0)
        ignored = failed & self.ignored(kind, case, used)
        if ignored.any() and used[ignored].max() > self.space.format.gross:
            self._ignored_kinds.add(kind)
        return np.asarray(failed & ~ignored)
