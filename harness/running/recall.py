"""Run a baseline's reproducers again, to show which faults remain and which are gone."""

from dataclasses import dataclass, field

from ..core.records import Finding, Reproducer
from ..search.hunt import Hunt, failed_calls
from ..search.trial import Bench
from ..triage.describe import restored
from ..triage.found import Found
from .gate import Gate
from .regions import GROWTH

LONGEST_REPRODUCER = 4096  # characters of bits; a baseline is for people to read and merge


@dataclass
class Recalled:
    known: list[Found] = field(default_factory=list)
    grown: list[Found] = field(default_factory=list)
    fixed: list[Reproducer] = field(default_factory=list)
    untested: list[Reproducer] = field(default_factory=list)  # they lie outside the limits


def recall(hunt: Hunt, gate: Gate) -> Recalled:
    """A reproducer that fails as it did is known. Any other failure is the search's to weigh."""
    recalled, space = Recalled(), hunt.bench.space
    bench = Bench(hunt.bench.caller, space, hunt.bench.judge)
    saved = dict.fromkeys(each for entry in gate.entries for each in entry.reproducers)
    for each in saved:
        case = restored(space.op, each.arguments, each.before)
        if bench.caller.stopped or not space.fit(case).same_as(case):
            recalled.untested.append(each)
            continue
        # A call at another shape first would only meet a known crash or hang once more.
        trial = bench.attempt(case, "confirm", fresh=bool(case.before))
        for call in failed_calls(space, trial):
            if call.kind != each.kind:
                hunt.note(call)
        if fault := trial.faults.get(each.kind):
            found = Found(each.kind, each.cause, trial, trial, "baseline", each.onset)
            grown = fault.used > GROWTH * each.budget_used
            (recalled.grown if grown else recalled.known).append(found)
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
