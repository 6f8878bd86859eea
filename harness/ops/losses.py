"""Cross-entropy: by row, against soft targets, and as the mean of a batch."""

import numpy as np

from ..core.dtypes import Array, Format, wide
from ..oracle.rows import Rows
from .budget import Budget, row_sum
from .case import Case
from .forward import FORWARD
from .op import Claim, Op, whole
from .sides import LABELS, TARGETS, winner

# Targets that add up to within this of 1 are a distribution that was rounded to the dtype.
ROUNDED_DISTRIBUTION = 1 / 8


def cross_entropy(rows: Rows, budget: Budget, x: Array, labels: Array) -> list[Claim]:
    loss = rows.surprisal_at(rows.column(labels))
    return [Claim(loss, budget.surprisal(loss.rough))]


def mean_cross_entropy(rows: Rows, budget: Budget, x: Array, labels: Array) -> list[Claim]:
    (each,) = cross_entropy(rows, budget, x, labels)
    losses = each.value.transposed()
    mean = losses.total() * losses.like(float(len(labels))).reciprocal()
    sizes = losses.rough[:, np.isfinite(losses.rough[0])]
    allowed = np.full((1, 1), each.budget.mean() + budget.floor) + budget.rounded(mean.rough)
    if sizes.size:
        allowed += budget.summing(sizes) / len(labels)
        if sizes.max() > budget.format.largest or sizes.sum() > _sum_limit(budget.format):
            allowed[:] = np.inf  # outside the domain
    return [Claim(mean, allowed)]


def _sum_limit(format: Format) -> float:
    return format.accumulator.largest / 4


def _fit_mean(format: Format, case: Case) -> Case:
    """Move the label of a row whose loss is too large, as it would also hide every other row."""
    x, labels = wide(case.x), case.parts[1]
    picked = x[np.arange(case.rows), labels]
    bound = min(format.largest, _sum_limit(format) / case.rows) * 0.99
    large = x.max(axis=1) - picked > bound
    if case.rows == 1:
        large &= picked > -np.inf
    return case.with_part(1, np.where(large, winner(case.x), labels)) if large.any() else case


def soft_cross_entropy(rows: Rows, budget: Budget, x: Array, targets: Array) -> list[Claim]:
    surprisal = rows.surprisal.where(targets == 0, 0.0)
    terms = surprisal * targets
    loss = terms.total()
    weights = np.abs(targets)
    sizes = np.where(x == -np.inf, 0, surprisal.rough)
    products = weights * sizes
    mass, size = row_sum(weights), row_sum(products)
    # A subnormal target may be read as zero, and a tiny product may underflow.
    flushed = np.minimum(2 * weights, budget.sum_floor) * sizes
    flushed += np.minimum(2 * products, budget.floor)
    # A kernel may take the targets to add up to exactly 1.
    missing = np.where(np.abs(1 - mass) < ROUNDED_DISTRIBUTION, np.abs(1 - mass), 0)
    allowed = (
        mass * budget.log_total
        + (2 * budget.last + 2 * budget.work_unit) * size
        + budget.summing(products, size)
        + row_sum(flushed)
        + 2 * missing * rows.log_total.rough
        + budget.floor
    )
    # Outside the domain: a log-probability that counts has overflowed the dtype.
    allowed[sizes.max(axis=-1) > budget.format.largest] = np.inf
    return [Claim(loss, allowed, terms.size().total() if targets.min() < 0 else None)]


def _fit_targets(format: Format, case: Case) -> Case:
    x, targets = wide(case.x), np.abs(wide(case.parts[1]))
    targets[(x > -np.inf) & (x.max(axis=1, keepdims=True) - x > format.largest / 2)] = 0
    empty = ~targets.any(axis=1)
    targets[empty, winner(x[empty])] = 1
    mass = row_sum(targets)
    rounded = np.abs(mass - 1) <= 2 * format.unit + case.n * format.smallest
    return case.with_part(1, format.round(targets / np.where(rounded, 1, mass)))


OPS = (
    Op("cross_entropy", cross_entropy, (LABELS,), FORWARD, logarithmic=True),
    Op(
        "soft_cross_entropy",
        soft_cross_entropy,
        (TARGETS,),
        FORWARD,
        logarithmic=True,
        grades=("stable",),
        fit=_fit_targets,
        domain="targets that do not add up to 1, or that weigh a finite log-probability below "
        "half of the dtype's lowest value",
    ),
    Op(
        "mean_cross_entropy",
        mean_cross_entropy,
        (LABELS,),
        FORWARD,
        logarithmic=True,
        grades=("stable",),
        fit=_fit_mean,
        domain="losses that overflow the dtype, or add up to over a quarter of the accumulator's "
        "largest value",
        # Only the shortest rows come in tall batches: a mean dilutes the error of any one row.
        height=lambda rows, n: rows if n <= 3 else min(rows, 1 + n % 4),
        pieces=whole,
    ),
)
