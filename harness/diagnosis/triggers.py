"""Run one fixed set of interventions on a failure. Those that remove it are its triggers."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..core.dtypes import Array
from ..core.records import Trigger
from ..inputs.case import Case
from ..search.onsets import first_failing
from ..search.space import Space
from ..search.trial import SHORT, Trial
from ..shrinking import interventions
from ..shrinking.interventions import DEEP_GAP, Intervention
from ..shrinking.limited_tester import LimitedTester

OF_VALUES: dict[Trigger, Intervention] = {
    Trigger.NAN: interventions.without_nan,
    Trigger.INFINITE_ROWS: interventions.without_infinite_rows,
    Trigger.MASKS: interventions.unmasked,
    Trigger.OFFSET: interventions.recentred,
    Trigger.GAPS: interventions.narrowed,
    Trigger.OTHER_ARGUMENTS: interventions.calmed,
}
LONG = 4099  # a kernel with a path for short rows has left it by this length
STEPS_TO_AN_OCTAVE = 2**14  # in the search for the size of logit at which a failure starts
OCTAVES = (*range(13), 16, 20, 24, 32, 48, 64, 96, 128, 256, 512)


def removes(tester: LimitedTester, case: Case, change: Intervention) -> bool:
    changed = interventions.moved(tester.space, case, change)
    return changed is not None and passes(tester, changed)


def passes(tester: LimitedTester, case: Case) -> bool:
    return tester.attempt(tester.space.fit(case)).sound


def passes_at(tester: LimitedTester, case: Case, axis: str, length: int) -> bool:
    sizes = {"rows": case.rows, "n": case.n, axis: length}
    if axis not in case.sizes or axis in tester.space.op.inputs.fixed_axes:
        return False
    fair = tester.space.extent(axis).allows(length) and tester.holds(sizes["rows"], sizes["n"])
    return fair and passes(tester, case.resize(axis, length))


def triggers(tester: LimitedTester, trial: Trial, kind: str) -> tuple[Trigger, ...]:
    """All but those of length, which `shortest_length` and `longest_length` find."""
    case, op, found = trial.case, tester.space.op, []
    if kind == "mutated-input":
        return ()
    if case.before:
        return (Trigger.EARLIER_CALL,) * passes(tester, replace(case, before=None))
    if removes(tester, case, interventions.contiguous):
        found.append(Trigger.STRIDES)
    # An op that computes its logits gets new arguments for new logits, which alone may remove it.
    if op.logits and (op.signature.by_rows or fails(tester, _rewritten(tester.space, case))):
        found += [name for name, change in OF_VALUES.items() if removes(tester, case, change)]
    elif removes(tester, case, interventions.calmed):
        found.append(Trigger.OTHER_ARGUMENTS)
    if case.rows > 1 and "rows" not in op.inputs.fixed_axes and tester.space.rows.allows(1):
        row = trial.failing_row(op, kind) % case.rows
        if not tester.space.square and passes(tester, case.take("rows", np.array([row]))):
            found.append(Trigger.BATCH)
    if "causal" in op.defaults and case.rows != case.n:
        side = max(case.rows, case.n)
        if passes_at(tester, case, "rows" if case.rows < side else "n", side):
            found.append(Trigger.NOT_SQUARE)
    return tuple(found)


def _rewritten(space: Space, case: Case) -> Case:
    return space.with_logits(case, space.op.view.table(case))


def needs_a_mask(tester: LimitedTester, case: Case) -> bool:
    """Whether it passes with any finite logit, however low, in the place of each masked one."""
    depths = (DEEP_GAP, tester.space.format.largest / 4)
    return all(passes(tester, interventions.unmasked(tester.space, case, each)) for each in depths)


def fails(tester: LimitedTester, case: Case) -> bool:
    trial = tester.attempt(tester.space.fit(case))
    return trial.known or bool(trial.faults.keys() - {"mutated-input"})


def shortest_length(tester: LimitedTester, case: Case) -> int | None:
    """The least length at which the case fails at all."""
    if case.n <= 2 or tester.space.n.only or "n" in tester.space.op.inputs.fixed_axes:
        return None

    def fails_at(n: int) -> bool:
        return n == case.n or not passes(tester, case.resize("n", n))

    if not fails_at(case.n - 1):
        return case.n
    powers = (2**power for power in range((case.n - 1).bit_length()))
    onset = first_failing(fails_at, [*powers, case.n])
    return None if tester.exhausted or tester.rows_left < case.rows else onset


def longest_length(
    tester: LimitedTester, trial: Trial, kind: str, would_fail: Callable[[Trial], bool]
) -> int | None:
    """The greatest length at which a plain failure stays, if it is gone on all that are longer.

    A pass counts only where the same mistake `would_fail`.
    """
    case, space = trial.case, tester.space
    far = min(LONG, space.n.most, space.longest)
    # A faint error is lost in the budget of a longer row.
    faint = trial.faults[kind] < space.format.gross
    if faint or space.n.only or not space.op.signature.by_rows or case.before:
        return None
    if case.n >= far or not tester.holds(case.rows, far):
        return None

    def clear(n: int) -> bool:
        """Each column is repeated, so that the row keeps its character."""
        if n <= case.n:
            return False
        longer = tester.attempt(space.fit(case.take("n", np.arange(n) * case.n // n)))
        return longer.sound and would_fail(longer)

    if not clear(far):
        return None
    edges = [2**power + 1 for power in range(far.bit_length() - 1)]
    first = first_failing(clear, [*edges, far])
    # A fault of the last block also spares some lengths, but comes back just past them.
    if first is None or not all(clear(n) for n in (first + 1, 2 * first + 1) if n < far):
        return None
    return first - 1 if first > SHORT // 2 else None


def magnitude_onset(tester: LimitedTester, case: Case, found: tuple[Trigger, ...]) -> float | None:
    """The least size of logit at which the case fails, as its offset or its gaps grow."""
    space = tester.space
    if not {Trigger.OFFSET, Trigger.GAPS} & set(found) or {
        Trigger.NAN,
        Trigger.INFINITE_ROWS,
    } & set(found):
        return None
    x, peaks = space.op.view.table(case), interventions.peaks(space, case)
    growing = peaks if Trigger.OFFSET in found else np.where(np.isfinite(x), x, 0)
    size = _largest(growing)
    onset = _largest(space.op.visible(case))
    if size <= 1:
        return onset

    def fails_at(step: int) -> bool:
        nonlocal onset
        share = 2.0 ** (step / STEPS_TO_AN_OCTAVE - math.log2(size))
        if share >= 1:
            return True
        smaller = space.fit(space.with_logits(case, x - growing + growing * share))
        if failed := fails(tester, smaller):
            onset = _largest(space.op.visible(smaller))
        return failed

    last = math.ceil(math.log2(size) * STEPS_TO_AN_OCTAVE)
    steps = (octave * STEPS_TO_AN_OCTAVE for octave in OCTAVES)
    first_failing(fails_at, [*(step for step in steps if step < last), last])
    return None if tester.exhausted or tester.rows_left < case.rows else onset


def _largest(x: Array) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))
