"""No shift; every step rounds to the dtype."""

from typing import Any

import numpy as np

from ...core.dtypes import Floats
from .arrays import as_bias, attention_scores, by_query_head, one_hot, pick, row_sum, widen


def steps(x: Floats) -> tuple[Floats, Floats, Floats]:
    """The shift, the exponentials and their sum."""
    exponentials = np.exp(x)
    return np.zeros_like(x[..., :1]), exponentials, row_sum(exponentials)


def softmax(x: Floats) -> Floats:
    _, exponentials, total = steps(x)
    return exponentials / total


def log_softmax(x: Floats) -> Floats:
    return np.log(softmax(x))


def logsumexp(x: Floats) -> Floats:
    return np.log(row_sum(np.exp(x)))[:, 0]


def cross_entropy(
    x: Floats,
    labels: np.ndarray,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
) -> Floats:
    counted = labels != ignore_index
    losses = -np.log(pick(softmax(x), np.where(counted, labels, 0)))
    if label_smoothing:
        spread = row_sum(log_softmax(x))[:, 0] / x.shape[1]
        losses = (1 - label_smoothing) * losses - label_smoothing * spread
    if z_loss:
        losses = losses + z_loss * logsumexp(x) ** 2
    return np.where(counted, losses, 0).astype(x.dtype)


def cross_entropy_grad(x: Floats, labels: np.ndarray) -> Floats:
    return softmax(x) - one_hot(labels, x.shape[1]).astype(x.dtype)


def logsumexp_grad(x: Floats) -> Floats:
    return softmax(x)


def softmax_vjp(x: Floats, g: Floats) -> Floats:
    p = softmax(x)
    return p * (g - row_sum(p * g))


def log_softmax_vjp(x: Floats, g: Floats) -> Floats:
    return g - softmax(x) * row_sum(g)


def linear_classifier(X: Floats, W: Floats, labels: np.ndarray) -> tuple[Floats, Floats]:
    loss, dW = np.zeros((), W.dtype), np.zeros_like(W)
    for sample, label in zip(X, labels, strict=True):
        p = softmax((sample @ W).astype(W.dtype))
        loss -= np.log(p[label])
        p[label] -= 1
        dW += np.outer(sample, p)
    return loss / len(X), dW / len(X)


def masked_softmax(x: Floats, keep: np.ndarray) -> Floats:
    return softmax(np.where(keep, x, x.dtype.type(-np.inf)))


def soft_cross_entropy(x: Floats, targets: Floats) -> Floats:
    return -row_sum(targets * log_softmax(x))[:, 0]


def mean_cross_entropy(x: Floats, labels: np.ndarray, **params: Any) -> Floats:
    counted = int(np.sum(labels != params.get("ignore_index")))
    return np.asarray(row_sum(cross_entropy(x, labels, **params))[0] / counted, x.dtype)


def entropy(x: Floats) -> Floats:
    return -row_sum(softmax(x) * log_softmax(x))[:, 0]


def kl_divergence(x: Floats, y: Floats) -> Floats:
    return row_sum(softmax(y) * np.log(softmax(y) / softmax(x)))[:, 0]


def weighted_logsumexp(x: Floats, b: Floats) -> Floats:
    return np.log(row_sum(b * np.exp(x)))[:, 0]


def logcumsumexp(x: Floats) -> Floats:
    return np.log(widen(np.exp(x)).cumsum(axis=-1).astype(x.dtype))


def biased_attention(
    q: Floats, k: Floats, v: Floats, bias: Floats | float, **params: Any
) -> Floats:
    p = softmax(attention_scores(q, k, bias, **params).astype(q.dtype))
    return np.asarray(widen(p) @ by_query_head(v, q), q.dtype)


def attention(q: Floats, k: Floats, v: Floats, **params: Any) -> Floats:
    return biased_attention(q, k, v, 0.0, **params)


def masked_attention(q: Floats, k: Floats, v: Floats, keep: np.ndarray, **params: Any) -> Floats:
    return biased_attention(q, k, v, as_bias(keep), **params)


def merge_attention(a: Floats, lse_a: Floats, b: Floats, lse_b: Floats) -> tuple[Floats, Floats]:
    both = np.stack([lse_a, lse_b], axis=1)
    weights = softmax(both)
    return weights[:, :1] * a + weights[:, 1:] * b, logsumexp(both)
