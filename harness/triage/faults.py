"""Sort a cell's suspects into distinct faults.

Each fault found puts up a fence. Only a suspect that still fails behind every fence can be another.
"""

import copy
import functools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..core.dtypes import bits
from ..core.records import Known
from ..ops.case import Case
from ..search.hunt import PLAIN, SHORT, Suspect
from ..search.trial import FATAL_KINDS, VALUE_KINDS, Bench, Trial
from . import cures
from .diagnose import diagnose
from .fences import Fences
from .found import SIZE_CAUSES, Found
from .probes import Probes
from .shrink import length_at_onset, shrink

MOST_SHRINKS = 12  # in one cell
CHEAP = 2**13  # elements in a batch that is quick to run again
GROWTH = 10  # a known fault whose error grows more than this is news


class Triage:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.fences = bench, Fences(bench)
        self.found: list[Found] = []
        self.shrinks = 0

    def recall(self, entries: Iterable[tuple[Case, Known]]) -> None:
        """Replay a baseline's inputs. One that still fails in the same way is still that fault."""
        bench = self.bench
        for case, known in entries:  # all before any fence, which could hide one
            bench.lost_seconds = 0
            fair = _same(bench.space.fit(case), case)
            if fair and known.kind in (trial := bench.attempt(case, "confirm")).faults:
                grown = trial.faults[known.kind].used > GROWTH * known.budget_used
                onset = length_at_onset(bench, case) if known.cause in SIZE_CAUSES else None
                self.found.append(
                    Found(known.kind, known.cause, trial, trial, "baseline", onset, grown=grown)
                )
        for found in self.found:
            self.fences.add(Probes(bench, found.trial, found.kind), found.cause, found.onset)

    def sort(self, suspects: Iterable[Suspect]) -> None:
        queue = sorted(suspects, key=lambda suspect: suspect.rank)
        # A fault on ordinary rows comes first, as it shows in many ways on the others.
        for suspect in (each for each in queue if each.origin == "ordinary"):
            small = suspect.case.n <= SHORT and suspect.case.x.size <= 2 * CHEAP
            if suspect.kind in VALUE_KINDS and small:
                self._pursue(suspect, cures.ordinary(self.bench.space, suspect.case))
        tried = set()
        for suspect in queue:
            batch = id(suspect.case), suspect.kind
            if suspect.kind in self.fences.closed or self._settled_alone(suspect) or batch in tried:
                continue
            tried.add(batch)
            if not self._pursue(suspect, suspect.case) and suspect.previous and not self.found:
                before = replace(suspect.previous, before=None)
                self._pursue(suspect, replace(suspect.case, before=before))
        # A wrong answer is a fault even if it cannot be had again.
        for suspect in queue:
            if not self.found:
                self._admit_as_it_was(suspect)

    def _settled_alone(self, suspect: Suspect) -> bool:
        """Try the failing row without its batch. True if the batch then has no more to tell."""
        case = suspect.case
        if suspect.row is None or case.rows == 1:
            return False
        alone = self.bench.space.op.take(case, "rows", np.array([suspect.row]))
        if self._pursue(suspect, alone):
            return True
        # If a fence changed the row, that is likely why it passed.
        fenced = not _same(self.fences.apply(alone, suspect.kind), alone)
        return fenced and not case.layouts and case.x.size >= CHEAP

    def _pursue(self, suspect: Suspect, case: Case) -> bool:
        """Shrink the case again and again, until the fences stop it. True if it failed at all."""
        kind, failed = suspect.kind, False
        while kind not in self.fences.closed and self.shrinks < MOST_SHRINKS:
            fenced = self.fences.apply(case, kind)
            if kind in FATAL_KINDS and _same(fenced, suspect.case):
                trial = self.bench.judged(fenced, suspect.outcome)  # too slow to repeat
            else:
                trial = self.bench.attempt(fenced)
            failed |= kind in trial.faults
            if kind not in trial.faults or not self.examine(trial, kind, suspect.origin):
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
        if bench.judge.grade != "stable":  # the causes are mistakes at the stable grade
            bench = copy.copy(bench)
            bench.judge = replace(bench.judge, grade="stable")
        if kind == "inaccurate" and bench.judged(case, outcome).sound:
            note = "It meets the stable grade; tiny results need log1p and the like."
            found = replace(found, trial=confirmed, onset=None, note=note)
            self.fences.closed.add(kind)
        else:
            probes = Probes(bench, found.trial, kind)
            cause = diagnose(probes)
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

    def _admit_as_it_was(self, suspect: Suspect) -> None:
        trial = self.bench.judged(suspect.case, suspect.outcome, "confirm")
        if suspect.kind in trial.faults:
            note = "It failed once and passed when repeated; look for a race or unset memory."
            self.found.append(Found(suspect.kind, None, trial, trial, suspect.origin, note=note))


def _same(first: Case, second: Case) -> bool:
    pairs = zip(first.parts, second.parts, strict=True)
    equal = (np.array_equal(bits(one), bits(other)) for one, other in pairs)
    return first.layouts == second.layouts and all(equal)
