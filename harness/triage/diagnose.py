"""Evidence first, and then a cause, from behaviour alone. No cause is better than a wrong one."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ..core.records import KINDS
from ..inputs.case import Case
from ..search.space import Space
from ..search.trial import SHORT, VALUE_KINDS, Trial
from . import interventions, triggers
from .found import Found
from .functions import other_function
from .matching import LARGE, Matcher
from .models import Evidence, Model
from .positions import misplaced, safe_size
from .probes import Probes, is_realistic, largest_error, run_probes
from .workbench import Workbench

SIZE_CAUSES = ("size-boundary", "narrow-accumulator")


def diagnose(
    bench: Workbench, found: Found, fit: Callable[[Case], Case]
) -> tuple[Found, Model | None]:
    """The finding with its evidence and its cause, and the model that predicts it, if one does."""
    op, trial, kind, model = bench.space.op, found.trial, found.kind, None
    removing = triggers.triggers(bench, trial, kind)
    found = replace(found, triggers=tuple(removing), realistic=is_realistic(op, trial.case))
    found = replace(found, cause=_evident_cause(bench, found))
    if kind == "mutated-input" or trial.case.before:
        return found, None
    if op.logits and found.cause != "masking":
        found = replace(
            found, magnitude_onset=triggers.magnitude_onset(bench, trial.case, removing)
        )
    trials = [trial]
    if op.logits and kind in VALUE_KINDS:
        probes = run_probes(bench, trial, kind, fit)
        trials += probes.at_shape
        if not found.cause:
            found, model = _modelled(bench, found, probes)
    if not found.cause and triggers.STRIDES in removing:
        found = replace(found, cause="layout")
    return _with_lengths(bench, with_errors(bench.space, found, model, trials), model), model


def with_errors(space: Space, found: Found, model: Model | None, trials: Iterable[Trial]) -> Found:
    """Add what these show on realistic logits, but for what another fault may be behind."""
    graver = set(KINDS[: KINDS.index(found.kind)])
    for trial in trials:
        if trial.measure is None or not is_realistic(space.op, trial.case):
            continue
        error = largest_error(space.op, trial.case, trial.measure)
        if error <= (found.realistic_error or -1) and (found.realistic or not trial.wrong):
            continue
        if model and trial.wrong and not Matcher(space).fails_too(model, trial):
            continue
        if model or not graver & trial.faults.keys():
            worst, reached = max(error, found.realistic_error or 0), bool(trial.wrong)
            found = replace(found, realistic_error=worst, realistic=found.realistic or reached)
    return found


def _evident_cause(bench: Workbench, found: Found) -> str | None:
    """A cause that the symptom and its trigger show by themselves."""
    op, case = bench.space.op, found.trial.case
    if found.kind == "mutated-input":
        return "mutated-input"
    if case.before:
        return "stale-state"
    if not op.logits or triggers.STRIDES in found.triggers:
        return None
    if np.isnan(op.view.table(case)).any():
        return "nan-swallowed" if found.kind == "special-value" else None
    if np.isposinf(op.view.table(case)).any() and triggers.INFINITE_ROWS in found.triggers:
        return "masking"
    masked = {triggers.MASKS, triggers.INFINITE_ROWS} & set(found.triggers)
    return "masking" if masked and triggers.needs_a_mask(bench, case) else None


def _modelled(bench: Workbench, found: Found, probes: Probes) -> tuple[Found, Model | None]:
    space, case = bench.space, probes.failure.case
    if case.size <= LARGE and (hints := other_function(bench.judge, probes)):
        return replace(found, hints=hints), None
    safe, tame = safe_size(bench, case, "n"), interventions.ordinary(space, case)
    sized = bool(safe or triggers.BATCH in found.triggers or safe_size(bench, case, "rows"))

    @functools.cache
    def by_position() -> Found | None:
        """A mistake of indexing needs no hard values, and does not go with the strides."""
        if sized and triggers.STRIDES not in found.triggers and (mistake := misplaced(bench, tame)):
            return replace(found, cause="size-boundary", mistake=f"It behaves as if {mistake}.")
        return None

    # A model says more, but none of them is about the rows of a tall batch.
    if case.rows > SHORT and not space.op.pooled and (placed := by_position()):
        return placed, None
    evidence = Evidence(
        values=bool(triggers.OF_VALUES.keys() & found.triggers) or triggers.passes(bench, tame),
        size=sized or bool(space.n.only),
        recurs=bool(safe and safe > case.n and triggers.fails(bench, case.resize("n", safe + 1))),
        onset=found.magnitude_onset,
    )
    if model := Matcher(space).best(probes, evidence):
        return replace(found, cause=model.cause, mistake=model.sentence), model
    return by_position() or found, None


def _with_lengths(bench: Workbench, found: Found, model: Model | None) -> Found:
    case = found.trial.case
    # That a rounding error needs three or four logits to show says nothing of a length.
    telling = case.n > SHORT or found.cause in SIZE_CAUSES or found.kind not in VALUE_KINDS
    onset = triggers.shortest_length(bench, case) if telling else None
    if onset and onset > 2:
        found = replace(found, onset=onset, triggers=(*found.triggers, triggers.LONG_ROWS))
    if found.cause in SIZE_CAUSES:
        return found

    def would_fail(trial: Trial) -> bool:
        return model is None or Matcher(bench.space).fails_too(model, trial)

    if longest := triggers.longest_length(bench, found.trial, found.kind, would_fail):
        return replace(found, longest=longest, triggers=(*found.triggers, triggers.SHORT_ROWS))
    return found
