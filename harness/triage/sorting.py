"""Sort a cell's failures into findings, one for each distinct fault."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..inputs.case import Case
from ..search.bench import Bench
from ..search.trial import FATAL_KINDS, PROBE, SHORT, STATE, VALUE_KINDS, Failure, Trial
from . import interventions
from .diagnose import diagnose, with_errors
from .found import Found
from .matching import PREDICTED, Matcher
from .models import Model
from .probes import is_realistic
from .scope import STRUCTURAL, Scope
from .shrink import shrink
from .workbench import Effort, Ignored, Workbench

MOST_SHRINKS = 12  # in one cell
CHEAP = 2**13  # elements in a batch that is quick to run again
ONLY_STABLE = "It meets the stable grade; tiny results need log1p and the like."


class Triage:
    def __init__(self, bench: Bench, failures: Sequence[Failure], ignored: Ignored) -> None:
        self.searched, self.ignored, self.effort = bench, ignored, Effort()
        self.failures = sorted(failures, key=lambda failure: failure.rank)
        self.scope = Scope(bench.space)
        self.bench = self._workbench(bench.judge.grade)
        self.found: list[Found] = []
        self.models: list[Model] = []
        self.shrinks = 0

    def _workbench(self, grade: str, resets: bool = True) -> Workbench:
        bench = self.searched
        within = Bench(bench.runner, self.scope.space, replace(bench.judge, grade=grade))
        return Workbench(within, self.ignored, self.effort, self.scope.floor, resets)

    def sort(self) -> None:
        # Stale state was probed before the search could spoil it, and cannot be had again.
        for failure in (each for each in self.failures if each.origin == STATE):
            trial = self.bench.judged(failure.case, failure.outcome)
            if failure.kind in VALUE_KINDS and failure.kind in trial.faults and not self.found:
                self._examine(trial, failure.kind, failure.origin)
        self._sort([each for each in self.failures if each.origin not in (PROBE, STATE)])
        kinds = {found.kind for found in self.found}
        if kinds & set(VALUE_KINDS):
            kinds.update(VALUE_KINDS)
        self._sort([e for e in self.failures if e.origin == PROBE and e.kind not in kinds])

    def _sort(self, queue: list[Failure]) -> None:
        # A fault on ordinary rows comes first, as it shows in many ways on the others.
        for failure in (
            each for each in queue if each.origin == "ordinary" and self.scope.space.op.logits
        ):
            case = failure.alone if self.scope.space.quick else failure.case
            if failure.kind in VALUE_KINDS and case.n <= SHORT and case.rows * case.n <= 2 * CHEAP:
                self._pursue(failure, interventions.ordinary(self.scope.space, case))
        tried = set()
        for failure in queue:
            batch = id(failure.case), failure.kind
            if failure.kind in self.scope.closed or self._settled_alone(failure) or batch in tried:
                continue
            tried.add(batch)
            if not self._pursue(failure, failure.case) and failure.previous and not self.found:
                before = replace(failure.previous, before=None)
                self._pursue(failure, replace(failure.case, before=before))

    def _settled_alone(self, failure: Failure) -> bool:
        """Try the failing row without its batch. True if the batch then has no more to tell."""
        case, alone = failure.case, failure.alone
        if alone is case:
            return False
        if self._pursue(failure, alone):
            return True
        # If it is out of scope, that is likely why it passed.
        explained = not self.scope.fit(alone, failure.kind).same_as(alone)
        return explained and not case.strides and case.rows * case.n >= CHEAP

    def _pursue(self, failure: Failure, case: Case) -> bool:
        """Shrink the case for as long as it fails within the scope. True if it failed at all."""
        kind, failed = failure.kind, False
        while kind not in self.scope.closed and self.shrinks < MOST_SHRINKS:
            fitted = self.scope.fit(case, kind)
            if kind in FATAL_KINDS and fitted.same_as(failure.case):
                trial = self.bench.judged(fitted, failure.outcome)  # too slow to repeat
            else:
                trial = self.bench.attempt(fitted)
            failed |= kind in trial.faults
            if kind not in trial.faults or not self._examine(trial, kind, failure.origin):
                break
        return failed

    def _examine(self, trial: Trial, kind: str, origin: str) -> bool:
        """Shrink, confirm and diagnose a failure. False if mpmath does not confirm it."""
        self.shrinks += 1
        # It has failed after a reset, and under --quick there are no rows to spare for more.
        resets, grade = (
            bool(trial.case.before) or not self.scope.space.quick,
            self.searched.judge.grade,
        )
        bench = self._workbench(grade, resets)
        fit = functools.partial(self.scope.fit, kind=kind)
        spoilt = trial.case.before and not bench.attempt(replace(trial.case, before=None)).sound
        small = trial if spoilt else shrink(bench, trial, kind, fit)
        confirmed = bench.judged(small.case, small.outcome, "confirm")
        if kind not in confirmed.faults:
            return False
        found, model = Found(kind, None, small, trial, origin), None
        if grade == "accurate":  # the causes are mistakes at the stable grade
            bench = self._workbench("stable", resets)
            found = replace(found, trial=bench.judged(small.case, small.outcome))
        if kind not in found.trial.faults:
            found = replace(found, note=ONLY_STABLE)
        else:
            if bench.space.op.logits:
                bench.space = interventions.most_extreme_view(bench.space, small.case)
            found, model = diagnose(bench, found, fit)
        scope = self.scope.without(bench, found)
        if not self._explained(found):
            found = with_errors(
                self.scope.space, found, model, self._met_by_the_search(found, scope)
            )
            self._admit(replace(found, trial=confirmed), model)
        self.scope = scope.closing(*VALUE_KINDS) if spoilt else scope
        self.bench = self._workbench(grade)
        return True

    def _predicts(self, model: Model, found: Found) -> bool:
        return Matcher(self.searched.space).compare(model, found.trial) in PREDICTED

    def _explained(self, found: Found) -> bool:
        """Whether it may well be the fault of an earlier finding."""
        causes = [each.cause for each in self.found]
        if found.kind not in VALUE_KINDS:
            return any((each.kind, each.cause) == (found.kind, found.cause) for each in self.found)
        if found.cause and found.cause in causes:
            return True
        if any(self._predicts(model, found) for model in self.models):
            return True
        if "stale-state" in causes:  # which may by now break even the simplest row
            return not self.bench.attempt(self.scope.space.plain([0])).sound
        # At the very end of the range, any mistake has further ways to overflow.
        extreme = (found.magnitude_onset or 0) > self.scope.space.format.largest / 4
        return (extreme or not (found.cause or found.hints)) and any(
            each.kind in VALUE_KINDS and each.cause not in STRUCTURAL for each in self.found
        )

    def _admit(self, found: Found, model: Model | None) -> None:
        if model and model.alone:  # it may account for an earlier finding that had no cause
            self.found = [e for e in self.found if e.cause or not self._predicts(model, e)]
            self.models.append(model)
        self.found.append(found)

    def _met_by_the_search(self, found: Found, remaining: Scope) -> Iterator[Trial]:
        """Its failures on realistic logits that this finding takes out of the scope."""
        if found.kind not in VALUE_KINDS or found.cause in ("stale-state", "nan-swallowed"):
            return
        for failure in (each for each in self.failures if each.kind in VALUE_KINDS):
            case, outcome = failure.alone, failure.outcome
            if not is_realistic(self.scope.space.op, case):
                continue
            if _in_scope(self.scope, failure, case) and not _in_scope(remaining, failure, case):
                if case is not failure.case:
                    outcome = replace(outcome, values=(outcome.values[0][failure.row][None],))
                yield self.bench.judged(case, outcome)


def _in_scope(scope: Scope, failure: Failure, case: Case) -> bool:
    if failure.kind in scope.closed or failure.used <= scope.floor:
        return False
    fitted = scope.fit(case, failure.kind)
    return fitted.sizes == case.sizes and fitted.same_as(case)
