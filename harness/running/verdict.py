"""From a finished search to a cell's record.

A cell fails if its search met a new failure that is confirmed. That is settled before diagnosis
starts, which only explains it.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..baseline.observer import Observer
from ..core.dtypes import FORMATS, USUAL_DTYPES, is_float
from ..core.errors import UnsupportedError
from ..core.layouts import CONTIGUOUS
from ..core.records import Cell, Group, Known, Overflow, Verdict, fault_text
from ..implementations.isolation import Kernels
from ..reports.causes import CALLING
from ..search.file_batches import Coverage
from ..search.hunt import AVOIDED, REFUSED, Hunt
from ..search.onsets import conventions, find_onsets
from ..search.runner import StopReason
from ..search.tester import UNDEFINED
from .cell_findings import findings_of
from .gating import Onsets, gate
from .job import Plan
from .reproducers import reproducers

OUTSIDE = "lie outside the formula's domain"
TOO_LOOSE = "an output of zeros would have passed on every input, so none could tell"


def conclude(
    plan: Plan,
    hunt: Hunt,
    recorded: Sequence[Known],
    observer: Observer | None,
    skipped: Counter[str],
    file: Coverage | None,
    kernels: Kernels,
) -> Cell:
    start = time.perf_counter()
    left_out = skipped + hunt.skipped + Counter({OUTSIDE: hunt.tally.outside})
    rows = tuple(f"{count} rows that {why}" for why, count in left_out.items())
    read = file.notes if file else tuple(filter(None, [hunt.tester.space.op.inputs.note]))
    unread = [f"untested: {'; '.join(rows)}"] if rows else []
    cell = replace(
        plan.untested(""), untested=rows, untested_rows=left_out.total(), notes=(*read, *unread)
    )
    if reason := _untestable(plan, hunt, kernels):
        return replace(cell, reason=reason)

    statistics, groups = hunt.tally.summarise()
    if not hunt.tester.space.op.logits:  # it has no rows to count
        statistics = replace(statistics, elements=hunt.tally.judged)
    may_probe = not hunt.halted and not hunt.failed_calls["timeout"]  # each might hang again
    onsets = _onsets(hunt, groups) if may_probe else {}
    seen = conventions(hunt.tester) if may_probe else ()
    gated = gate(hunt, recorded, observer, onsets)
    proof = next((each for each in gated.new if hunt.tester.confirmed(each)), None)
    stopped, doubt = hunt.tester.runner.stopped, _lack_of_evidence(hunt, left_out, file)
    verdict: Verdict = "fail" if proof else "untested" if doubt else "pass"

    findings = findings_of(hunt, gated, proof)
    outside = [fault_text(each, each.input) for each in gated.recalled.untested]
    cell = replace(
        cell,
        verdict=verdict,
        reason=doubt if verdict == "untested" else "",
        findings=tuple(findings),
        fixed=tuple(fault_text(each, each.input) for each in gated.recalled.fixed),
        statistics=statistics,
        groups=groups,
        by_size=hunt.tally.sizes(),
        realistic_error=hunt.tally.realistic_error,
        overflow=_overflow(hunt, onsets),
        conventions=seen,
        untested=(*rows, *_unreached(hunt, max((group.n for group in groups), default=0))),
        notes=(
            *cell.notes,
            *(f"not tested, though in the baseline: {fault}" for fault in outside),
            *gated.notes,
        ),
        inside=hunt.inside.seen(passed=not findings),
        seconds=hunt.seconds + time.perf_counter() - start,
    )
    cut_short = stopped is StopReason.INTERRUPTED or (
        stopped is StopReason.OUT_OF_TIME and not hunt.finished
    )
    if observer and observer.updating and verdict != "untested" and not cut_short:
        inside = "float32" if hunt.inside.asked and cell.inside == "float32" else None
        entry = observer.entry({name: size for name, (size, _) in onsets.items()})
        entry = replace(entry, reproducers=reproducers(findings), inside=inside)
        return replace(cell, recorded=entry, baseline_untested=bool(outside))
    return cell


def _lack_of_evidence(hunt: Hunt, left_out: Counter[str], file: Coverage | None) -> str:
    """Why a search that found no new fault would still be no pass."""
    runner, tally = hunt.tester.runner, hunt.tally
    if runner.stopped and not (runner.stopped is StopReason.OUT_OF_TIME and hunt.finished):
        return runner.why_stopped
    if hunt.obstacle:
        return hunt.obstacle
    if file and (reason := file.untestable(left_out.total())):
        return reason
    # Shapes that a reference does not take are no part of the kernel's job, and a baseline has
    # accepted the crashes that rows were left out for.
    untested = sum(
        count for why, count in left_out.items() if why not in (REFUSED + UNDEFINED, AVOIDED)
    )
    if untested > (tested := hunt.answered - tally.outside):
        return f"{untested:,} of its {untested + tested:,} rows could not be tested"
    if hunt.answered and not (tally.telling or tally.zero):
        return TOO_LOOSE
    for name in hunt.effects.unseen if not hunt.failures else ():
        value = hunt.tester.space.op.params[name]
        return (
            f"{name}={value} made no difference on any input within the limits, so a kernel that "
            "ignores it would pass too. Test with a value that shows, or with wider limits"
        )
    return ""


def _untestable(plan: Plan, hunt: Hunt, kernels: Kernels) -> str | None:
    """Why no numerical verdict can be given: the kernel never answered as the op does."""
    failures = [each for each in hunt.failures.values() if each.kind != "mutated-input"]
    stopped = hunt.tester.runner.why_stopped
    if not failures:
        return None if hunt.tally.groups else stopped or hunt.obstacle or "no row could be tested"
    if not all(each.kind == "exception" or each.outcome.misshapen for each in failures):
        return None
    misshapen = [each for each in failures if each.outcome.misshapen]
    canary = hunt.tester.runner.canary
    answered = [n for _, n in hunt.tally.groups] + ([canary.n] if canary else [])
    # With one logit to a row, the shapes of different ops are alike.
    if any(n > 1 or not misshapen for n in answered):
        return None
    failure = (misshapen or failures)[0]
    message, signature = failure.outcome.message, plan.spec.signature
    if message.startswith("NotImplementedError") or stopped:
        return stopped or message
    call = f"{signature.name} is called as f({', '.join(signature.arguments)}): {signature}"
    if misshapen:
        return f"it {message}. {call}"
    plain = [np.zeros_like(array) if is_float(array) else array for array in failure.case.arguments]
    for name in (each for each in USUAL_DTYPES if each != plan.spec.dtype):
        arguments = [FORMATS[name].round(array) if is_float(array) else array for array in plain]
        with contextlib.suppress(UnsupportedError):
            other = kernels.open(replace(plan.spec, dtype=name))
            if other(arguments, [CONTIGUOUS] * len(arguments)).failure != "exception":
                return f"it does not support {plan.spec.dtype} ({message})"
    raised = f"every call raised {message.rstrip('.')}"
    raised += f", at {failure.outcome.line}" if failure.outcome.line else ""
    # Advice on calling fits only an error that the wrong kind or shape of array may cause.
    miscalled = message.startswith(("TypeError", "AttributeError", "ValueError", "AssertionError"))
    return f"{raised}. {call}. {CALLING}" if miscalled and not signature.lengths else raised


def _onsets(hunt: Hunt, groups: Sequence[Group]) -> Onsets:
    tester = hunt.tester
    if tester.space.op.signature.arguments != ("x",) or not tester.space.op.logits:
        return {}
    if not hunt.failed_calls.keys() - {"mutated-input"} or tester.space.quick:
        return {}  # the sweep has tried the whole ladder, and zeros at every length
    passed = {g.n for g in groups if g.regime == "zeros" and g.statistics.budget_used <= 1}
    return find_onsets(tester, passed)


def _overflow(hunt: Hunt, onsets: Onsets) -> Overflow:
    sizes, tally = {name: size for name, (size, _) in onsets.items()}, hunt.tally
    return Overflow(
        sizes.get("overflow"),
        -sizes["underflow"] if "underflow" in sizes else None,
        int(sizes["length"]) if "length" in sizes else None,
        tally.nan,
        tally.inf,
        tally.lost,
    )


def _unreached(hunt: Hunt, longest: int) -> list[str]:
    space = hunt.tester.space
    if hunt.from_file:
        return ["any row that is not in the file"]
    notes = {
        "the rest of the search, which a crash or a hang cut short": hunt.halted,
        f"lengths other than {', '.join(map(str, space.n.only))}": space.n.only,
        f"rows longer than {longest}": not space.n.only,
        "strides, which do not reach this kind of kernel": not space.strided,
        space.op.inputs.domain: space.op.inputs.domain,
    }
    return [note for note, applies in notes.items() if applies]
