"""Why a site fails: the step to blame, a cause, and a fix that is tried on its program."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..core.dtypes import FORMATS
from ..core.origins import Origin
from ..core.program import EXACT_KINDS, Kind, Program, Step
from ..core.records import SITE_LIMIT, Site
from ..core.softmax_steps import peak
from ..reports.text import percent
from .measuring import Held, SiteProgram, Tables, as_written
from .sampling import row_count

MOST_SUSPECTS = 40
EMPTY_ROW = (
    "Let every query see at least one key, or set the rows that see none to 0 after the softmax."
)


def blamed(site: Site, origin: Origin, cause: str, symptom: str, remedy: str) -> Site:
    line, step = origin.place or site.line, origin.expression
    return replace(
        site, verdict="fail", line=line, step=step, cause=cause, symptom=symptom, remedy=remedy
    )


def words(origin: Origin, name: str) -> str:
    text = f"`{origin.expression}`" if origin.expression else f"its {name}"
    return f"the gradient of {text}" if origin.backward else text


def off(error: float) -> str:
    return "gives NaN or an infinity" if error == math.inf else f"is {percent(error)} off"


def in_a_step(site: Site, program: SiteProgram) -> Site:
    """The step to blame is the one whose rounding does most harm when no other is rounded."""
    symptom = f"its result {off(site.error)}"
    if program.kind == "router" and site.error < math.inf:
        symptom = f"{percent(site.error)} of its choices or weights are wrong"
    steps, alone, held = _worst_rounding(program, site.error)
    if alone < min(site.error / 4, 1) or (site.error == math.inf and alone < math.inf):
        return _without_a_rounding(site, program, symptom)
    step = steps[0]
    origin, overflows = step.origin or Origin(), alone == math.inf
    name, cause = words(origin, step.name), _cause(program, steps, overflows)
    if cause == "no-shift":
        scores = program.true[0]
        shifted = FORMATS[step.dtype].nearest(scores) - peak(FORMATS[step.dtype].nearest(scores))
        fixed = program.error(
            program.run(program.with_scores(shifted), as_written),
            program.run(program.with_scores(scores - peak(scores))),
        )
        remedy = f"Subtract each row's maximum before {name}. With that it {off(fixed)}."
        return blamed(
            site, origin, cause, f"{symptom}, as {name} leaves {step.dtype}'s range", remedy
        )
    wider = "float32" if FORMATS[step.dtype].precision < 24 else "float64"
    later = Program(program.outputs).downstream(steps)
    fixed = program.error(
        program.run(held, lambda e: wider if e in later else e.dtype), program.true
    )
    remedy = f"With {name} and the steps after it in {wider}, it {off(fixed)}."
    if site.input_error > SITE_LIMIT:
        remedy += f" Its inputs' rounding costs {percent(site.input_error)} more: widen those too."
    how = f"leaves {step.dtype}'s range" if overflows else f"is rounded to {step.dtype}"
    return blamed(site, origin, cause, f"{symptom}, as {name} {how}", remedy)


def _worst_rounding(program: SiteProgram, error: float) -> tuple[Sequence[Step], float, Held]:
    """The steps of one expression, their error alone, and the arrays that they don't change."""
    worst: tuple[Sequence[Step], float, Held] = (), 0.0, {}
    upstream = set(Program(list(program.starts)).steps)
    for held, early in ((program.starts, False), ({}, True)):
        groups: dict[object, list[Step]] = {}
        for step in program.steps:
            if (
                (step in upstream) == early
                and step.kind not in EXACT_KINDS
                and step.dtype in FORMATS
            ):
                groups.setdefault((step.origin, step.name, step.dtype), []).append(step)
        for steps in list(groups.values())[-MOST_SUSPECTS:]:
            rounded = program.run(held, lambda each: each.dtype if each in steps else None)  # noqa: B023
            alone = program.error(rounded, program.true)
            # A later step has to do clearly more harm, as it often just rounds the same values.
            worst = (steps, alone, held) if alone > 1.5 * worst[1] else worst
        if worst[1] >= error / 2:
            break
    return worst


