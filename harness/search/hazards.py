"""Go round what crashes or hangs a kernel, so that everything else is still searched."""

from collections import Counter
from dataclasses import replace

import numpy as np

from ..inputs.case import Case
from .batches import Batch
from .space import Space

# A crash costs a restart and a hang a whole time-out, so hangs are given up on sooner.
# A regime is left out once it has been fatal this often:
DEATHS_OF_A_REGIME = {"crash": 3, "timeout": 1}
# and a batch, once this many shapes that are no larger have been fatal:
DEATHS_OF_SHAPES = {"crash": 16, "timeout": 3}


class Hazards:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.regimes: Counter[tuple[str, str]] = Counter()  # by kind and regime
        self.shapes: dict[tuple[int, int], str] = {}  # the kind of each

    def blame_regime(self, kind: str, regime: str) -> None:
        self.regimes[kind, regime] += 1

    def blame_shape(self, kind: str, case: Case) -> None:
        self.shapes[case.rows, case.n] = kind

    def safe_part(self, batch: Batch) -> Batch | None:
        """The batch at the same shape, less the regimes that have been fatal."""
        if self._fatal_shape(batch.case):
            return None
        fatal = {
            name
            for (kind, name), count in self.regimes.items()
            if count >= DEATHS_OF_A_REGIME[kind]
        }
        kept = tuple((name, count) for name, count in batch.regimes if name not in fatal)
        if kept == batch.regimes:
            return batch
        if not kept or self.space.op.pooled:
            return None
        names, counts = zip(*batch.regimes, strict=True)
        rows = np.flatnonzero(np.repeat([name not in fatal for name in names], counts))
        case = batch.case.take("rows", np.resize(rows, batch.case.rows))
        return replace(batch, case=self.space.fit(case), regimes=kept)

    def _fatal_shape(self, case: Case) -> bool:
        smaller = Counter(
            kind for (rows, n), kind in self.shapes.items() if rows <= case.rows and n <= case.n
        )
        outgrown = any(count >= DEATHS_OF_SHAPES[kind] for kind, count in smaller.items())
        return outgrown or (case.rows, case.n) in self.shapes
