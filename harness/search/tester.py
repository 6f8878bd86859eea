"""Run single cases on one kernel, and judge them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.dtypes import Array, wide
from ..implementations.kernel import Kernel, Outcome
from ..inputs.case import Case
from ..judging.judge import Depth, Judge
from .runner import KernelRunner
from .space import Space
from .trial import Failure, Trial, wrong_values

UNDEFINED = "shapes that the reference refuses"


class Tester:
    """`watch` is shown each probe."""

    def __init__(
        self,
        runner: KernelRunner,
        space: Space,
        judge: Judge,
        watch: Callable[[Trial], None] | None = None,
    ) -> None:
        self.runner, self.space, self.judge, self.watch = runner, space, judge, watch

    @property
    def kernel(self) -> Kernel:
        return self.runner.kernel

    def unwatched(self, **changes: Any) -> "Tester":
        """One for the same kernel, with these changes to its judge."""
        return Tester(self.runner, self.space, replace(self.judge, **changes))

    def call(self, case: Case) -> Trial:
        """The trial, with every kind of failure but wrong values."""
        return self._excused(self.runner.run(case, self._watched))

    def _excused(self, trial: Trial) -> Trial:
        refusal = self._refusal(trial.case, trial.outcome)
        allowed = refusal or (self.space.in_place and not trial.outcome.failure)
        shares = {} if allowed else trial.shares
        return replace(trial, shares=shares, refusal=refusal, by_row=not self.space.op.pooled)

    def _refusal(self, case: Case, outcome: Outcome) -> str:
        """A kernel may decline these inputs, with an error that it means."""
        if outcome.failure != "exception":
            return ""
        seen = self.space.op.visible(case)
        logits = [wide(case[name]) for name in self.space.op.logit_names]
        reasons = {
            "NaN": any(np.isnan(each).any() for each in logits),
            "+inf": any((each == np.inf).any() for each in logits),
            "fully masked rows": any(
                (each.max(axis=1) == -np.inf).any() for each in (seen, *logits)
            ),
            "strided arrays": bool(case.strides),
        }
        declined = (reason for reason, present in reasons.items() if present and outcome.meant)
        return UNDEFINED if self.judge.is_undefined(case) else next(declined, "")

    def attempt(self, case: Case, depth: Depth = "screen", fresh: bool = True) -> Trial:
        """If `fresh`, a call at another shape comes first, which resets most stale buffers."""
        first, last = case.before or case, self.runner.previous
        if fresh and last and (last.rows, last.n) == (first.rows, first.n):
            self._prepare(self._other_shape(first))
        if case.before:
            self._prepare(case.before)
        trial = self.measured(self.call(case), depth)
        if self.watch:
            self.watch(trial)
        return trial

    def _other_shape(self, case: Case) -> Case:
        """A small case; for a kernel that can crash or hang, one that it is known to survive."""
        safe = self.runner.canary
        if self.runner.died and safe and (safe.rows, safe.n) != (case.rows, case.n):
            return self.space.fit(safe)
        return self.space.plain(np.zeros((1, 2) if case.rows > 1 else (2, 3)))

    def _prepare(self, case: Case) -> None:
        """A call made for its effect on the next one. It counts all the same."""
        self._watched(self.call(case))

    def _watched(self, trial: Trial) -> None:
        if self.watch:
            self.watch(self.measured(self._excused(trial)))

    def judged(self, case: Case, outcome: Outcome, depth: Depth = "screen") -> Trial:
        """An earlier call, judged again."""
        return self.measured(self._excused(Trial.of(case, outcome)), depth)

    def measured(self, trial: Trial, depth: Depth = "screen") -> Trial:
        """With its values judged too."""
        case, values = trial.case, trial.outcome.values
        measure = self.judge.measure(case, values, depth) if values else None
        tables = {kind: used[:, None] for kind, used in trial.shares.items()}
        tables |= wrong_values(measure, self.space.format) if measure else {}
        shares, worst = {}, {}
        for kind, table in tables.items():
            used = table.max(axis=1)
            shares[kind] = np.where(self.heeded(kind, case, used), used, 0)
            row = int(shares[kind].argmax())
            worst[kind] = row, int(table[row].argmax())
        return replace(trial, shares=shares, measure=measure, worst=worst)

    def heeded(self, kind: str, case: Case, used: Array) -> Array:
        """Which of a call's failures count, given each one's share of budget."""
        return np.ones(len(used), bool)

    def confirmed(self, failure: Failure) -> Trial | None:
        """The failure as mpmath, or many fresh runs, see it; None if they clear it."""
        case, outcome = failure.case, failure.outcome
        if failure.row is not None and self.space.op.signature.by_rows:  # rows stand alone
            row = np.array([failure.row])
            case = case.take("rows", row)
            outcome = replace(outcome, values=tuple(value[row] for value in outcome.values))
        strict = self.unwatched(inside=failure.inside or self.judge.inside)
        trial = strict.judged(case, outcome, "confirm")
        return trial if failure.kind in trial.faults else None
