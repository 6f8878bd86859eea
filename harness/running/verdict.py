"""From a finished search to a cell's record."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.dtypes import FORMATS, is_float
from ..core.errors import UnsupportedError
from ..core.layouts import CONTIGUOUS
from ..core.records import KINDS, Cell, Finding, Group, Known, Overflow, Status, fault_text
from ..implementations.isolation import Kernels
from ..search.hunt import Hunt
from ..search.onsets import conventions, length_onset, value_onset
from ..search.trial import VALUE_KINDS, Trial
from ..triage.describe import finding, restored
from ..triage.faults import Triage
from .job import Task


def conclude(
    task: Task,
    hunt: Hunt,
    stale: Trial | None,
    known: Sequence[Known],
    skipped: Counter[str],
    kernels: Kernels,
) -> Cell:
    start = time.perf_counter()
    left_out = {
        f"{count} rows that {why}": count for why, count in (skipped + hunt.skipped).items()
    }
    cell = replace(
        task.untested(""), untested=tuple(left_out), untested_rows=sum(left_out.values())
    )
    if reason := _untestable(task, hunt, kernels):
        return replace(cell, reason=reason)

    statistics, groups = hunt.tally.summarise()
    overflow = _overflow(hunt, groups)
    seen = () if hunt.halted else conventions(hunt.bench)
    limits = _unreached(hunt, max((group.n for group in groups), default=0))
    findings = _findings(task, hunt, stale, known)
    present = {(each.kind, each.cause) for each in findings}
    return replace(
        cell,
        verdict="pass" if all(each.status == "known" for each in findings) else "fail",
        findings=findings,
        fixed=tuple(
            fault_text(entry, entry.input)
            for entry in known
            if (entry.kind, entry.cause) not in present and not hunt.halted
        ),
        statistics=statistics,
        groups=groups,
        by_size=hunt.tally.sizes(),
        overflow=overflow,
        conventions=seen,
        untested=(*cell.untested, *limits),
        seconds=hunt.seconds + time.perf_counter() - start,
    )


def _untestable(task: Task, hunt: Hunt, kernels: Kernels) -> str | None:
    """A kernel that always raises is faulty, unless it is this dtype that it lacks."""
    if hunt.tally.groups or hunt.failures.keys() - {"exception"}:
        return None
    if not hunt.failures:
        return "no row could be tested"
    suspect = next(iter(hunt.suspects.values()))
    message = suspect.outcome.message
    if message.startswith("NotImplementedError"):
        return message
    space = hunt.bench.space
    plain = space.op.arguments(*space.plain(np.zeros(suspect.case.x.shape)).parts)
    for name in FORMATS.keys() - {task.spec.dtype}:
        arguments = [FORMATS[name].round(array) if is_float(array) else array for array in plain]
        with contextlib.suppress(UnsupportedError):
            other = kernels.open(replace(task.spec, dtype=name))
            if other(arguments, [CONTIGUOUS] * len(arguments)).failure != "exception":
                return f"it does not support {task.spec.dtype} ({message})"
    return None


def _findings(
    task: Task, hunt: Hunt, stale: Trial | None, known: Sequence[Known]
) -> tuple[Finding, ...]:
    bench, settings, triage = hunt.bench, task.spec.settings, Triage(hunt.bench)
    bench.lost_seconds = 0  # shrinking has its own allowance of crashes and hangs
    triage.recall((restored(bench.space.op, each.arguments, each.before), each) for each in known)
    if stale:
        triage.examine(stale, next(kind for kind in VALUE_KINDS if kind in stale.faults), "state")
    triage.sort(hunt.suspects.values())
    identities = {(entry.kind, entry.cause) for entry in known}
    findings = []
    for found in sorted(triage.found, key=lambda found: KINDS.index(found.kind)):
        status: Status = "known" if (found.kind, found.cause) in identities else "new"
        described = finding(bench, found, settings.axis, settings.device)
        findings.append(replace(described, status="grown" if found.grown else status))
    return tuple(findings)


def _overflow(hunt: Hunt, groups: Sequence[Group]) -> Overflow:
    bench, tally = hunt.bench, hunt.tally
    counts = Overflow(None, None, None, tally.nan, tally.inf, tally.lost)
    if bench.space.op.signature.arguments != ("x",) or hunt.halted:
        return counts
    if not any(kind != "mutated-input" for kind, _, _ in hunt.suspects):
        return counts  # the sweep has tried the whole ladder, and zeros at every length
    passed = {g.n for g in groups if g.regime == "zeros" and g.statistics.budget_used <= 1}
    underflow = value_onset(bench, lambda c: [-c, -c])
    return replace(
        counts,
        overflow_onset=value_onset(bench, lambda c: [c, 0]),
        underflow_onset=underflow and -underflow,
        length_onset=length_onset(bench, passed),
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
        space.op.domain: space.op.domain,
    }
    return [note for note, applies in notes.items() if applies]
