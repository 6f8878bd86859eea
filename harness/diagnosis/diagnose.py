"""Evidence first, and then a cause, from behaviour alone. No cause is better than a wrong one."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ..blame.matching import GROSS_CAUSES, PREDICTED, Probed, blamed, compare
from ..blame.observation import Suspect
from ..blame.suspects import Clues
from ..core.records import KINDS, Finding, Trigger
from ..inputs.case import Case
from ..judging.blaming import cause_of
from ..judging.comparison import Comparison
from ..judging.noise_test import SCREENING
from ..judging.pairing import Output
from ..reports.causes import NOT_REPEATABLE, ONLY_SQUARES, other_function, remedy
from ..search.magnitudes import Magnitudes, largest_finite
from ..search.ordinary import redrawn
from ..search.space import Space
from ..search.tester import Tester
from ..search.trial import SHORT, VALUE_KINDS, Trial
from ..shrinking import interventions
from ..shrinking.limited_tester import LimitedTester
from . import triggers
from .hints import other_options
from .positions import misplaced, safe_size
from .probes import SEED, Probes, observed, run_probes

SIZE_CAUSES = ("size-boundary", "narrow-accumulator")
LARGEST_FITTED = 2**14  # elements of a case on which no parameter is fitted
REPEATS = 24  # of a failing call; so a kernel that errs nine times in ten is seen to pass


def diagnose(
    tester: LimitedTester,
    found: Finding,
    trial: Trial,
    unshrunk: Trial,
    fit: Callable[[Case], Case],
) -> tuple[Finding, Suspect | None]:
    """The finding with its evidence and its cause, and the suspect that predicts it, if any."""
    space, case, kind, suspect = tester.space, trial.case, found.kind, None
    removing = triggers.triggers(tester, trial, kind)
    found = replace(found, triggers=removing, realistic=is_realistic(space, case))
    found = _caused(found, _evident_cause(tester, found, case))
    if Trigger.NOT_SQUARE in removing and kind not in VALUE_KINDS:
        found = replace(found, remedy=ONLY_SQUARES)
    if kind == "mutated-input" or case.before:
        return found, None
    if space.op.logits and found.cause != "masking":
        found = replace(found, magnitude_onset=triggers.magnitude_onset(tester, case, removing))
    trials = [trial]
    if kind in VALUE_KINDS:
        usual = redrawn(space, unshrunk.case, "ordinary", np.random.default_rng(SEED))
        ordinary = tester.attempt(fit(replace(usual, strides={})))
        probes = run_probes(tester, trial, kind, unshrunk, fit)
        trials += [*probes.near, *probes.others]
        if not found.cause and ordinary.wrong and not space.op.logits:
            found = replace(found, **_at_the_examples_shapes(tester, ordinary))
        if not found.cause:
            found, suspect = _blamed(tester, found, probes, ordinary)
        if not (found.cause or found.hints) and kind == "nonfinite" and case.n > SHORT:
            # The shortest row that overflows depends on the order of a sum, which no suspect knows.
            longer = tester.attempt(fit(case.resize("n", case.n + case.n // 64)))
            if kind in longer.faults:
                probes = run_probes(tester, longer, kind, unshrunk, fit)
                found, suspect = _blamed(tester, found, probes, ordinary)
        if ordinary.measure:
            same = not suspect or predicts(space, suspect, ordinary)
            found = replace(found, ordinary=bool(ordinary.wrong and same))
    if not found.cause and Trigger.STRIDES in removing:
        found = _caused(found, "layout")
    return _with_lengths(
        tester, with_errors(space, found, suspect, trials), trial, suspect
    ), suspect


def unrepeatable(tester: Tester, found: Finding) -> Finding:
    """Where memory is guarded, what it held can't be why."""
    if tester.kernel.traits.guarded and not tester.runner.unguarded:
        found = replace(_caused(found, "race"), mistake="The same call passed when repeated.")
        return replace(found, repeatable=False)
    return replace(found, repeatable=False, remedy=NOT_REPEATABLE)


def _caused(found: Finding, cause: str | None) -> Finding:
    return replace(found, cause=cause, remedy=remedy(cause)) if cause else found


def predicts(space: Space, suspect: Suspect, trial: Trial) -> bool:
    seen = observed(space, trial)
    return bool(seen and compare(suspect, seen, space.format) in PREDICTED)


def would_fail(space: Space, suspect: Suspect | None, trial: Trial) -> bool:
    seen = suspect and observed(space, trial)
    return not (suspect and seen) or bool(seen.errors_of(seen.predicted(suspect)).max() > 1)


def is_realistic(space: Space, case: Case) -> bool:
    """Masks are; NaN and +inf are not."""
    realistic = Magnitudes.of(space.op, case).realistic.all()
    return bool(realistic and space.op.visible(case).max() < np.inf)


