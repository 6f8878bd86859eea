"""Sort a cell's failures into distinct faults.

Each fault found puts up a fence. Only a failure that still fails behind every fence can be another.
"""

import copy
import functools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..ops.case import Case
from ..search.failures import PLAIN, PROBE, SHORT, STATE, Failure
from ..search.trial import FATAL_KINDS, VALUE_KINDS, Trial
from . import cures
from .diagnose import diagnose
from .fences import Fences
from .found import SIZE_CAUSES, Found
from .probes import Probes
from .shrink import length_at_onset, shrink
from .workbench import Workbench

MOST_SHRINKS = 12  # in one cell
CHEAP = 2**13  # elements in a batch that is quick to run again


class Triage:
    def __init__(self, bench: Workbench) -> None:
        self.bench, self.fences = bench, Fences(bench)
        self.found: list[Found] = []
        self.shrinks = 0

    def sort(self, failures: Iterable[Failure]) -> None:
        ranked = sorted(failures, key=lambda failure: failure.rank)
        # Stale state was probed before the search could spoil it, and cannot be had again.
        for failure in (each for each in ranked if each.origin == STATE):
            trial = self.bench.judged(failure.case, failure.outcome)
            if failure.kind in VALUE_KINDS and failure.kind in trial.faults and not self.found:
                self.examine(trial, failure.kind, failure.origin)
        self._sort([each for each in ranked if each.origin not in (PROBE, STATE)])
        kinds = {found.kind for found in self.found}
        if kinds & set(VALUE_KINDS):
            kinds.update(VALUE_KINDS)
        self._sort([each for each in ranked if each.origin == PROBE and each.kind not in kinds])

    def _sort(self, queue: list[Failure]) -> None:
        # A fault on ordinary rows comes first, as it shows in many ways on the others.
        for failure in (each for each in queue if each.origin == "ordinary"):
            small = failure.case.n <= SHORT and failure.case.rows * failure.case.n <= 2 * CHEAP
            if failure.kind in VALUE_KINDS and small:
                self._pursue(failure, cures.ordinary(self.bench.space, failure.case))
        tried = set()
        for failure in queue:
            batch = id(failure.case), failure.kind
            if failure.kind in self.fences.closed or self._settled_alone(failure) or batch in tried:
                continue
            tried.add(batch)
            if not self._pursue(failure, failure.case) and failure.previous and not self.found:
                before = replace(failure.previous, before=None)
                self._pursue(failure, replace(failure.case, before=before))

    def _settled_alone(self, failure: Failure) -> bool:
        """Try the failing row without its batch. True if the batch then has no more to tell."""
        case = failure.case
        if failure.row is None or case.rows == 1:
            return False
        alone = case.take("rows", np.array([failure.row]))
        if self._pursue(failure, alone):
            return True
        # If a fence changed the row, that is likely why it passed.
        fenced = not self.fences.apply(alone, failure.kind).same_as(alone)
        return fenced and not case.strides and case.rows * case.n >= CHEAP

    def _pursue(self, failure: Failure, case: Case) -> bool:
        """Shrink the case again and again, until the fences stop it. True if it failed at all."""
        kind, failed = failure.kind, False
        while kind not in self.fences.closed and self.shrinks < MOST_SHRINKS:
            fenced = self.fences.apply(case, kind)
            if kind in FATAL_KINDS and fenced.same_as(failure.case):
                trial = self.bench.judged(fenced, failure.outcome)  # too slow to repeat
            else:
                trial = self.bench.attempt(fenced)
            failed |= kind in trial.faults
            if kind not in trial.faults or not self.examine(trial, kind, failure.origin):
                break
        return failed

    def examine(self, trial: Trial, kind: str, origin: str) -> bool:
        """Shrink a failure, and admit it. False if mpmath does not confirm it."""
        self.shrinks += 1
        bench, fit = self.bench, functools.partial(self.fences.apply, kind=kind)
        if trial.case.before and not bench.attempt(replace(trial.case, before=None)).sound:
            self.fences.closed.update(VALUE_KINDS)  # its state is spoilt for good
            return self._admit(Found(kind, None, trial, trial, origin))
        small = shrink(bench, trial, kind, fit)
        onset = length_at_onset(bench, small.case)
        if onset and onset < small.case.n:
            # Other values may make the error plain at the very length where it starts.
            for row in Probes(bench, small, kind).sparse(onset):
                sharp = bench.attempt(fit(bench.space.plain(row)))
                if kind in sharp.faults and sharp.faults[kind].used > PLAIN:
                    small = shrink(bench, sharp, kind, fit)
                    onset = length_at_onset(bench, small.case)
                    break
        return self._admit(Found(kind, None, small, trial, origin, onset))

    def _admit(self, found: Found) -> bool:
        """Confirm and diagnose a failure, record it unless it is an earlier fault, and fence it."""
        kind, case, outcome = found.kind, found.trial.case, found.trial.outcome
        confirmed = self.bench.judged(case, outcome, "confirm")
        if kind not in confirmed.faults:
            return False
        bench = self.bench
        if bench.judge.grade == "accurate":  # the causes are mistakes at the stable grade
            bench = copy.copy(bench)
            bench.judge = replace(bench.judge, grade="stable")
        if kind == "inaccurate" and bench.judged(case, outcome).sound:
            note = "It meets the stable grade; tiny results need log1p and the like."
            found = replace(found, trial=confirmed, onset=None, note=note)
            self.fences.closed.add(kind)
        else:
            probes = Probes(bench, found.trial, kind)
            cause = diagnose(probes)
            if bench.exhausted:  # some of its questions got no answer
                cause = None
            onset = found.onset if cause in SIZE_CAUSES else None
            found = replace(found, trial=confirmed, cause=cause, onset=onset)
        if not self._spoilt(kind) and not any(
            earlier.explains(kind, found.cause, earlier.cause in self.fences.everywhere)
            for earlier in self.found
        ):
            self.found.append(found)
        if not found.note:
            self.fences.add(probes, found.cause, found.onset)
        return True

    def _spoilt(self, kind: str) -> bool:
        """Whether stale state, found earlier, now breaks even the simplest row."""
        stale = kind in VALUE_KINDS and any(found.cause == "stale-state" for found in self.found)
        return stale and not self.bench.attempt(self.bench.space.plain([0])).sound
