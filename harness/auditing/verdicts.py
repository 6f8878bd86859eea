"""The noise test on a comparison's two tensors, and the tolerances that its noise calls for."""

import math
from dataclasses import replace

import torch

from ..budgets.precision import Precision
from ..core.arrays import as_array
from ..core.audit_rows import AuditRow
from ..core.dtypes import FORMATS, TF32, Format
from ..core.program import Kind
from ..core.settings import Settings
from ..judging.blaming import cause_of
from ..judging.closeness import blindness
from ..judging.comparison import Comparison
from ..judging.errors import Errors
from ..judging.mismatch import Mismatch
from ..judging.noise_test import LARGEST, ONE_TEST
from ..judging.pairing import Output
from ..judging.sampling import MOST_ON_A_CPU, sample
from ..recording.restoring import as_found
from ..recording.torch_recorder import record
from .history import EventKind
from .sides import Side, Sides

SCHEDULE = replace(ONE_TEST, fewest_runs=4)  # which the tolerances come from
TRULY_ZERO = "its true values are all 0"
OWN_SHARE = 0.25  # of the kernel's error; if the reference's own is as large, neither is to blame


class NoReferenceError(Exception):
    """The side that was taken for plain PyTorch is not."""


class Tolerances:
    """Round ones that hold every value's budget."""

    def __init__(self) -> None:
        self.rtol = self.atol = self.largest = 0.0

    def hold(self, errors: Errors) -> None:
        sizes, budget = errors.true.abs(), errors.budget
        judged = (budget < LARGEST) & sizes.isfinite()
        if not judged.any():
            return
        sizes, budget = sizes[judged], budget[judged]
        large = sizes >= sizes.max() / 4
        self.rtol = max(
            self.rtol, _rounded_up(float((budget / sizes)[large].median().nan_to_num(0, 0)))
        )
        # On other inputs, the noisiest value may be one that is near 0.
        cancels = budget > 2 * self.rtol * sizes
        rest = (
            budget if len(budget) < 64 else torch.where(cancels, budget, budget - self.rtol * sizes)
        )
        self.atol = max(self.atol, _rounded_up(float(rest.max())))
        self.largest = max(self.largest, float(sizes.max()))

    def hold_both(self, got: torch.Tensor, expected: torch.Tensor) -> None:
        """The test compares with the reference's own result, which errs too."""
        beyond = 2 * (got - expected).abs().double() - self.rtol * expected.abs().double()
        self.atol = max(self.atol, _rounded_up(float(beyond.nan_to_num(0, 0, 0).max())))


def _rounded_up(value: float) -> float:
    power = math.floor(math.log10(max(value, 1e-30)))
    return next(x for x in (float(f"{digit}e{power}") for digit in (1, 2, 5, 10)) if x >= value)


def judged(row: AuditRow, pair: Sides, format: Format, settings: Settings) -> AuditRow:
    reference, arguments = pair.function()
    got, expected = pair.got.value.to(pair.reference.value.device), pair.reference.value
    _, program = record(reference, arguments)
    precision = Precision.under(settings, format)
    names = [f"input {at}" for at in range(len(arguments))]
    comparison = Comparison(program, {0: Output("result", got)}, precision, names, SCHEDULE)
    mismatch, tolerances = _measured(comparison)
    if mismatch.failed and got.is_cuda and format.name == "float32" and program.has(Kind.PRODUCT):
        in_tf32 = replace(precision, operands=TF32)
        comparison = replace(comparison, precision=in_tf32)  # Triton's and cuDNN's default
        mismatch, tolerances = _measured(comparison)
    if not mismatch.failed and blindness([mismatch]):
        return replace(
            row, reason=TRULY_ZERO if mismatch.is_zero else "rounding can change it wholly"
        )
    is_wrong = mismatch.failed and not got.double().equal(expected.double())
    if is_wrong:
        with as_found(arguments):
            if not _alike(reference(*arguments), expected, format):
                raise NoReferenceError
        own, _ = _measured(replace(comparison, outputs={0: Output("result", expected)}))
        if own.failed and own.used > OWN_SHARE * mismatch.used:
            return replace(row, reason="the reference's own result is as far from the true one")
        if doubt := pair.doubt():
            return replace(row, reason=doubt)
        why = cause_of(comparison, {0: mismatch})
        message = " ".join([*mismatch.failure().split(), why.get("mistake", "")]).strip()
        row = replace(row, cause=why.get("cause", ""), message=message)
    else:
        tolerances.hold_both(got, expected)
    return replace(
        row,
        verdict="fail" if is_wrong else "pass",
        judged=1,
        rtol=tolerances.rtol,
        atol=tolerances.atol,
        rounding=tolerances.rtol + tolerances.atol / (tolerances.largest or math.inf),
    )


def _measured(comparison: Comparison) -> tuple[Mismatch, Tolerances]:
    tolerances, part = Tolerances(), sample(comparison, 0, 4 * MOST_ON_A_CPU)
    return replace(comparison, watch=tolerances.hold).mismatches(part)[0], tolerances


def _alike(again: torch.Tensor, first: torch.Tensor, format: Format) -> bool:
    """Atomics may reorder a GPU's sums, so its bits need not repeat."""
    slack = 8 * format.unit * float(first.nan_to_num(0, 0, 0).abs().max()) * (not first.is_cpu)
    return bool(again.isclose(first, 0, slack, equal_nan=True).all())


def unwritten_array(side: Side, other: torch.Tensor) -> str:
    """The line that made an empty array whose poison may have reached the result, if one has."""
    lost = side.value.isnan()
    is_poison = (as_array(side.value[lost][:64]).view("u1") == 0xFF).all()
    empties = [
        x
        for x in side.events
        if x.source is EventKind.EMPTY and x.results[0].place.dtype.is_floating_point
    ]
    if not lost.any() or not empties or not (is_poison or (lost & ~other.isnan()).any()):
        return ""
    return max(empties, key=lambda event: event.serial).origin.place


def verdict_on(row: AuditRow, sides: list[Side], settings: Settings, poisoned: bool) -> AuditRow:
    """A row that has a reason already has no reference."""
    for got, reference in () if row.reason else (sides, sides[::-1]):
        try:
            if not reference.kernels(got):
                row = judged(row, Sides(got, reference), FORMATS[row.dtype], settings)
                break
        except NoReferenceError:  # C++ code may write into an array of zeros
            continue
    else:
        row = replace(row, reason=row.reason or "neither side is plain PyTorch")
    if poisoned and (place := unwritten_array(sides[0], sides[1].value)) and not row.cause:
        message = f"it has NaN, as the empty array from {place} had before it was written."
        return replace(row, verdict="fail", cause="unwritten-memory", message=message, reason="")
    return row
