"""Hypothesis explores beyond the sweep: short rows value by value, and recipes of long ones."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import hypothesis
import numpy as np

from .. import strategies
from ..core.dtypes import wide
from .space import Space
from .sweep import Batch, complete, fair_shape, swept_shapes

T = TypeVar("T")
SHORT_ROWS = 40
RECIPES = 20
BYTES_PER_EXAMPLE = 1024


def fuzz(space: Space, rng: np.random.Generator) -> Iterator[Batch]:
    dtype, shapes = space.format.name, swept_shapes(space)
    short = _examples(strategies.short_rows(dtype, masks=space.masks), SHORT_ROWS, rng)
    # They go in at shapes that the sweep has used already.
    for rows, n in dict.fromkeys(fair_shape(space, *shape) for shape in ((2, 3), (512, 8))):
        x = np.array([np.resize(wide(row), n) for row in short[: max(1, 2**18 // n)]])
        for start in range(0, len(x), rows):
            block = x[np.arange(start, start + rows) % len(x)]
            yield Batch.of("short-rows", complete(space, rng, block))
    modest = [(rows, n) for rows, n in shapes if rows * n <= 2**17] or shapes[:1]
    for recipe in _examples(
        strategies.recipes(dtype, masks=space.masks, shapes=modest), RECIPES, rng
    ):
        yield Batch.of(recipe.regime, complete(space, rng, wide(recipe.expand())))


def _examples(
    strategy: hypothesis.strategies.SearchStrategy[T], count: int, rng: np.random.Generator
) -> list[T]:
    """Drive the strategy from our own bytes.

    Hypothesis's own generator mixes in constants from whatever modules are loaded and caches
    them in the working folder, so one seed would not give one result.
    """
    # Hypothesis keeps its state by thread, and the caller may be inside a `@given` of its own.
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
