"""What one piece of a call should return, and how far an output is from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..budgets.bounded import Arithmetic, Claim
from ..budgets.precision import Precision
from ..core.arrays import as_table
from ..core.dtypes import Array, Format, is_float
from ..inputs.case import Case
from ..ops.derived import Formula
from ..ops.op import Op
from ..oracle.number import Tier
from ..oracle.pairs import Pair
from ..oracle.plain import Plain
from ..oracle.precise import Precise, precise
from .approximate import for_outputs, for_steps
from .errors import Errors, beyond, signed_errors

# NumPy reduces a short last axis slowly, so such rows are laid out column by column.
SHORT_ROW = 48
# Enough for a result that cancels from the top of float64's range to below its bottom.
PRECISIONS = (128, 256, 512, 1024, 2048, 4096)
EXACT_BITS = 72
ULP_RESOLUTION = 1e-3
_EXPONENT = 0x7FF << 52
_SUBNORMAL_LIFT = 2.0**200


@dataclass(frozen=True)
class Measure(Errors):
    """As tables on the host, with what a search's statistics need besides."""

    ulps: Array
    special: Array  # a column: the rows with no finite maximum
    peak: Array  # a column: the largest logit


def widen(array: Array) -> Array:
    order = "F" if array.ndim == 2 and array.shape[1] <= SHORT_ROW else "C"
    return array.astype(np.float64 if is_float(array) else array.dtype, order, copy=False)  # type: ignore[call-overload,no-any-return]


def unjudged(values: Array) -> Measure:
    """For an output that has no true value."""
    got = as_table(values).astype(np.float64)
    zeros, column = np.zeros(got.shape), np.zeros((len(got), 1))
    return Measure(got, zeros, zeros, np.full(got.shape, np.inf), zeros, zeros, column > 0, column)


def widened(case: Case) -> Case:
    return case.with_arrays(**{name: widen(array) for name, array in case.arrays.items()})


def fast_tier(format: Format) -> Tier:
    return Pair if format.name == "float64" else Plain


class SpecialRows:
    """The rows of logits with no finite maximum, or with NaN or +inf under a mask."""

    def __init__(self, op: Op | None = None, case: Case | None = None) -> None:
        """With no op, there is no one table of logits, and no row is special."""
        self.found, self.peak = np.zeros((1, 1), bool), np.zeros((1, 1))
        if op is None or case is None:
            return
        self.forward = op.forward is None
        self.seen = op.visible(case)
        self.peak = self.seen.max(axis=1, keepdims=True)  # NaN outranks +inf
        self.nan = np.isnan(self.peak)
        self.found = np.zeros_like(self.nan)
        for name in op.logit_names:
            own = self.peak if case[name] is self.seen else case[name].max(axis=1, keepdims=True)
            self.found |= ~np.isfinite(own) | ~np.isfinite(self.peak)
            if name != "x":
                self.nan |= np.isnan(own)

    def for_table(self, flags: Array, table: Array) -> Array:
        """A column of flags, for an output's rows."""
        return flags if len(flags) == len(table) else np.full((len(table), 1), flags.any())

    def budget(self, true: Array, budget: Array) -> Array:
        """On these rows, only a forward op's infinities and its passing on of NaN are enforced."""
        found = self.for_table(self.found, true)
        if not self.forward:
            return np.where(found, np.inf, budget)
        required = self.for_table(self.nan, true) & np.isnan(true)
        if true.shape == self.seen.shape:  # a masked entry may stay 0 beside a NaN
            required &= self.seen != -np.inf
        return np.where(required, 0.0, np.where(found & ~np.isinf(true), np.inf, budget))


