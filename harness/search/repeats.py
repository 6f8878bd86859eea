"""Repeat the largest dense calls, as a race spoils only some of them."""

from collections.abc import Sequence

import numpy as np

from ..core.dtypes import Array
from ..implementations.kernel import LocalKernel, Outcome
from ..inputs.case import Case
from .batches import rows_in
from .hunt import Hunt
from .ordinary import ordinary_case
from .space import QUICK_ROWS
from .sweep import fair_shape

CALLS = 100  # so many meet a race that spoils one in thirty, in 29 seeds of 30
# None of these shapes fills its last block. A slow kernel gets a smaller one, which has fewer
# blocks to race: the first whose calls fit in this share of the search's time, or these seconds.
SHAPES = ((129, 1025), (65, 257), (17, 129))
SHAPES_OF_ATTENTION = ((1, 2, 257, 257), (1, 2, 65, 65), (1, 1, 17, 17))
SHARE, SECONDS = 0.1, 0.2
MOST_VALUES = 2**25  # in the repeated arguments of examples
ROWS_FOR_PROBES = 20  # that are left over under --quick
MOST_JUDGED = 24  # results that differ, those furthest from the first


def repeat(hunt: Hunt, rng: np.random.Generator) -> None:
    """Each result that differs is judged, since atomics may reorder a sum soundly."""
    tester, space = hunt.tester, hunt.tester.space
    # A quick search has no rows to spare for a shape of its own.
    if hunt.halted or hunt.failures or hunt.obstacle or (space.quick and not space.op.lengths):
        return
    case = _largest_affordable(hunt, rng)
    count = min(CALLS, MOST_VALUES // max(case.size, space.op.inputs.cost))
    if space.quick:
        left = QUICK_ROWS - ROWS_FOR_PROBES - tester.runner.rows
        count = min(count, left // rows_in(case.sizes))
    if count < 2:
        return
    tester.runner.rows += count * rows_in(case.sizes)
    found = tester.kernel.run(_distinct, case.arguments, case.layouts, count, calls=count)
    for outcome in [found] if isinstance(found, Outcome) else found:
        hunt.probed(tester.judged(case, outcome))


def _largest_affordable(hunt: Hunt, rng: np.random.Generator) -> Case:
    space = hunt.tester.space
    if space.op.lengths:
        return ordinary_case(space, (), rng)
    for shape in SHAPES_OF_ATTENTION if "q" in space.op.roles else SHAPES:
        case = ordinary_case(space, fair_shape(space, *shape) if len(shape) == 2 else shape, rng)
        if CALLS * hunt.seconds_at_its_best(case) <= max(SHARE * hunt.seconds, SECONDS):
            break
    return case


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
