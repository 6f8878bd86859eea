"""The first sweep is the same under every seed, so two runs of it can be compared closely."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ..core.dtypes import is_float
from ..core.records import Known, Swept
from ..search.batches import Batch
from ..search.failures import PLAIN, FailedCall, Failure
from ..search.trial import VALUE_KINDS
from .regions import GROWTH

# Another processor rounds a few borderline rows the other way: this share of them, and these many.
SPARE_SHARE, SPARE_ROWS = 0.1, 2
# The sweep's first rows, on which most faults show, are also recorded one by one.
LISTED_ROWS = 2048
STARK = 100.0  # budgets; no difference in rounding takes a row from passing to this
_CLEAN = ("", 0, 0.0)  # no lengths, no rows and no error


@dataclass(frozen=True)
class Change:
    """A failure that lies among the known ones, but shows that the kernel has got worse."""

    failure: Failure
    text: str


@dataclass
class _Group:
    """The failures of one kind in one regime."""

    worst: dict[int, Failure] = field(default_factory=dict)  # by length
    rows: int = 0
    grown_rows: int = 0  # those that, had they passed before, would have grown tenfold


class Sketch:
    def __init__(self, pooled: bool) -> None:
        self.pooled = pooled  # a whole call then counts as one row
        self.checksum = 0
        self.lengths: dict[str, set[int]] = defaultdict(set)  # those tried, by regime
        self.groups: dict[tuple[str, str], _Group] = defaultdict(_Group)
        self.listed: dict[int, tuple[FailedCall, int]] = {}  # failed rows, by place in the sweep
        self._batch: Batch | None = None  # the latest
        self._start = self._end = 0  # of its rows

    @property
    def inputs(self) -> str:
        return f"{self.checksum:08x}"

    def saw(self, batch: Batch) -> None:
        self._batch, self._start = batch, self._end
        self._end += 1 if self.pooled else batch.rows
        for name, _ in batch.regimes:
            self.lengths[name].add(batch.case.n)
        self.checksum = zlib.crc32(
            repr((batch.regimes, batch.case.layouts)).encode(), self.checksum
        )
        for array in batch.case.arguments:
            # In float32, since the last bits of a drawn float64 differ between processors.
            with np.errstate(all="ignore"):
                values = np.ascontiguousarray(array, np.float32 if is_float(array) else None)
            self.checksum = zlib.crc32(values.data, self.checksum)

    def add(self, call: FailedCall) -> None:
        if call.batch is self._batch and call.kind in VALUE_KINDS and self._start < LISTED_ROWS:
            for row in np.flatnonzero(call.used[: LISTED_ROWS - self._start]).tolist():
                self.listed[self._start + row] = call, row
        for failure, used in call.regimes():
            group, n = self.groups[call.kind, failure.regime], failure.case.n
            group.rows += int(np.count_nonzero(used))
            group.grown_rows += int(np.count_nonzero(used > GROWTH))
            if n not in group.worst or failure.used > group.worst[n].used:
                group.worst[n] = failure

    def summary(self) -> Swept:
        swept: Swept = {}
        for (kind, regime), group in sorted(self.groups.items()):
            worst = max(failure.used for failure in group.worst.values())
            runs = itertools.groupby(sorted(self.lengths[regime]), group.worst.__contains__)
            spans = [list(lengths) for failed, lengths in runs if failed]
            text = " ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
            swept.setdefault(kind, {})[regime] = (text, group.rows, float(f"{worst:.2g}"))
        return swept

    @property
    def rows(self) -> str:
        """A hexadecimal number, with a bit for each of the listed rows that got a wrong value."""
        return f"{sum(1 << place for place in self.listed):x}"

    def changes(self, known: Known) -> Iterator[Change]:
        """How it differs for the worse from an earlier sweep of the same inputs."""
        yield from self._lost_rows(known)
        for (kind, regime), group in self.groups.items():
            if kind == "inaccurate" and self._fewer_nonfinite(known, regime):
                continue  # a row that was lost altogether may now be merely inaccurate
            lengths, rows, worst = known.swept.get(kind, {}).get(regime, _CLEAN)
            for n, failure in group.worst.items():
                faint = kind in known.swept and failure.used <= PLAIN
                if not faint and not _among(n, lengths):
                    yield Change(failure, f"`{regime}` rows of {n} did not fail in this way")
                elif rows and failure.used > GROWTH * worst:
                    yield Change(failure, f"`{regime}` rows used at most {worst:g} budgets")
            if rows and group.grown_rows > rows * (1 + SPARE_SHARE) + SPARE_ROWS:
                text = f"{rows} `{regime}` rows failed in this way, and now {group.rows} do"
                yield Change(group.worst[min(group.worst)], text)

    def _lost_rows(self, known: Known) -> Iterator[Change]:
        """A listed row that passed and is now wrong, beyond what another processor might do."""
        if not known.swept.keys() <= {*VALUE_KINDS, "mutated-input"}:
            return  # a row on which it raised or crashed is not listed, and did not pass either
        failed = int(known.rows or "0", 16)
        lost = [
            (call, row)
            for place, (call, row) in self.listed.items()
            if call.used[row] > PLAIN and not failed >> place & 1
        ]
        stark = [(call, row) for call, row in lost if call.used[row] > STARK]
        if stark or len(lost) > SPARE_ROWS:
            call, row = (stark or lost)[0]
            alone = np.where(np.arange(len(call.used)) == row, call.used, 0)
            for failure, _ in replace(call, used=alone).regimes():
                yield Change(failure, "this row passed")

    def _fewer_nonfinite(self, known: Known, regime: str) -> bool:
        _, rows, _ = known.swept.get("nonfinite", {}).get(regime, _CLEAN)
        return self.groups.get(("nonfinite", regime), _Group()).rows < rows

    def spared(self, known: Known, kind: str, n: int) -> bool:
        """Whether the earlier sweep had no failure of this kind, or none at this length."""
        regimes = known.swept.get(kind, {}).values()
        tried = any(n in lengths for lengths in self.lengths.values())
        return not regimes or (tried and not any(_among(n, lengths) for lengths, _, _ in regimes))


def _among(n: int, lengths: str) -> bool:
    spans = (span.split("-") for span in lengths.split())
    return any(int(span[0]) <= n <= int(span[-1]) for span in spans)
