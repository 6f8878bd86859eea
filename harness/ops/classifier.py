"""A linear classifier: the mean cross-entropy of X·W, and its gradient in W.

The rows of W are the rows of logits, and each sample in X picks or mixes them.
"""

import numpy as np

from ..core.dtypes import Array, Format, wide
from ..oracle.rows import Rows
from .budget import Budget, row_sum
from .case import Case
from .draw import Draw
from .gradients import cross_entropy_grad
from .losses import mean_cross_entropy
from .op import Claim, Op, whole
from .sides import Side, loser

# The most multiplications in one X·W, which the float64 oracle does one by one.
LARGEST_PRODUCT = 2**14


def linear_classifier(rows: Rows, budget: Budget, X: Array, W: Array, labels: Array) -> list[Claim]:
    samples, features = X.shape
    scores, reach = np.abs(rows.given), np.abs(X) @ np.abs(W)
    moves = 2 * budget.work_unit * scores + 2 * features * budget.sum_unit * reach + budget.floor
    # How far those errors in the scores can move each log p.
    log_moves = moves + budget.spread(moves)
    against_top = moves + rows.top.of(moves)
    rows.top.set(against_top, 0)
    rows.top.set(log_moves, budget.spread(against_top))

    (loss,) = mean_cross_entropy(rows, budget, rows.given, labels)
    loss_budget = loss.budget + rows.column(labels).of(log_moves).mean()

    (each,) = cross_entropy_grad(rows, budget, rows.given, labels)
    gradient = (each.value.transposed() @ X).transposed()
    gradient = gradient * gradient.like(float(samples)).reciprocal()
    slip = each.budget + np.minimum(1, budget.grown(log_moves))
    rounding = 2 * budget.work_unit + 2 * samples * budget.sum_unit
    gradient_budget = (
        np.abs(X).T @ (slip + rounding * (np.abs(each.value.rough) + slip)) / samples
        + budget.last * np.abs(gradient.rough)
        + budget.floor * (1 + row_sum(np.abs(X).T))
    )
    outside = np.inf if (scores + moves).max() > budget.format.largest else 0.0
    # The oracle's own rounding of the scores is amplified by their size.
    gain = 1 + float(reach.max())
    terms = (each.value.size().transposed() @ np.abs(X)).transposed() * gain
    return [
        Claim(loss.value, loss_budget + outside, loss.value.size() * gain),
        Claim(gradient, gradient_budget + outside, terms),
    ]


def _samples(draw: Draw) -> int:
    """A function of the shape alone, to keep the number of distinct shapes low."""
    wanted = (1, 2, 33, 4, 2049, 16, 257)[(draw.rows + draw.n) % 7]
    return (
        max(2, LARGEST_PRODUCT // (draw.rows * draw.n))
        if wanted * draw.rows * draw.n > LARGEST_PRODUCT
        else wanted
    )


def _draw_features(draw: Draw, x: Array) -> Array:
    each = Draw(draw.rng, draw.format, _samples(draw), draw.rows)
    styles = (
        lambda: each.put(0.0, each.position(), 1.0),
        lambda: np.rint(2 * each.noise()),
        lambda: each.noise(),
        lambda: draw.rng.integers(256, size=(each.rows, each.n)),  # pixels
        lambda: each.full(np.abs(each.noise()[0])),  # one sample, repeated
    )
    return draw.format.round(np.asarray(styles[draw.rng.integers(len(styles))](), np.float64))


def _fit(format: Format, case: Case) -> Case:
    X = wide(case.parts[1])
    limit = min(format.largest / 4, format.accumulator.largest / 16 / len(X))
    bound = limit / max(1.0, np.abs(X).sum(axis=1).max())
    return case.with_part(0, format.saturate(wide(case.x), bound))


FEATURES = Side(
    ("samples", "rows"), _draw_features, lambda format, x: np.eye(len(x), dtype=format.dtype)
)
SAMPLE_LABELS = Side(
    ("samples",),
    lambda draw, x: draw.rng.integers(draw.n, size=_samples(draw)),
    lambda format, x: loser(x),
)

OPS = (
    Op(
        "linear_classifier",
        linear_classifier,
        (FEATURES, SAMPLE_LABELS),
        logarithmic=True,
        fit=_fit,
        domain="X or W not finite, or |X|·|W| over a quarter of the dtype's largest value",
        finite=True,
        longest=1025,
        given_rows=16,
        height=lambda rows, n: 785 if n == 9 else 1 + (rows + n) % (17 if n < 100 else 3),
        arguments=lambda W, X, labels: (X, W, labels),
        parts=lambda X, W, labels: (W, X, labels),
        logits=lambda tier, X, W, labels: tier(X) @ W,
        pieces=whole,
    ),
)
