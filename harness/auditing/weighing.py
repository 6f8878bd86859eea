"""What a comparison would let through, and whether the result that it met is right."""

import contextlib
import math
import signal
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.arrays import as_array, is_tensor, namespace
from ..core.audit_rows import AuditRow
from ..core.dtypes import FORMATS
from ..core.errors import describe
from ..core.naming import dtype_name
from ..core.program import plain_arithmetic
from ..core.settings import Settings
from ..core.thinning import Thinning
from ..recording.results import OpaqueError
from .comparisons import Compared


class Scales:
    """It lasts for a whole run, so that it knows how often each line was weighed."""

    def __init__(self) -> None:
        self._cases = Thinning()  # by line, dtype and shape
        self._truly_zero: set[object] = set()
        self._least: dict[object, float] = {}
        self._passed_gaps: dict[object, float] = {}  # the largest between a line's two sides

    def weighed(
        self, call: Compared, passed: bool, tape: Any, settings: Settings
    ) -> list[AuditRow]:
        """An error of ours leaves the comparison untested."""
        rows, place = [], AuditRow(call.origin.file, call.origin.line, "", failed=int(not passed))
        for pair in call.pairs():
            dtypes = (dtype_name(x) for x in pair if dtype_name(x) in FORMATS)
            row = replace(place, dtype=min(dtypes, key=lambda name: FORMATS[name].precision))
            with _unseen():
                try:
                    rows += self._of_a_pair(row, call, pair, tape, settings)
                except OpaqueError as why:
                    rows.append(
                        replace(row, reason=f"the reference can't be followed, since {why}")
                    )
                except Exception as error:
                    rows.append(replace(row, reason=describe(error).splitlines()[0]))
        return rows

    def _of_a_pair(
        self, row: AuditRow, call: Compared, pair: tuple[Any, Any], tape: Any, settings: Settings
    ) -> list[AuditRow]:
        got, expected = pair[::-1] if call.expects_the_first() or not dtype_name(pair[0]) else pair
        tensors, sides, reason = list(map(_tensor_of, (got, expected))), list[Any](), ""
        if not tape or any(x is None for x in tensors):
            reason = "its two sides are not both PyTorch's tensors"
        elif not (reason := tape.gave_up):
            from .sides import ordered

            sides, swapped, reason = ordered(tape, *tensors)
            got, expected = (expected, got) if swapped else (got, expected)
            formats = (one.format(other) for one, other in (sides, sides[::-1]))
            row = replace(row, dtype=min(formats, key=lambda each: each.precision).name)
        is_zero = not (expected if dtype_name(expected) else np.asarray(expected)).any()
        if is_zero and not row.failed:
            return []
        row, line = replace(row, reason=reason), (row.file, row.line, row.dtype)
        if not row.failed:
            self._least[line] = call.least_error_seen(got, self._least.get(line, 0))
            zeros_pass = call.passes(
                got, (namespace(got) if is_tensor(got) else np).zeros_like(got)
            )
            row = replace(row, zeros_pass=int(zeros_pass), least_error_seen=self._least[line])
        if not sides:
            return [row]
        from .verdicts import TRULY_ZERO, verdict_on

        case, gap = (*line, tuple(got.shape)), _gap(*tensors)
        if self._cases.is_due(case) or row.failed or not gap <= 2 * self._passed_gaps.get(case, 0):
            row = verdict_on(row, sides, settings, tape.poisons)
        if row.reason == TRULY_ZERO:
            self._truly_zero.add(case)
        if case in self._truly_zero and not row.judged:
            row = replace(row, zeros_pass=0, least_error_seen=math.nan)
        if row.verdict != "fail":
            self._passed_gaps[case] = max(gap, self._passed_gaps.get(case, 0))
        return [row]


def _tensor_of(x: Any) -> Any:
    """Itself, or the tensor whose `numpy()` it is. None if there is none."""
    base: Any = x.base if isinstance(x, np.ndarray) else x
    is_one = is_tensor(base) and base.is_floating_point() and tuple(base.shape) == tuple(x.shape)
    if is_one and base is not x and x.strides != base.numpy().strides:
        return None
    return base.detach() if is_one else None


def _gap(got: Any, expected: Any) -> float:
    if got.shape != expected.shape or not got.numel():
        return 0.0
    got = got.to(expected.device)
    off = (got - expected).nan_to_num(math.inf).where(got != expected, 0)
    return float(off.abs().max() / expected.nan_to_num(0, 0, 0).abs().max())


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """By the tape, and by any mode, time-out or filter of warnings that the test has."""
    with contextlib.ExitStack() as stack:
        stack.callback(
            signal.setitimer, signal.ITIMER_REAL, *signal.setitimer(signal.ITIMER_REAL, 0)
        )
        if modes := sys.modules.get("torch.utils._python_dispatch"):
            stack.enter_context(modes._disable_current_modes())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(plain_arithmetic())
        yield


def are_near(call: Compared) -> bool:
    """Whether it has arrays that it may be comparing. They might also be a kernel's arguments."""
    with _unseen():
        pairs = [[as_array(x).astype(float) for x in pair] for pair in call.pairs()]
        gaps = (
            x.shape == y.shape and np.nanmedian(abs(x - y)) <= np.nanmedian(abs(y)) / 2
            for x, y in pairs
        )
        return bool(pairs) and all(gaps)