def with_errors(
    space: Space, found: Finding, suspect: Suspect | None, trials: Iterable[Trial]
) -> Finding:
    """Add what these show on realistic logits, but for what another fault may be behind."""
    graver = set(KINDS[: KINDS.index(found.kind)])
    for trial in (each for each in trials if is_realistic(space, each.case)):
        if (measure := trial.measure) is None:
            continue
        error = float(measure.error[np.isfinite(measure.budget)].max(initial=0))
        if (scale := Magnitudes.of(space.op, trial.case).scale) is not None:
            error /= float(max(scale.max(), largest_finite(measure.true).max()))
        news = error > (found.realistic_error or -1) or (trial.wrong and not found.realistic)
        other_fault = not suspect and graver & trial.faults.keys()
        if news and not other_fault and (not trial.wrong or would_fail(space, suspect, trial)):
            worst, reached = max(error, found.realistic_error or 0), bool(trial.wrong)
            found = replace(found, realistic_error=worst, realistic=found.realistic or reached)
    return found


def _evident_cause(tester: LimitedTester, found: Finding, case: Case) -> str | None:
    """A cause that the symptom and its trigger show by themselves."""
    if found.kind == "mutated-input":
        return "mutated-input"
    if case.before:
        return "stale-state"
    if not tester.space.op.logits or Trigger.STRIDES in found.triggers:
        return None
    logits = tester.space.op.view.table(case)
    if np.isnan(logits).any():
        return "nan-swallowed" if found.kind == "special-value" else None
    if np.isposinf(logits).any() and Trigger.INFINITE_ROWS in found.triggers:
        return "masking"
    masked = {Trigger.MASKS, Trigger.INFINITE_ROWS} & set(found.triggers)
    return "masking" if masked and triggers.needs_a_mask(tester, case) else None


def _at_the_examples_shapes(tester: LimitedTester, trial: Trial) -> dict[str, Any]:
    """A kernel may have constants for those, which show as other mistakes at a shrunk one."""
    op, values = tester.space.op, trial.outcome.values
    precision = tester.judge.precision_of(())
    record = op.expect.record(op, precision, trial.case)
    outputs = dict(enumerate(map(Output, op.returns, values)))
    comparison = Comparison(record, outputs, precision, op.signature.call, SCREENING)
    found = cause_of(comparison, comparison.mismatches())
    return {name: value for name, value in found.items() if name != "hints"}


def _blamed(
    tester: LimitedTester, found: Finding, probes: Probes, ordinary: Trial
) -> tuple[Finding, Suspect | None]:
    space, case, clues, placed = tester.space, probes.failure.case, Clues(ordinary.sound), ""
    if space.op.logits:
        if case.size <= LARGEST_FITTED and (hints := other_options(tester.judge, probes)):
            return replace(found, hints=hints, remedy=other_function(hints)), None
        safe, tame = safe_size(tester, case, "n"), interventions.ordinary(space, case)
        sized = bool(safe or Trigger.BATCH in found.triggers or safe_size(tester, case, "rows"))
        # A mistake of indexing needs no hard values, and does not go with the strides.
        placed = misplaced(tester, tame) if sized and Trigger.STRIDES not in found.triggers else ""
        clues = Clues(
            bool(triggers.OF_VALUES.keys() & found.triggers) or triggers.passes(tester, tame),
            sized or bool(space.n.only),
            bool(safe and safe > case.n and triggers.fails(tester, case.resize("n", safe + 1))),
            found.magnitude_onset,
        )
    clues = replace(clues, float8="float8" in (tester.judge.inside or ""))
    # A suspect says more, but none of them is about the rows of a tall batch.
    tall = placed and case.rows > SHORT and not space.op.pooled
    if not tall and (failure := observed(space, probes.failure)):
        groups = (probes.near, probes.others, probes.far)
        seen = ([*filter(None, (observed(space, each) for each in group))] for group in groups)
        if suspect := blamed(Probed(failure, *seen), space.format, space.op.signature.call, clues):
            by_layout = Trigger.STRIDES in found.triggers and suspect.cause in GROSS_CAUSES
            return (found, None) if by_layout else (replace(found, **suspect.in_words()), suspect)
    if placed:
        return replace(_caused(found, "size-boundary"), mistake=f"It behaves as if {placed}."), None
    return found, None


def _with_lengths(
    tester: LimitedTester, found: Finding, trial: Trial, suspect: Suspect | None
) -> Finding:
    # That a rounding error needs three or four logits to show says nothing of a length.
    telling = trial.case.n > SHORT or found.cause in SIZE_CAUSES or found.kind not in VALUE_KINDS
    onset = triggers.shortest_length(tester, trial.case) if telling else None
    if onset and onset > 2:
        found = replace(found, onset=onset, triggers=(*found.triggers, Trigger.LONG_ROWS))
    if found.cause not in SIZE_CAUSES and (
        longest := triggers.longest_length(
            tester, trial, found.kind, lambda longer: would_fail(tester.space, suspect, longer)
        )
    ):
        return replace(found, longest=longest, triggers=(*found.triggers, Trigger.SHORT_ROWS))
    return found
