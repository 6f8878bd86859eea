"""Name the cause of a fault from behaviour alone. No cause is better than a wrong one."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..core.dtypes import FORMATS, Array, wide
from ..core.layouts import CONTIGUOUS
from ..ops.case import Case
from ..search.failures import SHORT
from ..search.trial import VALUE_KINDS, Trial
from . import cures
from .cures import DEEP_GAP
from .probes import Probes

REMEDIES = {
    "no-shift": "exp is taken of the raw logits; subtract the row's maximum first.",
    "wrong-shift": "The shift is not each row's own maximum; start a running maximum at -inf.",
    "offset-absorption": "log(sum) is added to a large maximum and subtracted again; compute "
    "(x - max) - log(sum). Fast math (gcc's -ffast-math, numba's fastmath) can undo it.",
    "log-of-softmax": "A probability underflows before its log or reciprocal is taken; work "
    "from the shifted logits.",
    "epsilon-or-clip": "An epsilon, a clip or a cut-off changes the result; after the shift by "
    "the maximum, none is needed.",
    "narrow-accumulator": "A sum is held in 16 bits; keep it in float32.",
    "low-precision": "A step is less precise than the dtype: look for a narrower type, a short "
    "constant, or an exp that is coarse in part of its range.",
    "masking": "An infinity or a masked value reaches the arithmetic; guard inf - inf and "
    "0 * inf, and mask with a true -inf before the maximum.",
    "size-boundary": "It depends on the size; check the last block, its padding (-inf, not 0), "
    "the rescale between blocks and the width of indices.",
    "nan-swallowed": "A NaN logit gives numbers; use a maximum and comparisons that pass NaN on.",
    "mutated-input": "An argument is overwritten; work on a copy, or declare --in-place.",
    "layout": "Strides are ignored; honour them, or make the arguments contiguous.",
    "stale-state": "The result depends on an earlier call; reset buffers on every call.",
}
UNKNOWN = "unknown"  # a rule's way to say that no later rule applies
SUDDEN = 50  # no rounding error grows from 1 budget to this many in one more column
# The logs of the largest float16, float32, float64 and x87 values, and of the smallest.
OVERFLOWS = (11.09, 88.72, 709.78, 11356.5)
UNDERFLOWS = (17.33, 103.97, 745.13)


def diagnose(probes: Probes) -> str | None:
    """The first rule that applies decides."""
    if not probes.op.holds_logits:
        return None
    rules = _VALUE_RULES if probes.kind in VALUE_KINDS else (_context, _failure)
    cause = next(filter(None, (rule(probes) for rule in rules)), None)
    return None if cause == UNKNOWN else cause


def _sides(case: Case) -> list[Array]:
    return [wide(case[name]) for name, role in case.roles.items() if role.axes == ("rows", "n")][1:]


def _nonfinite(trial: Trial) -> bool:
    return "nonfinite" in trial.faults


def _context(probes: Probes) -> str | None:
    if probes.kind == "mutated-input":
        return "mutated-input"
    if probes.case.before:
        return "stale-state"
    if not set(probes.case.layouts) - {CONTIGUOUS}:
        return None
    # Order cannot matter among equal values, unless strides select a path with a narrower sum.
    flats = (probes.space.plain(np.zeros((2, n))) for n in (3, 4099))
    short, long = (probes.run(replace(flat, strides=probes.case.strides)) for flat in flats)
    narrow = probes.case.n > 2 and short.sound and long.wrong and probes.flat(4099).sound
    return "narrow-accumulator" if narrow else "layout"


def _failure(probes: Probes) -> str | None:
    """An exception, crash, hang or malformed result."""
    if not probes.cured_by(cures.ordinary):
        sized = any(probes.passes_at("n", n) for n in (probes.case.n - 1, 4, 8, 16, 64, 1024))
        return "size-boundary" if sized or probes.safe_height else None
    return "masking" if np.isneginf(probes.logits).any() else None


def _special_rows(probes: Probes) -> str | None:
    if np.isnan(probes.op.logits(probes.case)).any():
        if probes.kind == "special-value":
            return "nan-swallowed"
        # It harms a healthy row, as a maximum taken over the whole batch does.
        return "wrong-shift" if probes.rows([[0.0, 0.0], [DEEP_GAP, 0.0]]).wrong else UNKNOWN
    return None


def _masks(probes: Probes) -> str | None:
    x = probes.op.logits(probes.case)
    if np.isposinf(x).any():
        return "masking"
    if not np.isneginf(probes.op.visible(probes.case)).any():
        return None
    # If a very low finite logit breaks it too, the gap is the trigger and not the mask.
    depths = (0, DEEP_GAP, probes.space.format.largest / 4)
    if all(probes.cured_by(functools.partial(cures.unmasked, depth=depth)) for depth in depths):
        return "masking"
    return None if np.isfinite(probes.logits).any() else UNKNOWN


def _length(probes: Probes) -> str | None:
    if probes.safe_length:
        return "size-boundary"
    if _cancels_in_16_bits(probes):
        return "narrow-accumulator"
    if probes.case.n <= SHORT:
        return None
    # A floor under tiny probabilities also spoils long rows, where every probability is tiny.
    if (_sums_in_16_bits(probes) and not _has_floor(probes)) or _overflows_in_16_bits(probes):
        return "narrow-accumulator"
    sudden = max(min(probes.gross, SUDDEN), 3 * probes.bench.floor)
    if probes.trial.wrong > sudden and probes.passes_at("n", probes.case.n - 1):
        return "size-boundary"
    return None


def _sums_in_16_bits(probes: Probes) -> bool:
    """Flat rows are right while their sum is exact in 16 bits, and wrong once it is not."""
    n, flat = probes.case.n, probes.flat
    if probes.space.n.only:  # no other length to compare with, but a sum of few terms
        return n > SHORT and bool(flat(n).wrong) and probes.row(0, *[-50] * (n - 1)).sound
    if all(flat(short).sound for short in (3, 7)):
        lengths = (257, 2049, 4099, 65537) if n <= SHORT else (n, 2 * n + 1, 4099)
        wrong = next((length for length in lengths if flat(length).wrong), None)
        return wrong is not None and not probes.breaks_sparse_rows(wrong, unlike=4)
    return flat(4).sound and flat(8192).wrong > probes.gross / 100 > flat(3).wrong * 10


def _cancels_in_16_bits(probes: Probes) -> bool:
    """A flat row is right, but for cotangents whose sum cancels and so bares its rounding."""
    case = probes.case
    if probes.space.format.precision > 11 or case.n <= 2 or len(np.unique(probes.logits)) > 1:
        return False
    sides = _sides(probes.case)
    cancels = any(abs(side.sum()) < 0.2 * np.abs(side).sum() for side in sides)
    return cancels and probes.flat(case.n).sound


def _overflows_in_16_bits(probes: Probes) -> bool:
    """Cotangents that are each in range, but whose sum is not."""
    sides = _sides(probes.case)
    total = max((np.abs(side).sum(axis=1).max() for side in sides), default=0)
    large = FORMATS["float16"].largest < total < 1e30
    calm = cures.calmed(probes.space, probes.case)
    return large and probes.kind == "nonfinite" and not _nonfinite(probes.run(calm))


def _batch(probes: Probes) -> str | None:
    case, op = probes.case, probes.op
    if op.pooled and case.rows > 1:
        if len(op.signature.returns) > 1 or not probes.passes_at("rows", 1):
            return None
        lopsided = np.zeros((case.rows, 2))
        lopsided[-1, 1] = -30000
        dropped = probes.rows(lopsided).faults.get("inaccurate")
        if dropped and dropped.used > probes.gross:
            return "size-boundary" if case.rows > 2 else UNKNOWN
        return "narrow-accumulator" if case.rows > SHORT or probes.kind == "nonfinite" else None
    if 1 < case.rows <= SHORT and probes.cured_by(cures.recentred):
        alike = case.take("rows", np.full(case.rows, probes.failing_row))
        if probes.run(alike).sound:
            return "wrong-shift"
    return "size-boundary" if not op.pooled and probes.safe_height else None


def _offset(probes: Probes) -> str | None:
    row, format = probes.row, probes.space.format
    peak = float(probes.logits.max())
    if abs(peak) < 8 or not probes.cured_by(cures.recentred):
        return None
    high = min(30000, probes.space.max_abs or math.inf)
    ends = row(high, high), row(-high, -high)
    if all(end.wrong > probes.gross for end in ends) and any(map(_nonfinite, ends)):
        edges = ((row(0.9 * c, 0.9 * c), row(1.03 * c, 1.03 * c)) for c in OVERFLOWS)
        if probes.space.n.only or any(
            under.wrong < probes.gross < over.wrong for under, over in edges
        ):
            return "no-shift"
        if all(map(_nonfinite, ends)):
            return "no-shift" if high < 30000 else "wrong-shift"
    # A power of two, which no narrower type would round.
    size = 2.0 ** min(math.frexp(max(abs(peak), 64 / format.unit))[1], 1023)
    far = math.copysign(max(size, abs(peak)), peak)
    ties = row(far, far)
    if not ties.wrong:
        apart = row(far / 2, far) if abs(far) < format.largest else row(peak / 2, peak)
        if apart.wrong:
            return None if _nonfinite(apart) else "epsilon-or-clip"
        if peak - float(probes.logits[np.isfinite(probes.logits)].min()) > format.largest:
            return UNKNOWN  # it is the gap that overflows
        # Round numbers pass, so the shift, or the logits before it, lose digits.
        return "wrong-shift" if probes.kind == "nonfinite" else "low-precision"
    mirrored = row(-far, -far)
    vanished = ties.measure and not ties.measure.got.any() and not probes.op.logarithmic
    if _nonfinite(ties) or vanished:
        return (_narrower_type(probes) or UNKNOWN) if _nonfinite(mirrored) else "wrong-shift"
    # A lone logit has log(sum) = 0, so there is nothing to absorb.
    lone = probes.space.n.only or row(far).sound
    return "offset-absorption" if mirrored.wrong and lone else "epsilon-or-clip"


def _narrower_type(probes: Probes) -> str | None:
    """Whether the kernel overflows just where a narrower dtype does."""
    for limit in (FORMATS["float16"].largest, FORMATS["float32"].largest):
        below, above = (_nonfinite(probes.row(limit * factor)) for factor in (0.99, 1.01))
        if above and not below and limit < probes.space.format.largest / 2:
            return "low-precision"
    return None


def _lost_to_a_gap(probes: Probes) -> str | None:
    """A wide gap gives NaN or an infinity."""
    row = probes.row
    if probes.kind == "nonfinite" and _overflows_in_16_bits(probes):
        return "narrow-accumulator"
    if not probes.cured_by(cures.ordinary):
        return None
    falling, rising = (
        [_nonfinite(row(*[0, -gap][::order])) for gap in (DEEP_GAP, 3001, 30000)]
        for order in (1, -1)
    )
    if not any(falling + rising):
        erratic = probes.kind == "nonfinite" and any(row(0, -gap).wrong for gap in (150, 200, 2000))
        return "low-precision" if erratic or _narrower_type(probes) else None
    if not all(falling) and not all(rising):
        return "low-precision"  # an exp that is wrong in parts of its range only
    if falling != rising or not probes.op.logarithmic:
        return "wrong-shift"
    # A wrong shift spoils the winner's result too, and starts at no point of underflow.
    x = probes.space.logits(np.array([[0, -DEEP_GAP]]))
    winner = probes.run(
        probes.space.with_logits(probes.op.plain(probes.space.format, -x), wide(x))
    ).measure
    # But a label or cotangent can carry the loser's 0 * inf over to it.
    underflow = len(probes.op.roles) > 1 and any(
        _nonfinite(row(0, -1.2 * gap)) and not _nonfinite(row(0, -0.55 * gap)) for gap in UNDERFLOWS
    )
    spared = winner is not None and np.isfinite(winner.got[0, 0])
    return "log-of-softmax" if spared or underflow else "wrong-shift"


def _inaccuracy(probes: Probes) -> str | None:
    row = probes.row
    everyday = [row(0, -0.7), row(0, 0), row(0.3, -0.1, -1, -2.3, -3.6)]
    if probes.kind == "nonfinite" or any(map(_wild, everyday)):
        return None
    if _has_floor(probes) or _fades_with_length(probes):
        return "epsilon-or-clip"
    needs_gap = all(trial.sound for trial in everyday) and probes.cured_by(cures.narrowed)
    if (probes.case.n > 2 or not needs_gap) and _sums_in_16_bits(probes):
        return "narrow-accumulator"
    if needs_gap and probes.case.n > SHORT and probes.trial.wrong < probes.gross:
        return None  # many small terms go missing, to a cut-off or into a narrow sum
    if needs_gap:
        seen = probes.logits[np.isfinite(probes.logits)]
        gap = float(seen.max()) - float(seen.min())
        # Two losers, since the one with the label may hide its probability beside a 1.
        wider = (row(0, -gap * times, -gap * times) for times in (1.5, 2, 4))
        return "epsilon-or-clip" if any(map(_cut_off, (probes.trial, *wider))) else "low-precision"
    if not _wild(probes.trial) or probes.trial.wrong < probes.gross / 10:
        return "low-precision"
    return "epsilon-or-clip" if probes.cured_by(cures.calmed) else None  # a clipped cotangent


def _has_floor(probes: Probes) -> bool:
    """Whether two gaps, both far too wide, give one and the same wrong result."""
    trials = (probes.row(0, -DEEP_GAP * times) for times in (1, 2))
    results = [trial.measure.got for trial in trials if trial.wrong and trial.measure]
    return len(results) == 2 and np.array_equal(results[0], results[1])


def _wild(trial: Trial) -> bool:
    """Whether it is too far off for any rounding or approximation: another formula altogether."""
    if trial.measure is None or not trial.wrong:
        return False
    return bool(trial.measure.error.max() > 0.15 * min(1, np.abs(trial.measure.true).max()))


def _cut_off(trial: Trial) -> bool:
    """Whether the worst output has lost a good part of its value, however small that is."""
    if trial.measure is None or not trial.wrong:
        return False
    failed = trial.measure.used > 1
    return bool((trial.measure.error[failed] > 0.2 * np.abs(trial.measure.true[failed])).any())


def _fades_with_length(probes: Probes) -> bool:
    """An epsilon beside the sum weighs most on one logit, and less as the sum grows."""
    measures = [probes.flat(n).measure for n in (1, 2, 4)]
    one, two, four = (0 if measure is None else measure.error.max() for measure in measures)
    return bool(probes.flat(1).wrong and one > 1.6 * two > 1.6**2 * four)


_VALUE_RULES: tuple[Callable[[Probes], str | None], ...] = (
    _context,
    _special_rows,
    _masks,
    _length,
    _batch,
    _offset,
    _lost_to_a_gap,
    _inaccuracy,
)
