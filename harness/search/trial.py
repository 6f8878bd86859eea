"""One call of a kernel, and the failures that the search keeps of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..core.dtypes import Array, Format
from ..core.records import KINDS
from ..implementations.kernel import Outcome
from ..inputs.case import Case
from ..judging.expectation import Measure
from ..ops.op import Op
from .batches import Batch

VALUE_KINDS = ("nonfinite", "inaccurate", "special-value")
FATAL_KINDS = ("crash", "timeout")
SHORT = 8  # up to this length, a row's length is not what breaks it
PLAIN = 4.0  # an error of this many budgets does not look like noise
# The origins of calls that belong to no regime. The second needs an earlier call.
PROBE, STATE = "probe", "state"


@dataclass(frozen=True, eq=False)
class Trial:
    case: Case
    outcome: Outcome
    previous: Case | None = None  # of the call before it
    # For each kind of failure: the share of budget of each row, or of the whole call. It is 0
    # where that is right.
    shares: Mapping[str, Array] = field(default_factory=dict)
    by_row: bool = False  # whether its wrong values go row by row
    batch: Batch | None = None  # None for a probe
    measure: Measure | None = None  # a probe's tables
    worst: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # in those, by kind
    refusal: str = ""  # what the kernel declined, with an exception that is no fault
    known: bool = False  # it is also grossly wrong in a way that a baseline knows

    @classmethod
    def of(cls, case: Case, outcome: Outcome, previous: Case | None = None) -> "Trial":
        """With every kind of failure but wrong values."""
        shares = {outcome.kind: np.array([np.inf])} if outcome.kind else {}
        return cls(case, outcome, previous, shares)

    @cached_property
    def faults(self) -> dict[str, float]:
        """The largest share of budget in each kind of failure."""
        return {kind: float(used.max()) for kind, used in self.shares.items() if used.any()}

    @property
    def wrong(self) -> float:
        """The largest share of budget among wrong values; 0 if there is none."""
        return max(self.faults.get(kind, 0) for kind in VALUE_KINDS)

    def same_results_as(self, other: "Trial") -> bool:
        """Whether both returned values, and the same to the bit."""
        mine, theirs = ([each.tobytes() for each in t.outcome.values] for t in (self, other))
        return bool(mine) and mine == theirs

    @property
    def sound(self) -> bool:
        """Whether it returned the right values."""
        return self.measure is not None and not self.wrong and not self.known

    def goes_by_row(self, kind: str) -> bool:
        return self.by_row and kind in VALUE_KINDS

    def failure(self, kind: str, row: int = 0) -> "Failure":
        """At one of the places in `shares`."""
        batch = self.batch or Batch.of(STATE if self.case.before else PROBE, self.case)
        ends = np.cumsum([count for _, count in batch.regimes])
        regime = origin = batch.regimes[min(int(ends.searchsorted(row, "right")), len(ends) - 1)][0]
        if batch.file_rows is not None and self.goes_by_row(kind):
            origin = f"row {batch.file_rows[row]} of {regime}"
        at = row if self.goes_by_row(kind) else None
        used = float(self.shares[kind][row])
        return Failure(kind, used, self.case, at, regime, origin, self.outcome, self.previous)

    def failures(self) -> Iterator[tuple["Failure", Array]]:
        """For each kind and regime that failed, its worst failure and the shares of its rows."""
        for kind in self.faults:
            start, shares = 0, self.shares[kind]
            for _, count in self.batch.regimes if self.batch else [("", len(shares))]:
                used = shares[start : start + count]
                if used.any():
                    yield self.failure(kind, start + int(used.argmax())), used
                start += count

    def place(self, op: Op, kind: str) -> tuple[str, list[tuple[str, int]]]:
        """The output at fault, and the index along each of its axes."""
        if self.measure is None or kind not in VALUE_KINDS:
            return "", []
        flat = int(np.ravel_multi_index(self.worst[kind], self.measure.got.shape))
        for (name, axes), value in zip(
            op.signature.returns.items(), self.outcome.values, strict=True
        ):
            if flat < value.size:
                index = map(int, np.unravel_index(flat, value.shape) if axes else ())
                return name, list(zip(axes, index, strict=True))
            flat -= value.size
        raise IndexError(flat)

    def failing_row(self, op: Op, kind: str) -> int:
        """The row of logits at fault; the first, as far as the output does not tell."""
        index, sizes, row = dict(self.place(op, kind)[1]), self.case.sizes, 0
        if "heads" in index:
            index["query_heads"] = index["heads"] * sizes["query_heads"] // sizes["heads"]
        for axis in ("batch", "query_heads", "rows"):
            row = row * sizes.get(axis, 1) + index.get(axis, 0)
        return row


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
    change: str = ""  # what a baseline recorded, if it is by that alone that this is new
    inside: str | None = None  # the steps' dtype, if it is a baseline that holds them to it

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


def wrong_values(measure: Measure, format: Format) -> dict[str, Array]:
    """For each kind of wrong value, its share of budget where it occurs, and 0 elsewhere."""
    if not measure.used.max() > 1:
        return {}
    failed = measure.used > 1
    special = measure.special | ~(np.abs(measure.true) <= format.largest)
    nonfinite = ~np.isfinite(measure.got)
    masks = (failed & ~special & nonfinite, failed & ~special & ~nonfinite, failed & special)
    return {
        kind: np.where(mask, measure.used, 0)
        for kind, mask in zip(VALUE_KINDS, masks, strict=True)
        if mask.any()
    }
