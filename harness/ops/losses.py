"""Cross-entropy: by row, as the mean of a batch, and against soft targets."""

import numpy as np

from .. import formula as f
from ..budgets.bounded import Bounded
from ..budgets.family import negative_log_likelihood
from ..core.dtypes import Array, Format, wide
from ..inputs.case import Case
from ..inputs.roles import Labels, Targets, counted, winner
from ..inputs.source import then
from .op import op
from .row_ops import LOGITS

# Targets that add up to within this of 1 are a distribution that was rounded to the dtype.
ROUNDED_DISTRIBUTION = 1 / 8
BY_ROW = {"reduction": "none"}


def _losses(
    x: Bounded, labels: Array, label_smoothing: float, ignore_index: int | None, z_loss: float
) -> Bounded:
    kept = counted(labels, ignore_index)
    labels = np.where(kept, labels, 0)
    losses = negative_log_likelihood(x, labels)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * f.mean(f.log_softmax(x))
    if z_loss:
        log_z = f.logsumexp(x)
        losses = losses + z_loss * (log_z * log_z)
    return losses if kept.all() else f.where(kept, losses, 0.0)


@op(
    x=LOGITS,
    labels=Labels("rows"),
    returns="rows",
    keywords=BY_ROW,
    accurate=True,
    effort=2,
)
def cross_entropy(
    x: Bounded,
    labels: Array,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
) -> Bounded:
    return _losses(x, labels, label_smoothing, ignore_index, z_loss)


def _with_losses_in_range(format: Format, case: Case) -> Case:
    """Move the label of a row whose loss is too large, as it would also hide every other row."""
    x, labels = wide(case["x"]), case["labels"]
    valid = (labels >= 0) & (labels < case.n)
    picked = x[np.arange(case.rows), np.where(valid, labels, 0)]
    bound = min(format.largest, format.accumulator.largest / 4 / case.rows) * 0.99
    large = valid & (x.max(axis=1) - picked > bound)
    if case.rows == 1:
        large &= picked > -np.inf
    return case.with_arrays(labels=np.where(large, winner(x), labels)) if large.any() else case


def _pooled_batch_rows(rows: int, n: int) -> int:
    """Only the shortest rows come in tall batches: a mean dilutes the error of any one row."""
    return rows if n <= 3 else min(rows, 1 + n % 4)


@op(
    x=LOGITS,
    labels=Labels("rows"),
    returns="",
    fit=then(_with_losses_in_range),
    domain="losses that overflow the dtype, or add up to over a quarter of the accumulator's "
    "largest value",
    batch_rows=_pooled_batch_rows,
    effort=2,
)
def mean_cross_entropy(
    x: Bounded,
    labels: Array,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
) -> Bounded:
    losses = _losses(x, labels, label_smoothing, ignore_index, z_loss)
    count = int(counted(labels, ignore_index).sum())
    # With every row ignored, libraries give NaN or 0.
    return f.sum(losses) / (count or np.nan)


def _with_a_distribution(format: Format, case: Case) -> Case:
    x, targets = wide(case["x"]), np.abs(wide(case["targets"]))
    targets[(x > -np.inf) & (x.max(axis=1, keepdims=True) - x > format.largest / 2)] = 0
    empty = ~targets.any(axis=1)
    targets[empty, winner(x[empty])] = 1
    mass = targets.sum(axis=1, keepdims=True)
    rounded = np.abs(mass - 1) <= 2 * format.unit + case.n * format.smallest
    return case.with_arrays(targets=format.round(targets / np.where(rounded, 1, mass)))


@op(
    x=LOGITS,
    targets=Targets("rows n"),
    returns="rows",
    keywords=BY_ROW,
    fit=then(_with_a_distribution),
    domain="targets that do not add up to 1, or that weigh a finite log-probability below half of "
    "the dtype's lowest value",
    effort=2,
)
def soft_cross_entropy(x: Bounded, targets: Bounded) -> Bounded:
    log_p = f.log_softmax(x)
    loss = -f.sum(targets * log_p)
    # A kernel may take the targets to add up to exactly 1. It then differs by this share of
    # log(sum), and in its gradient by this share of p.
    missing = np.abs(1 - targets.size.sum(axis=-1))
    missing = np.where(missing < ROUNDED_DISTRIBUTION, 2 * missing, 0)
    loss = loss.allowing(missing * -log_p.value.rough.max(axis=-1))
    return loss.allowing_in_the_gradient(
        x, lambda g: (missing * g.size)[:, None] * np.exp(log_p.value.rough)
    )
