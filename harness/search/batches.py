"""A batch of the search, and the ways to build one."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.dtypes import Array, Format, Levels, wide
from ..inputs.case import Case
from ..inputs.draw import Draw
from ..inputs.regimes import REGIMES
from ..inputs.roles import Cotangent
from ..inputs.source import Sizes
from .space import Space

# Past exp's range in each dtype, past each dtype's digits, and past the usual finite floors.
LADDER = (12, 20, 40, 110, 200, 800, 5e4, 1e6, 1e10, 1e17, 1e31, 1e39, 1.7e308)
SMALL = 2**16  # elements in a batch cheap enough to repeat for each regime or layout
MOST_VALUE_BATCHES, MOST_VALUE_ELEMENTS = 64, 2**18  # for trying every 16-bit value


@dataclass(frozen=True)
class Batch:
    case: Case
    regimes: tuple[tuple[str, int], ...]  # names and row counts, from the top
    file_rows: Array | None = None  # the rows' numbers, if they come from a file

    @classmethod
    def of(cls, regime: str, case: Case) -> "Batch":
        return cls(case, ((regime, rows_in(case.sizes)),))

    @property
    def rows(self) -> int:
        """Those that only fill a fixed shape are not counted."""
        return sum(count for _, count in self.regimes)


def rows_in(sizes: Sizes) -> int:
    """The rows of logits, over every batch and head."""
    return sizes.get("batch", 1) * sizes.get("query_heads", 1) * sizes.get("rows", 1)


def complete(space: Space, rng: np.random.Generator, x: Array, sizes: Sizes | None = None) -> Case:
    """Add random labels, masks or cotangents to float64 logits."""
    draw = Draw(rng, space.format, *x.shape)
    return space.fit(space.op.drawn(draw, space.logits(x), sizes))


def dealt(names: Sequence[str], rows: int, each: int = 1) -> Iterator[list[tuple[str, int]]]:
    """Share the rows of as few batches as will do among the regimes, `each` to one at least."""
    total = -(-len(names) * each // rows) * rows
    owners = np.arange(total) * len(names) // total
    for start in range(0, total, rows):
        runs = itertools.groupby(owners[start : start + rows].tolist())
        yield [(names[owner], len(list(run))) for owner, run in runs]


def regime_rows(
    space: Space, rng: np.random.Generator, n: int, plan: Sequence[tuple[str, int]]
) -> Array:
    return np.concatenate(
        [REGIMES[name](Draw(rng, space.format, count, n)) for name, count in plan]
    )


def of_regimes(
    space: Space, rng: np.random.Generator, n: int, plan: Sequence[tuple[str, int]]
) -> Batch:
    case = complete(space, rng, regime_rows(space, rng, n, plan))
    return Batch.of(plan[0][0], case) if space.op.pooled else Batch(case, tuple(plan))


def ladder(space: Space) -> Iterator[Batch]:
    """Two logits, one or both of them at each size and sign."""
    rows, n = space.rows.nearest(1), space.n.nearest(2)
    for size in LADDER[:: 1 + rows * n // SMALL]:
        for c in (size, -size):
            for row in ([c, c], [0, c], [c, 0]):
                yield Batch.of("ladder", space.plain([row, row] if space.op.pooled else [row]))
        if size > min(space.format.largest, space.max_abs or np.inf):
            break


def every_value(space: Space, rng: np.random.Generator, height: int) -> Iterator[Batch]:
    """Each finite 16-bit value beside a 0, or each pair of 8-bit ones; as the limits allow."""
    pairs = _pairs(space.format)
    if pairs is None or space.op.pooled or space.n.most < 2:
        return
    pairs = pairs[np.abs(pairs).max(axis=1) <= (space.max_abs or np.finfo(float).max)]
    n = space.n.nearest(2)
    rows = space.rows.nearest(min(height, max(1, MOST_VALUE_ELEMENTS // n)))
    room = max(1, min(rows * MOST_VALUE_BATCHES, MOST_VALUE_ELEMENTS // n))
    pairs = pairs[:: -(-len(pairs) // room) | 1]
    for start in range(0, len(pairs), rows):
        x = pairs[start : start + rows][np.arange(rows) % len(pairs[start : start + rows])]
        yield Batch.of("every-value", complete(space, rng, x[:, np.arange(n).clip(max=1)]))


def _pairs(format: Format) -> Array | None:
    if isinstance(format, Levels):
        values = np.arange(256.0) + format.lowest
    elif (size := format.dtype.itemsize) <= 2:
        values = wide(np.arange(256**size, dtype=f"u{size}").view(format.dtype))
    else:
        return None
    seconds = values if len(values) == 256 else np.zeros(1)
    return np.column_stack([values.repeat(len(seconds)), np.tile(seconds, len(values))])


def special_rows(space: Space, rng: np.random.Generator, rows: int, n: int) -> Iterator[Batch]:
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
        case = complete(space, rng, x)
        if turn == 1 and len(names := space.op.logit_names) > 1:  # the others get a turn too
            case = case.with_arrays(**{names[0]: case[names[1]], names[1]: case[names[0]]})
        yield Batch.of(name, case)


def strided(space: Space, case: Case) -> Iterator[Batch]:
    """Each layout on every argument, and on each argument alone."""
    if not space.strided:
        return
    names = [name for name in case.roles if case[name].ndim]
    choices = dict.fromkeys([tuple(names), *((name,) for name in names)])
    layouts = ["transposed", "sliced", "padded"]
    if all(case[name].ndim == 4 for name in names):
        layouts.append("interleaved")
    for layout, chosen in itertools.product(layouts, choices):
        yield Batch.of("strided", replace(case, strides=dict.fromkeys(chosen, layout)))
    if space.in_place:  # writing to a repeated argument would be no fair test
        return
    cotangents = [name for name in names if isinstance(case.roles[name], Cotangent)]
    # A mask or a bias is often shared by the whole batch.
    shared = [(name,) for name in names if case.roles[name].axes[-2:] == ("rows", "n")]
    for chosen in choices if space.op.signature.by_rows else shared:
        yield _repeated(space, case, chosen, "broadcast")
    for name in cotangents:
        yield _repeated(space, case, (name,), "expanded")


def _repeated(space: Space, case: Case, names: Sequence[str], layout: str) -> Batch:
    for name in names:
        last = case[name][-1:] if layout == "broadcast" else case[name].flat[0]
        case = case.with_arrays(**{name: np.broadcast_to(last, case[name].shape).copy()})
    return Batch.of("strided", space.fit(replace(case, strides=dict.fromkeys(names, layout))))
