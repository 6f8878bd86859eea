"""What one piece of a call should return, and how far an output is from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.dtypes import Array, Format, is_float
from ..ops.budget import Budget
from ..ops.op import Arrays, Claim, Op, Specials
from ..oracle.number import Tier
from ..oracle.pairs import Pair
from ..oracle.plain import Plain
from ..oracle.precise import Precise, precise
from ..oracle.rows import Rows

# NumPy reduces a short last axis slowly, so such rows are laid out column by column.
SHORT_ROW = 48
# Enough for a result that cancels from the top of float64's range to below its bottom.
PRECISIONS = (128, 256, 512, 1024, 2048, 4096)
EXACT_BITS = 72
ULP_RESOLUTION = 1e-3
_EXPONENT = 0x7FF << 52
_SUBNORMAL_LIFT = 2.0**200


@dataclass(frozen=True)
class Measure:
    """Tables with one entry for each output value."""

    got: Array
    true: Array  # NaN in special rows that leave the kernel free
    error: Array
    ulps: Array
    used: Array  # the share of the budget, or of the row-shape budget if that is larger
    budget: Array
    special: Array  # a column: the rows with no finite maximum
    peak: Array  # a column: the largest logit


def widen(array: Array) -> Array:
    order = "F" if array.ndim == 2 and array.shape[1] <= SHORT_ROW else "C"
    return array.astype(np.float64 if is_float(array) else array.dtype, order)  # type: ignore[call-overload,no-any-return]


def fast_tier(format: Format) -> Tier:
    return Pair if format.name == "float64" else Plain


class Expectation:
    """Use under `np.errstate(all="ignore")`."""

    def __init__(self, claim: Claim, rows: Rows, specials: Specials, format: Format) -> None:
        self.claim, self.rows, self.format = claim, rows, format
        self.true, self.budget = claim.value.rough, claim.budget
        self.special = self._by_output_row(rows.special)
        if self.special.any():
            self._require(specials)

    def _by_output_row(self, flags: Array) -> Array:
        return flags if len(flags) == len(self.true) else np.full((len(self.true), 1), flags.any())

    def _require(self, specials: Specials) -> None:
        peak = self.rows.given_peak
        for found, required in (
            (peak == -np.inf, specials.empty),
            (peak == np.inf, specials.infinite),
            (np.isnan(peak), specials.nan),
        ):
            found = self._by_output_row(found)
            self.true = np.where(found, np.nan if required is None else required, self.true)
            self.budget = np.where(found, np.inf if required is None else 0.0, self.budget)
        if self.true.shape == self.rows.given.shape:  # a masked entry may stay 0 beside a NaN
            self.budget[np.isnan(peak) & (self.rows.given == -np.inf)] = np.inf

    @cached_property
    def spacing(self) -> Array:
        """The dtype's spacing in the binade of each true value, subnormal spacing at least."""
        size = np.abs(self.true)
        size.clip(1.5 * self.format.tiny, np.finfo(np.float64).max, out=size)
        pattern = size.view(np.int64)
        if self.claim.under is not None and self.claim.under.any():
            pattern -= self.claim.under
        pattern &= _EXPONENT
        size *= 2 * self.format.unit
        return size

    @cached_property
    def doubt(self) -> Array | None:
        """A bound on the error that cancellation leaves in this tier's own values."""
        terms = self.claim.terms
        return None if terms is None else terms.rough * self.claim.value.epsilon

    def measure(self, got: Array) -> Measure:
        signed = self.claim.value.miss(got)
        error = np.abs(signed)
        used = error / self.budget
        finite = np.isfinite(used.sum())
        if self.claim.shape:  # a NaN there is no verdict, but a NaN here must stay
            np.fmax(used, self.claim.shape(signed), out=used, where=True if finite else used >= 0)
        ulps = self._ulps(got, error)
        if self.special.any() or not finite:
            self._settle_nonfinite(got, error, ulps, used)
        peak = self.rows.given_peak
        if len(peak) != len(got):
            peak = np.full((len(got), 1), np.abs(peak).max())
        return Measure(got, self.true, error, ulps, used, self.budget, self.special, peak)

    def _ulps(self, got: Array, error: Array) -> Array:
        """Where the tier is in doubt, this is a lower bound."""
        if self.doubt is not None:
            error = np.maximum(error - self.doubt, 0)
        ulps: Array = error / self.spacing
        if self.format.name == "float64" and self.spacing.min() < 2.0**-1000:
            fine = np.abs(self.claim.value.fine_miss(got, _SUBNORMAL_LIFT))
            tiny = np.maximum(error, self.spacing) < 2.0**-1000
            np.divide(fine, self.spacing * _SUBNORMAL_LIFT, out=ulps, where=tiny)
        return ulps

    def _settle_nonfinite(self, got: Array, error: Array, ulps: Array, used: Array) -> None:
        odd = ~np.isfinite(used) | self.special
        value, true, budget = got[odd], self.true[odd], self.budget[odd]
        overflowed = np.isinf(value) & (np.sign(value) * true + budget >= self.format.largest)
        right = overflowed | np.isinf(budget) | (np.isnan(value) & np.isnan(true))
        used[odd] = np.where(right, 0, np.inf)
        keeps_error = ~right & np.isfinite(value) & np.isfinite(true)
        error[odd] = np.where(keeps_error, error[odd], used[odd])
        ulps[odd] = np.where(keeps_error, ulps[odd], used[odd])

    def unsettled(self, measure: Measure) -> Array:
        """The rows whose ULP error this tier cannot give to a thousandth (of itself, if over 1)."""
        doubt = self.doubt
        risk = self.claim.value.underflow_risk(self.rows.gap.rough)
        if risk is not None and risk.any():
            # The budget allows for flushed subnormals, so a few subnormals are this part of it.
            doubt = risk * (self.budget * 2.0**-40) + (0 if doubt is None else doubt)
        if doubt is None:
            return np.zeros(len(self.true), bool)
        vague = doubt / ULP_RESOLUTION > np.maximum(self.spacing, measure.error)
        return np.asarray((vague & np.isfinite(self.budget) & ~self.special).any(axis=-1))


