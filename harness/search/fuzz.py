"""Hypothesis goes beyond the sweep: short rows value by value, and whole calls at new shapes."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import hypothesis
import numpy as np

from .. import strategies
from ..core.dtypes import wide
from .batches import Batch, complete
from .space import Space
from .sweep import fair_shape

T = TypeVar("T")
SHORT_ROWS = 40
SHORT_CALLS = 12
NEW_SHAPES = 5  # few, since JAX and torch.compile pay for each
CALLS_AT_NEW_SHAPES = 30
AT_ONCE = 10  # of those are drawn, or one if its rows are very long
BYTES_PER_EXAMPLE = 1024


def fuzz(space: Space, rng: np.random.Generator) -> Iterator[Batch]:
    op, dtype = space.op, space.format.dtype.name
    short_rows = strategies.short_rows(dtype, masks=space.masks)
    if op.logits:
        short = _examples(short_rows, SHORT_ROWS, rng)
        # They go in at shapes that the sweep has used already.
        for rows, n in dict.fromkeys(fair_shape(space, *shape) for shape in ((2, 3), (58, 8))):
            x = np.array([np.resize(wide(row), n) for row in short[: max(1, 2**18 // n)]])
            for start in range(0, len(x), rows):
                block = x[np.arange(start, start + rows) % len(x)]
                yield Batch.of("short-rows", complete(space, rng, block))
    if len(op.roles) > 1:
        rows, n = fair_shape(space, 2, 3)
        tiny = short_rows.map(lambda row: space.logits(np.resize(wide(row), (rows, n))))
        for case in _examples(strategies.cases(op, space.format, tiny), SHORT_CALLS, rng):
            yield Batch.of("short-rows", space.fit(case))
    drawn = _examples(strategies.shapes(min(space.n.most, space.longest)), NEW_SHAPES, rng)
    shapes = [fair_shape(space, *shape) for shape in drawn]
    recipes = strategies.recipes(dtype, masks=space.masks, shapes=shapes)
    logits = recipes.map(lambda recipe: space.logits(wide(recipe.expand())))
    calls = strategies.cases(op, space.format, logits)
    for _ in range(CALLS_AT_NEW_SHAPES // AT_ONCE):
        for case in _examples(calls, AT_ONCE if max(n for _, n in shapes) <= 2**17 else 1, rng):
            yield Batch.of("hypothesis", space.fit(case))


def _examples(
    strategy: hypothesis.strategies.SearchStrategy[T], count: int, rng: np.random.Generator
) -> list[T]:
    """Drive the strategy from our own bytes.

    Hypothesis's own generator mixes in constants from whatever modules are loaded and caches
    them in the working folder, so one seed would not give one result.
    """
    if not hypothesis.currently_in_test_context():
        return _draw(strategy, count, rng)
    # The caller is inside a `@given` of its own, and Hypothesis keeps its state by thread. Each new
    # thread costs a garbage collection, which is slow once a framework is loaded.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_draw, strategy, count, rng).result()


def _draw(
    strategy: hypothesis.strategies.SearchStrategy[T], count: int, rng: np.random.Generator
) -> list[T]:
    drawn: list[T] = []

    @hypothesis.settings(database=None, deadline=None, verbosity=hypothesis.Verbosity.quiet)
    @hypothesis.given(strategy)
    def collect(example: T) -> None:
        drawn.append(example)

    run = collect.hypothesis.fuzz_one_input  # type: ignore[attr-defined]
    with np.errstate(all="ignore"):
        while len(drawn) < count:
            run(rng.bytes(BYTES_PER_EXAMPLE))
    return drawn
