"""A finding as it is before diagnosis: its symptom, its exact input, and a snippet."""

import numpy as np

from ..core.dtypes import LEVELS, OPERANDS, format_of
from ..core.layouts import CONTIGUOUS, folded
from ..core.records import Finding
from ..inputs.case import Case
from ..ops.stored import stored
from ..reports.array_text import array_text
from ..reports.causes import CALLING, wrong_value
from ..reports.snippets import with_snippet
from ..search.space import Space
from ..search.tester import Tester
from ..search.trial import VALUE_KINDS, Trial

LARGEST_KEPT = 2**13  # elements of an input from before shrinking
MOST_NAMED = 5  # results; a module may have a gradient for each of hundreds of parameters


def finding_of(
    tester: Tester, trial: Trial, kind: str, origin: str, unshrunk: Trial | None = None
) -> Finding:
    space, outcome, unshrunk = tester.space, trial.outcome, unshrunk or trial
    case = trial.case
    if space.format.name in LEVELS:
        case = case.with_arrays(x=case["x"].astype(space.format.name))
    position, got, true, allowed = "", None, None, None
    symptom = outcome.symptom
    if (measure := trial.measure) and kind in VALUE_KINDS:
        position, at = _position(space, trial, kind), trial.worst[kind]
        got, true, allowed = (float(e[at]) for e in (measure.got, measure.true, measure.budget))
        symptom = _outputs(space, trial) + wrong_value(
            position, got, true, allowed, _rounding(tester)
        )
    finding = Finding(
        op=space.op.name,
        dtype=space.format.name,
        kind=kind,
        symptom=symptom,
        remedy=CALLING if outcome.meant and not space.op.lengths else "",
        line=outcome.line,
        shown=_shown(space, case),
        position=position,
        got=got,
        expected=true,
        allowed=allowed,
        budget_used=trial.faults[kind],
        origin=origin,
        axis=space.axis,
        shape=space.op.signature.shape,
        arguments=stored(case),
        before=stored(trial.case.before),
        worst=stored(unshrunk.case if unshrunk.case.size <= LARGEST_KEPT else None),
        worst_budget_used=max(trial.faults[kind], unshrunk.faults[kind]),
    )
    source, mutated = tester.kernel.traits.source, ", ".join(outcome.mutated)
    return with_snippet(finding, space.op.signature, source, mutated)


def _rounding(tester: Tester) -> str:
    """What may explain an error."""
    name = tester.space.format.name
    own = "a step of the output's grid" if name in LEVELS else f"{name} rounding"
    if tester.judge.inside in OPERANDS:
        own += f", with products in {tester.judge.inside},"
    return f"{own.removesuffix(',')}, with the accuracy," if tester.judge.accuracy else own


def _position(space: Space, trial: Trial, kind: str) -> str:
    name, index = trial.place(space.op, kind)
    numbers, signature = [number for _, number in index], space.op.signature
    if signature.by_rows and numbers:
        marks = np.zeros([trial.case.sizes[axis] for axis, _ in index], bool)
        marks[*numbers] = True
        numbers = np.argwhere(folded(marks, space.axis, signature.shape))[0].tolist()
    return f"{name}[{', '.join(map(str, numbers))}]".removesuffix("[]")


def _outputs(space: Space, trial: Trial) -> str:
    """Which outputs are wrong, if there are several."""
    if len(trial.outcome.values) < 2 or trial.measure is None:
        return ""
    ends = np.cumsum([value.size for value in trial.outcome.values])
    parts = zip(space.op.returns, np.split(trial.measure.used[0], ends[:-1]), strict=True)
    wrong = {name: used.max() > 1 for name, used in parts}
    if len(wrong) > MOST_NAMED:
        return f"{sum(wrong.values())} of its {len(wrong)} results are wrong: "
    *first, last = (f"{name} is {'wrong' if wrong[name] else 'right'}" for name in wrong)
    return f"{', '.join(first)} and {last}: "


def _shown(space: Space, case: Case) -> dict[str, str]:
    op, lines = space.op, {}
    if op.inputs.samplers and op.logits:  # they are what went through the softmax
        lines["scores"] = array_text(format_of(case.arguments[0].dtype).saturate(op.visible(case)))
    for name, layout in zip(case.roles, case.layouts, strict=True):
        text = array_text(folded(case[name], space.axis, op.signature.shape), space.axis)
        lines[name] = text if layout == CONTIGUOUS else f"{text}, {layout}"
    if case.before:
        lines["after"] = "a call with " + next(iter(_shown(space, case.before).values()))
    return lines
