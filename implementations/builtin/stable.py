"""The textbook shift by the maximum; half types work in float32."""

from typing import Any

import numpy as np

from ...core.dtypes import Floats
from .arrays import (
    as_bias,
    attention_scores,
    by_query_head,
    finite_or_zero,
    pick,
    row_max,
    row_sum,
    weighted,
    widen,
)


def steps(x: Floats) -> tuple[Floats, Floats, Floats]:
    """The shift, the exponentials and their sum."""
    x = widen(x)
    shift = finite_or_zero(row_max(x))
    exponentials = np.exp(x - shift)
    return shift, exponentials, row_sum(exponentials)


def softmax(x: Floats) -> Floats:
    _, exponentials, total = steps(x)
    return (exponentials / total).astype(x.dtype, copy=False)


def log_softmax(x: Floats) -> Floats:
    shift, _, total = steps(x)
    # Subtract the two terms in turn: shift + log(total) would round to shift at a large offset.
    return ((widen(x) - shift) - np.log(total)).astype(x.dtype, copy=False)


def logsumexp(x: Floats) -> Floats:
    shift, _, total = steps(x)
    return (shift + np.log(total))[:, 0].astype(x.dtype)


def cross_entropy(
    x: Floats,
    labels: np.ndarray,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
) -> Floats:
    counted, log_p = labels != ignore_index, log_softmax(widen(x))
    losses = -pick(log_p, np.where(counted, labels, 0))
    if label_smoothing:
        spread = row_sum(log_p)[:, 0] / x.shape[1]
        losses = weighted(np.full_like(losses, 1 - label_smoothing), losses)
        losses -= label_smoothing * spread
    if z_loss:
        losses += z_loss * logsumexp(widen(x)) ** 2
    return np.where(counted, losses, 0).astype(x.dtype)


def mean_cross_entropy(x: Floats, labels: np.ndarray, **params: Any) -> Floats:
    counted = int(np.sum(labels != params.get("ignore_index")))
    return np.asarray(cross_entropy(widen(x), labels, **params).sum() / counted, x.dtype)


def soft_cross_entropy(x: Floats, targets: Floats) -> Floats:
    return -row_sum(weighted(widen(targets), log_softmax(widen(x))))[:, 0].astype(x.dtype)


def masked_softmax(x: Floats, keep: np.ndarray) -> Floats:
    return softmax(np.where(keep, widen(x), -np.inf)).astype(x.dtype, copy=False)


def entropy(x: Floats) -> Floats:
    log_p = log_softmax(widen(x))
    return -row_sum(weighted(np.exp(log_p), log_p))[:, 0].astype(x.dtype)


def kl_divergence(x: Floats, y: Floats) -> Floats:
    log_p, log_q = log_softmax(widen(y)), log_softmax(widen(x))
    return row_sum(weighted(np.exp(log_p), log_p - log_q))[:, 0].astype(x.dtype)


def weighted_logsumexp(x: Floats, b: Floats) -> Floats:
    # A logit with no weight must not set the shift.
    shift, exponentials, _ = steps(np.where(b == 0, -np.inf, widen(x)))
    return (shift + np.log(row_sum(widen(b) * exponentials)))[:, 0].astype(x.dtype)


def logcumsumexp(x: Floats) -> Floats:
    return np.logaddexp.accumulate(widen(x), axis=-1).astype(x.dtype)


def biased_attention(
    q: Floats, k: Floats, v: Floats, bias: Floats | float, **params: Any
) -> Floats:
    p = softmax(attention_scores(q, k, bias, **params))
    return np.asarray(p @ by_query_head(v, q), q.dtype)


def attention(q: Floats, k: Floats, v: Floats, **params: Any) -> Floats:
    return biased_attention(q, k, v, 0.0, **params)


def masked_attention(q: Floats, k: Floats, v: Floats, keep: np.ndarray, **params: Any) -> Floats:
    return biased_attention(q, k, v, as_bias(keep), **params)


def merge_attention(a: Floats, lse_a: Floats, b: Floats, lse_b: Floats) -> tuple[Floats, Floats]:
    both = widen(np.stack([lse_a, lse_b], axis=1))
    _, exponentials, total = steps(both)
    weights = exponentials / np.where(total == 0, 1, total)  # two empty states have no weights
    merged = weights[:, :1] * widen(a) + weights[:, 1:] * widen(b)
    return merged.astype(a.dtype), logsumexp(both).astype(a.dtype)
