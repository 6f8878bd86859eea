"""Look for state carried between calls, before the search has had a chance to spoil it."""

from dataclasses import replace

import numpy as np

from ..search.sweep import fair_shape
from ..search.trial import Bench, Trial


def find_stale_state(bench: Bench) -> Trial | None:
    """A row that passes, and then fails after another call."""
    plain = bench.space.plain
    first, second = plain([0, 1]), plain([2, 0])
    # Each at a shape of its own, so that neither can have met the other's buffers.
    if not all(bench.attempt(case, fresh=False).sound for case in (plain([[2, 0]] * 2), first)):
        return None
    for before, case in (
        (first, second),
        (plain([1000, 0]), first),
        (plain([-1000, -1000]), first),
        (plain([2, 2, 2]), first),
        (plain(np.full(fair_shape(bench.space, 33, 129), 5.0)), first),
    ):
        trial = bench.attempt(replace(case, before=before), fresh=False)
        if not trial.sound:
            return trial if trial.wrong else None
    return None
