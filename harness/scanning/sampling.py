"""Choose some rows of a site, so that a long sequence costs little."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ..core import cutting, program
from ..core.arrays import as_array
from ..core.dtypes import Array
from ..core.program import Step
from ..core.signatures import Shape

SAMPLED_VALUES = 2**15  # of a site's scores; but there are at least these many rows, in each head
FEWEST_ROWS, FEWEST_IN_A_HEAD, MOST_HEADS = 8, 4, 64


@dataclass(frozen=True)
class SampledRows:
    """Some rows of each of some matrices, in an array that is seen as a stack of those."""

    stack: tuple[int, int]  # its matrices, and the rows of each
    selection: cutting.Selection

    @classmethod
    def among(cls, shape: Shape, wanted: int | None = None) -> "SampledRows":
        """The `wanted` row, by its flat number, is one of them."""
        *leading, height, width = (1, 1, *shape)
        count, rng = math.prod(leading), np.random.default_rng(0)
        heads = rng.permutation(count)[: max(MOST_HEADS, SAMPLED_VALUES // (height * width))]
        fewest = max(FEWEST_IN_A_HEAD, FEWEST_ROWS // len(heads))
        each = min(height, max(fewest, SAMPLED_VALUES // (len(heads) * width)))
        # One from each stretch of the sequence, and then the last, where positions are largest.
        rows = ((np.arange(each) + rng.random(each) * (each < height)) * height / each).astype(int)
        rows[-1] = height - 1
        if wanted is not None:
            heads, rows = np.append(heads, wanted // height), np.append(rows, wanted % height)
        marks = [np.isin(np.arange(count), heads), np.isin(np.arange(height), rows)]
        return cls((count, height), (*cutting.marked(marks), None))

    def stacked(self, step: Step) -> Step:
        return program.reshaped(step, (*self.stack, step.size // math.prod(self.stack)))

    def of(self, x: torch.Tensor) -> Array:
        """A copy, as a table: the model may yet write to x. Only these rows leave the device."""
        rows = cutting.selected(x.reshape(*self.stack, -1), self.selection)
        return as_array(rows.flatten(0, 1)).copy()


def row_count(shape: Shape) -> int:
    return math.prod(shape[:-1])
