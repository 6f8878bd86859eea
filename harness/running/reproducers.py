"""Run a baseline's reproducers again, to show which faults remain and which are gone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..core.records import Finding, Known, Reproducer
from ..ops.stored import restored
from ..search.hunt import Hunt
from ..search.trial import Trial

LONGEST_REPRODUCER = 4096  # characters of bits; a baseline is for people to read and merge


@dataclass
class Recalled:
    failing: dict[Reproducer, Trial] = field(default_factory=dict)  # in the way that they did
    fixed: list[Reproducer] = field(default_factory=list)
    untested: list[Reproducer] = field(default_factory=list)  # they lie outside the limits


def recall(hunt: Hunt, entries: Sequence[Known]) -> Recalled:
    """A failure of another kind than a reproducer's own is noted as one of the search's."""
    recalled, space, tester = Recalled(), hunt.tester.space, hunt.tester.unwatched()
    for each in dict.fromkeys(each for entry in entries for each in entry.reproducers):
        case = restored(space.op, each.arguments, each.before)
        if tester.runner.stopped or not space.fit(case).same_as(case):
            recalled.untested.append(each)
            continue
        # A call at another shape first would only meet a known crash or hang once more.
        trial = tester.attempt(case, "confirm", fresh=bool(case.before))
        # Under --like, the kernel need not take the shapes that a reproducer was shrunk to.
        if case.sizes.items() <= space.op.lengths.items() or not space.op.lengths:
            others = {kind: used for kind, used in trial.shares.items() if kind != each.kind}
            hunt.note(replace(trial, shares=others))
        if each.kind in trial.faults:
            recalled.failing[each] = trial
        elif trial.sound:
            recalled.fixed.append(each)
    return recalled


def reproducers(findings: list[Finding]) -> tuple[Reproducer, ...]:
    """Those of the findings that are worth keeping in a baseline."""
    kept = [
        Reproducer(
            each.kind,
            each.cause,
            each.input_text,
            float(f"{each.budget_used:.3g}"),
            each.arguments,
            each.before,
            each.onset,
        )
        for each in findings
        if each.repeatable
        and sum(len(array.bits) for array in (*each.arguments, *each.before)) <= LONGEST_REPRODUCER
    ]
    return tuple(sorted(dict.fromkeys(kept), key=lambda each: (each.kind, each.cause or "")))
