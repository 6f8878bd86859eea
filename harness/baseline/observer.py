"""Watch one cell's search, and put its failures into the terms that a baseline has."""

import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from ..core.dtypes import is_float
from ..core.records import Known, Region, Reproducer, Swept
from ..search.batches import Batch
from ..search.space import Space
from ..search.trial import VALUE_KINDS, Failure, Trial
from .compare import Observed
from .regions import GROWTH, Spot, extended, faint_region, regions_of, spots_of

# The sweep's first rows, on which most faults show, are also recorded one by one.
LISTED_ROWS = 2048


class Observer:
    """The first sweep is the same under every seed, so it is kept in more detail than the rest."""

    def __init__(self, blank: Known, space: Space, updating: bool) -> None:
        """`blank` names the cell and its limits."""
        self.blank, self.space, self.updating = blank, space, updating
        self.sweeping, self.answered, self.checksum = True, 0, 0
        self.lengths: dict[str, set[int]] = defaultdict(set)  # those swept, by regime
        self.failures: dict[Hashable, Failure] = {}  # by their keys in `Observed`
        self._spots: dict[Spot, float] = {}
        self._worst: dict[tuple[str, str, int], float] = {}
        self._listed: dict[int, float] = {}
        self._rows: Counter[tuple[str, str]] = Counter()  # that failed, by kind and regime
        self._plain_rows: Counter[tuple[str, str]] = Counter()
        self._swept_regions: set[Region] = set()
        self._later_regions: set[Region] = set()  # which vary with the seed
        self._batch: Batch | None = None  # the latest
        self._start = self._end = 0  # of its rows in the sweep

    def saw(self, batch: Batch) -> None:
        if not self.sweeping:
            return
        self._batch, self._start = batch, self._end
        self._end += 1 if self.space.op.pooled else batch.rows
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

    def end_sweep(self, answered: int) -> None:
        self.sweeping, self.answered = False, answered

    def failed(self, trial: Trial) -> None:
        for kind in trial.faults:
            call = (self.space, kind, trial.case, trial.shares[kind], trial.goes_by_row(kind))
            self._add_spots(trial, kind, *spots_of(*call))
            if self.updating:
                regions = self._swept_regions if self.sweeping else self._later_regions
                regions |= regions_of(*call)
        if self.sweeping and trial.batch:
            self._add_to_sweep(trial)

    def _add_spots(self, trial: Trial, kind: str, spots: list[Spot], places: np.ndarray) -> None:
        used = trial.shares[kind]
        worst_rows = np.zeros(len(spots), int)
        order = np.argsort(used, kind="stable")
        worst_rows[places[order]] = order
        for spot, row in zip(spots, worst_rows.tolist(), strict=True):
            if used[row] > self._spots.get(spot, 0):
                self._spots[spot], self.failures[spot] = float(used[row]), trial.failure(kind, row)

    def _add_to_sweep(self, trial: Trial) -> None:
        room = max(0, LISTED_ROWS - self._start) if trial.batch is self._batch else 0
        for kind in (kind for kind in trial.faults if kind in VALUE_KINDS):
            for row in np.flatnonzero(trial.shares[kind][:room]).tolist():
                failure = self.failures[self._start + row] = trial.failure(kind, row)
                self._listed[self._start + row] = failure.used
        for failure, used in trial.failures():
            group = failure.kind, failure.regime
            self._rows[group] += int(np.count_nonzero(used))
            self._plain_rows[group] += int(np.count_nonzero(used > GROWTH))
            key = (*group, failure.case.n)
            if failure.used > self._worst.get(key, 0):
                self._worst[key], self.failures[key] = failure.used, failure

    def observed(
        self,
        onsets: Mapping[str, Failure],
        sizes: Mapping[str, float],
        reproducers: Mapping[Reproducer, Failure],
        narrowed: Failure | None,
    ) -> Observed:
        self.failures.update([*onsets.items(), *reproducers.items()])
        if narrowed:
            self.failures["inside"] = narrowed
        still = {reproducer: failure.used for reproducer, failure in reproducers.items()}
        return Observed(
            self.entry(sizes),
            self._spots,
            self._worst,
            self._plain_rows,
            self._listed,
            still,
            bool(narrowed),
        )

    def entry(self, onsets: Mapping[str, float]) -> Known:
        """What this run would record, but for its reproducers."""
        swept = self._summary()
        faint = [faint_region()] if "inaccurate" in swept else []
        return replace(
            self.blank,
            regions=extended(extended(faint, self._swept_regions), self._later_regions),
            onsets={name: float(f"{size:.4g}") for name, size in onsets.items()},
            inputs=f"{self.checksum:08x}",
            answered=self.answered,
            swept=swept,
            rows=f"{sum(1 << place for place in self._listed):x}",
        )

    def _summary(self) -> Swept:
        swept: Swept = {}
        for (kind, regime), rows in sorted(self._rows.items()):
            lengths = sorted(self.lengths[regime])
            worst = {n: self._worst.get((kind, regime, n), 0) for n in lengths}
            runs = itertools.groupby(lengths, {n for n in lengths if worst[n]}.__contains__)
            spans = [list(span) for failed, span in runs if failed]
            text = " ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
            swept.setdefault(kind, {})[regime] = (text, rows, float(f"{max(worst.values()):.2g}"))
        return swept
