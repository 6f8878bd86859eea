"""Questions about a shrunk case, answered by running the kernel on its neighbours."""

import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ..core.dtypes import Array
from ..implementations.kernel import Outcome
from ..ops.case import Case
from ..search.trial import Trial, gross
from . import cures
from .workbench import Workbench

POWERS = tuple(2**power for power in range(1, 13))
NEGLIGIBLE = -45.0  # a logit that adds nothing to the sum, yet is no mask


class Probes:
    def __init__(self, bench: Workbench, trial: Trial, kind: str) -> None:
        self.bench, self.space, self.op = bench, bench.space, bench.space.op
        self.trial, self.case, self.kind = trial, trial.case, kind
        self.gross = gross(self.space.format)
        self.failing_row = trial.failing_row(self.op, kind)
        self.logits = self.space.op.visible(self.case)[self.failing_row]
        self._sparse_results: dict[int, list[bool]] = {}

    def run(self, case: Case) -> Trial:
        return self.bench.attempt(self.space.fit(case))

    def row(self, *values: float) -> Trial:
        return self.rows([values])

    def rows(self, rows: ArrayLike) -> Trial:
        return self.bench.attempt(self.space.plain(rows))

    def flat(self, n: int) -> Trial:
        return self.rows(np.zeros((self.case.rows if self.case.rows == 2 else 1, n)))

    def cured_by(self, cure: cures.Cure) -> bool:
        return self.run(cure(self.space, self.case)).sound

    def passes_at(self, axis: str, length: int) -> bool:
        allowed = self.space.extent(axis).allows(length)
        return allowed and self.resized(axis, length).sound

    def resized(self, axis: str, length: int) -> Trial:
        """The case at another size. One too large to build gets no answer."""
        shape = {"rows": self.case.rows, "n": self.case.n, axis: length}
        if not self.bench.holds(shape["rows"], shape["n"]):
            return Trial(self.case, Outcome())
        return self.run(self.case.resize(axis, length))

    def sparse(self, n: int) -> Iterator[Array]:
        """Rows whose mass sits in two columns, so that they test positions and not a long sum."""
        for first, last in ((0, 2), (2, 0), (0, 1000)):
            row = np.full(n, NEGLIGIBLE)
            row[0], row[-1] = first, last
            yield row
            if last == 2:
                yield row - 20  # where padding with zeros shows
        for column in (self.logits.argmax(), self.trial.faults[self.kind].column):
            row = np.full(n, NEGLIGIBLE)
            row[0], row[min(column, n - 1)] = 0, 2
            yield row

    def _breaks(self, row: Array) -> bool:
        case = self.space.plain(row)
        for name, role in list(case.roles.items())[1:]:
            if not role.dtype and not role.limited and role.axes == ("rows", "n"):
                case = case.with_arrays(**{name: case[name] * (row > NEGLIGIBLE)})
        trial = self.run(case)
        return trial.measure is None or trial.wrong > self.gross

    def _broken(self, n: int) -> list[bool]:
        if n not in self._sparse_results:
            self._sparse_results[n] = [self._breaks(row) for row in self.sparse(n)]
        return self._sparse_results[n]

    def breaks_sparse_rows(self, n: int, unlike: int) -> bool:
        """Whether some sparse row fails at one length and is fine at the other."""
        others = itertools.compress(self.sparse(unlike), self._broken(n))
        return not all(map(self._breaks, others))

    @cached_property
    def safe_length(self) -> int | None:
        """A length at which the case passes, if its own length breaks a row that is fine there."""
        for n in (self.case.n - 1, *POWERS[1:]):
            if 1 < n != self.case.n and self.passes_at("n", n):
                if self.breaks_sparse_rows(self.case.n, unlike=n):
                    return n
                # Or the case fails again as soon as it outgrows a block.
                if n > self.case.n and self.resized("n", n + 1).wrong > self.gross:
                    return n
                if not any(self._broken(self.case.n)):
                    break
        return None

    @cached_property
    def safe_height(self) -> int | None:
        """A number of rows, above 1, at which the case passes."""
        case = self.case
        for rows in (case.rows - 1, *(rows for rows in POWERS[:8] if rows * case.n < 2**16)):
            # The case's own rows are alike, and may pass by symmetry.
            varied = np.sin(np.arange(rows * max(case.n, 2))).reshape(rows, max(case.n, 2))
            if 1 < rows != case.rows and self.passes_at("rows", rows) and self.rows(varied).sound:
                return rows
        return None
