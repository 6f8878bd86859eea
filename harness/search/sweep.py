"""The sweep: every regime at every edge length, so that a known kind of fault needs no luck."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.dtypes import Array
from ..core.layouts import CONTIGUOUS
from ..core.settings import LONGEST_ROW
from ..inputs.regimes import REGIMES, regime_names
from ..ops.case import Case
from ..ops.draw import Draw
from .space import Space

Shape = tuple[int, int]

# Few, since JAX and torch.compile pay for each. Rows and lengths both straddle powers of two.
SOLO_SHAPES = ((1, 2), (2, 3), (33, 129))
SHAPES = (
    *((257, 1), (65537, 2), (4097, 3), (1024, 4), (1025, 5), (511, 7), (512, 8), (513, 9)),
    *((256, 16), (257, 17), (127, 31), (128, 32), (129, 33), (63, 63), (64, 64), (65, 65)),
    *((60, 100), (31, 127), (32, 128), (33, 129), (32, 256), (33, 257), (30, 513), (30, 1000)),
    *((31, 1023), (32, 1024), (33, 1025), (15, 2049), (16, 4096), (15, 4097), (8, 8193)),
    *((5, 16385), (4, 32000), (3, 32769), (3, 50257), (2, 65537), (2, 131073), (1, 262145)),
)
# Later rounds of a hunt take some of these too.
MORE_LENGTHS = tuple(
    base * 2**power + step for base in (2, 3, 5) for power in range(1, 17) for step in (-1, 0, 1)
)
HEIGHTS = (1, 2, 33, 257, 1025, 4097, 65537)  # for a fixed length
SHAPE_BUDGET = 2**20  # elements; a shape that would need more gets fewer regimes
# But these many at least: all the regimes that show faults of size, or, past 2**18, the first few.
FEWEST_REGIMES, FEWEST_ON_LONGEST = 7, 3
SMALL = 2**16  # elements in a batch cheap enough to repeat for each regime or layout
# Past exp's range in each dtype, past each dtype's digits, and past the usual finite floors.
LADDER = (12, 20, 40, 110, 200, 800, 5e4, 1e6, 1e10, 1e17, 1e31, 1e39, 1.7e308)


@dataclass(frozen=True)
class Batch:
    case: Case
    regimes: tuple[tuple[str, int], ...]  # names and row counts, from the top
    file_rows: Array | None = None  # the rows' numbers, if they come from a file

    @classmethod
    def of(cls, regime: str, case: Case) -> "Batch":
        return cls(case, ((regime, case.rows),))


def fair_shape(space: Space, rows: int, n: int) -> Shape:
    n = space.n.nearest(min(n, space.op.longest))
    if space.n.only:  # the rows were chosen for another length, perhaps a far shorter one
        rows = min(rows, max(1, 4 * SMALL // n))
    return space.rows.nearest(space.op.height(rows, n)), n


def swept_shapes(space: Space) -> list[Shape]:
    if space.n.only:
        wanted = [
            (rows, n)
            for n in space.n.only
            for rows in HEIGHTS
            if rows == 1 or rows * n <= 4 * SMALL
        ]
    else:
        longest = min(space.n.most, space.op.longest)
        wanted = [(rows, n) for rows, n in SHAPES if n <= longest]
        if wanted[-1][1] < longest < LONGEST_ROW:
            wanted.append((max(2, min(33, SMALL // longest)), longest))
    return list(dict.fromkeys(fair_shape(space, *shape) for shape in wanted))


def sweep(space: Space, rng: np.random.Generator, first: bool) -> Iterator[Batch]:
    """Short rows first. Rounds after the first add lengths of their own."""
    shapes = swept_shapes(space)
    if first:
        yield from _ladder(space)
    elif not space.n.only:
        shapes += [
            fair_shape(space, 1 + min(32, SMALL // n), n)
            for n in rng.choice(MORE_LENGTHS, 4).tolist()
        ]
    names = regime_names(space.masks)
    # A kernel may choose its path by looking at the whole batch, so give it each regime alone.
    for rows, n in dict.fromkeys(fair_shape(space, *shape) for shape in SOLO_SHAPES):
        if rows * n <= SMALL:
            yield from (_batch(space, rng, n, [(name, rows)]) for name in names)
    for rows, n in shapes:
        yield from _regimes(space, rng, rows, n, names)
        if n in (1, 3, 8, 33, 129, 1025, 4097, 32769) or space.n.only:
            yield from _special_rows(space, rng, rows, n)
        if space.strided and (n in (3, 33, 1025) or space.n.only) and rows > 1:
            yield from _layouts(space, rng, min(rows, 33) if not space.rows.only else rows, n)


def complete(space: Space, rng: np.random.Generator, x: Array) -> Case:
    """Add random labels or cotangents to float64 logits."""
    with np.errstate(all="ignore"):
        draw = Draw(rng, space.format, *x.shape)
        return space.within_domain(space.op.drawn(draw, space.logits(x)))


def _batch(
    space: Space, rng: np.random.Generator, n: int, plan: Sequence[tuple[str, int]]
) -> Batch:
    blocks = [REGIMES[name](Draw(rng, space.format, count, n)) for name, count in plan]
    return Batch(complete(space, rng, np.concatenate(blocks)), tuple(plan))


def _ladder(space: Space) -> Iterator[Batch]:
    rows, n = space.rows.nearest(1), space.n.nearest(2)
    for size in LADDER[:: 1 + rows * n // SMALL]:
        for c in (size, -size):
            for row in ([c, c], [0, c], [c, 0]):
                yield Batch.of("ladder", space.plain([row] * (1 + space.op.pooled)))
        if size > min(space.format.largest, space.max_abs or np.inf):
            break


def _regimes(
    space: Space, rng: np.random.Generator, rows: int, n: int, names: Sequence[str]
) -> Iterator[Batch]:
    """Regimes share a batch, where they may harm each other, unless the op pools its rows."""
    each = rows if space.op.pooled else 1
    if space.op.pooled and not space.n.only:  # a call for each, so the shapes take turns
        names = [*names[:FEWEST_REGIMES], *names[FEWEST_REGIMES + int(rng.integers(6)) :: 6]]
    # float64 is slow to judge and float16 slow to compute, and each side is more to do.
    cost = (2 if space.format.name in ("float64", "float16") else 1) * 2 ** len(space.op.sides)
    fewest = FEWEST_REGIMES if n <= 2**18 or space.n.only else FEWEST_ON_LONGEST
    names = names[: max(fewest, SHAPE_BUDGET // (cost * each * n))]
    if space.n.only and rows * n < 1024:  # few shapes, so repeat the small ones
        names = [*names] * 16
    total = -(-len(names) * each // rows) * rows
    dealt = np.arange(total) * len(names) // total
    for start in range(0, total, rows):
        runs = itertools.groupby(dealt[start : start + rows].tolist())
        yield _batch(space, rng, n, [(names[name], len(list(run))) for name, run in runs])


def _special_rows(space: Space, rng: np.random.Generator, rows: int, n: int) -> Iterator[Batch]:
    """Every other row is special. Each kind has its own batch, as a kernel may refuse one."""
    draw = Draw(rng, space.format, rows, n)
    special = np.arange(0, rows, 2)[: 1 if space.op.pooled else None]
    columns = np.r_[n - 1, 0, rng.permutation(n)[:rows]]  # the last, the first, then any
    turns = range(1 if len(special) > 2 else 3)
    for (name, value), turn in itertools.product(space.specials.items(), turns):
        x = draw.noise() * 2 - draw.among((0, 0, 1000))
        x[special, np.resize(np.roll(columns, -turn), len(special))] = value
        if value == -np.inf:
            x[special] = value
        yield Batch.of(name, complete(space, rng, x))


def _layouts(space: Space, rng: np.random.Generator, rows: int, n: int) -> Iterator[Batch]:
    """Each layout on every argument, and on each argument alone."""
    case = _batch(space, rng, n, [("ordinary", rows)]).case
    arguments = space.op.arguments(*case.parts)
    layouts = ["transposed", "sliced", "padded"] + ["interleaved"] * (arguments[0].ndim == 4)
    if space.op.signature.by_rows and not space.in_place:
        layouts.append("broadcast")
    positions = range(len(arguments))
    for layout in layouts:
        for chosen in dict.fromkeys([tuple(positions), *((at,) for at in positions)]):
            laid = replace(
                case, layouts=tuple(layout if at in chosen else CONTIGUOUS for at in positions)
            )
            for at in chosen if layout == "broadcast" else ():
                laid = laid.with_part(at, laid.parts[at][np.full(rows, -1)])
            yield Batch.of("strided", space.within_domain(laid))
