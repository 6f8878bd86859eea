"""Look for state carried between calls, before the search has had a chance to spoil it."""

from dataclasses import replace

import numpy as np

from .bench import Bench
from .sweep import fair_shape


def probe_state(bench: Bench) -> None:
    """Try a row that passes again, after other calls. The bench reports what fails."""
    if not bench.space.op.logits:
        return
    plain = bench.space.plain
    first, second = plain([0, 1]), plain([2, 0])
    # Each at a shape of its own, so that neither can have met the other's buffers.
    if not all(bench.attempt(case, fresh=False).sound for case in (plain([[2, 0]] * 2), first)):
        return
    for before, case in (
        (first, second),
        (plain([1000, 0]), first),
        (plain([-1000, -1000]), first),
        (plain([[2, 2, 2]] * 2), first),
        (plain(np.full(fair_shape(bench.space, 33, 129), 5.0)), first),
    ):
        if not bench.attempt(replace(case, before=before), fresh=False).sound:
            return
