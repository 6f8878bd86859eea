"""From a finished search to a cell's record.

A cell fails if its search met a new failure that mpmath confirms. Triage only explains that.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.dtypes import FORMATS, Array, is_float
from ..core.errors import UnsupportedError
from ..core.layouts import CONTIGUOUS
from ..core.records import KINDS, Cell, Finding, Group, Overflow, Status, fault_text
from ..implementations.isolation import Kernels
from ..inputs.case import Case
from ..search.given import Coverage
from ..search.hunt import Hunt, failed_calls
from ..search.onsets import conventions, find_onsets
from ..search.trial import INTERRUPTED, OUT_OF_TIME, Bench
from ..triage.describe import finding
from ..triage.explain import as_it_was, explain
from ..triage.found import Found
from ..triage.remedies import CALLING
from .gate import Gate, Onsets
from .job import Task
from .recall import Recalled, recall, reproducers
from .sketch import Change

OUTSIDE = "lie outside the formula's domain"
TOO_LOOSE = "an output of zeros would have passed on every input, so none could tell"


def conclude(
    task: Task,
    hunt: Hunt,
    gate: Gate,
    skipped: Counter[str],
    file: Coverage | None,
    kernels: Kernels,
) -> Cell:
    start = time.perf_counter()
    left_out = skipped + hunt.skipped + Counter({OUTSIDE: hunt.tally.outside})
    rows = tuple(f"{count} rows that {why}" for why, count in left_out.items())
    read = file.notes if file else ()
    unread = [f"untested: {'; '.join(rows)}"] if rows else []
    cell = replace(
        task.untested(""),
        untested=rows,
        untested_rows=left_out.total(),
        notes=(*read, *unread),
    )
    if reason := _untestable(task, hunt, kernels):
        return replace(cell, reason=reason)

    statistics, groups = hunt.tally.summarise()
    may_probe = not hunt.halted and not hunt.failed_calls["timeout"]  # each might hang again
    onsets = _onsets(hunt, groups) if may_probe else {}
    seen = conventions(hunt.bench) if may_probe else ()
    recalled = recall(hunt, gate)
    findings = _findings(task, hunt, gate, recalled, gate.changes(onsets))
    outside = [fault_text(each, each.input) for each in recalled.untested]
    cell = replace(
        cell,
        findings=tuple(findings),
        fixed=tuple(fault_text(each, each.input) for each in recalled.fixed),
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
            *gate.notes,
        ),
        seconds=hunt.seconds + time.perf_counter() - start,
    )
    failed = any(each.status != "known" for each in findings)
    cell = replace(cell, inside=hunt.inside.seen(passed=not findings))
    reason = hunt.bench.caller.stopped
    if reason == OUT_OF_TIME and hunt.finished:
        reason = ""
    reason = reason or hunt.obstacle
    if file and not reason:
        reason = file.untestable(cell.untested_rows)
    if not reason and statistics.rows and not (hunt.tally.telling or hunt.tally.zero):
        reason = TOO_LOOSE
    if reason and not failed:
        return replace(cell, reason=reason)
    if gate.updating and reason not in (INTERRUPTED, OUT_OF_TIME):
        inside = "float32" if hunt.inside.asked and cell.inside == "float32" else None
        entry = replace(gate.entry(onsets), reproducers=reproducers(findings), inside=inside)
        cell = replace(cell, recorded=entry, baseline_untested=bool(outside))
    return replace(cell, verdict="fail" if failed else "pass")


def _untestable(task: Task, hunt: Hunt, kernels: Kernels) -> str | None:
    """Why no numerical verdict can be given: the kernel never answered as the op does."""
    failures = [each for each in (hunt.new | hunt.known).values() if each.kind != "mutated-input"]
    stopped = hunt.bench.caller.stopped
    if not failures:
        return None if hunt.tally.groups else stopped or hunt.obstacle or "no row could be tested"
    if not all(each.kind == "exception" or each.outcome.misshapen for each in failures):
        return None
    misshapen = [each for each in failures if each.outcome.misshapen]
    canary = hunt.bench.caller.canary
    answered = [n for _, n in hunt.tally.groups] + ([canary.n] if canary else [])
    # With one logit to a row, the shapes of different ops are alike.
    if any(n > 1 or not misshapen for n in answered):
        return None
    failure = (misshapen or failures)[0]
    message, signature = failure.outcome.message, task.spec.signature
    if message.startswith("NotImplementedError") or stopped:
        return stopped or message
    call = f"{signature.name} is called as f({', '.join(signature.arguments)}): {signature}"
    if misshapen:
        return f"it {message}. {call}"
    plain = [np.zeros_like(array) if is_float(array) else array for array in failure.case.arguments]
    for name in FORMATS.keys() - {task.spec.dtype}:
        arguments = [FORMATS[name].round(array) if is_float(array) else array for array in plain]
        with contextlib.suppress(UnsupportedError):
            other = kernels.open(replace(task.spec, dtype=name))
            if other(arguments, [CONTIGUOUS] * len(arguments)).failure != "exception":
                return f"it does not support {task.spec.dtype} ({message})"
    return f"every call raised {message}. {call}. {CALLING}"


def _findings(
    task: Task, hunt: Hunt, gate: Gate, recalled: Recalled, changes: Sequence[Change]
) -> list[Finding]:
    bench, settings = hunt.bench, task.spec.settings
    findings = []

    def add(faults: Sequence[Found], status: Status, change: str = "") -> None:
        for found in faults:
            described = finding(bench, found, settings.axis, settings.device)
            findings.append(replace(described, status=status, change=change))
            for call in failed_calls(bench.space, found.trial):
                gate.review(call)  # so that an update covers each reproducer too

    add(recalled.known, "known")
    add(recalled.grown, "grown")
    # A change to what is known already can be shrunk only where the two can be told apart.
    distinct = [change.failure for change in changes if _distinct(gate, change)]
    new = explain(bench, [*hunt.new.values(), *distinct], gate.may_be_known)
    add([found for found in new if not _repeats(found, recalled.grown)], "new")
    for change in () if new or recalled.grown else changes:
        if found := as_it_was(bench, change.failure):
            add([found], "new", change.text)
            break
    if not recalled.known and not recalled.grown:
        # Failures in known regions may outlast their reproducers, or be another fault's.
        causes = {each.cause for entry in gate.entries for each in entry.reproducers}
        remaining = explain(bench, list(hunt.known.values()), _ignore_nothing)
        others = [found for found in remaining if recalled.fixed and found.cause not in causes]
        if findings:
            add([found for found in remaining if found.cause in causes], "known")
        else:
            add(others or remaining, "new" if others else "known")
    if gate.holds_to_float32 and all(each.status == "known" for each in findings):
        findings += _narrowed(task, hunt)
    return sorted(findings, key=lambda each: (not each.realistic, KINDS.index(each.kind)))


def _narrowed(task: Task, hunt: Hunt) -> list[Finding]:
    """What shows that a step is no longer in float32."""
    bench = Bench(hunt.bench.caller, hunt.bench.space, hunt.inside.judge)
    settings = task.spec.settings
    failures = [hunt.inside.failure] if hunt.inside.failure else []
    return [
        replace(
            finding(bench, found, settings.axis, settings.device),
            change="its steps were in float32",
            inside="float32",
        )
        for found in explain(bench, failures, _ignore_nothing)[:1]
    ]


def _distinct(gate: Gate, change: Change) -> bool:
    failure = change.failure
    return not gate.may_be_known(failure.kind, failure.alone, np.array([failure.used])).any()


def _repeats(found: Found, grown: Sequence[Found]) -> bool:
    return any((found.kind, found.cause) == (other.kind, other.cause) for other in grown)


def _ignore_nothing(kind: str, case: Case, used: Array) -> Array:
    return np.zeros(len(used), bool)


def _onsets(hunt: Hunt, groups: Sequence[Group]) -> Onsets:
    bench = hunt.bench
    if bench.space.op.signature.arguments != ("x",) or not bench.space.op.logits:
        return {}
    if not hunt.failed_calls.keys() - {"mutated-input"} or bench.space.quick:
        return {}  # the sweep has tried the whole ladder, and zeros at every length
    passed = {g.n for g in groups if g.regime == "zeros" and g.statistics.budget_used <= 1}
    return {
        name: (size, failure)
        for name, (size, trial) in find_onsets(bench, passed).items()
        for call in failed_calls(bench.space, trial)[:1]
        for failure, _ in call.regimes()
    }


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
    space = hunt.bench.space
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
