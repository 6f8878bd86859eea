"""From the failures that the gate hands over to findings. Whatever happens here, none is lost."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.errors import SoftfuzzError, describe
from ..core.records import KINDS
from ..search.failures import Failure
from ..search.trial import Bench, Trial
from .faults import Triage
from .found import Found
from .workbench import Ignored, Workbench

UNREPEATABLE = "It failed once and passed when repeated; look for a race or unset memory."


def explain(bench: Bench, failures: Sequence[Failure], ignored: Ignored) -> list[Found]:
    """The distinct faults behind the failures. Empty only if mpmath confirms none of them.

    Shrinking never strays on to a failure that is `ignored`.
    """
    workbench = Workbench(bench, ignored)
    triage, note = Triage(workbench), ""
    try:
        triage.sort(failures)
    except SoftfuzzError:
        raise
    except Exception as error:
        note = f"It is not shrunk, as that failed ({describe(error)})."
    if triage.found:
        return sorted(triage.found, key=lambda found: KINDS.index(found.kind))
    if workbench.exhausted:
        note = "It is not shrunk, as the kernel could not be called often enough."
    for failure in sorted(failures, key=lambda failure: failure.rank):
        if found := as_it_was(bench, failure, note):
            return [found]
    return []


def as_it_was(bench: Bench, failure: Failure, note: str = "") -> Found | None:
    """The failure unshrunk, if mpmath confirms it. With no `note` to say why, it is tried again."""
    if not _confirmed(bench, failure):
        return None
    kind, quiet = failure.kind, Bench(bench.caller, bench.space, bench.judge)
    seen = quiet.judged(failure.case, failure.outcome)
    found = Found(kind, None, seen, seen, failure.origin, note=note)
    if note:
        return found
    if failure.row is not None:
        alone = bench.space.fit(failure.case.take("rows", np.array([failure.row])))
        if kind in (trial := quiet.attempt(alone, "confirm")).faults:
            return replace(found, trial=trial)
    if kind in quiet.attempt(failure.case).faults or bench.caller.stopped:
        return found
    return replace(found, note=UNREPEATABLE, repeatable=False)


def _confirmed(bench: Bench, failure: Failure) -> bool:
    """mpmath is slow, so where rows stand alone it sees only the one at fault."""
    op, case, outcome = bench.space.op, failure.case, failure.outcome
    if failure.row is not None and op.signature.by_rows:
        row = np.array([failure.row])
        case = case.take("rows", row)
        outcome = replace(outcome, values=tuple(value[row] for value in outcome.values))
    trial: Trial = bench.judged(case, outcome, "confirm")
    return failure.kind in trial.faults
