"""The gradients of the softmax family, in forms that keep tiny results accurate."""

from collections.abc import Callable

import numpy as np

from ..core.arrays import row_sums
from ..core.dtypes import Array, Floats
from ..core.program import Kind
from ..core.softmax_steps import SOUND
from ..oracle.number import Index, Number
from .bounded import EXACT, Bounded, Claim
from .budget import Budget
from .logits import Logits
from .recording import Rule, on_rows, recorded


def _step(logits: Logits, claim: Claim) -> Bounded:
    return logits.step(logits.shape, lambda: claim)


def _times_rows(logits: Logits, claim: Claim, g: Bounded) -> Bounded:
    """The gradient of one value for each row, times that value's cotangent."""
    if g.error is EXACT and (g.value.rough == 1).all():
        return _step(logits, claim)
    return _step(logits, claim) * g.reshape((*g.shape, 1))


def logsumexp(logits: Logits, g: Bounded) -> Bounded:
    rows, budget = logits.rows, logits.budget
    claim = Claim(rows.p, budget.saved_probability + budget.floor, under=rows.uneven())
    return _times_rows(logits, claim, g)


def surprisal(logits: Logits, label: Index, g: Bounded) -> Bounded:
    rows, budget = logits.rows, logits.budget
    on_top = label.columns == rows.top.columns
    # At the maximum, p − 1 would cancel: negate the sum of the other probabilities.
    at_label = (rows.p.at(label) - 1.0).where(on_top, -rows.q)

    stable = label.of(budget.saved_probability) + 2 * budget.unit * np.abs(at_label.rough)
    # Passing the accurate grade must imply passing the stable one.
    at_top = (
        np.maximum(budget.accurate.rest, stable) if budget.stable or budget.fused else budget.rest
    )
    allowed = budget.saved_probability + budget.floor
    label.set(allowed, np.where(on_top, at_top, stable) + budget.floor)

    under = np.zeros_like(allowed, bool) | rows.uneven()
    label.set(under, (at_label.rough == -1) & (label.of(rows.given) > -np.inf))
    return _times_rows(logits, Claim(rows.p.put(label, at_label), allowed, under=under), g)


def _cotangent_table(logits: Logits, g: Bounded, masked: Array | None) -> tuple[Number, Floats]:
    """Its values and errors; an infinity where it is `masked` has no effect."""
    value = g.value.reshape(logits.table)
    if g.error is EXACT and g.finite:
        return value, EXACT
    slack = np.broadcast_to(g.slack, g.shape).reshape(logits.table)
    lost = ~(np.isfinite(value.rough) & np.isfinite(slack))
    if not lost.any():
        return value, slack
    harmless = ~np.isfinite(value.rough) & np.isfinite(
        np.broadcast_to(g.error, g.shape).reshape(logits.table)
    )
    harmless &= False if masked is None or g.arithmetic.ieee else masked
    return value.where(lost, 0.0), np.where(lost, np.where(harmless, 0, np.inf), slack)


def _within_domain(budget: Budget, allowed: Floats, sizes: Floats) -> Floats:
    """Past this limit on Σ|g|, the textbook formulas overflow."""
    inside = row_sums(sizes * (1 / budget.precision.largest_sum)) <= 1
    if inside.all() and not budget.fused:
        return allowed
    return np.where(inside & (allowed >= 0), allowed, np.inf)


def _nested(budget: Budget, allowance: Callable[[Budget], Floats]) -> Floats:
    """The accurate formulas lose more on a few elements, and passing them must imply `stable`."""
    if budget.stable and budget.moves is None:
        return np.maximum(allowance(budget), allowance(budget.accurate))
    return allowance(budget)


def _recorded_as(name: str) -> Callable[[Rule], Rule]:
    make = on_rows(name, Kind.SOFTMAX, getattr(SOUND, name))
    return recorded(lambda logits, g: make(logits.given, g))


