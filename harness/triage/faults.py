"""Sort a cell's suspects into distinct faults.

Each fault found puts up a fence, which takes its trigger out of the suspects that remain. Only a
suspect that still fails behind every fence can be another fault.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..core.dtypes import bits
from ..core.records import KINDS, Known
from ..judging.judge import Judge
from ..ops.case import Case
from ..search.hunt import PLAIN, SHORT, Suspect
from ..search.onsets import first_failing
from ..search.space import Extent
from ..search.trial import FATAL_KINDS, VALUE_KINDS, Bench, Trial
from . import cures
from .diagnose import diagnose
from .probes import Probes, gross
from .shrink import Shrinker

MOST_SHRINKS = 12  # in one cell
CHEAP = 2**13  # elements
GROWTH = 10  # a known fault whose error grows more than this is news
SIZE_CAUSES = ("size-boundary", "narrow-accumulator")
# Faults with one narrow trigger, which cannot explain a failure that lacks it.
STRUCTURAL = ("size-boundary", "layout", "stale-state", "nan-swallowed")
# What a fault that spoils ordinary rows may look like on other rows.
LOOKALIKES = {
    "low-precision": {
        "epsilon-or-clip",
        "log-of-softmax",
        "narrow-accumulator",
        "offset-absorption",
    },
    "narrow-accumulator": {"low-precision"},
    "epsilon-or-clip": {"low-precision"},
}
_CURES: tuple[cures.Cure, ...] = (
    cures.contiguous,
    cures.without_nan,
    cures.without_infinite_rows,
    cures.unmasked,
    cures.recentred,
    cures.narrowed,
    cures.calmed,
    cures.ordinary,
)


@dataclass(frozen=True)
class Found:
    kind: str
    cause: str | None
    trial: Trial  # shrunk, and judged by mpmath
    unshrunk: Trial
    origin: str
    onset: int | None = None
    note: str = ""
    grown: bool = False  # since the baseline was recorded
    everywhere: bool = False  # it spoils ordinary rows too

    def explains(self, kind: str, cause: str | None) -> bool:
        """Whether a later failure of this kind and cause may well be this fault again."""
        if cause == self.cause:
            return cause is not None or kind == self.kind or self._covers(kind)
        if kind not in VALUE_KINDS or self.kind not in VALUE_KINDS:
            return False
        if self.everywhere or self.cause == "low-precision":
            if kind == "special-value" and cause == "masking":
                return True  # an epsilon or an approximate exp turns an infinity into a number
            return cause is None or cause in LOOKALIKES.get(self.cause or "", ())
        return cause is None and self.cause not in STRUCTURAL and self._covers(kind)

    def _covers(self, kind: str) -> bool:
        return self.kind in VALUE_KINDS and kind in VALUE_KINDS[VALUE_KINDS.index(self.kind) :]


class Triage:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench  # fences narrow its space
        self.found: list[Found] = []
        self.fences: list[tuple[str, cures.Cure]] = []
        self.closed: set[str] = set()  # kinds that are wholly explained
        self.shrinks = 0

    def sort(self, suspects: Iterable[Suspect]) -> None:
        queue = sorted(suspects, key=lambda suspect: suspect.rank)
        # A fault on ordinary rows comes first, as it shows in many ways on the others.
        for suspect in queue:
            if (
                suspect.kind in VALUE_KINDS
                and suspect.origin == "ordinary"
                and suspect.case.n <= SHORT
            ):
                plain = cures.ordinary(self.bench.space, suspect.case)
                self._pursue(replace(suspect, case=plain), [plain])
        tried = set()
        for suspect in queue:
            if suspect.kind in self.closed:
                continue
            if suspect.row is not None and suspect.case.rows > 1:
                alone = self.bench.space.op.take(suspect.case, "rows", np.array([suspect.row]))
                if self._pursue(suspect, [alone]):
                    continue
                # If a fence changed the row, that is likely why it passed; but a cheap batch, or
                # one that it left alone, may need the other rows to fail.
                untouched = _same(self._fenced(alone, suspect.kind), alone)
                if not (untouched or suspect.case.layouts or suspect.case.x.size < CHEAP):
                    continue
            if (key := (id(suspect.case), suspect.kind)) not in tried:
                tried.add(key)
                if not self._pursue(suspect, self._in_context(suspect)) and not self.found:
                    self._unrepeatable(suspect)

    def recall(self, entries: Iterable[tuple[Case, Known]]) -> None:
        """Replay a baseline's inputs. One that still fails in the same way is still that fault."""
        bench, failing = self.bench, []
        for case, known in entries:  # all before any fence, which could hide one
            fair = _same(replace(bench.space.fit(case), layouts=case.layouts), case)
            if fair and known.kind in (trial := bench.attempt(case, "confirm")).faults:
                grown = trial.faults[known.kind].used > GROWTH * known.budget_used
                onset = self._onset(trial, known.kind) if known.cause in SIZE_CAUSES else None
                found = Found(known.kind, known.cause, trial, trial, "baseline", onset, grown=grown)
                failing.append(found)
        self.found += failing
        for found in failing:
            self._fence(Probes(bench, found.trial, found.kind), found.cause, found.onset)

    def _in_context(self, suspect: Suspect) -> Iterator[Case]:
        yield suspect.case
        if suspect.previous and not self.found:
            yield replace(suspect.case, before=replace(suspect.previous, before=None))

    def _fenced(self, case: Case, kind: str) -> Case:
        for fenced_kind, cure in self.fences:
            if KINDS.index(fenced_kind) <= KINDS.index(kind):  # a graver symptom is news
                case = cure(self.bench.space, case)
        return self.bench.space.fit(case)

    def _pursue(self, suspect: Suspect, cases: Iterable[Case]) -> bool:
        """Shrink the first of the cases that fails, until the fences stop it. Did any fail?"""
        kind, failed = suspect.kind, False
        for case in cases:
            while kind not in self.closed and self.shrinks < MOST_SHRINKS:
                fenced = self._fenced(case, kind)
                if kind in FATAL_KINDS and _same(fenced, suspect.case):
                    trial = self.bench.judged(fenced, suspect.outcome)  # too slow to repeat
                else:
                    trial = self.bench.attempt(fenced)
                if kind not in trial.faults:
                    break
                failed = True
                if not self.shrink(trial, kind, suspect.origin):
                    break
            if failed:
                break
        return failed

    def shrink(self, trial: Trial, kind: str, origin: str) -> bool:
        self.shrinks += 1
        shrinker = Shrinker(self.bench, lambda case: self._fenced(case, kind), kind)
        if trial.case.before and not self.bench.attempt(replace(trial.case, before=None)).sound:
            self.closed.update(VALUE_KINDS)  # its state is spoilt for good
            return self.admit(trial, kind, origin)
        small = shrinker.shrink(trial)
        onset = self._onset(small, kind)
        if onset and onset < small.case.n:
            # Other values may make the error plain at the very length where it starts.
            for row in Probes(self.bench, small, kind).sparse(onset):
                sharp = self.bench.attempt(self._fenced(self.bench.space.plain(row), kind))
                if kind in sharp.faults and sharp.faults[kind].used > PLAIN:
                    small = shrinker.shrink(sharp)
                    onset = self._onset(small, kind)
                    break
        return self.admit(small, kind, origin, unshrunk=trial, onset=onset)

    def _onset(self, trial: Trial, kind: str) -> int | None:
        """The least length at which the case fails at all."""
        case, space = trial.case, self.bench.space
        if case.n <= 2 or space.n.only:
            return None

        def fails(n: int) -> bool:
            shorter = self.bench.attempt(space.fit(space.op.resize(case, "n", n)))
            return n == case.n or bool(shorter.faults.keys() - {"mutated-input"})

        if not fails(case.n - 1):
            return None if self.bench.exhausted else case.n
        return first_failing(
            fails, [*(2**power for power in range((case.n - 1).bit_length())), case.n]
        )

    def admit(
        self,
        trial: Trial,
        kind: str,
        origin: str,
        *,
        unshrunk: Trial | None = None,
        onset: int | None = None,
    ) -> bool:
        """Confirm a failure with mpmath, record it unless it is an earlier fault, and fence it."""
        confirmed = self.bench.judged(trial.case, trial.outcome, "confirm")
        if kind not in confirmed.faults:
            return False
        probes = Probes(self._at_stable_grade(), trial, kind)
        note = ""
        if kind == "inaccurate" and probes.bench.judged(trial.case, trial.outcome).sound:
            cause, note = None, "It meets the stable grade; tiny results need log1p and the like."
        else:
            cause = diagnose(probes)
        if cause not in SIZE_CAUSES:
            onset = None
        if not any(found.explains(kind, cause) for found in self.found):
            self.found.append(Found(kind, cause, confirmed, unshrunk or trial, origin, onset, note))
        if note:
            self.closed.add(kind)
        else:
            self._fence(probes, cause, onset)
        return True

    def _at_stable_grade(self) -> Bench:
        bench = self.bench
        if bench.judge.grade != "stable":
            bench = copy.copy(bench)
            bench.judge = Judge(bench.space.op, bench.space.format, "stable")
        return bench

    def _unrepeatable(self, suspect: Suspect) -> None:
        """A wrong answer is a fault even if it cannot be had again, as after a race."""
        trial = self.bench.judged(suspect.case, suspect.outcome, "confirm")
        if suspect.kind in trial.faults:
            note = "It failed once and passed when repeated; look for a race or unset memory."
            self.found.append(Found(suspect.kind, None, trial, trial, suspect.origin, None, note))

    def _fence(self, probes: Probes, cause: str | None, onset: int | None) -> None:
        kind = probes.kind
        if kind in VALUE_KINDS and cause not in STRUCTURAL:
            # Beside a fault of rounding or range, a faint error is its edge and not another fault.
            self.bench.floor = max(self.bench.floor, min(PLAIN, probes.trial.wrong * 0.99))
        if cause == "stale-state":
            return  # every attempt starts afresh already
        if kind == "mutated-input" or self.bench.exhausted:
            self.closed.add(kind)
        elif cause in SIZE_CAUSES and self._fence_size(probes, cause, onset):
            return
        elif cure := self._cure(probes, cause):
            self.fences.append((kind, cure))
        elif kind not in VALUE_KINDS:
            self.closed.add(kind)
        elif kind != "inaccurate" or cause is None:
            self.closed.update(VALUE_KINDS)
        else:
            self.bench.floor = max(gross(self.bench.space.format), 10 * probes.trial.wrong)
            self.found = [
                replace(f, everywhere=True) if f.cause == cause else f for f in self.found
            ]
            if cause != "epsilon-or-clip":  # a narrow type has a narrow range too
                self.fences.append((kind, cures.in_range))

    def _cure(self, probes: Probes, cause: str | None) -> cures.Cure | None:
        """The least change that takes this fault's trigger away."""
        choices = _CURES
        if cause == "wrong-shift" and probes.case.rows == 1:
            choices = (cures.raised_to_zero, *_CURES)
        elif cause == "low-precision" and probes.kind == "inaccurate":
            return None  # another row would pass by luck
        return next(filter(probes.cured_by, choices), None)

    def _fence_size(self, probes: Probes, cause: str, onset: int | None) -> bool:
        space, case = self.bench.space, probes.case
        if case.n > SHORT:
            # The error of a narrow sum creeps up, and may start sooner on other values.
            gradual = cause == "narrow-accumulator" and probes.kind == "inaccurate"
            space = replace(space, n=_below(space.n, (onset or case.n) // (4 if gradual else 1)))
        elif case.rows > SHORT:
            space = replace(space, rows=_below(space.rows, case.rows // 4))
        elif cause == "size-boundary" and (
            n := next(
                (
                    n
                    for n in (8, 64, 1024, probes.safe_length or 0, case.n - 1)
                    if probes.passes_at("n", n)
                ),
                None,
            )
        ):
            space = replace(space, n=Extent(only=(n,)))
        elif cause == "size-boundary" and probes.safe_height:
            space = replace(space, rows=Extent(only=(probes.safe_height,)))
        changed, self.bench.space = space != self.bench.space, space
        return changed


def _below(extent: Extent, size: int) -> Extent:
    if extent.only:
        return Extent(only=tuple(fixed for fixed in extent.only if fixed < size) or extent.only)
    return Extent(min(extent.most, max(size - 1, 1)))


def _same(first: Case, second: Case) -> bool:
    pairs = zip(first.parts, second.parts, strict=True)
    return first.layouts == second.layouts and all(
        np.array_equal(bits(a), bits(b)) for a, b in pairs
    )