class Expectation:
    """Use under `np.errstate(all="ignore")`."""

    def __init__(self, claim: Claim, rows: SpecialRows, precision: Precision) -> None:
        self.claim, self.precision, self.format = claim, precision, precision.output
        self.true, self.budget = claim.value.rough, claim.budget
        if np.isnan(self.true.max() + self.budget.max()):  # the formula has no value there
            self.budget = np.where(np.isnan(self.true + self.budget), np.inf, self.budget)
            self.budget = np.where(np.isinf(self.true), claim.budget, self.budget)
        if precision.accuracy:
            self.budget = self.budget + precision.promised(self.true)
        self.special = rows.for_table(rows.found, self.true)
        if self.special.any():
            self.budget = rows.budget(self.true, self.budget)
        self.peak = rows.peak
        if len(self.peak) != len(self.true):
            sizes = np.abs(self.peak[np.isfinite(self.peak)])
            self.peak = np.full((len(self.true), 1), sizes.max(initial=0))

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
        claim = self.claim
        if claim.derived:  # the oracle obeys the same bound, in its own unit
            share = claim.value.epsilon / self.precision.sums.unit
            return np.where(np.isfinite(self.budget), self.budget, 0) * share
        return None if claim.terms is None else claim.terms.rough * claim.value.epsilon

    def measure(self, got: Array, nan_is_wrong: bool = False) -> Measure:
        """If `nan_is_wrong`, it is so beside any finite true value, whatever the budget."""
        got = self.precision.with_overflows(got, self.true)
        signed = self.claim.value.miss(got)
        error = np.abs(signed)
        used = error / self.budget
        if self.precision.accuracy:
            signed = beyond(signed, self.precision.promised(self.true))
        finite = np.isfinite(used.sum())
        if self.claim.shape:
            # NaN from the row-shape check means that it can't tell, so fmax passes over it. NaN in
            # `used` marks a lost output, which `where` keeps.
            judged = True if finite and self.budget.max() < np.inf else used > 0
            np.fmax(used, self.claim.shape(signed), out=used, where=judged)
        ulps = self._ulps(got, error)
        if self.special.any() or not finite:
            self._settle_nonfinite(got, error, ulps, used)
        if nan_is_wrong:
            used[np.isnan(got) & np.isfinite(self.true)] = np.inf
        return Measure(got, self.true, error, self.budget, used, ulps, self.special, self.peak)

    def _ulps(self, got: Array, error: Array) -> Array:
        """Where the tier is in doubt, this is a lower bound."""
        if self.doubt is not None:
            error = np.maximum(error - self.doubt, 0)
        ulps: Array = error / self.spacing
        if self.claim.derived:  # whose budget may be infinite, as the oracle's own error then is
            return np.where(self.budget == np.inf, 0, ulps)
        if self.format.name == "float64" and self.spacing.min() < 2.0**-1000:
            fine = np.abs(self.claim.value.fine_miss(got, _SUBNORMAL_LIFT))
            tiny = np.maximum(error, self.spacing) < 2.0**-1000
            np.divide(fine, self.spacing * _SUBNORMAL_LIFT, out=ulps, where=tiny)
        return ulps

    def _settle_nonfinite(self, got: Array, error: Array, ulps: Array, used: Array) -> None:
        odd = ~np.isfinite(used) | self.special
        value, true, budget = got[odd], self.true[odd], self.budget[odd]
        right = np.abs(signed_errors(value, true, self.format.largest)) <= budget
        used[odd] = np.where(right, 0, np.inf)
        keeps_error = ~right & np.isfinite(value) & np.isfinite(true)
        error[odd] = np.where(keeps_error, error[odd], used[odd])
        ulps[odd] = np.where(keeps_error, ulps[odd], used[odd])

    def unsettled(self, measure: Measure) -> Array:
        """The rows whose ULP error this tier cannot give to a thousandth (of itself, if over 1)."""
        if self.claim.gap is None:
            return np.zeros(len(self.true), bool)
        doubt = self.doubt
        risk = self.claim.value.underflow_risk(self.claim.gap)
        if risk is not None and risk.any():
            # The budget allows for flushed subnormals, so a few subnormals are this part of it.
            doubt = risk * (self.budget * 2.0**-40) + (0 if doubt is None else doubt)
        if doubt is None:
            return np.zeros(len(self.true), bool)
        vague = doubt / ULP_RESOLUTION > np.maximum(self.spacing, measure.error)
        return np.asarray((vague & np.isfinite(self.budget) & ~self.special).any(axis=-1))


def expect(op: Op, precision: Precision, case: Case, tier: Tier) -> list[Expectation]:
    """One expectation for each of the op's outputs."""
    formula = op.expect
    assert isinstance(formula, Formula)
    case, precisions = widened(case), [precision] * len(op.returns)
    if precision.accuracy:
        record = formula.record(op, precision, case)
        precision, precisions = for_steps(precision, record), for_outputs(precision, record)
    claims = [
        each.as_result() for each in formula.bounds(op, Arithmetic(tier, precision), case.arrays)
    ]
    # Keys that are merged through logsumexps lose their weights' total at large scores.
    if precision.grade != "fused" and (check := formula.second_check(case)):
        claims[0] = replace(claims[0], shape=check)
    rows = SpecialRows(op, case)
    expected = [Expectation(each, rows, own) for each, own in zip(claims, precisions, strict=True)]
    if step := op.params.get("out_scale"):  # a quantised result's last place is a step of its grid
        expected[0].spacing = np.full(expected[0].true.shape, step)
    return expected


def expect_exactly(
    op: Op, precision: Precision, case: Case, derived_too: bool = False
) -> Sequence[Expectation]:
    """Raise mpmath's precision until every value clears the bound on its own error.

    The first precision is far inside any derived budget, which is all that a verdict needs.
    """
    for bits in PRECISIONS:
        expectations = expect(op, precision, case, precise(bits))
        doubted = (each for each in expectations if derived_too or not each.claim.derived)
        if not any(cancelled(expectation).any() for expectation in doubted):
            break
    return expectations


def cancelled(expectation: Expectation) -> Array:
    value, terms = expectation.claim.value, expectation.claim.terms
    known = np.isfinite(expectation.true) & np.isfinite(expectation.budget)
    if expectation.claim.derived:
        sizes = np.where(known, expectation.budget, 0)
        terms = value.like(sizes) * (1 / expectation.precision.sums.unit)
    if isinstance(value, Precise) and isinstance(terms, Precise):
        return np.asarray(value.unsettled(terms, EXACT_BITS) & np.isfinite(expectation.true))
    return np.zeros(expectation.true.shape, bool)