@_recorded_as("softmax_backward")
def softmax(logits: Logits, cotangent: Bounded) -> Bounded:
    """p·(g − Σ p·g)."""
    rows, budget = logits.rows, logits.budget
    g, slack = _cotangent_table(logits, cotangent, logits.masked)
    # The result ignores a shift of g, and this shift makes a constant g give exactly zero.
    shifted = g - g.at(rows.top)
    products = rows.p * shifted
    centred = shifted - products.total()
    terms = rows.p.size() * (shifted.size() + products.size().total())
    p, distance, sizes = rows.p.rough, np.abs(centred.rough), np.abs(g.rough)

    def allowance(budget: Budget) -> Floats:
        size = sizes if budget.stable else np.abs(shifted.rough)
        weighted = p * size
        mean, slip = row_sums(weighted), budget.saved_probability
        # A clamped exp leaves a floor under p, and two subnormal roundings can turn p into 4p.
        lost_p = (4 * p).clip(budget.sum_floor, budget.floor)
        # Autodiff forms the product before it divides by the sum.
        product_floor = np.maximum(budget.floor, budget.sum_floor / rows.top_p.rough)
        dot = (
            row_sums((slip + lost_p) * size + np.minimum(2 * weighted, product_floor))
            + budget.precision.summing(weighted, mean)
            + 2 * budget.work_unit * mean
        )
        error: Floats = (p + slip) * (2 * budget.work_unit * size + dot)
        error += (slip + budget.last * p) * distance
        error += budget.floor * (size + (1 + mean))
        if budget.fused:  # p·g and p·Σ p·g may then each have a p of their own
            error += slip * size
        return error

    allowed = _nested(budget, allowance)
    if slack is not EXACT:
        highest = p + budget.saved_probability + budget.floor
        allowed += highest * (slack + row_sums(highest * slack))
        sizes = sizes + slack
    allowed = _within_domain(budget, allowed, sizes)
    return _step(logits, _claim(rows.p * centred, allowed, terms, slack))


@_recorded_as("log_softmax_backward")
def log_softmax(logits: Logits, cotangent: Bounded) -> Bounded:
    """g − p·Σg."""
    rows, budget = logits.rows, logits.budget
    g, slack = _cotangent_table(logits, cotangent, None)
    others = g.put(rows.top, 0.0)
    others_total, top_g = others.total(), g.at(rows.top)
    total = others_total + top_g
    # At the maximum, g − p·Σg would cancel.
    at_top = rows.q * top_g - rows.top_p * others_total
    value = (g - rows.p * total).put(rows.top, at_top)
    summing_terms = others.size().total() * total.summing
    terms = (rows.p.size() * (total.size() + summing_terms)).put(
        rows.top, rows.q.size() * top_g.size() + others_total.size() + summing_terms
    )
    sizes = np.abs(g.rough)

    def flushed(sizes: Floats) -> Floats:
        """A subnormal g may be read as zero."""
        return (2 * sizes).clip(0, budget.sum_floor)

    def product(budget: Budget, p: Floats, slip: Floats, total: Floats, sizes: Floats) -> Floats:
        """The error of p times a total of cotangents."""
        summing = budget.precision.summing(sizes, row_sums(sizes)) + row_sums(flushed(sizes))
        summing += 2 * budget.work_unit * np.abs(total)
        return np.asarray((slip + budget.floor) * (np.abs(total) + summing) + p * summing)

    accurate = budget.accurate
    slip = budget.saved_probability
    allowed = product(budget, budget.p, slip, total.rough, sizes)
    top_slip = rows.top.of(accurate.saved_probability)
    allowed_at_top = np.abs(top_g.rough) * accurate.rest + product(
        accurate, rows.top_p.rough, top_slip, others_total.rough, np.abs(others.rough)
    )
    if budget.stable:
        allowed_at_top = np.maximum(allowed_at_top, rows.top.of(allowed))
    rows.top.set(allowed, allowed_at_top)
    allowed += flushed(sizes) + 2 * budget.unit * np.abs(value.rough) + budget.floor
    if slack is not EXACT:
        allowed += slack + (budget.p + slip + budget.floor) * row_sums(slack)
        sizes = sizes + slack
    return _step(logits, _claim(value, _within_domain(budget, allowed, sizes), terms, slack))


def _claim(value: Number, allowed: Floats, terms: Number, slack: Floats) -> Claim:
    return Claim(value, allowed, terms) if slack is EXACT else Claim(value, allowed, derived=True)
