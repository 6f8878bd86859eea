"""Which of a finished search's failures are new, with or without a baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..baseline.compare import among, applicable, comparable, compare
from ..baseline.observer import Observer
from ..baseline.regions import spots_of
from ..core.dtypes import Array
from ..core.records import Known, Reproducer
from ..inputs.case import Case
from ..search.hunt import Hunt, kept_as
from ..search.trial import VALUE_KINDS, Failure, Trial
from .reproducers import Recalled, recall

UPGRADE = "Its baseline is of format 1, which can hide new faults; upgrade with --update-baseline."
LOOSE = (
    "Its baseline was recorded on other inputs, so only a fault in a new region can fail it; "
    "run --update-baseline with these options."
)
Onsets = Mapping[str, tuple[float, Trial]]  # by name: its size, and the failure there


@dataclass
class Gated:
    new: list[Failure]  # the likeliest to make a good reproducer first
    entries: Sequence[Known] = ()  # of the baseline, that apply
    observer: Observer | None = None
    same_sweep: Known | None = None  # the entry whose first sweep had the same inputs
    recalled: Recalled = field(default_factory=Recalled)
    grown: dict[Reproducer, str] = field(default_factory=dict)  # with what was recorded

    @property
    def notes(self) -> list[str]:
        if not self.entries or self.same_sweep or (self.observer and self.observer.updating):
            return []
        return [UPGRADE if any(entry.limits is None for entry in self.entries) else LOOSE]

    def may_be_known(self, kind: str, case: Case, used: Array) -> Array:
        """The failures that would make a misleading reproducer of a new fault."""
        if not self.entries or not self.observer or self._passed_at_this_length(kind, case.n):
            return np.zeros(len(used), bool)
        space = self.observer.space
        spots, places = spots_of(
            space, kind, case, used, kind in VALUE_KINDS and not space.op.pooled
        )
        regions = [region for entry in self.entries for region in entry.regions]
        allowed = [
            max((each.budgets for each in regions if spot.lies_in(each, 0)), default=-1)
            for spot in spots
        ]
        return np.asarray(used <= np.array(allowed)[places])

    def _passed_at_this_length(self, kind: str, n: int) -> bool:
        """Whether the recorded sweep had no failure of this kind, or none at this length."""
        if not self.same_sweep or not self.observer:
            return False
        regimes = self.same_sweep.swept.get(kind, {}).values()
        tried = any(n in lengths for lengths in self.observer.lengths.values())
        return not regimes or (tried and not any(among(n, lengths) for lengths, _, _ in regimes))


def gate(hunt: Hunt, recorded: Sequence[Known], observer: Observer | None, onsets: Onsets) -> Gated:
    if not recorded or not observer:
        return Gated(sorted(hunt.failures.values(), key=lambda each: each.rank), observer=observer)
    entries = applicable(recorded, observer.blank)
    recalled = recall(hunt, entries)
    observed = observer.observed(
        {name: next(trial.failures())[0] for name, (_, trial) in onsets.items()},
        {name: size for name, (size, _) in onsets.items()},
        {
            each: trial.failure(each.kind, trial.worst[each.kind][0])
            for each, trial in recalled.failing.items()
        },
        None if observer.updating else hunt.inside.failure,
    )
    changes = compare(entries, observed)
    changed = (replace(observer.failures[key], change=text) for key, text in changes.items())
    best: dict[object, Failure] = {}
    for failure in sorted(changed, key=lambda each: (bool(each.change), each.rank)):
        best.setdefault(kept_as(failure), failure)
    grown = {each: changes[each] for each in recalled.failing if each in changes}
    return Gated(
        list(best.values()), entries, observer, comparable(entries, observed.entry), recalled, grown
    )
