"""Shrink the shapes of example arguments, as far as the reference and the kernel go along."""

from collections.abc import Callable

import numpy as np

from ..core.dtypes import Array
from ..core.errors import UsageError
from ..inputs.case import Case
from ..search.magnitudes import largest_finite
from ..search.ordinary import redrawn
from .limited_tester import LimitedTester

# A kernel that is this many times further off on ordinary values does not take the new shapes.
WORSE = 100


def acceptance(tester: LimitedTester, start: Case) -> Callable[[Case], bool]:
    """Whether a case has shapes that both accept, though only the examples' were promised."""
    verdicts = {tuple(start.sizes.values()): True}

    def error(case: Case) -> float:
        ordinary = redrawn(tester.space, case, "ordinary", np.random.default_rng(0))
        trial = tester.attempt(tester.space.fit(ordinary))
        if trial.measure is None:
            return np.nan
        # Not as a share of the budget, which shrinks with the rows while a fault stays as large.
        worst = trial.measure.error.max(where=trial.measure.used > 1, initial=0)
        return float(worst / (largest_finite(trial.measure.true).max() or 1))

    def accepts(case: Case) -> bool:
        shapes = tuple(case.sizes.values())
        if shapes not in verdicts:
            try:
                verdicts[shapes] = not tester.judge.is_undefined(case) and error(case) <= limit
            except UsageError:
                verdicts[shapes] = False
        return verdicts[shapes]

    limit = WORSE * error(start)
    return accepts


def indices(case: Case, axis: str) -> list[str]:
    """The integer arguments that may hold positions along this axis, as labels do."""
    integers = (name for name in case.roles if case[name].dtype.kind in "iu")
    return [
        name
        for name in integers
        if case[name].max() <= case.sizes[axis] and axis not in case.roles[name].axes
    ]


def cut(case: Case, axis: str, kept: Array) -> Case:
    """With each index moved to where its entry now is, or to the next that is kept."""
    taken = case.take(axis, kept)
    for name in (name for name in indices(case, axis) if case[name].max() >= len(kept)):
        last = len(kept) - (case[name].max() < case.sizes[axis])  # an offset may be the length
        moved = np.searchsorted(kept, case[name]).clip(max=last).astype(case[name].dtype)
        taken = taken.with_arrays(**{name: np.where(case[name] < 0, case[name], moved)})
    return taken
