"""Sort a cell's failures into findings, one for each distinct fault. None is ever lost."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..blame.observation import Suspect
from ..core.errors import SoftfuzzError, describe
from ..core.records import Finding
from ..inputs.case import Case
from ..reports.causes import ONLY_STABLE
from ..search.tester import Tester
from ..search.trial import FATAL_KINDS, PROBE, SHORT, STATE, VALUE_KINDS, Failure, Trial
from ..shrinking import interventions
from ..shrinking.limited_tester import Ignored, LimitedTester, TriageCost
from ..shrinking.passes import shrink
from .diagnose import (
    REPEATS,
    diagnose,
    is_realistic,
    predicts,
    unrepeatable,
    with_errors,
    would_fail,
)
from .findings import finding_of
from .memory import with_memory_cause
from .scope import STRUCTURAL, Scope

MOST_SHRINKS = 12  # in one cell
MOST_RECALLED = 12  # failures of the search that are judged again, for their realistic error
CHEAP = 2**13  # elements in a batch that is quick to run again
Shown = tuple[Finding, Trial]  # a finding, and the call that it shows


def explain(
    tester: Tester,
    failures: Sequence[Failure],
    ignored: Ignored = lambda kind, case, used: used < 0,
) -> list[Shown]:
    """The distinct faults behind the failures. Empty only if mpmath confirms none of them.

    Shrinking never strays on to a failure that is `ignored`.
    """
    triage, obstacle = Triage(tester, failures, ignored), ""
    try:
        triage.sort()
    except SoftfuzzError:
        raise
    except Exception as error:
        obstacle = f"that failed ({describe(error)})"
    if tester.runner.stopped:
        obstacle = tester.runner.why_stopped.partition(". ")[0]
    elif triage.tester.exhausted or tester.space.quick:
        obstacle = obstacle or "the kernel could not be called often enough"
    failure = None if triage.found else next(filter(tester.confirmed, triage.failures), None)
    return [as_it_was(tester, failure, obstacle)] if failure else triage.found


def as_it_was(tester: Tester, failure: Failure, obstacle: str = "") -> Shown:
    """A confirmed failure, unshrunk. With no `obstacle` to that, it is tried again."""
    kind, tester = failure.kind, tester.unwatched()
    trial = tester.confirmed(failure)
    assert trial
    if not obstacle and failure.row is not None:
        trial = tester.attempt(tester.space.fit(failure.alone), "confirm")
    if kind not in trial.faults:
        whole = tester.judged(failure.case, failure.outcome)
        trial = whole if kind in whole.faults else trial
    found = finding_of(tester, trial, kind, failure.origin)
    if of_memory := with_memory_cause(tester, found, trial):
        return of_memory, trial
    if obstacle:
        rest = f" It is row {failure.row} of {failure.case.rows}, and may need the others."
        note = f"Start from this input. It is not shrunk, as {obstacle}."
        return replace(found, remedy=note + rest * (trial.case.rows < failure.case.rows)), trial
    again = tester.attempt(trial.case)
    repeats = kind in again.faults or again.same_results_as(trial) or tester.runner.stopped
    return found if repeats else unrepeatable(tester, found), trial


class Triage:
    def __init__(self, tester: Tester, failures: Sequence[Failure], ignored: Ignored) -> None:
        self.searched, self.ignored, self.effort = tester, ignored, TriageCost()
        self.failures = sorted(failures, key=lambda failure: failure.rank)
        self.scope = Scope(tester.space)
        self.tester = self._limited_tester(tester.judge.grade)
        self.found: list[Shown] = []
        self.suspects: list[Suspect] = []
        self.shrinks = 0

    def _limited_tester(self, grade: str, resets: bool = True) -> LimitedTester:
        tester = self.searched
        within = Tester(tester.runner, self.scope.space, replace(tester.judge, grade=grade))
        return LimitedTester(within, self.ignored, self.effort, self.scope.floor, resets)

    def sort(self) -> None:
        # Stale state was probed before the search could spoil it, and cannot be had again.
        for failure in (each for each in self.failures if each.origin == STATE):
            trial = self.tester.judged(failure.case, failure.outcome)
            if failure.kind in VALUE_KINDS and failure.kind in trial.faults and not self.found:
                self._examine(trial, failure.kind, failure.origin)
        self._sort([each for each in self.failures if each.origin not in (PROBE, STATE)])
        kinds = {found.kind for found, _ in self.found}
        if kinds & set(VALUE_KINDS):
            kinds.update(VALUE_KINDS)
        self._sort([e for e in self.failures if e.origin == PROBE and e.kind not in kinds])

    def _sort(self, queue: list[Failure]) -> None:
        # A fault on ordinary rows comes first, as it shows in many ways on the others.
        space = self.scope.space
        for failure in (e for e in queue if e.origin == "ordinary" and e.kind in VALUE_KINDS):
            case = failure.alone if space.quick else failure.case
            if not space.op.logits:
                self._pursue(failure, case)
            elif case.n <= SHORT and case.rows * case.n <= 2 * CHEAP:
                self._pursue(failure, interventions.ordinary(space, case))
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
                trial = self.tester.judged(fitted, failure.outcome)  # too slow to repeat
            else:
                trial = self.tester.attempt(fitted)
            failed |= kind in trial.faults
            if kind not in trial.faults or not self._examine(trial, kind, failure.origin):
                break
        return failed

    def _examine(self, trial: Trial, kind: str, origin: str) -> bool:
        """Shrink, confirm and diagnose a failure. False if mpmath does not confirm it."""
        self.shrinks += 1
        # It has failed after a reset, and under --quick there are no rows to spare for more.
        resets = bool(trial.case.before) or not self.scope.space.quick
        grade = self.searched.judge.grade
        tester = self._limited_tester(grade, resets)
        fit = functools.partial(self.scope.fit, kind=kind)
        spoilt = trial.case.before and not tester.attempt(replace(trial.case, before=None)).sound
        steady = tester.repeats(trial, kind, 2)
        small = shrink(tester, trial, kind, fit) if steady and not spoilt else trial
        steady = steady and tester.repeats(small, kind, REPEATS if small.case.size < CHEAP else 2)
        confirmed = tester.judged(small.case, small.outcome, "confirm")
        if kind not in confirmed.faults:
            return False
        found, suspect = finding_of(self.searched, confirmed, kind, origin, trial), None
        if grade == "accurate":  # the causes are mistakes at the stable grade
            tester = self._limited_tester("stable", resets)
            small = tester.judged(small.case, small.outcome)
        if of_memory := with_memory_cause(self.searched, found, small):
            found, scope = of_memory, self.scope.closing(kind, *VALUE_KINDS)
        elif not steady or kind not in small.faults:
            found = replace(found, remedy=ONLY_STABLE) if steady else unrepeatable(tester, found)
            scope = self.scope.closing(kind, *() if steady else VALUE_KINDS)
        else:
            if tester.space.op.logits:
                tester.space = interventions.most_extreme_view(tester.space, small.case)
            found, suspect = diagnose(tester, found, small, trial, fit)
            scope = self.scope.without(tester, found, small.case)
        if not self._explained(found, small):
            met = itertools.islice(self._met_by_the_search(found, scope), MOST_RECALLED * steady)
            self._admit(with_errors(self.scope.space, found, suspect, met), confirmed, suspect)
        self.scope = scope.closing(*VALUE_KINDS) if spoilt else scope
        self.tester = self._limited_tester(grade)
        return True

    def _explained(self, found: Finding, trial: Trial) -> bool:
        """Whether it may well be the fault of an earlier finding."""
        earlier, space = [each for each, _ in self.found], self.scope.space
        causes = [each.cause for each in earlier]
        if found.cause and found.cause in causes:
            return True
        if found.kind not in VALUE_KINDS:
            return any((each.kind, each.cause) == (found.kind, found.cause) for each in earlier)
        test = predicts if found.cause in STRUCTURAL else would_fail
        if any(test(space, each, trial) for each in self.suspects):
            return True
        if "stale-state" in causes:  # which may by now break even the simplest row
            return not self.tester.attempt(space.plain([0])).sound
        # At the very end of the range, any mistake has further ways to overflow.
        extreme = (found.magnitude_onset or 0) > space.format.largest / 4
        return (extreme or not (found.cause or found.hints)) and any(
            each.kind in VALUE_KINDS and each.cause not in STRUCTURAL for each in earlier
        )

    def _admit(self, found: Finding, trial: Trial, suspect: Suspect | None) -> None:
        if suspect:  # it may account for an earlier finding that had no cause
            self.found = [
                (each, shown)
                for each, shown in self.found
                if each.cause or not predicts(self.scope.space, suspect, shown)
            ]
            self.suspects.append(suspect)
        self.found.append((found, trial))

    def _met_by_the_search(self, found: Finding, remaining: Scope) -> Iterator[Trial]:
        """Its failures on realistic logits that this finding takes out of the scope."""
        if found.kind not in VALUE_KINDS or found.cause in ("stale-state", "nan-swallowed"):
            return
        for failure in (each for each in self.failures if each.kind in VALUE_KINDS):
            case, outcome = failure.alone, failure.outcome
            if not is_realistic(self.scope.space, case):
                continue
            if _in_scope(self.scope, failure, case) and not _in_scope(remaining, failure, case):
                if case is not failure.case:
                    outcome = replace(outcome, values=(outcome.values[0][failure.row][None],))
                yield self.tester.judged(case, outcome)


def _in_scope(scope: Scope, failure: Failure, case: Case) -> bool:
    if failure.kind in scope.closed or failure.used <= scope.floor:
        return False
    fitted = scope.fit(case, failure.kind)
    return fitted.sizes == case.sizes and fitted.same_as(case)
