"""logcumsumexp as a single step: the logsumexp of each prefix of a row."""

import math
from operator import itemgetter

import numpy as np

from ..core.dtypes import Array, Floats
from ..core.program import Kind
from ..oracle.number import Number
from ..oracle.plain import Plain
from .bounded import EXACT, Bounded
from .budget import DEAD_GAP
from .recording import on_rows, recorded


def _columns(number: Number, index: slice | Array) -> Number:
    return number.view(itemgetter((..., index)))


def _scan(factors: Number, terms: Number) -> Number:
    """s_i = factors_i·s_(i−1) + terms_i along each row, by solving it for pairs of columns."""
    n = terms.shape[-1]
    if n == 1:
        return terms
    even, odd = slice(0, n - 1, 2), slice(1, None, 2)
    at_odd = _scan(
        _columns(factors, odd) * _columns(factors, even),
        _columns(factors, odd) * _columns(terms, even) + _columns(terms, odd),
    )
    later = slice(2, None, 2)
    before = _columns(at_odd, slice((n - 1) // 2))
    at_even = _columns(factors, later) * before + _columns(terms, later)
    parts = _columns(terms, slice(1)).joined([at_even, at_odd], -1)
    return _columns(parts, np.argsort(np.r_[0:n:2, 1:n:2]))


class _Prefixes:
    """Each prefix's sum of exponentials, shifted by its own maximum."""

    def __init__(self, x: Bounded) -> None:
        given = x.value.rough
        self.given_peak = np.maximum.accumulate(given, axis=-1)
        self.special = ~np.isfinite(self.given_peak)
        self.masked = ~np.isfinite(given) | self.special
        # An empty prefix takes the first maximum that follows, so that nothing is rescaled.
        finite = np.where(self.special, np.inf, self.given_peak)
        first = np.nan_to_num(finite.min(axis=-1, keepdims=True), posinf=0)
        self.peak = np.maximum.accumulate(np.where(self.special, first, finite), axis=-1)
        peak = x.value.like(self.peak)
        gap = (peak - x.value.where(self.masked, self.peak)).where(self.masked, 0.0)
        rise = peak - np.concatenate([self.peak[..., :1], self.peak[..., :-1]], axis=-1)
        self.gap, self.rise = (each.rough.clip(0, DEAD_GAP) for each in (gap, rise))
        self.weights = (-gap).exp().where(self.masked, 0.0)
        self.rescales = (-rise).exp()
        self.totals = _scan(self.rescales, self.weights).where(self.special, 1.0)

    def averaged(self, amounts: Floats) -> Floats:
        """Each prefix's sum of these amounts, rescaled as its exponentials are, over its total."""
        return np.asarray(
            _scan(Plain(self.rescales.rough), Plain(amounts)).rough / self.totals.rough
        )

    def backwards(self, terms: Number) -> Number:
        """The sum of the terms from each column on, rescaled to that column's maximum."""
        n = terms.shape[-1]
        factors = _columns(self.rescales, np.r_[0, n - 1 : 0 : -1])
        if isinstance(terms, Plain):
            factors = Plain(factors.rough)
        reverse = slice(None, None, -1)
        return _columns(_scan(factors, _columns(terms, reverse)), reverse)


@recorded(on_rows("logcumsumexp", Kind.COMPOSITE, lambda x: np.logaddexp.accumulate(x, -1)))
def logcumsumexp(x: Bounded) -> Bounded:
    precision, prefixes = x.precision, _Prefixes(x)
    unit = precision.sums.unit
    weights, totals = prefixes.weights.rough, prefixes.totals.rough
    log_totals = prefixes.totals.log()
    value = log_totals + prefixes.peak
    size, log_total = np.abs(value.rough), np.abs(log_totals.rough)

    # As in a softmax, each exponent is rounded, and so is each rescaling to a new maximum.
    rescaled = np.where(prefixes.rise > 0, totals - weights, 0).clip(0)
    error = prefixes.averaged(
        weights * (precision.slip * prefixes.gap + precision.call)
        + rescaled * (precision.slip * prefixes.rise + 8 * unit)
    )
    # A running logaddexp rounds its result at each column, by no more than the column adds.
    rounding = totals * np.expm1(np.minimum(2 * unit * (size + 4), DEAD_GAP / 2))
    absorbed = prefixes.averaged(np.minimum(rounding, 2 * weights))
    # A tree does so at each level instead.
    levels = math.ceil(math.log2(x.shape[-1]))
    lost = 2 * levels * unit * (size + log_total) - np.log1p(-absorbed.clip(0, 1))
    error += np.minimum(lost, 2 * np.log(np.arange(x.shape[-1]) + 1.0))
    error += precision.call * (1 + log_total) + precision.fast_log
    error += 2 * precision.steps.unit * size + precision.floor

    moves = np.zeros(x.shape)
    if x.error is not EXACT:
        moves = np.where(prefixes.masked, 0, x.slack)
        # A logit that its error cannot lift within DEAD_GAP of the maximum moves nothing.
        felt = np.where(x.value.rough + 2 * moves > prefixes.peak - DEAD_GAP, moves, 0)
        lifted = np.exp(x.value.rough - prefixes.peak + felt) * -np.expm1(-felt)
        spread = np.log1p(prefixes.averaged(np.where(prefixes.masked, 0, lifted)))
        error += np.fmin(spread, np.maximum.accumulate(felt, axis=-1))
        error[np.logical_or.accumulate(np.isinf(moves), axis=-1)] = np.inf

    def gradient(g: Bounded) -> Bounded:
        """Σ g_i·exp(x_j − y_i) over i ≥ j. A backward pass has only the rounded y to work from."""
        cotangent = g.value.broadcast_to(x.shape)
        result = prefixes.weights * prefixes.backwards(cotangent * prefixes.totals.reciprocal())
        sizes = g.size + g.slack
        # The sum may be taken as a logcumsumexp of log|g| − y, which rounds those at each column.
        logs = np.abs(np.log(sizes, out=np.zeros(x.shape), where=sizes > 0))
        exponents = (size + logs + 4).max(axis=-1, keepdims=True)
        remaining = np.arange(x.shape[-1], 0, -1)
        slip = np.expm1(error + (precision.slip + 2 * unit * remaining) * exponents)
        own = np.expm1(precision.slip * prefixes.gap + moves + 2 * precision.call)
        whole = prefixes.backwards(Plain(sizes / totals)).rough
        moved = prefixes.backwards(Plain((sizes * slip + g.slack) / totals)).rough
        allowed = (weights + precision.floor) * (moved + own * (whole + moved))
        # Each exp(x_j − y_i) may be flushed to 0 before it meets its cotangent.
        allowed += precision.floor * (1 + np.cumsum(sizes[..., ::-1], axis=-1)[..., ::-1])
        inside = sizes.sum(axis=-1, keepdims=True) <= precision.largest_sum
        inside &= ~prefixes.special.any(axis=-1, keepdims=True)
        return x.arithmetic.bounded(result, np.where(inside & (allowed >= 0), allowed, np.inf))

    # An empty prefix gives −inf. Libraries differ on what follows +inf.
    at_special = np.where(prefixes.given_peak == -np.inf, -np.inf, np.nan)
    return x.arithmetic.bounded(
        value.where(prefixes.special, at_special),
        np.where(prefixes.special, np.where(np.isnan(at_special), np.inf, 0), error),
        (x, gradient),
    )
