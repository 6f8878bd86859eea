"""The sweep of an op that has shapes and samplers of its own, such as attention."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..inputs.draw import Draw
from ..inputs.regimes import regime_names
from ..inputs.source import Sizes
from . import batches
from .batches import Batch, rows_in
from .space import Space

# Elements, of logits and arguments, that the samplers get at one shape. A larger shape gets the
# first few of them, and one more in turn.
SHAPE_BUDGET, FIRST_SAMPLERS = 2**20, 2
SIZE_REGIMES = 7  # those that show faults of size
FEWEST_BATCHES = 150  # an op with few shapes is given each again, until it has had this many
MOST_ELEMENTS = 2**23  # or this many elements
QUICK_SHAPES, QUICK_ROWS = 8, 90  # and the rows that each of those shapes gets


def swept_sizes(space: Space) -> list[Sizes]:
    """The op's own, brought within the limits."""
    fair = (space.fair_sizes(sizes) for sizes in space.op.inputs.swept_sizes)
    sizes: list[Sizes] = list({tuple(each.items()): each for each in fair}.values())
    if not space.quick:
        return sizes
    short = [each for each in sizes if rows_in(each) <= QUICK_ROWS // 2] or sizes[:1]
    all_fit = len(short) <= QUICK_SHAPES  # if not, the very shortest is among those left out
    chosen = np.linspace(len(short) - 1, 0, min(QUICK_SHAPES, len(short)), endpoint=all_fit)
    kept = [short[at] for at in sorted({round(at) for at in chosen})]
    if window := space.op.params.get("window"):  # it may show only with more queries than that
        past = [each for each in sizes if min(each["rows"], each["n"]) > window]
        kept += [each for each in sorted(past, key=rows_in)[:1] if each not in kept]
    return kept


def sweep(space: Space, rng: np.random.Generator) -> Iterator[Batch]:
    every = swept_sizes(space)
    count = elements = 0
    for turn, sizes in enumerate(itertools.cycle(every)):
        enough = count >= FEWEST_BATCHES or elements > MOST_ELEMENTS or space.op.inputs.costly
        if turn >= len(every) and enough:
            break
        found = _at(space, rng, sizes, turn)
        if space.quick and len(every) > 1:
            found = itertools.islice(found, QUICK_ROWS // rows_in(sizes) or 1)
        for batch in found:
            count, elements = count + 1, elements + batch.case.size + batch.rows * batch.case.n
            yield batch
            if turn >= len(every) and count >= FEWEST_BATCHES:
                break
    # Strides matter most where every axis is longer than 1.
    varied = max(every, key=lambda sizes: sum(size > 1 for size in sizes.values()))
    yield from batches.strided(
        space, sample(space, rng, varied, next(iter(space.op.inputs.samplers))).case
    )


def _at(space: Space, rng: np.random.Generator, sizes: Sizes, turn: int) -> Iterator[Batch]:
    """Rows of the regimes and the samplers' cases, by turns."""
    names = list(space.op.inputs.samplers)
    cost = rows_in(sizes) * sizes.get("n", 1) + sum(
        math.prod(sizes.get(axis, sizes.get("d", 1)) for axis in role.axes)
        for role in space.op.roles.values()
    )
    # float64 is slow to judge, and a gradient is several products more.
    cost *= (2 if space.format.name == "float64" else 1) * (2 if space.op.forward else 1)
    room = SHAPE_BUDGET // cost
    if room < len(names) and space.op.logits:
        later = names[FIRST_SAMPLERS:]
        more = [later[(turn + step) % len(later)] for step in range(max(1, room - FIRST_SAMPLERS))]
        names = [*names[:FIRST_SAMPLERS], *more] if room else [names[turn % FIRST_SAMPLERS]]
    drawn = (sample(space, rng, sizes, name) for name in names)
    for pair in itertools.zip_longest(_regimes(space, rng, sizes, room), drawn):
        yield from filter(None, pair)


def sample(space: Space, rng: np.random.Generator, sizes: Sizes, name: str) -> Batch:
    draw = Draw(rng, space.format, rows_in(sizes), sizes.get("n", 1))
    return Batch.of(name, space.fit(space.op.sampled(draw, name, sizes)))


def _regimes(space: Space, rng: np.random.Generator, sizes: Sizes, room: int) -> Iterator[Batch]:
    if not space.op.logits:
        return
    rows = rows_in(sizes)
    names: Sequence[str] = regime_names(space.masks)
    if rows == 1 and not room:  # a call for each is too dear; these have the most to tell
        names = ("heavy-ends", "negative", "ascending")
    else:
        names = names[: max(SIZE_REGIMES, rows * max(1, room // 2))]
    for plan in batches.dealt(names, rows):
        x = batches.regime_rows(space, rng, sizes["n"], plan)
        yield Batch.of("one-hot", batches.complete(space, rng, x, sizes))
