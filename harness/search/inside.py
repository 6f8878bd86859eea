"""Tell whether a half-precision kernel works in float32, by judging its first answers again."""

from dataclasses import replace

import numpy as np

from ..core.dtypes import Array
from ..judging.judge import Judge
from .batches import rows_in
from .trial import Failure, Trial

# The first sweep starts with short rows, where a narrow step shows best. This much is enough.
MOST_ELEMENTS, LARGEST_BATCH = 2**16, 2**14
LEAST_IF_POOLED = 2**10  # that a call of attention and its like counts as, however small
# A second rounding can land on either side of the budget, as the processor has it.
CLEARLY_NARROW = 2.0


class Inside:
    def __init__(self, judge: Judge) -> None:
        self.judge = replace(judge, inside="float32")
        self.asked = judge.format.dtype.itemsize == 2 and judge.inside is None
        self.elements, self.used = 0, 0.0
        self.failure: Failure | None = None  # one that only a narrow step can explain

    def watch(self, trial: Trial, used: Array) -> None:
        """`used` is each row's share of the ordinary budget. Rows past it tell nothing."""
        case = trial.case
        size = case.size if self.judge.op.lengths else rows_in(case.sizes) * case.n
        full = self.elements > MOST_ELEMENTS or (self.elements and size > LARGEST_BATCH)
        if not self.asked or self.failure or full or used.min() > 1:
            return
        self.elements += max(size, LEAST_IF_POOLED) if self.judge.op.pooled else size
        strict = self.judge.measure(case, trial.outcome.values, "screen").used.max(axis=1)
        strict = np.where(used <= 1, strict[: len(used)], 0)
        self.used = max(self.used, float(strict.max()))
        if self.used > CLEARLY_NARROW:
            clear = np.where(strict > CLEARLY_NARROW, strict, 0)
            failures = (each for each, _ in replace(trial, shares={"inaccurate": clear}).failures())
            self.failure = replace(min(failures, key=lambda each: each.rank), inside="float32")

    def seen(self, passed: bool) -> str | None:
        """The narrowest dtype that the steps were seen to use, if that is known."""
        format = self.judge.format
        if not self.asked:
            return format.accumulator.name if passed else None
        if not self.elements:
            return None
        return format.name if self.used > 1 else "float32"
