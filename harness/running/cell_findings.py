"""A cell's findings, once its verdict is settled: the new faults, and those that are known."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.records import KINDS, Finding, Status
from ..diagnosis.findings import finding_of
from ..diagnosis.triage import Shown, as_it_was, explain
from ..reports.causes import remedy
from ..search.hunt import Hunt
from ..search.tester import Tester
from ..search.trial import Failure
from .gating import Gated

MOST_COST = 2**23  # past this, shrinking and diagnosis would take minutes


def findings_of(hunt: Hunt, gated: Gated, proof: Failure | None) -> list[Finding]:
    """`proof` is the confirmed new failure, if there is one. Without it, no finding is new."""
    findings = list[Finding]()

    def add(
        faults: Sequence[Shown], status: Status, change: str = "", tester: Tester = hunt.tester
    ) -> None:
        for found, trial in faults:
            inside = None if tester is hunt.tester else tester.judge.inside
            findings.append(replace(found, status=status, change=change, inside=inside))
            if gated.observer and not inside:
                gated.observer.failed(trial)  # so that an update covers each reproducer too

    for each, trial in gated.recalled.failing.items():
        grown = proof and gated.grown.get(each)
        found = finding_of(hunt.tester, trial, each.kind, "baseline")
        found = replace(found, cause=each.cause, onset=each.onset, remedy=remedy(each.cause or ""))
        add([(found, trial)], "grown" if grown else "known", grown or "")
    if proof and hunt.tester.space.op.inputs.cost > MOST_COST:
        add([as_it_was(hunt.tester, proof, "each call of the task takes so much work")], "new")
    elif proof:
        grown_faults = {(each.kind, each.cause) for each in gated.grown}
        # A change to what is known already can be shrunk only where the two can be told apart.
        distinct = [each for each in gated.new if _is_distinct(gated, each)]
        new = explain(hunt.tester, distinct, gated.may_be_known)
        add([pair for pair in new if (pair[0].kind, pair[0].cause) not in grown_faults], "new")
    if proof and all(each.status == "known" for each in findings):
        tester = hunt.tester.unwatched(inside=proof.inside) if proof.inside else hunt.tester
        # Where no known fault is left to be confused with, it may be shrunk freely.
        free = explain(tester, [proof])[:1] if proof.inside or not gated.recalled.failing else []
        add(free or [as_it_was(tester, proof)], "new", proof.change, tester)
    if gated.entries and not findings:  # known failures may outlast their reproducers
        add(explain(hunt.tester, list(hunt.failures.values())), "known")
    return sorted(findings, key=lambda each: (not each.realistic, KINDS.index(each.kind)))


def _is_distinct(gated: Gated, failure: Failure) -> bool:
    if not failure.change:
        return True
    known = gated.may_be_known(failure.kind, failure.alone, np.array([failure.used]))
    return not failure.inside and not known.any()
