"""Shrink a failing case to few rows, few columns and round numbers, with the error still plain."""

import math
from collections.abc import Callable
from dataclasses import replace

from ..ops.case import Case
from ..search.failures import PLAIN
from ..search.onsets import first_failing
from ..search.trial import Trial, gross
from .best import Best
from .cutting import cut
from .rounding import simplify
from .workbench import Workbench

# A candidate must stay plainly wrong. The bar is low while cutting, so that a size fault ends at
# its true start, and this many budgets while rounding; but at most half of what the case used.
PLAIN_WHILE_ROUNDING = 100.0


def shrink(bench: Workbench, trial: Trial, kind: str, fit: Callable[[Case], Case]) -> Trial:
    """A candidate counts if, once fitted, it fails in the same way."""
    best = Best(bench, trial, kind, fit)
    cutting = best.goal = _goal(best.used, PLAIN)
    _drop_strides(best)
    for number in range(3):
        start, best.goal = best.trial, cutting
        cut(best)
        if number and best.trial is start:
            break
        stark = gross(bench.space.format)  # an error that anyone can see stays so
        best.goal = _goal(best.used, max(PLAIN_WHILE_ROUNDING, stark * (best.used > 2 * stark)))
        simplify(best)
    return best.trial


def _goal(used: float, plain: float) -> float:
    return min(plain, max(used / 2, PLAIN if used > PLAIN else math.sqrt(used)))


def _drop_strides(best: Best) -> None:
    best.offer(replace(best.case, strides={}))
    for name in best.case.strides:
        others = {key: layout for key, layout in best.case.strides.items() if key != name}
        best.offer(replace(best.case, strides=others))


def length_at_onset(bench: Workbench, case: Case) -> int | None:
    """The least length at which the case fails at all."""
    space = bench.space
    if case.n <= 2 or space.n.only or "n" in space.op.fixed_axes:
        return None

    def fails(n: int) -> bool:
        if n == case.n:
            return True
        shorter = bench.attempt(space.fit(case.resize("n", n)))
        return shorter.known or bool(shorter.faults.keys() - {"mutated-input"})

    if not fails(case.n - 1):
        return None if bench.exhausted else case.n
    powers = (2**power for power in range((case.n - 1).bit_length()))
    return first_failing(fails, [*powers, case.n])
