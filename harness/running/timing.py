"""Time the kernels of a comparison side by side. No verdict depends on it."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.errors import UnsupportedError, UsageError
from ..core.layouts import CONTIGUOUS
from ..core.records import Cell, Timing
from ..core.signatures import Shape
from ..implementations.isolation import Kernels
from ..inputs.case import Case
from ..inputs.draw import Draw
from ..search.batches import rows_in
from ..search.space import Space
from ..search.trial import FATAL_KINDS
from ..shrinking.interventions import redrawn
from .group import tester_for
from .job import Plan

ROWS, ATTENTION = (64, 4096), (1, 4, 128, 128)  # the default shapes
# A kernel's turns, and the seconds of each: by default, and at a shape that is asked for.
BRIEF, THOROUGH = (5, 0.004), (15, 0.02)
SLOW, TURNS_IF_SLOW = 0.1, 3  # seconds for one call


def check_shape(plan: Plan, kernels: Kernels, shape: Shape) -> None:
    """Raises UsageError if the kernel may not be given arrays of that shape."""
    if plan.spec.settings.like or plan.spec.settings.task:
        raise UsageError("Kernels are timed at their examples' shapes, so --bench cannot apply.")
    space = tester_for(plan, kernels).space
    if len(shape) == 4 and "q" not in space.op.roles:
        raise UsageError(f"For {space.op.name}, --bench is ROWSxLENGTH, such as 64x32000.")
    rows, n = shape[-2:]
    if not (space.rows.allows(rows) and space.n.allows(n) and (rows == n or not space.square)):
        raise UsageError(f"--bench has {rows} rows of {n}, which the limits of {plan.name} forbid.")


def _ordinary_case(space: Space, shape: Shape) -> Case:
    op, rng = space.op, np.random.default_rng(0)
    if op.lengths:
        return space.fit(op.sampled(Draw(rng, space.format, 1, 1), "ordinary", op.lengths))
    *leading, rows, n = shape or (ATTENTION if "q" in op.roles else ROWS)
    sizes = dict(zip(("batch", "heads"), leading, strict=False))
    rows, n = space.rows.nearest(rows), space.n.nearest(n)
    draw = Draw(rng, space.format, rows, n)
    case = op.drawn(draw, space.logits(draw.noise()), sizes)
    return space.fit(redrawn(space, case, "ordinary", rng))


def with_times(
    pairs: Sequence[tuple[Plan, Cell]], kernels: Kernels, shape: Shape = ()
) -> list[Cell]:
    """The cells, each with its time if its kernel answers."""
    kernels.deadline, cells = math.inf, [cell for _, cell in pairs]
    rivals: dict[object, dict[int, Plan]] = defaultdict(dict)
    for at, (plan, cell) in enumerate(pairs):
        fatal = any(each.kind in FATAL_KINDS for each in cell.findings)
        # A file's logits may be all that a kernel takes.
        if cell.groups and not fatal and (shape or not cell.settings.inputs):
            rivals[replace(kernels.open(plan.spec).traits, source=""), cell.op, cell.dtype][at] = (
                plan
            )
    for plans in rivals.values():
        case = _ordinary_case(tester_for(next(iter(plans.values())), kernels).space, shape)
        for at, seconds in _in_turns(plans, kernels, case, *(THOROUGH if shape else BRIEF)).items():
            quartiles = np.quantile(seconds, (0.5, 0.25, 0.75)) * 1e6
            cells[at] = replace(
                cells[at], timing=Timing((rows_in(case.sizes), case.n), *quartiles.tolist())
            )
    return [_with_speed(cell, cells) for cell in cells]


def _in_turns(
    plans: dict[int, Plan], kernels: Kernels, case: Case, turns: int, span: float
) -> dict[int, list[float]]:
    """One kernel at a time, so that a busy spell of the machine slows them all alike."""
    samples: dict[int, list[float]] = {at: [] for at in plans}
    opened = {at: kernels.open(plan.spec) for at, plan in plans.items()}
    layouts = [case.strides.get(name, CONTIGUOUS) for name in case.roles]
    for turn in range(turns):
        for at, seconds in [*samples.items()]:
            if turn >= TURNS_IF_SLOW and min(seconds) > SLOW:
                continue
            seconds.append(math.nan)
            with contextlib.suppress(UnsupportedError):
                seconds[-1] = opened[at](case.arguments, layouts, span).seconds
            if math.isnan(seconds[-1]):
                del samples[at]
    return samples


def _with_speed(cell: Cell, cells: Sequence[Cell]) -> Cell:
    if not (own := cell.timing):
        return cell
    rivals = [
        (each.timing.median_us, each.realistic_error)
        for each in cells
        if each.timing
        and (each.op, each.dtype, each.timing.shape) == (cell.op, cell.dtype, own.shape)
    ]
    error = math.inf if cell.realistic_error is None else cell.realistic_error
    beaten = error == math.inf or any(
        time < own.median_us and other is not None and other <= error for time, other in rivals
    )
    speed = min(time for time, _ in rivals) / own.median_us
    return replace(cell, timing=replace(own, speed=speed, unbeaten=not beaten))
