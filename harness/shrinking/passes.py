"""Shrink a failing case to few rows, few columns and round numbers, with the error still plain."""

import math
from collections.abc import Callable
from dataclasses import replace

from ..inputs.case import Case
from ..search.trial import PLAIN, Trial
from .cutting import cut
from .limited_tester import LimitedTester
from .shrinker import Shrinker
from .values import simplify

# A candidate must stay plainly wrong. The bar is low while cutting, so that a size fault ends at
# its true start, and this many budgets while rounding; but at most half of what the case used.
PLAIN_WHILE_ROUNDING = 100.0


def shrink(tester: LimitedTester, trial: Trial, kind: str, fit: Callable[[Case], Case]) -> Trial:
    """A candidate counts if, once fitted, it fails in the same way."""
    shrinker = Shrinker(tester, trial, kind, fit)
    cutting = shrinker.goal = _goal(shrinker.used, PLAIN)
    _drop_strides(shrinker)
    for number in range(3):
        start, shrinker.goal = shrinker.trial, cutting
        cut(shrinker)
        if number and shrinker.trial is start:
            break
        stark = tester.space.format.gross  # an error that anyone can see stays so
        plain = max(PLAIN_WHILE_ROUNDING, stark if shrinker.used > 2 * stark else 0)
        shrinker.goal = _goal(shrinker.used, plain)
        simplify(shrinker)
    return shrinker.trial


def _goal(used: float, plain: float) -> float:
    return min(plain, max(used / 2, PLAIN if used > PLAIN else math.sqrt(used)))


def _drop_strides(shrinker: Shrinker) -> None:
    shrinker.offer(replace(shrinker.case, strides={}))
    for name in shrinker.case.strides:
        others = {key: layout for key, layout in shrinker.case.strides.items() if key != name}
        shrinker.offer(replace(shrinker.case, strides=others))
