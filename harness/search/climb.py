"""Mutate and select short rows, towards the largest share of the budget."""

from collections.abc import Callable

import numpy as np

from ..core.dtypes import Array, is_float, wide
from ..ops.case import Case
from ..ops.draw import Draw
from .space import Space
from .sweep import Batch, complete, fair_shape

GENERATIONS = 12
SHAPES = ((1024, 4), (256, 16))
LARGEST_POPULATION = 2**16  # elements
SURVIVING_SHARE = 8  # one row in this many


def climb(space: Space, rng: np.random.Generator, score: Callable[[Batch], Array | None]) -> None:
    """`score` runs a batch, and gives the share of budget that each row, or the whole, used."""
    for rows, n in dict.fromkeys(fair_shape(space, *shape) for shape in SHAPES):
        if rows * n > LARGEST_POPULATION:
            continue
        draw = Draw(rng, space.format, rows, n)
        case = complete(space, rng, draw.noise() * draw.between(0.1, 40) + draw.noise()[:, :1])
        best, record = case, -1.0
        for _ in range(GENERATIONS):
            used = score(Batch.of("climb", case))
            if used is None or used.max() > 1:
                break
            if len(used) == rows:
                survivors = np.argsort(-used, kind="stable")[: max(1, rows // SURVIVING_SHARE)]
                best = space.op.take(case, "rows", np.resize(survivors, rows))
            elif used.max() > record:
                best, record = case, used.max()
            case = _mutated(space, rng, best, spared=rows // SURVIVING_SHARE * (len(used) == rows))


def _mutated(space: Space, rng: np.random.Generator, case: Case, spared: int) -> Case:
    for position, part in enumerate(case.parts):
        if not is_float(part):
            continue
        draw = Draw(rng, space.format, *part.shape)
        with np.errstate(all="ignore"):
            steps = draw.noise() * draw.between(space.format.unit, 2) * (draw.noise() > 0)
            if position == 0:
                steps += draw.noise()[:, :1] * draw.among((0, 0, 0, 1))
                steps[:spared] = 0
                part = space.logits(wide(part) + steps)
            else:
                steps[:spared] = 0
                factor = np.exp(steps / 4)
                part = space.format.round(
                    (wide(part) * factor).clip(-space.format.largest, space.format.largest)
                )
        case = case.with_part(position, part)
    return space.within_domain(case)
