"""The inputs that the findings so far do not account for. Only a failure there is another."""

from dataclasses import dataclass, replace

from ..core.records import KINDS, Finding, Trigger
from ..inputs.case import Case
from ..search.space import LONGEST_SQUARE, Extent, Space
from ..search.trial import PLAIN, SHORT, VALUE_KINDS
from ..shrinking import interventions
from ..shrinking.interventions import Intervention
from ..shrinking.limited_tester import LimitedTester
from . import triggers
from .diagnose import SIZE_CAUSES
from .positions import safe_size

# Causes with one narrow trigger, which cannot explain a failure that lacks it.
STRUCTURAL = ("size-boundary", "layout", "stale-state", "nan-swallowed")
# The error of a narrow sum creeps up, and may start this many times sooner on other values.
CREEP = 4
# An error that spoils every row may be this many times larger on some than on its reproducer.
SPREAD = 10


@dataclass(frozen=True)
class Scope:
    space: Space
    # Each takes a trigger out of the failures of this kind, and of those that are less grave.
    interventions: tuple[tuple[str, Intervention], ...] = ()
    floor: float = 1.0  # the share of budget up to which an inaccuracy is explained
    closed: frozenset[str] = frozenset()  # kinds that are wholly explained

    def fit(self, case: Case, kind: str) -> Case:
        if self.interventions:  # a row that is cut afterwards may get its trigger back
            case = self.space.fit(case)
        for explained, change in self.interventions:
            if KINDS.index(explained) <= KINDS.index(kind):
                case = interventions.moved(self.space, case, change) or case
        return self.space.fit(case)

    def closing(self, *kinds: str) -> "Scope":
        return replace(self, closed=self.closed | set(kinds))

    def changing(self, kind: str, *changes: Intervention) -> "Scope":
        added = ((kind, change) for change in changes)
        return replace(self, interventions=(*self.interventions, *added))

    def without(self, tester: LimitedTester, found: Finding, case: Case) -> "Scope":
        """What remains beside one more finding."""
        kind, cause, wrong, scope = found.kind, found.cause, found.budget_used, self
        if kind in VALUE_KINDS and cause not in STRUCTURAL:
            # Beside a fault of rounding or range, a faint error is its edge and not another fault.
            scope = replace(scope, floor=max(self.floor, min(PLAIN, wrong * 0.99)))
        if cause == "stale-state":
            return scope  # every attempt starts afresh already
        # Another function is wrong everywhere, and under --like no trigger can be taken out.
        everywhere = cause in ("missing-step", "wrong-factor", "wrong-operand", "wrong-index")
        unseparable = kind in VALUE_KINDS and not self.space.op.logits and cause != "layout"
        if found.hints or everywhere or unseparable:
            return scope.closing(*VALUE_KINDS)
        if kind == "mutated-input" or not found.repeatable or tester.exhausted:
            return scope.closing(kind)
        if (space := _spared_sizes(tester, found, case)) != self.space:
            return replace(scope, space=space)
        if change := _least_change(tester, found, case):
            return scope.changing(kind, change)
        if kind not in VALUE_KINDS:
            return scope.closing(kind)
        if kind != "inaccurate" or cause is None:
            return scope.closing(*VALUE_KINDS)
        scope = replace(scope, floor=max(self.space.format.gross, SPREAD * wrong))
        if cause == "epsilon-or-clip":
            return scope
        # A narrow type has a narrow range too.
        unmasking = (interventions.without_infinite_rows, interventions.unmasked)
        return scope.changing(kind, *unmasking, interventions.in_range)


def _least_change(tester: LimitedTester, found: Finding, case: Case) -> Intervention | None:
    if Trigger.STRIDES in found.triggers:
        return interventions.contiguous
    if not tester.space.op.logits:
        return None
    if found.cause == "low-precision" and found.kind == "inaccurate":
        return None  # another row would pass by luck
    changes = [change for name, change in triggers.OF_VALUES.items() if name in found.triggers]
    if found.cause == "wrong-shift" and case.rows == 1:  # a floor spares the high rows
        changes.insert(0, interventions.raised_to_zero)
    changes.append(interventions.ordinary)
    return next((change for change in changes if triggers.removes(tester, case, change)), None)


def _spared_sizes(tester: LimitedTester, found: Finding, case: Case) -> Space:
    space = tester.space
    if found.cause not in (*SIZE_CAUSES, None) or "n" in space.op.inputs.fixed_axes:
        return space
    if case.n > SHORT:
        gradual = found.cause == "narrow-accumulator" and found.kind == "inaccurate"
        onset = found.onset or case.n
        return replace(space, n=_below(space.n, onset // CREEP if gradual else onset))
    if case.rows > SHORT:
        return replace(space, rows=_below(space.rows, case.rows // CREEP))
    if Trigger.NOT_SQUARE in found.triggers and found.kind not in VALUE_KINDS:
        return replace(space, square=True, n=_below(space.n, LONGEST_SQUARE))
    if found.cause == "size-boundary":
        if n := safe_size(tester, case, "n"):
            return replace(space, n=Extent(only=(n,)))
        if rows := safe_size(tester, case, "rows"):
            return replace(space, rows=Extent(only=(rows,)))
    return space


def _below(extent: Extent, size: int) -> Extent:
    if extent.only:
        return Extent(only=tuple(fixed for fixed in extent.only if fixed < size) or extent.only)
    return replace(extent, most=min(extent.most, max(size - 1, extent.least)))
