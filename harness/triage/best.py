"""The simplest failing case so far, and the test that a candidate must pass to replace it."""

from collections.abc import Callable

import numpy as np

from ..core.dtypes import Array, wide
from ..ops.case import Case
from ..search.trial import Trial, visible
from .simplicity import complexity
from .workbench import Workbench

# Effort is counted, not timed, so that a slow machine gives the same result.
MOST_CALLS = 1200
MOST_ELEMENTS = 2**23


class Best:
    def __init__(
        self, bench: Workbench, trial: Trial, kind: str, fit: Callable[[Case], Case]
    ) -> None:
        self.bench, self.space, self.op = bench, bench.space, bench.space.op
        self.trial, self.kind, self.fit = trial, kind, fit
        self.goal = 1.0  # the share of budget that a candidate must exceed
        self.complexity = complexity(trial.case, self.space.format)
        self.calls = self.elements = 0

    @property
    def case(self) -> Case:
        return self.trial.case

    @property
    def used(self) -> float:
        return self.trial.faults[self.kind].used

    def offer(self, candidate: Case) -> bool:
        """Adopt the candidate if it is simpler and still fails."""
        if self.calls > MOST_CALLS or self.elements > MOST_ELEMENTS:
            return False
        candidate = self.fit(candidate)
        simpler = complexity(candidate, self.space.format)
        if simpler >= self.complexity:
            return False
        self.calls += 1
        self.elements += candidate.x.size
        trial = self.bench.attempt(candidate)
        fault = trial.faults.get(self.kind)
        if fault and fault.used > self.goal:
            self.trial, self.complexity = trial, simpler
        return self.trial is trial

    def take(self, case: Case, axis: str, kept: Array | list[int]) -> bool:
        allowed = self.space.extent(axis).allows(len(kept))
        return allowed and self.offer(self.op.take(case, axis, np.asarray(kept)))

    def put(self, position: int, values: Array) -> bool:
        part = self.space.format.saturate(values)
        return self.offer(self.case.with_part(position, part))

    def notable(self, axis: str) -> list[int]:
        """The positions likeliest to matter, most likely first."""
        case, fault = self.case, self.trial.faults[self.kind]
        row = self.trial.failing_row(self.kind)
        seen = visible(self.space, case)
        if axis == "rows":
            peak = seen.max(axis=1)
            found = [row, peak.argmax(), peak.argmin(), seen.min(axis=1).argmin()]
        elif axis == "n":
            labels = [
                part[min(row, len(part) - 1)] for part in case.parts if part.dtype.kind == "i"
            ]
            sides = [np.abs(wide(p[row])).argmax() for p in case.parts[1:] if p.shape == seen.shape]
            found = [seen[row].argmax(), *labels, fault.column, seen[row].argmin(), *sides]
            found.append(wide(case.x[row]).argmax())
        else:
            found = []
        length = self.op.length(case, axis)
        return list(dict.fromkeys(int(at) for at in (*found, length - 1, 0) if at < length))
