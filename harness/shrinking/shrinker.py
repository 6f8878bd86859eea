"""The simplest failing case so far, and the test that a candidate must pass to replace it."""

from collections.abc import Callable, Iterable

import numpy as np

from ..core.dtypes import Array, wide
from ..core.signatures import TABLE
from ..inputs.case import Case
from ..inputs.roles import Labels
from ..ops.derived import Formula
from ..search.trial import VALUE_KINDS, Trial
from . import shapes
from .limited_tester import ROWS_FOR_DIAGNOSIS, LimitedTester
from .simplicity import complexity

# Effort is counted, not timed, so that a slow machine gives the same result.
MOST_CALLS, MOST_CALLS_BY_NOISE = 1200, 120  # a reference takes far longer to judge
MOST_ELEMENTS = 2**23


class Shrinker:
    def __init__(
        self, tester: LimitedTester, trial: Trial, kind: str, fit: Callable[[Case], Case]
    ) -> None:
        self.tester, self.space, self.op = tester, tester.space, tester.space.op
        self.trial, self.kind, self.fit = trial, kind, fit
        self.goal = 1.0  # the share of budget that a candidate must exceed
        self.complexity = complexity(self.space, trial.case)
        self.calls = self.elements = 0
        self.most_calls = MOST_CALLS if isinstance(self.op.expect, Formula) else MOST_CALLS_BY_NOISE
        # Under --like, an exception on other shapes might be just for those.
        self.reshapes = bool(self.op.lengths) and kind in (*VALUE_KINDS, "mutated-input")
        self.accepts = shapes.acceptance(tester, trial.case) if self.reshapes else lambda case: True

    @property
    def case(self) -> Case:
        return self.trial.case

    @property
    def used(self) -> float:
        return self.trial.faults[self.kind]

    def offer(self, candidate: Case) -> bool:
        """Adopt the candidate if it is simpler and still fails."""
        if self.calls > self.most_calls or self.elements > MOST_ELEMENTS:
            return False
        if self.tester.rows_left < ROWS_FOR_DIAGNOSIS:
            return False
        candidate = self.fit(candidate)
        simpler = complexity(self.space, candidate)
        if simpler >= self.complexity or not self.accepts(candidate):
            return False
        self.calls += 1
        self.elements += max(candidate.size // len(candidate.roles), candidate.rows * candidate.n)
        trial = self.tester.attempt(candidate)
        fault = trial.faults.get(self.kind)
        if fault and fault > self.goal:
            self.trial, self.complexity = trial, simpler
        return self.trial is trial

    def first(self, candidates: Iterable[Case]) -> bool:
        """Adopt the first of these that will do."""
        return any(map(self.offer, candidates))

    def take(self, case: Case, axis: str, kept: Array | list[int]) -> bool:
        if self.reshapes:
            return len(kept) > 0 and self.offer(shapes.cut(case, axis, np.asarray(kept)))
        allowed = self.space.extent(axis).allows(len(kept))
        if allowed and self.space.square and axis == "n":  # each query goes with its own key
            case = case.take("rows", np.asarray(kept))
        return allowed and self.offer(case.take(axis, np.asarray(kept)))

    def holding(self, name: str, values: Array) -> Case:
        """The case with these float64 values in an argument."""
        return self.case.with_arrays(**{name: self.space.format.saturate(np.asarray(values))})

    def notable(self, axis: str) -> list[int]:
        """The positions likeliest to matter, most likely first."""
        case, index = self.case, dict(self.trial.place(self.op, self.kind)[1])
        if "query_heads" in index:
            index["heads"] = index["query_heads"] * case.sizes["heads"] // case.sizes["query_heads"]
        at_fault = [index[axis]] if axis in index else []
        found: list[int | np.integer] = [*at_fault]
        if axis in ("rows", "n") and self.op.logits:
            row, seen = self.trial.failing_row(self.op, self.kind), self.op.visible(case)
            if axis == "rows":
                peak = seen.max(axis=1)
                extremes = (peak.argmax(), peak.argmin(), seen.min(axis=1).argmin())
                found += [at % case.rows for at in extremes]
            else:
                labels, sides = self._pointed_at(row)
                found = [seen[row].argmax(), *labels, *at_fault, seen[row].argmin(), *sides]
                found.append(self.op.view.table(case)[row].argmax())
        for name in shapes.indices(case, axis) if self.reshapes else ():
            found += [*case[name].ravel()[:2], case[name].max()]
        length = case.sizes[axis]
        return list(dict.fromkeys(int(at) for at in (*found, length - 1, 0) if 0 <= at < length))

    def _pointed_at(self, row: int) -> tuple[list[int], list[int]]:
        """In one row: the labels' columns, and the columns of other arguments' largest values."""
        labels, sides = [], []
        for name, role in list(self.case.roles.items())[1:]:
            if isinstance(role, Labels):
                labels.append(int(self.case[name][row]))
            elif role.axes == TABLE:
                sides.append(int(np.abs(wide(self.case[name][row])).argmax()))
        return labels, sides