def expect(op: Op, format: Format, grade: str, piece: Arrays, tier: Tier) -> list[Expectation]:
    """One expectation for each of the op's outputs."""
    arguments = [widen(array) for array in piece]
    rows = Rows(op.logits(tier, *arguments))
    claims = op.claims(rows, Budget(rows, format, grade), *arguments)
    return [Expectation(claim, rows, op.specials, format) for claim in claims]


def expect_exactly(op: Op, format: Format, grade: str, piece: Arrays) -> list[Expectation]:
    """Raise mpmath's precision until every value clears the bound on its own error."""
    for precision in PRECISIONS:
        expectations = expect(op, format, grade, piece, precise(precision))
        if not any(cancelled(expectation).any() for expectation in expectations):
            break
    return expectations


def cancelled(expectation: Expectation) -> Array:
    value, terms = expectation.claim.value, expectation.claim.terms
    if isinstance(value, Precise) and isinstance(terms, Precise):
        return np.asarray(value.unsettled(terms, EXACT_BITS) & np.isfinite(expectation.true))
    return np.zeros(expectation.true.shape, bool)


class Outputs:
    """A kernel's outputs, handed out in the order in which the pieces are judged."""

    def __init__(self, values: Sequence[Array]) -> None:
        self.flat = [np.ravel(value) for value in values]
        self.taken = [0] * len(values)

    def next_tables(self, expectations: Sequence[Expectation]) -> Iterator[Array]:
        for output, expectation in enumerate(expectations):
            start = self.taken[output]
            self.taken[output] += expectation.true.size
            table = self.flat[output][start : self.taken[output]]
            yield widen(table.reshape(expectation.true.shape))
