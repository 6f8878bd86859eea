"""Look for state carried between calls, before the search has had a chance to spoil it."""

from dataclasses import replace

import numpy as np

from .sweep import fair_shape
from .tester import Tester


def probe_state(tester: Tester) -> None:
    """Try a row that passes again, after other calls. The tester reports what fails."""
    if not tester.space.op.logits:
        return
    plain = tester.space.plain
    first, second = plain([0, 1]), plain([2, 0])
    # Each at a shape of its own, so that neither can have met the other's buffers.
    if not all(tester.attempt(case, fresh=False).sound for case in (plain([[2, 0]] * 2), first)):
        return
    for before, case in (
        (first, second),
        (plain([1000, 0]), first),
        (plain([-1000, -1000]), first),
        (plain([[2, 2, 2]] * 2), first),
        (plain(np.full(fair_shape(tester.space, 33, 129), 5.0)), first),
    ):
        if not tester.attempt(replace(case, before=before), fresh=False).sound:
            return
