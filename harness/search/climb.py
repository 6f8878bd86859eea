"""Mutate and select short rows, towards the largest share of the budget."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ..core.dtypes import Array, wide
from ..inputs.case import Case
from ..inputs.draw import Draw
from . import sampled
from .batches import Batch, complete
from .space import Space
from .sweep import fair_shape

GENERATIONS = 12
SHAPES = ((1024, 4), (256, 16))
LARGEST_POPULATION = 2**16  # elements
SURVIVING_SHARE = 8  # one row in this many


def climb(space: Space, rng: np.random.Generator, score: Callable[[Batch], Array | None]) -> None:
    """`score` runs a batch, and gives the share of budget that each row, or the whole, used."""
    for case in _starts(space, rng):
        if case.rows * case.n > LARGEST_POPULATION or case.size > 4 * LARGEST_POPULATION:
            continue
        best, record = case, -1.0
        survivors = 0 if space.op.pooled else max(1, case.rows // SURVIVING_SHARE)
        for _ in range(GENERATIONS):
            used = score(Batch.of("climb", case))
            if used is None or used.max() > 1:
                break
            if survivors:
                fittest = np.argsort(-used, kind="stable")[:survivors]
                best = case.take("rows", np.resize(fittest, case.rows))
            elif used.max() > record:
                best, record = case, used.max()
            case = _mutated(space, rng, best, spared=survivors if case.rows > 1 else 0)


def _starts(space: Space, rng: np.random.Generator) -> Iterator[Case]:
    shapes = dict.fromkeys(fair_shape(space, *shape) for shape in SHAPES)
    if space.op.inputs.samplers:
        every = sampled.swept_sizes(space)
        sizes = every[min(2, len(every) - 1)]
        yield sampled.sample(space, rng, sizes, next(iter(space.op.inputs.samplers))).case
        shapes = dict.fromkeys([*shapes][:1] if space.op.logits else ())
    for rows, n in shapes:
        if rows * n <= LARGEST_POPULATION:
            draw = Draw(rng, space.format, rows, n)
            yield complete(space, rng, draw.noise() * draw.between(0.1, 40) + draw.noise()[:, :1])


def _mutated(space: Space, rng: np.random.Generator, case: Case, spared: int) -> Case:
    """Logits move by steps, and other values by factors. The first rows are spared."""
    for name, role in case.roles.items():
        if role.dtype or not role.free:
            continue
        values = wide(case[name])
        columns = values.shape[-1] if values.ndim > 1 else 1
        draw = Draw(rng, space.format, math.prod(values.shape) // columns, columns)
        steps = draw.noise() * draw.between(space.format.unit, 2) * (draw.noise() > 0)
        if role.limited:
            steps += draw.noise()[:, :1] * draw.among((0, 0, 0, 1))
        steps[:spared] = 0
        steps = steps.reshape(values.shape)
        largest = space.format.largest
        moved = values + steps if role.limited else values * np.exp(steps / 4)
        moved = np.where(np.isfinite(values), np.clip(moved, -largest, largest), values)
        case = case.with_arrays(**{name: space.format.round(moved)})
    return space.fit(case)
