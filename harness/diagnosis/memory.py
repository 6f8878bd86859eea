"""Whether a failure comes from memory that the kernel should not have read."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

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
    case, cause, mistake = trial.case, trial.outcome.cause, ""
    answer = tester.kernel.run(_poison_that_tells, case.arguments, case.layouts, bool(cause))
    if isinstance(answer, Outcome) or not (cause or answer[0]):
        return None
    region, guarding = answer
    if region and not cause:
        cause, mistake = _MISTAKES[region[0]][0], _MISTAKES[region[0]][1].format(region[1])
    found = replace(found, cause=cause, mistake=mistake, remedy=remedy(cause))
    source = f"{tester.kernel.traits.source}\n{guarding}".rstrip()
    return with_snippet(found, tester.space.op.signature, source, "")


def _poison_that_tells(
    kernel: LocalKernel, arguments: Sequence[Array], layouts: Sequence[str], is_known: bool
) -> tuple[tuple[str, str] | None, str]:
    """The first region whose poison changes the outcome, and the source that poisons it."""
    if (runner := kernel.binding.runner) is None:
        return None, ""
    source, every = runner.guarded_source(arguments[0]), runner.poisoned

    def outcome(poisoned: int) -> object:
        runner.poisoned = poisoned
        try:
            found = kernel(arguments, layouts)
        finally:
            runner.poisoned = every
        return found.failure, [each.tobytes() for each in found.values]

    # The results of a race, or of atomics, differ whatever the memory holds.
    if is_known or (clean := outcome(0)) == outcome(every) or clean != outcome(0):
        return None, source
    regions = runner.guards.regions
    first = bisect.bisect_left(range(len(regions)), True, key=lambda at: outcome(at + 1) != clean)
    return regions[min(first, len(regions) - 1)], source
