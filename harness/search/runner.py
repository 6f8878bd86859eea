"""One cell's kernel, and all that is known of its state."""

import enum
import math
import sys
import time
from collections.abc import Callable

from ..core.dtypes import Format
from ..core.errors import OutOfTimeError, UnsupportedError, UsageError
from ..implementations.kernel import Kernel, Outcome
from ..inputs.case import Case
from .batches import rows_in
from .trial import FATAL_KINDS, Trial


class StopReason(enum.Enum):
    """Why a kernel is called no more, with the words for a report."""

    INTERRUPTED = "the run was interrupted"
    OUT_OF_TIME = "time ran out in its first round. Allow more with --time, or pass --quick"
    SPOILT = (
        "after one call raised, so did every call in this process. Check it from the command "
        "line, where it can have a fresh one"
    )
    UNSUPPORTED = "its code cannot be run"
    FAILED = "it has failed"


class KernelRunner:
    """It owns the restarts, the deadline and the reason to stop. Several testers may share it."""

    def __init__(self, kernel: Kernel, format: Format, deadline: float = math.inf) -> None:
        """`deadline` is by `time.monotonic`."""
        check_float_mode(format)
        self.kernel, self.format, self.deadline = kernel, format, deadline
        self.rows = 0  # that it has been sent
        self.previous: Case | None = None
        self.canary: Case | None = None  # the first case that it answered
        self.died = False  # it has crashed or hung
        self.unguarded = False  # the arrays that it makes could not be given bands
        self.stopped: StopReason | None = None
        self.why_stopped = ""

    def stop(self, reason: StopReason, message: str = "") -> None:
        """The first reason stands, but for an interruption."""
        if not self.stopped or reason is StopReason.INTERRUPTED:
            self.stopped, self.why_stopped = reason, message or reason.value

    def stop_unless_there_is_time(self, seconds: float = 0.0) -> None:
        if time.monotonic() + seconds > self.deadline:
            self.stop(StopReason.OUT_OF_TIME)

    def run(self, case: Case, on_canary: Callable[[Trial], None]) -> Trial:
        """Call the kernel. The trial has every kind of failure but wrong values.

        After an exception it repeats a call that worked, which `on_canary` is shown.
        """
        trial = self._call(case)
        if trial.outcome.values:
            self.canary = self.canary or case
        elif trial.outcome.failure == "exception" and self.canary:
            repeated = self._call(self.canary)
            if repeated.outcome.failure != "exception":
                on_canary(repeated)
                return trial
            # After an illegal access on a GPU, every call raises until the process is replaced.
            self.restart()
            message = f"raised {trial.outcome.message}, and so did every later call"
            self.died = True
            return Trial.of(case, Outcome(failure="crash", message=message), trial.previous)
        return trial

    def restart(self) -> None:
        if not self.kernel.restart():
            self.stop(StopReason.SPOILT)

    def forget(self, failed: bool) -> None:
        """Let the next case stand alone. One that `failed` may have spoilt the process."""
        self.canary = None
        if failed:
            self.kernel.restart()

    def _call(self, case: Case) -> Trial:
        self.stop_unless_there_is_time()
        previous, outcome = self.previous, Outcome()
        if not self.stopped:
            self.previous = case
            self.rows += rows_in(case.sizes)
            try:
                outcome = self.kernel(case.arguments, case.layouts)
            except OutOfTimeError:
                self.stop(StopReason.OUT_OF_TIME)
            except UnsupportedError as error:
                self.stop(StopReason.UNSUPPORTED, str(error))
            check_float_mode(self.format)
        self.died |= outcome.failure in FATAL_KINDS
        self.unguarded |= outcome.unguarded
        return Trial.of(case, outcome, previous)


def check_float_mode(format: Format) -> None:
    """The oracle works in float64, and needs its subnormal values to judge that dtype."""
    if format.name == "float64" and sys.float_info.min / 2 == 0:
        raise UsageError(
            "This process flushes subnormal values to zero, so float64 cannot be judged in it. "
            "torch.set_flush_denormal(True) does that, as does loading a -ffast-math library. "
            "Turn it off, or use `softfuzz check`, which gives the kernel a process of its own."
        )
