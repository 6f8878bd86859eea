"""From one call of a site to its row: its errors, its headroom and its verdict."""

import math
from dataclasses import replace

import numpy as np
import torch

from ..core.arrays import beside
from ..core.dtypes import FORMATS, Array, floats_as
from ..core.program import Program
from ..core.records import SITE_LIMIT, Site, Stored
from ..core.softmax_steps import SOUND
from . import faults
from .gathering import EXPONENTIALS, SOFTMAXES
from .measuring import Held, SiteProgram, Tables, share_off
from .tracking import Tracker

FACTORS = (2, 4, 8, 16, 64, 256, 4096)  # by which the scores are made to grow
# A gradient is a difference of near terms, and in sound bfloat16 models is up to 5% off.
GRADIENT_LIMIT = 0.2
SAVED_ROWS = 4


def judged(site: Site, program: SiteProgram, tracker: Tracker, overflowed: bool) -> Site:
    """`overflowed` says that it gave NaN or +inf, in whichever row."""
    scores, seen = program.true[0], ~program.hidden & np.isfinite(program.true[0])
    error = math.inf if overflowed else program.error(program.got, program.true)
    backward = program.call.origin.backward  # whose inputs the forward site has answered for
    unrounded, wide = ({}, program.true) if backward else _unrounded_inputs(program)
    input_error = math.nan if backward else input_error_of(program, wide)
    site = replace(
        site,
        largest_score=float(np.abs(scores[seen]).max(initial=0)),
        error=error,
        input_error=input_error,
        masked_mass=program.masked_mass(scores) if site.kind == "attention" else math.nan,
    )
    site = replace(site, headroom=float(_headroom(site, program, tracker, wide[0])), verdict="pass")
    if error > (GRADIENT_LIMIT if backward else SITE_LIMIT):
        site = faults.in_a_step(site, program)
    elif not backward and program.swallowed[1] > SITE_LIMIT:
        site = faults.in_an_epsilon(site, program)
    elif site.masked_mass > SITE_LIMIT:
        site = faults.in_the_mask(site, program)
    elif input_error > SITE_LIMIT:
        site = faults.in_an_input(
            site, program, unrounded, lambda held: input_error_of(program, program.run(held)), wide
        )
    return replace(site, scores=_saved(program, wide[0])) if site.verdict == "fail" else site


def input_error_of(program: SiteProgram, wide: Tables) -> float:
    """The model's own inputs against these wider ones."""
    if program.is_over_tokens and program.kind != "logits":
        return program.perplexity_error(program.true[0], wide[0])
    return program.error(program.true, wide)


def _unrounded_inputs(program: SiteProgram) -> tuple[Held, Tables]:
    """The inputs before their rounding, and the results from those.

    A layer is run again only if half a unit of noise in its result would matter.
    """
    inputs = program.inputs
    if not inputs:
        return {}, program.true
    if not any(given.maker and given.maker.is_buffer for given, _ in inputs.values()):
        rng, noisy = np.random.default_rng(0), dict(program.starts)
        for step, x in program.starts.items():
            if step.varies and step.format:
                spacing = torch.exp2(x.abs().nan_to_num().log2().floor()) * (2 * step.format.unit)
                noise = rng.random(x.shape[-2:], np.float32) - 0.5
                noisy[step] = x + spacing * beside(x, noise)
        if input_error_of(program, guessed := program.run(noisy)) < SITE_LIMIT / 2:
            return {}, guessed
    arrays = {step: given.unrounded(selection) for step, (given, selection) in inputs.items()}
    return arrays, program.run(arrays)


def _headroom(site: Site, program: SiteProgram, tracker: Tracker, true: Array) -> float:
    """The factor by which the scores could grow until they overflow, or the error fails."""
    call = program.call
    if call.origin.backward:
        return math.nan
    # An exp that has no shift overflows at the logarithm, and a mask's value can be passed.
    limits = [-program.bias.max(where=program.hidden, initial=-math.inf)]
    if call.is_unshifted and call.scores.dtype in FORMATS:
        limits.append(math.log(FORMATS[call.scores.dtype].largest))
    room: float = np.divide(min(limits), site.largest_score)
    sizes = {
        step: np.abs(table).max(where=~program.hidden, initial=0)
        for step, table in program.earlier_scores.items()
    }
    # A product's largest value is known from the real run, in whichever row it lies.
    products = (x for x in Program([call.scores]).steps if x.name == "matmul" and x.varies)
    sizes |= {step: tracker.fact(step).peak for step in products}
    for step, size in sizes.items():
        room = min(room, np.divide(FORMATS[step.dtype].largest, size))
    worst = max(site.error, site.input_error)
    if worst > SITE_LIMIT:
        return min(room, SITE_LIMIT / worst) if worst < math.inf else min(room, 1)
    if not call.names & {*SOFTMAXES, *EXPONENTIALS} and site.kind not in ("attention", "logits"):
        return min(room, SITE_LIMIT / (worst or math.nan))
    rounded = program.scores_as_written()
    return min(room, _until_imprecise(program, rounded, true, worst))


def _until_imprecise(program: SiteProgram, rounded: Array, true: Array, error: float) -> float:
    """Rounding errors grow with the scores, so both sets of those are scaled."""
    moved = np.abs(rounded - true).max(where=~program.hidden, initial=0)
    last = 1.0
    for factor in (each for each in FACTORS if each * moved > SITE_LIMIT):
        off, scaled = (np.where(program.hidden, -np.inf, each) * factor for each in (rounded, true))
        if program.is_over_tokens:
            grown = program.perplexity_error(off, scaled)
        else:
            grown = share_off(*(SOUND.softmax(each[program.live]) for each in (off, scaled)))
        if grown > SITE_LIMIT:
            return max(last, factor * SITE_LIMIT / grown)
        last = factor
    return math.inf


def _saved(program: SiteProgram, scores: Array) -> Stored:
    """Its rows with the largest scores in view, as logits that a kernel can be checked on."""
    table = np.where(program.hidden, -np.inf, scores)
    sizes = np.abs(np.nan_to_num(table, neginf=0)).max(axis=1)
    rows = np.argsort(-sizes, kind="stable")[: SAVED_ROWS if table.shape[1] < 2**14 else 1]
    return Stored.of(floats_as(table[rows], np.float32))
