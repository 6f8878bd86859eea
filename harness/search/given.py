"""Batches from the user's own logits."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ..core.dtypes import wide
from ..inputs.files import Tensor
from ..ops.draw import Draw
from .space import Space
from .sweep import Batch


def given_batches(
    space: Space, rng: np.random.Generator, tensors: Sequence[Tensor], skipped: Counter[str]
) -> Iterator[Batch]:
    """The rows as they are, but for rounding. `skipped` counts those left out, by reason."""
    for tensor in tensors:
        for start, chunk in tensor.chunks():
            exact = wide(chunk)
            rounded = space.format.round(exact)
            x = wide(rounded)
            overflows = (np.isinf(x) & np.isfinite(exact)).any(axis=1)
            fair = space.inside(x) & ~overflows
            skipped[f"overflow {space.format.name}"] += int(overflows.sum())
            skipped["lie outside the limits"] += int((~fair & ~overflows).sum())
            # Special rows go apart, as a kernel may refuse them.
            ordinary = np.isfinite(x.max(axis=1))
            for chosen in (np.flatnonzero(fair & ordinary), np.flatnonzero(fair & ~ordinary)):
                step = space.rows.nearest(space.op.given_rows or max(1, len(chosen)))
                for first in range(0, len(chosen), step):
                    rows = chosen[first : first + step]
                    filled = np.resize(rows, space.rows.nearest(len(rows)))
                    draw = Draw(rng, space.format, len(filled), x.shape[1])
                    with np.errstate(all="ignore"):
                        case = space.within_domain(space.op.drawn(draw, rounded[filled]))
                    if not np.array_equal(wide(case.x), x[filled], equal_nan=True):
                        skipped["lie outside the op's domain"] += len(rows)
                        continue
                    yield Batch(case, ((tensor.name, len(rows)),), start + rows)