def _cause(program: SiteProgram, steps: Sequence[Step], overflows: bool) -> str:
    step, call = steps[0], program.call
    if (
        call.is_unshifted
        and not call.origin.backward
        and (step.name in ("exp", "exp2") or (overflows and step.name == "sum"))
        and row_count(step.shape) == len(program.true[0])
    ):
        return "no-shift"
    if step.kind is Kind.SUM or (step.name == "add" and len(steps) > 2):
        return "narrow-accumulator"
    if overflows and step.name == "softmax":
        return "log-of-softmax"
    if overflows:
        return (
            "masking"
            if step.name in ("add", "sub", "cast") and program.hidden.any()
            else "overflow"
        )
    return "low-precision"


def _without_a_rounding(site: Site, program: SiteProgram, symptom: str) -> Site:
    """Even float64 gives NaN, or the fault is inside one operator."""
    overflow = next(filter(None, (each.overflow for each in program.results)), None)
    origin = overflow.origin if overflow else program.results[-1].step.origin or Origin()
    name = words(origin, overflow.name if overflow else program.results[-1].step.name)
    if overflow and not program.live.all():
        return blamed(
            site, origin, "masking", f"{symptom}, as a row has every score masked", EMPTY_ROW
        )
    if overflow and program.hidden.any():
        remedy = "Guard it against inf - inf and 0 * inf at masked positions."
        return blamed(site, origin, "masking", f"{symptom}, from {name}", remedy)
    cause, remedy = "low-precision", f"Try {name} in a wider dtype."
    if overflow:
        cause, remedy = "overflow", "Look there for an overflow, or for 0 * inf or 0 / 0."
    return blamed(site, origin, cause, f"{symptom}, from inside {name}", remedy)


def in_an_epsilon(site: Site, program: SiteProgram) -> Site:
    step, share = program.swallowed
    origin = (step and step.origin) or Origin()
    symptom = f"a row loses {percent(share)} of its weight to the epsilon in {words(origin, 'sum')}"
    remedy = "Subtract each row's maximum before exp. The sum then needs no epsilon."
    return blamed(replace(site, error=share), origin, "epsilon-or-clip", symptom, remedy)


def in_the_mask(site: Site, program: SiteProgram) -> Site:
    symptom = f"a row gives {percent(site.masked_mass)} of its weight to masked keys"
    if guard := next(iter(program.unmasked), None):
        origin = guard.origin or Origin()
        symptom += f", as {words(origin, guard.name)} turns their -inf into 0"
        return blamed(
            site, origin, "masking", symptom, "Guard the scores before the mask is added."
        )
    masking = (
        e
        for e in Program(program.outputs[:1]).steps
        if e.varies and e.name in ("add", "sub", "where", "masked_fill")
    )
    origin = [program.call.origin, *(each.origin or Origin() for each in masking)][-1]
    mass = program.masked_mass(np.where(program.hidden, -np.inf, program.true[0]))
    remedy = (
        f"Scores can sink under the mask's value. With -inf there, those keys get {percent(mass)}."
    )
    return blamed(site, origin, "masking", symptom, remedy)


def in_an_input(
    site: Site,
    program: SiteProgram,
    unrounded: Held,
    error_with: Callable[[Held], float],
    wide: Tables,
) -> Site:
    """The input to blame is the one whose rounding alone does most harm."""
    step = max(unrounded, key=lambda each: error_with({each: unrounded[each]}))
    maker = program.inputs[step][0].maker
    assert maker
    origin = maker.origin if maker.origin.file else step.origin or Origin()
    given = "a buffer" if maker.is_buffer else "an input"
    name = (
        f"the result of {words(origin, 'layer')}"
        if maker.origin.file
        else f"{given} that {words(origin, 'first step')} reads"
    )
    fixed = program.error(program.run(unrounded, lambda e: "float32"), wide)
    how = "raises the perplexity by" if program.is_over_tokens else "changes its result by"
    symptom = f"rounding {name} to {step.dtype} {how} {percent(site.input_error)}"
    remedy = f"With that and the site's own steps in float32, it {off(fixed)}."
    return blamed(site, origin, "low-precision", symptom, remedy)
