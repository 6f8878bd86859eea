"""Keep a search to its time, and say early if it will be long."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..reports.text import printable, wrapped
from ..search.hunt import Hunt
from ..search.sweep import sweep

LONG_SECONDS = 60.0
# Kernels' time after which it is estimated, once a batch tall enough to hide the cost of a call
# has been seen; and after which it is anyway.
SOONEST_SECONDS, LATEST_SECONDS, TELLING_ROWS = 1.0, 10.0, 29
CONCLUDING_SHARE = 0.1  # of a group's time is kept for shrinking and probes


@dataclass(frozen=True)
class Allowance:
    """One group's part of a run. Times are by `time.monotonic`, which all processes share."""

    deadline: float = np.inf  # of the whole run
    seconds: float = 0.0  # its share, for rounds beyond the effort asked for
    groups_left: float = 1.0  # with itself, for each process
    seeks_options: bool = True  # under which a failing cell passes, by a second search

    def until(self) -> float:
        """When to start no more batches of further rounds."""
        now = time.monotonic()
        return now + min(self.seconds, self.deadline - now) * (1 - CONCLUDING_SHARE)


def tell_stderr(text: str) -> None:
    print(*wrapped(f"softfuzz: {printable(text)}", hanging="  "), sep="\n", file=sys.stderr)


class Forecast:
    """Says at most once that a run will be long."""

    def __init__(self, tell: Callable[[str], None] = tell_stderr) -> None:
        self.tell, self.told = tell, False
        self._estimated: Sequence[Hunt] = ()

    def update(self, hunts: Sequence[Hunt], rounds: float) -> None:
        """`rounds` is how many sweeps like these hunts' own the run still has."""
        spent = sum(hunt.kernel_seconds for hunt in hunts)
        telling = all(hunt.tallest >= TELLING_ROWS for hunt in hunts)
        if self.told or self._estimated is hunts or spent < SOONEST_SECONDS:
            return
        if not telling and spent < LATEST_SECONDS:
            return
        self._estimated, space = hunts, hunts[0].tester.space
        batches = sweep(space, np.random.default_rng(0), first=True)
        sizes = np.array([(1, batch.rows, batch.rows * batch.case.n) for batch in batches])
        paces = [hunt.pace for hunt in hunts if np.isfinite(hunt.pace).all()]
        seconds = rounds * sum((sizes * pace).max(axis=1).sum() for pace in paces)
        if seconds > LONG_SECONDS and not space.quick:
            self.told = True
            self.tell(
                f"this will take about {seconds / 60:.0f} min at the kernel's pace. --quick sends "
                f"at most 1,500 rows to a cell, and not {sizes[:, 1].sum():,}."
            )
