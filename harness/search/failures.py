"""What the search keeps of a call that went wrong."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..core.dtypes import Array
from ..core.records import KINDS
from ..implementations.kernel import Outcome
from ..inputs.case import Case
from .batches import Batch

SHORT = 8  # up to this length, a row's length is not what breaks it
PLAIN = 4.0  # an error of this many budgets does not look like noise
# The origins of calls that belong to no regime. The second needs an earlier call.
PROBE, STATE = "probe", "state"


@dataclass(frozen=True)
class Failure:
    """One row, or one whole call, that was wrong in one way."""

    kind: str
    used: float  # the share of budget
    case: Case
    row: int | None  # the row at fault, if one can be named
    regime: str
    origin: str  # the regime, or the row of a file
    outcome: Outcome
    previous: Case | None

    @property
    def alone(self) -> Case:
        """The failing row without its batch, where rows are judged one by one."""
        if self.row is None or self.case.rows == 1:
            return self.case
        return self.case.take("rows", np.array([self.row]))

    @property
    def rank(self) -> tuple[float, ...]:
        """The lower, the sooner it makes a good reproducer: grave, plain, short, and then worst."""
        size = max(self.case.n, SHORT)
        return KINDS.index(self.kind), self.used < PLAIN, size, -self.used, self.case.rows


@dataclass(frozen=True)
class FailedCall:
    """All the failures of one kind in one call."""

    kind: str
    batch: Batch
    outcome: Outcome
    previous: Case | None
    used: Array  # the share of budget of each row, or of the whole call; 0 where it is right
    by_row: bool

    def regimes(self) -> Iterator[tuple[Failure, Array]]:
        """For each regime that failed, its worst failure and the shares of all its rows."""
        start = 0
        for name, count in self.batch.regimes:
            used = self.used[start : start + count]
            if used.any():
                yield self._failure(name, start + int(np.argmax(used))), used
            start += count

    def _failure(self, regime: str, row: int) -> Failure:
        origin, numbers = regime, self.batch.file_rows
        if numbers is not None and self.by_row:
            origin = f"row {numbers[row]} of {regime}"
        used, at = float(self.used[row]), row if self.by_row else None
        case = self.batch.case
        return Failure(self.kind, used, case, at, regime, origin, self.outcome, self.previous)
