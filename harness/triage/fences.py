"""Fences take the triggers of the faults found so far out of the failures that remain."""

from dataclasses import replace

from ..core.records import KINDS
from ..ops.case import Case
from ..search.failures import PLAIN, SHORT
from ..search.space import Extent
from ..search.trial import FATAL_KINDS, VALUE_KINDS
from . import cures
from .found import SIZE_CAUSES, STRUCTURAL
from .probes import Probes
from .workbench import Workbench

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


class Fences:
    """Some are cures; others narrow the bench's space or raise its floor."""

    def __init__(self, bench: Workbench) -> None:
        self.bench = bench
        self.cures: list[tuple[str, cures.Cure]] = []
        self.closed: set[str] = set()  # kinds that are wholly explained
        self.everywhere: set[str | None] = set()  # causes that spoil ordinary rows too

    def apply(self, case: Case, kind: str) -> Case:
        for fenced_kind, cure in self.cures:
            if KINDS.index(fenced_kind) <= KINDS.index(kind):  # a graver symptom is news
                case = cure(self.bench.space, case)
        return self.bench.space.fit(case)

    def add(self, probes: Probes, cause: str | None, onset: int | None) -> None:
        bench, kind = self.bench, probes.kind
        if kind in VALUE_KINDS and cause not in STRUCTURAL:
            # Beside a fault of rounding or range, a faint error is its edge and not another fault.
            bench.floor = max(bench.floor, min(PLAIN, probes.trial.wrong * 0.99))
        if cause == "stale-state":
            return  # every attempt starts afresh already
        if kind == "mutated-input" or bench.exhausted:
            self.closed.add(kind)
            if kind in FATAL_KINDS:
                bench.lost_seconds = 0  # the cell's other faults still get their turn
        elif cause in SIZE_CAUSES and self._narrow(probes, cause, onset):
            return
        elif cure := _least_cure(probes, cause):
            self.cures.append((kind, cure))
        elif kind not in VALUE_KINDS:
            self.closed.add(kind)
        elif kind != "inaccurate" or cause is None:
            self.closed.update(VALUE_KINDS)
        else:
            bench.floor = max(probes.gross, 10 * probes.trial.wrong)
            self.everywhere.add(cause)
            if cause != "epsilon-or-clip":  # a narrow type has a narrow range too
                self.cures.append((kind, cures.in_range))

    def _narrow(self, probes: Probes, cause: str, onset: int | None) -> bool:
        """Keep to sizes that the fault spares. False if none is known."""
        space, case = self.bench.space, probes.case
        if case.n > SHORT:
            # The error of a narrow sum creeps up, and may start sooner on other values.
            gradual = cause == "narrow-accumulator" and probes.kind == "inaccurate"
            space = replace(space, n=_below(space.n, (onset or case.n) // (4 if gradual else 1)))
        elif case.rows > SHORT:
            space = replace(space, rows=_below(space.rows, case.rows // 4))
        elif cause == "size-boundary":
            lengths = (8, 64, 1024, probes.safe_length or 0, case.n - 1)
            if probes.safe_height and not probes.safe_length:
                space = replace(space, rows=Extent(only=(probes.safe_height,)))
            elif safe := next((n for n in lengths if probes.passes_at("n", n)), None):
                space = replace(space, n=Extent(only=(safe,)))
        changed, self.bench.space = space != self.bench.space, space
        return changed


def _least_cure(probes: Probes, cause: str | None) -> cures.Cure | None:
    if cause == "low-precision" and probes.kind == "inaccurate":
        return None  # another row would pass by luck
    one_sided = [cures.raised_to_zero] * (cause == "wrong-shift" and probes.case.rows == 1)
    return next(filter(probes.cured_by, (*one_sided, *_CURES)), None)


def _below(extent: Extent, size: int) -> Extent:
    if extent.only:
        return Extent(only=tuple(fixed for fixed in extent.only if fixed < size) or extent.only)
    return Extent(min(extent.most, max(size - 1, 1)))
