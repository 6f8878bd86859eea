"""The sweep: every regime at every edge length, so that a known kind of fault needs no luck."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..core.settings import LONGEST_ROW
from ..inputs.regimes import regime_names
from . import batches, sampled
from .batches import SMALL, Batch
from .sampled import SIZE_REGIMES
from .space import QUICK_SWEEP_ROWS, Space

Shape = tuple[int, int]

# Few, since JAX and torch.compile pay for each. Rows and lengths both straddle powers of two.
SHAPES = (
    *((257, 1), (1024, 4), (290, 5), (511, 7), (58, 8), (513, 9), (256, 16), (257, 17), (127, 31)),
    *((128, 32), (58, 33), (63, 63), (32, 64), (65, 65), (60, 100), (31, 127), (32, 128)),
    *((33, 129), (32, 256), (33, 257), (30, 513), (30, 1000), (31, 1023), (32, 1024), (29, 1025)),
    *((15, 2049), (7, 3072), (16, 4096), (7, 4097), (8, 8193), (5, 16385), (4, 32000)),
    *((3, 32769), (3, 50257), (2, 131072), (1, 262145)),
)
# Tall, and two of them wide as well. These come last, as a kernel that is slow by the row spends
# most of its time on them.
TALL_SHAPES = ((4097, 17), (1031, 520), (65537, 2))
# Models use multiples of 64, and seldom powers of two. These get the regimes of size only.
MODEL_LENGTHS = (192, 320, 384, 640, 768, 896, 1280, 1536, 2048, 2560, 3584, 5120, 8192, 12288)
SOLO_SHAPES = ((2, 3), (1, 2), (33, 129))
QUICK_SPECIAL_LENGTHS = (129,)
SPECIAL_LENGTHS = (1, 3, 8, 33, 129, 1025, 4097, 32769)
STRIDED_SHAPES = ((2, 3), (58, 33), (29, 1025))
# With the three shapes of the ladder and the probes, these make twelve.
QUICK_SHAPES = (
    *((290, 5), (58, 8), (58, 33), (32, 64), (33, 129)),
    *((29, 1025), (7, 3072), (7, 4097), (2, 65537)),
)
QUICK_POOLED_ROWS = 3
# Later rounds of a hunt take some of these too.
MORE_LENGTHS = tuple(
    base * 2**power + step for base in (2, 3, 5) for power in range(1, 17) for step in (-1, 0, 1)
)
HEIGHTS = (1, 2, 33, 257, 1025, 4097, 65537)  # for a fixed length
SHAPE_BUDGET = 2**20  # elements; a shape that would need more gets fewer regimes
# But it gets all the regimes that show faults of size, or, past 2**18, these many of them.
FEWEST_ON_LONGEST = 3
POOLED_TURNS = 6  # a pooled op takes a call for each regime, so its shapes share out the others
REPEATS_OF_TINY = 16  # under a fixed length there are few shapes, so tiny ones are repeated


def fair_shape(space: Space, rows: int, n: int) -> Shape:
    asked, n = n, space.n.nearest(min(n, space.longest))
    if (
        space.n.only or n > asked
    ):  # the rows were chosen for another length, perhaps a far shorter one
        rows = min(rows, max(1, 4 * SMALL // n))
    return space.rows.nearest(space.op.inputs.batch_rows(rows, n)), n


def _fair_shapes(space: Space, shapes: Iterable[Shape]) -> list[Shape]:
    return list(dict.fromkeys(fair_shape(space, *shape) for shape in shapes))


def _within_reach(space: Space, shapes: Sequence[Shape]) -> list[Shape]:
    """Those that the limits allow, and the longest length that they do."""
    longest = min(space.n.most, space.longest)
    # A tall batch stays, at the longest length allowed.
    wanted = [(rows, min(n, longest)) for rows, n in shapes if n <= longest or rows > 1024]
    if longest < LONGEST_ROW and all(n < longest for _, n in wanted):
        wanted.append((max(2, min(33, SMALL // longest)), longest))
    return wanted


def swept_shapes(space: Space) -> list[Shape]:
    if space.n.only:
        heights = HEIGHTS[:4] if space.quick else HEIGHTS
        pairs = itertools.product(heights, space.n.only)
        wanted = [(rows, n) for rows, n in pairs if rows == 1 or rows * n <= 4 * SMALL]
    elif space.quick:
        wanted = _within_reach(space, QUICK_SHAPES)[: len(QUICK_SHAPES)]
    else:
        wanted = _within_reach(space, (*SHAPES, *TALL_SHAPES))
    if space.quick and space.op.pooled:  # each regime is then a call of its own
        wanted = [(min(rows, QUICK_POOLED_ROWS), n) for rows, n in wanted]
    return _fair_shapes(space, wanted)


def sweep(space: Space, rng: np.random.Generator, first: bool) -> Iterator[Batch]:
    """The likeliest faults come first. Rounds after the first add lengths of their own."""
    found = sampled.sweep(space, rng) if space.op.inputs.samplers else _by_shapes(space, rng, first)
    found = itertools.chain(_shortest(space, rng, first), found)
    return _within_quick_rows(space, found) if space.quick else found


def _within_quick_rows(space: Space, found: Iterable[Batch]) -> Iterator[Batch]:
    left = QUICK_SWEEP_ROWS
    tallest = space.rows.nearest(sampled.QUICK_ROWS if space.op.pooled else QUICK_SWEEP_ROWS)
    for batch in found:
        rows = batches.rows_in(batch.case.sizes)
        # No batch may crowd out the others; but under a fixed shape, one must go.
        if rows <= min(left, tallest) or left == QUICK_SWEEP_ROWS:
            left -= rows
            yield batch


def _shortest(space: Space, rng: np.random.Generator, first: bool) -> Iterator[Batch]:
    """Most faults show on two or three logits."""
    if not space.op.logits:
        return
    rows, n = fair_shape(space, *SOLO_SHAPES[0])
    if first and not (space.quick and rows > 8):
        yield from batches.ladder(space)
    if rows * n <= SMALL:
        yield from _alone(space, rng, rows, n)
    if rows * n <= SMALL or not space.quick:
        yield from batches.special_rows(space, rng, rows, n)
        yield from _strided(space, rng, rows, n)


def _by_shapes(space: Space, rng: np.random.Generator, first: bool) -> Iterator[Batch]:
    shapes, names = swept_shapes(space), regime_names(space.masks)
    likeliest = [] if space.n.only else _fair_shapes(space, _within_reach(space, QUICK_SHAPES))
    tall = _fair_shapes(space, TALL_SHAPES)
    shapes.sort(key=lambda shape: (shape in tall, shape not in likeliest))
    if not first and not space.n.only:
        lengths = rng.choice(MORE_LENGTHS, 4).tolist()
        shapes += _fair_shapes(space, ((1 + min(32, SMALL // n), n) for n in lengths))
    strided = [] if space.quick else _fair_shapes(space, STRIDED_SHAPES[1:])
    for rows, n in shapes:
        if (rows, n) == tall[0] and not space.quick:
            yield from _further(space, rng, names)
        yield from _regimes(space, rng, rows, n, names)
        if n in (QUICK_SPECIAL_LENGTHS if space.quick else (*SPECIAL_LENGTHS, *space.n.only)):
            yield from batches.special_rows(space, rng, rows, n)
        if (rows, n) in strided:
            yield from _strided(space, rng, rows, n)
    if not space.quick:
        if tall[0] not in shapes:
            yield from _further(space, rng, names)
        if first:
            yield from batches.every_value(space, rng, TALL_SHAPES[-1][0])


def _further(space: Space, rng: np.random.Generator, names: Sequence[str]) -> Iterator[Batch]:
    for rows, n in _fair_shapes(space, SOLO_SHAPES)[1:]:
        if rows * n <= SMALL:
            yield from _alone(space, rng, rows, n)
    for n in MODEL_LENGTHS:
        if space.n.allows(n) and n <= space.longest and not space.n.only:
            yield from _regimes(
                space, rng, *fair_shape(space, SIZE_REGIMES, n), names[:SIZE_REGIMES]
            )


def _alone(space: Space, rng: np.random.Generator, rows: int, n: int) -> Iterator[Batch]:
    """A kernel may choose its path by looking at the whole batch, so give it each regime alone."""
    for name in regime_names(space.masks):
        yield batches.of_regimes(space, rng, n, [(name, rows)])


def _strided(space: Space, rng: np.random.Generator, rows: int, n: int) -> Iterator[Batch]:
    if rows > 1:
        yield from batches.strided(
            space, batches.of_regimes(space, rng, n, [("ordinary", rows)]).case
        )


def _regimes(
    space: Space, rng: np.random.Generator, rows: int, n: int, names: Sequence[str]
) -> Iterator[Batch]:
    """Regimes share a batch, where they may harm each other, unless the op pools its rows."""
    each = rows if space.op.pooled else 1
    if space.op.pooled and not space.n.only:
        turn = SIZE_REGIMES + int(rng.integers(POOLED_TURNS))
        names = [*names[:SIZE_REGIMES], *names[turn::POOLED_TURNS]]
    # float64 is slow to judge, and float16 slow to compute.
    cost = space.op.effort * (2 if space.format.name in ("float64", "float16") else 1)
    fewest = SIZE_REGIMES if n * space.op.effort <= 2**18 or space.n.only else FEWEST_ON_LONGEST
    budget = SMALL if space.quick else SHAPE_BUDGET
    names = names[: max(fewest, budget // (cost * each * n))]
    if space.n.only and rows * n < 1024 and not space.quick:
        names = [*names] * REPEATS_OF_TINY
    for plan in batches.dealt(names, rows, each):
        yield batches.of_regimes(space, rng, n, plan)
