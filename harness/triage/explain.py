"""From the failures that the gate hands over to findings. Whatever happens here, none is lost."""

from collections.abc import Sequence
from dataclasses import replace

from ..core.errors import SoftfuzzError, describe
from ..search.bench import Bench
from ..search.runner import StopReason
from ..search.trial import Failure
from .found import Found
from .sorting import Triage
from .workbench import Ignored

UNREPEATABLE = "It failed once and passed when repeated; look for a race or unset memory."
STOPPED: dict[StopReason | None, str] = {
    StopReason.INTERRUPTED: "the run was interrupted",
    StopReason.OUT_OF_TIME: "--time ran out",
}


def explain(
    bench: Bench, failures: Sequence[Failure], ignored: Ignored = lambda kind, case, used: used < 0
) -> list[Found]:
    """The distinct faults behind the failures. Empty only if mpmath confirms none of them.

    Shrinking never strays on to a failure that is `ignored`.
    """
    triage, note = Triage(bench, failures, ignored), ""
    try:
        triage.sort()
    except SoftfuzzError:
        raise
    except Exception as error:
        note = f"It is not shrunk, as that failed ({describe(error)})."
    if triage.found:
        return triage.found
    if bench.runner.stopped:
        note = (
            f"It is not shrunk, as {STOPPED.get(bench.runner.stopped, 'it can be called no more')}."
        )
    elif triage.bench.exhausted or bench.space.quick:
        note = note or "It is not shrunk, as the kernel could not be called often enough."
    for failure in sorted(failures, key=lambda failure: failure.rank):
        if bench.confirmed(failure):
            return [as_it_was(bench, failure, note)]
    return []


def as_it_was(bench: Bench, failure: Failure, note: str = "") -> Found:
    """A confirmed failure, unshrunk. With no `note` to say why, it is tried again."""
    kind, quiet = failure.kind, Bench(bench.runner, bench.space, bench.judge)
    confirmed = quiet.confirmed(failure)
    assert confirmed
    case = confirmed.case
    seen = quiet.judged(failure.case, failure.outcome)
    seen = seen if kind in seen.faults else confirmed
    found = Found(kind, None, seen, seen, failure.origin)
    if note and case.rows < failure.case.rows:
        batch = (
            f"This is row {failure.row} of a batch of {failure.case.rows}, and may need the rest."
        )
        return replace(found, trial=confirmed, note=f"{note} {batch}")
    if note:
        return replace(found, note=note)
    if failure.row is not None:
        alone = bench.space.fit(failure.alone)
        if kind in (trial := quiet.attempt(alone, "confirm")).faults:
            return replace(found, trial=trial)
    if kind in quiet.attempt(failure.case).faults or bench.runner.stopped:
        return found
    return replace(found, note=UNREPEATABLE, repeatable=False)
