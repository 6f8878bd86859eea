"""Repeat the largest dense calls, as a race spoils only some of them."""

from collections.abc import Sequence

import numpy as np

from ..core.dtypes import Array
from ..implementations.kernel import LocalKernel, Outcome
from .batches import rows_in
from .hunt import Hunt
from .ordinary import ordinary_case
from .space import QUICK_ROWS
from .sweep import fair_shape

# So many calls meet a race that spoils one in thirty, in 29 seeds of 30. The larger shape has
# more blocks to race, and gets fewer. Neither fills its last block.
REPEATS = {(129, 1025): 100, (33, 32001): 4}
OF_ATTENTION = {(1, 2, 257, 257): 100}
MOST_VALUES = 2**25  # in the repeated arguments of examples
MOST_JUDGED = 24  # results that differ, those furthest from the first


def repeat(hunt: Hunt, rng: np.random.Generator) -> None:
    """Each result that differs is judged, since atomics may reorder a sum soundly."""
    tester, op = hunt.tester, hunt.tester.space.op
    shapes = {(): 100} if op.lengths else OF_ATTENTION if "q" in op.roles else REPEATS
    for shape, count in shapes.items():
        if hunt.halted or hunt.failures or hunt.obstacle:
            return
        fair = fair_shape(tester.space, *shape) if len(shape) == 2 else shape
        case = ordinary_case(tester.space, fair, rng)
        count = min(count, MOST_VALUES // max(case.size, op.inputs.cost))
        if tester.space.quick:
            count = min(count, (QUICK_ROWS - tester.runner.rows) // rows_in(case.sizes))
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
