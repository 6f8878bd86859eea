"""How large a call's arguments are, for each row that the judge measures."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..core.dtypes import Array
from ..core.records import REALISTIC, REALISTIC_COTANGENT
from ..inputs.case import Case
from ..inputs.roles import Cotangent, DenseValues, Weights
from ..judging.expectation import SHORT_ROW
from ..ops.op import Op


@dataclass(frozen=True)
class Magnitudes:
    logit: Array  # the size of the finite logit that lies furthest from 0
    realistic: Array  # whether a model could give these logits, and these other arguments
    # The size of the largest cotangent, or 1. None if the results grow with the logits alone.
    scale: Array | None

    @classmethod
    def of(cls, op: Op, case: Case) -> Self:
        def largest(arrays: Iterable[Array]) -> Array:
            tables = (array.reshape(1 if op.pooled else len(array), -1) for array in arrays)
            return functools.reduce(np.maximum, map(largest_finite, tables))

        def having(kind: type) -> list[Array]:
            return [case[name] for name, role in case.roles.items() if isinstance(role, kind)]

        given = [case[name] for name, role in case.roles.items() if role.limited]
        logit = largest(
            given
            if op.logit_names
            else [op.visible(case) if not op.logits else op.logits.table(case), *given]
        )
        realistic, scale = logit <= REALISTIC, None
        if weights := having(Weights):
            realistic &= largest(weights) <= REALISTIC
        if values := having(DenseValues):
            realistic &= largest(values) <= REALISTIC
            scale = np.ones(len(logit))
        if cotangents := having(Cotangent):
            scale = np.maximum(largest(cotangents), 1, dtype=np.float64)
            realistic &= scale <= REALISTIC_COTANGENT
        return cls(logit, realistic, scale)

    def __getitem__(self, rows: slice) -> "Magnitudes":
        scale = None if self.scale is None else self.scale[rows]
        return Magnitudes(self.logit[rows], self.realistic[rows], scale)


def largest_finite(table: Array) -> Array:
    """The largest size in each row, or 0."""
    if table.itemsize < 4:  # NumPy is slow to compare half-precision values
        table = table.astype(np.float32)
    sizes = np.abs(table, order="F" if table.shape[1] <= SHORT_ROW else "C")
    largest: Array = sizes.max(axis=1)
    if not largest.max() < np.inf:
        unbounded = ~np.isfinite(largest)
        rest = sizes[unbounded]
        largest[unbounded] = np.where(rest < np.inf, rest, 0).max(axis=1)
    return largest
