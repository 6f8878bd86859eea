"""Repeat the largest dense calls, as a race spoils only some of them."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..core.dtypes import Array
from ..implementations.kernel import LocalKernel, Outcome
from ..inputs.case import Case
from .batches import rows_in
from .hunt import Hunt
from .ordinary import ordinary_case
from .space import QUICK_ROWS, Space
from .sweep import fair_shape

# So many calls meet a race that spoils one in thirty, in 29 seeds of 30. The larger shape has
# more blocks to race, and gets fewer. Neither fills its last block.
REPEATS = {(129, 1025): 100, (33, 32001): 4}
OF_ATTENTION = {(1, 2, 257, 257): 100}
MOST_VALUES = 2**25  # in the repeated arguments of examples
ROWS_FOR_PROBES = 20  # that are left over under --quick
MOST_JUDGED = 24  # results that differ, those furthest from the first


def cases_to_repeat(space: Space, rng: np.random.Generator) -> Iterator[tuple[Case, int]]:
    """Each with its number of calls. A quick search has no rows to spare for shapes of its own."""
    if space.quick and not space.op.lengths:
        return
    shapes = {(): 100} if space.op.lengths else OF_ATTENTION if "q" in space.op.roles else REPEATS
    for shape, count in shapes.items():
        case = ordinary_case(space, fair_shape(space, *shape) if len(shape) == 2 else shape, rng)
        yield case, min(count, MOST_VALUES // max(case.size, space.op.inputs.cost))


def repeat(hunt: Hunt, rng: np.random.Generator) -> None:
    """Each result that differs is judged, since atomics may reorder a sum soundly."""
    tester = hunt.tester
    for case, count in cases_to_repeat(tester.space, rng):
        if hunt.halted or hunt.failures or hunt.obstacle:
            return
        if tester.space.quick:
            left = QUICK_ROWS - ROWS_FOR_PROBES - tester.runner.rows
            count = min(count, left // rows_in(case.sizes))
        if count < 2:
            continue
        tester.runner.rows += count * rows_in(case.sizes)
        found = tester.kernel.run(_distinct, case.arguments, case.layouts, count, calls=count)
        for outcome in [found] if isinstance(found, Outcome) else found:
            hunt.probed(tester.judged(case, outcome))


def _distinct(
    kernel: LocalKernel, arguments: Sequence[Array], layouts: Sequence[str], count: int
) -> list[Outcome]:
    first, others = kernel(arguments, layouts), []
    for _ in range(0 if first.failure else count - 1):
        outcome = kernel(arguments, layouts)
        if outcome.failure or not all(map(np.array_equal, first.values, outcome.values)):
            others.append(outcome)

    def distance(outcome: Outcome) -> float:
        pairs = zip(first.values, outcome.values, strict=False)
        misses = (np.abs(a.astype(float) - b.astype(float)).max() for a, b in pairs)
        return float(np.nan_to_num(max(misses, default=np.inf), nan=np.inf))

    return [first, *sorted(others, key=distance)[-MOST_JUDGED:]]
