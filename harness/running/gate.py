"""Tell one cell's new failures from those that its baseline knows, and record them anew.

A failure is new if it lies outside the regions in which the kernel was known to fail. If the
first sweep had the same inputs as when it was recorded, the two are also compared group by group.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.dtypes import Array
from ..core.records import Known, Region
from ..inputs.case import Case
from ..search.batches import Batch
from ..search.failures import PROBE, STATE, FailedCall, Failure
from ..search.space import Space
from ..search.trial import VALUE_KINDS
from .legacy import UPGRADE, Legacy
from .regions import Hardness, covered, extended, faint_region, regions_of
from .sketch import Change, Sketch

Onsets = dict[str, tuple[float, Failure]]  # by name: its size, and the failure there
EARLIER_ONSET = 0.9  # an onset that falls below this share of what it was is news
LOOSE = (
    "Its baseline was recorded on other inputs, so only a fault in a new region can fail it; "
    "run --update-baseline with these options."
)


class Gate:
    def __init__(
        self, blank: Known, entries: Sequence[Known], space: Space, updating: bool
    ) -> None:
        """`blank` names the cell and its limits. `entries` are that cell's, under any limits."""
        self.blank, self.space, self.updating = blank, space, updating
        self.own = next((entry for entry in entries if entry.limits == blank.limits), None)
        self.entries = [self.own] if self.own else list(entries)
        self.regions = [region for entry in self.entries for region in entry.regions]
        self.legacy = [Legacy(entry, space) for entry in self.entries if entry.limits is None]
        self.sketch = Sketch(space.op.pooled)
        self.sweeping = bool(entries) or updating  # with no baseline, there is nothing to keep
        self.in_first_sweep = True
        self.answered = 0  # rows of the first sweep
        # Where it fails now: in the first sweep, and in what varies with the seed.
        self.swept_regions: set[Region] = set()
        self.later_regions: set[Region] = set()

    # During the search.

    def saw(self, batch: Batch) -> None:
        if self.sweeping:
            self.sketch.saw(batch)

    def end_sweep(self, answered: int) -> None:
        self.sweeping = self.in_first_sweep = False
        self.answered = answered

    def tolerates(self, kind: str) -> bool:
        kinds = {region.kind for region in self.regions}
        kinds |= {each.kind for entry in self.entries for each in entry.reproducers}
        return self.updating or kind in kinds

    def review(self, call: FailedCall) -> Array:
        if not self.entries and not self.updating:
            return np.zeros(len(call.used), bool)
        if self.sweeping and call.batch.regimes[0][0] not in (PROBE, STATE):
            self.sketch.add(call)
        if self.updating:
            hardness = Hardness.of(self.space, call.batch.case)
            seen = self.swept_regions if self.sweeping else self.later_regions
            seen |= regions_of(call.kind, hardness, call.used, call.by_row, self.space.format)
        return self._covered(call.kind, call.batch.case, call.used, call.by_row)

    def _covered(self, kind: str, case: Case, used: Array, by_row: bool) -> Array:
        known = covered(self.regions, kind, Hardness.of(self.space, case), used, by_row)
        for legacy in self.legacy:
            known |= legacy.covered(kind, case, used, by_row)
        return known

    # After it.

    @property
    def comparable(self) -> Known | None:
        """The entry with the same first sweep. Rows that then got no answer were not tested."""
        for entry in self.entries:
            if entry.inputs == self.sketch.inputs and self.answered <= entry.answered:
                return entry
        return None

    @property
    def notes(self) -> list[str]:
        if self.updating or not self.entries or self.comparable:
            return []
        return [UPGRADE if self.legacy else LOOSE]

    @property
    def holds_to_float32(self) -> bool:
        """Whether the kernel's steps were float32 when the baseline was recorded."""
        return not self.updating and any(entry.inside == "float32" for entry in self.entries)

    def changes(self, onsets: Onsets) -> list[Change]:
        if not (entry := self.comparable):
            return []
        changes = sorted(self.sketch.changes(entry), key=lambda change: change.failure.rank)
        return changes + [
            Change(failure, f"the {name} onset was {entry.onsets[name]:g}")
            for name, (size, failure) in onsets.items()
            if size < EARLIER_ONSET * entry.onsets.get(name, 0)
        ]

    def may_be_known(self, kind: str, case: Case, used: Array) -> Array:
        """The failures that would make a misleading reproducer of a new fault."""
        entry = self.comparable
        if not self.entries or (entry and self.sketch.spared(entry, kind, case.n)):
            return np.zeros(len(used), bool)
        by_row = kind in VALUE_KINDS and not self.space.op.pooled
        return self._covered(kind, case, used, by_row)

    def entry(self, onsets: Onsets) -> Known:
        """What this run would record, but for its reproducers."""
        swept = self.sketch.summary()
        faint = [faint_region()] if "inaccurate" in swept else []
        return replace(
            self.blank,
            regions=extended(extended(faint, self.swept_regions), self.later_regions),
            onsets={name: float(f"{size:.4g}") for name, (size, _) in onsets.items()},
            inputs=self.sketch.inputs,
            answered=self.answered,
            swept=swept,
            rows=self.sketch.rows,
        )
