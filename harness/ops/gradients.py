"""The gradients of the forward ops, in forms that keep tiny results accurate."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..core.dtypes import Array, Format, wide
from ..oracle.rows import Rows
from .budget import Budget, row_sum
from .case import Case
from .op import Claim, Op
from .sides import COTANGENT, LABELS

Allowance = Callable[[Budget], Array]


def _nested(budget: Budget, allowance: Allowance) -> Array:
    """The accurate formulas lose more on a few elements, and passing them must imply `stable`."""
    if budget.stable:
        return np.maximum(allowance(budget), allowance(budget.accurate))
    return allowance(budget)


def logsumexp_grad(rows: Rows, budget: Budget, x: Array) -> list[Claim]:
    return [Claim(rows.p, budget.saved_probability + budget.floor, under=rows.uneven())]


def cross_entropy_grad(rows: Rows, budget: Budget, x: Array, labels: Array) -> list[Claim]:
    label = rows.column(labels)
    on_top = label.columns == rows.top.columns
    # At the maximum, p − 1 would cancel: negate the sum of the other probabilities.
    at_label = (rows.p.at(label) - 1.0).where(on_top, -rows.q)
    value = rows.p.put(label, at_label)

    stable_at_label = label.of(budget.saved_probability) + 2 * budget.unit * np.abs(at_label.rough)
    accurate_at_label = np.where(
        on_top, budget.accurate.rest, 0 if budget.stable else stable_at_label
    )
    allowed = budget.saved_probability + budget.floor
    label.set(
        allowed, np.maximum(stable_at_label * budget.stable, accurate_at_label) + budget.floor
    )

    under = np.zeros_like(allowed, bool) | rows.uneven()
    label.set(under, (at_label.rough == -1) & (label.of(x) > -np.inf))
    return [Claim(value, allowed, under=under)]


def softmax_vjp(rows: Rows, budget: Budget, x: Array, g: Array) -> list[Claim]:
    # The result ignores a shift of g, and this shift makes a constant g give exactly zero.
    shifted = rows.p.like(g) - rows.top.of(g)
    products = rows.p * shifted
    centred = shifted - products.total()
    value = rows.p * centred
    terms = rows.p.size() * (shifted.size() + products.size().total())
    p, distance = rows.p.rough, np.abs(centred.rough)

    def allowance(budget: Budget) -> Array:
        size = np.abs(g if budget.stable else shifted.rough)
        weighted = p * size
        mean, slip = row_sum(weighted), budget.saved_probability
        # A clamped exp leaves a floor under p, and two subnormal roundings can turn p into 4p.
        lost_p = (4 * p).clip(budget.sum_floor, budget.floor)
        # Autodiff forms the product before it divides by the sum.
        product_floor = np.maximum(budget.floor, budget.sum_floor / rows.top_p.rough)
        dot = (
            row_sum((slip + lost_p) * size + np.minimum(2 * weighted, product_floor))
            + budget.summing(weighted, mean)
            + 2 * budget.work_unit * mean
        )
        error: Array = (p + slip) * (2 * budget.work_unit * size + dot)
        error += (slip + budget.last * p) * distance
        error += budget.floor * (size + (1 + mean))
        return error

    return [Claim(value, _nested(budget, allowance), terms)]


def log_softmax_vjp(rows: Rows, budget: Budget, x: Array, g: Array) -> list[Claim]:
    cotangent = rows.p.like(g)
    others = cotangent.put(rows.top, 0.0)
    others_total, top_g = others.total(), rows.top.of(g)
    total = others_total + top_g
    # At the maximum, g − p·Σg would cancel.
    at_top = rows.q * top_g - rows.top_p * others_total
    value = (cotangent - rows.p * total).put(rows.top, at_top)
    others_size = others.size().total()
    terms = (rows.p.size() * (total.size() + others_size * total.summing)).put(
        rows.top, rows.q.size() * np.abs(top_g) + others_total.size() + others_size * total.summing
    )
    size = np.abs(g)

    def flushed(sizes: Array) -> Array:
        """A subnormal g may be read as zero."""
        return (2 * sizes).clip(0, budget.sum_floor)

    def product(budget: Budget, p: Array, slip: Array, total: Array, sizes: Array) -> Array:
        """The error of p times a total of cotangents."""
        summing = budget.summing(sizes) + row_sum(flushed(sizes))
        summing += 2 * budget.work_unit * np.abs(total)
        return np.asarray((slip + budget.floor) * (np.abs(total) + summing) + p * summing)

    accurate = budget.accurate
    top_slip = rows.top.of(accurate.saved_probability)
    allowed = product(budget, budget.p, budget.saved_probability, total.rough, size)
    accurate_at_top = np.abs(top_g) * accurate.rest + product(
        accurate, rows.top_p.rough, top_slip, others_total.rough, np.abs(others.rough)
    )
    rows.top.set(allowed, np.maximum(rows.top.of(allowed) * budget.stable, accurate_at_top))
    allowed += flushed(size) + 2 * budget.unit * np.abs(value.rough) + budget.floor
    return [Claim(value, allowed, terms)]


def _excess(format: Format, g: Array) -> Array:
    """Σ|g| over its limit, past which the textbook formulas overflow."""
    return row_sum(np.abs(g) * (4 / format.accumulator.largest))


def _within_domain(claims: Callable[..., list[Claim]]) -> Callable[..., list[Claim]]:
    @functools.wraps(claims)
    def limited(rows: Rows, budget: Budget, x: Array, g: Array) -> list[Claim]:
        (claim,) = claims(rows, budget, x, g)
        outside = ~(_excess(budget.format, g) <= 1)
        if outside.any():
            claim = replace(claim, budget=np.where(outside, np.inf, claim.budget))
        return [claim]

    return limited


def _fit_cotangent(format: Format, case: Case) -> Case:
    g = wide(case.parts[1])
    excess = _excess(format, g)
    if excess.max() <= 1:
        return case
    return case.with_part(1, format.round(np.ldexp(g, -np.frexp(excess)[1].clip(0))))


def _vjp(claims: Callable[..., list[Claim]], logarithmic: bool) -> Op:
    return Op(
        claims.__name__,
        _within_domain(claims),
        (COTANGENT,),
        logarithmic=logarithmic,
        fit=_fit_cotangent,
        domain="cotangents whose sizes add up to over a quarter of the accumulator's largest value",
    )


OPS = (
    Op("logsumexp_grad", logsumexp_grad),
    Op("cross_entropy_grad", cross_entropy_grad, (LABELS,), logarithmic=True),
    _vjp(softmax_vjp, logarithmic=False),
    _vjp(log_softmax_vjp, logarithmic=True),
)
