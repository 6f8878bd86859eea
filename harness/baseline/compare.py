"""The gate: how a run differs for the worse from what a baseline recorded.

A failure is new if it lies outside the regions in which the kernel was known to fail. If the
first sweep had the same inputs as when it was recorded, the two are also compared closely.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..core.records import Known, Reproducer
from ..search.trial import PLAIN, VALUE_KINDS
from .regions import Spot

EARLIER_ONSET = 0.9  # an onset that falls below this share of what it was is news
# On the same input, another processor may make an error this many times as large.
GROWTH = 2.0
# It rounds a few borderline rows the other way: this share of them, and these many.
SPARE_SHARE, SPARE_ROWS = 0.1, 2
STARK = 100.0  # budgets; no difference in rounding takes a row from passing to this
_CLEAN = ("", 0, 0.0)  # no lengths, no rows and no error


@dataclass(frozen=True)
class Observed:
    """One cell's failures in this run, each as its share of budget."""

    entry: Known  # as this run would record it
    spots: Mapping[Spot, float] = field(default_factory=dict)  # the worst at each
    # In the first sweep: the worst by kind, regime and length; the rows that plainly failed, by
    # kind and regime; and each of its first rows that got a wrong value, by its place.
    worst: Mapping[tuple[str, str, int], float] = field(default_factory=dict)
    plain_rows: Mapping[tuple[str, str], int] = field(default_factory=dict)
    listed: Mapping[int, float] = field(default_factory=dict)
    reproducers: Mapping[Reproducer, float] = field(default_factory=dict)  # those that still fail
    narrowed: bool = False  # some step of it is in 16 bits


def compare(recorded: Sequence[Known], observed: Observed) -> dict[Hashable, str]:
    """The changes for the worse: what was recorded, by the key of the failure in `observed`.

    The text is empty for a failure outside every region. `recorded` are the cell's entries.
    """
    entries = applicable(recorded, observed.entry)
    regions = [region for entry in entries for region in entry.regions]
    changes: dict[Hashable, str] = {
        spot: ""
        for spot, used in observed.spots.items()
        if not any(spot.lies_in(region, used) for region in regions)
    }
    for reproducer, used in observed.reproducers.items():
        if has_grown(used, reproducer.budget_used):
            changes[reproducer] = (
                f"this error was {used / reproducer.budget_used:.2g} times smaller"
            )
    if observed.narrowed and any(entry.inside == "float32" for entry in entries):
        changes["inside"] = "its steps were in float32"
    if known := comparable(entries, observed.entry):
        changes |= dict(_in_the_sweep(known, observed)) | dict(_lost_rows(known, observed))
        for name, size in observed.entry.onsets.items():
            if size < EARLIER_ONSET * known.onsets.get(name, 0):
                changes[name] = f"the {name} onset was {known.onsets[name]:g}"
    return changes


def applicable(recorded: Sequence[Known], entry: Known) -> list[Known]:
    """The one that was recorded under the same limits; failing that, all."""
    return [each for each in recorded if each.limits == entry.limits][:1] or list(recorded)


def comparable(recorded: Sequence[Known], entry: Known) -> Known | None:
    """The entry with the same first sweep. Rows that then got no answer were not tested."""
    same = (each for each in recorded if each.inputs == entry.inputs)
    return next((each for each in same if entry.answered <= each.answered), None)


def has_grown(used: float, recorded: float) -> bool:
    return used > GROWTH * recorded + PLAIN


def among(n: int, lengths: str) -> bool:
    spans = (span.split("-") for span in lengths.split())
    return any(int(span[0]) <= n <= int(span[-1]) for span in spans)


def _in_the_sweep(known: Known, observed: Observed) -> Iterator[tuple[Hashable, str]]:
    def of(entry: Known, kind: str, regime: str) -> tuple[str, int, float]:
        return entry.swept.get(kind, {}).get(regime, _CLEAN)

    for (kind, regime, n), used in observed.worst.items():
        # A row that was lost altogether may now be merely inaccurate.
        fewer_lost = of(observed.entry, "nonfinite", regime)[1] < of(known, "nonfinite", regime)[1]
        if kind == "inaccurate" and fewer_lost:
            continue
        lengths, rows, worst = of(known, kind, regime)
        faint = kind in known.swept and used <= PLAIN
        if not faint and not among(n, lengths):
            yield (kind, regime, n), f"`{regime}` rows of {n} did not fail in this way"
        elif rows and has_grown(used, worst):
            yield (
                (kind, regime, n),
                f"errors on `{regime}` rows were {used / worst:.2g} times smaller",
            )
        elif (
            rows
            and observed.plain_rows.get((kind, regime), 0) > rows * (1 + SPARE_SHARE) + SPARE_ROWS
        ):
            now = of(observed.entry, kind, regime)[1]
            yield (kind, regime, n), f"{rows} `{regime}` rows failed in this way, and now {now} do"


def _lost_rows(known: Known, observed: Observed) -> Iterator[tuple[Hashable, str]]:
    """A listed row that passed and is now wrong, beyond what another processor might do."""
    if not known.swept.keys() <= {*VALUE_KINDS, "mutated-input"}:
        return  # a row on which it raised or crashed is not listed, and did not pass either
    failed = int(known.rows or "0", 16)
    lost = [at for at, used in observed.listed.items() if used > PLAIN and not failed >> at & 1]
    stark = [at for at in lost if observed.listed[at] > STARK]
    if stark or len(lost) > SPARE_ROWS:
        yield (stark or lost)[0], "this row passed"
