"""Whether a failure comes from memory that the kernel should not have read."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..core.dtypes import Array
from ..core.records import Finding
from ..implementations.kernel import LocalKernel, Outcome
from ..reports.causes import remedy
from ..reports.snippets import with_snippet
from ..search.tester import Tester
from ..search.trial import FATAL_KINDS, Trial

_MISTAKES = {
    "before": ("out-of-bounds", "It reads before the start of {}."),
    "after": ("out-of-bounds", "It reads past the end of {}."),
    "inside": ("unwritten-memory", "Its result depends on values of {} that were never written."),
}


def with_memory_cause(tester: Tester, found: Finding, trial: Trial) -> Finding | None:
    """None if the poison in its memory has nothing to do with it."""
    if found.kind in FATAL_KINDS or not tester.kernel.traits.guarded or tester.runner.stopped:
        return None
    case, cause = trial.case, trial.outcome.cause
    answer = tester.kernel.run(_poison_that_tells, case.arguments, case.layouts, bool(cause))
    if isinstance(answer, Outcome) or not (cause or answer[0]):
        return None
    fields, guarding = answer
    found = replace(found, **fields or {"cause": cause, "remedy": remedy(cause)})
    source = f"{tester.kernel.traits.source}\n{guarding}".rstrip()
    return with_snippet(found, tester.space.op.signature, source)


def _poison_that_tells(
    kernel: LocalKernel, arguments: Sequence[Array], layouts: Sequence[str], is_known: bool
) -> tuple[dict[str, Any], str]:
    """With the source that poisons its memory."""
    if (runner := kernel.binding.runner) is None:
        return {}, ""

    def outcome() -> object:
        found = kernel(arguments, layouts)
        return found.failure, [each.tobytes() for each in found.values]

    return {} if is_known else cause_in_memory(runner, outcome), runner.guarded_source(arguments[0])


def cause_in_memory(runner: Any, outcome: Callable[[], object]) -> dict[str, Any]:
    """A finding's fields, for the first region whose poison changes the outcome of a call."""
    every = runner.poisoned

    def with_poison_in(regions: int) -> object:
        runner.poisoned = regions
        try:
            return outcome()
        finally:
            runner.poisoned = every

    # The results of a race, or of atomics, differ whatever the memory holds.
    if (clean := with_poison_in(0)) == with_poison_in(every) or clean != with_poison_in(0):
        return {}
    regions = runner.guards.regions
    places = range(len(regions) - 1)
    first = bisect.bisect_left(places, True, key=lambda at: with_poison_in(at + 1) != clean)
    side, array = regions[first]
    cause, mistake = _MISTAKES[side]
    return {"cause": cause, "mistake": mistake.format(array), "remedy": remedy(cause)}
