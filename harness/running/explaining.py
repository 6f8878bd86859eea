"""A cell's findings, once its verdict is settled: the new faults, and those that are known."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.records import KINDS, Finding, Status
from ..search.bench import Bench
from ..search.hunt import Hunt
from ..search.trial import Failure
from ..triage.describe import finding
from ..triage.explain import as_it_was, explain
from ..triage.found import Found
from .gating import Gated
from .job import Task


def findings_of(task: Task, hunt: Hunt, gated: Gated, proof: Failure | None) -> list[Finding]:
    """`proof` is the confirmed new failure, if there is one. Without it, no finding is new."""
    settings, findings = task.spec.settings, list[Finding]()

    def add(
        faults: Sequence[Found], status: Status, change: str = "", bench: Bench = hunt.bench
    ) -> None:
        for found in faults:
            described = finding(bench, found, settings.axis, settings.device)
            inside = None if bench is hunt.bench else bench.judge.inside
            findings.append(replace(described, status=status, change=change, inside=inside))
            if gated.observer and not inside:
                gated.observer.failed(found.trial)  # so that an update covers each reproducer too

    for each, trial in gated.recalled.failing.items():
        grown = proof and gated.grown.get(each)
        found = Found(each.kind, each.cause, trial, trial, "baseline", each.onset)
        add([found], "grown" if grown else "known", grown or "")
    if proof:
        grown_faults = {(each.kind, each.cause) for each in gated.grown}
        # A change to what is known already can be shrunk only where the two can be told apart.
        distinct = [each for each in gated.new if _is_distinct(gated, each)]
        new = explain(hunt.bench, distinct, gated.may_be_known)
        add([found for found in new if (found.kind, found.cause) not in grown_faults], "new")
    if proof and all(each.status == "known" for each in findings):
        judge = replace(hunt.bench.judge, inside=proof.inside)
        bench = Bench(hunt.bench.runner, hunt.bench.space, judge) if proof.inside else hunt.bench
        # Where no known fault is left to be confused with, it may be shrunk freely.
        free = explain(bench, [proof])[:1] if proof.inside or not gated.recalled.failing else []
        add(free or [as_it_was(bench, proof)], "new", proof.change, bench)
    if gated.entries and not findings:  # known failures may outlast their reproducers
        add(explain(hunt.bench, list(hunt.failures.values())), "known")
    return sorted(findings, key=lambda each: (not each.realistic, KINDS.index(each.kind)))


def _is_distinct(gated: Gated, failure: Failure) -> bool:
    if not failure.change:
        return True
    known = gated.may_be_known(failure.kind, failure.alone, np.array([failure.used]))
    return not failure.inside and not known.any()
