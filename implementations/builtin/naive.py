"""No shift; every step rounds to the dtype."""

import numpy as np

from ...core.dtypes import Array
from .arrays import attention_scores, one_hot, pick, row_sum, widen


def steps(x: Array) -> tuple[Array, Array, Array]:
    """The shift, the exponentials and their sum."""
    exponentials = np.exp(x)
    return np.zeros_like(x[..., :1]), exponentials, row_sum(exponentials)


def softmax(x: Array) -> Array:
    _, exponentials, total = steps(x)
    return exponentials / total


def log_softmax(x: Array) -> Array:
    return np.log(softmax(x))


def logsumexp(x: Array) -> Array:
    return np.log(row_sum(np.exp(x)))[:, 0]


def cross_entropy(x: Array, labels: Array) -> Array:
    return -np.log(pick(softmax(x), labels))


def cross_entropy_grad(x: Array, labels: Array) -> Array:
    return softmax(x) - one_hot(labels, x.shape[1]).astype(x.dtype)


def logsumexp_grad(x: Array) -> Array:
    return softmax(x)


def softmax_vjp(x: Array, g: Array) -> Array:
    p = softmax(x)
    return p * (g - row_sum(p * g))


def log_softmax_vjp(x: Array, g: Array) -> Array:
    return g - softmax(x) * row_sum(g)


def linear_classifier(X: Array, W: Array, labels: Array) -> tuple[Array, Array]:
    loss, dW = np.zeros((), W.dtype), np.zeros_like(W)
    for sample, label in zip(X, labels, strict=True):
        p = softmax((sample @ W).astype(W.dtype))
        loss -= np.log(p[label])
        p[label] -= 1
        dW += np.outer(sample, p)
    return loss / len(X), dW / len(X)


def masked_softmax(x: Array, keep: Array) -> Array:
    return softmax(np.where(keep, x, x.dtype.type(-np.inf)))


def soft_cross_entropy(x: Array, targets: Array) -> Array:
    return -row_sum(targets * log_softmax(x))[:, 0]


def mean_cross_entropy(x: Array, labels: Array) -> Array:
    return np.asarray(row_sum(cross_entropy(x, labels))[0] / len(x), x.dtype)


def attention(q: Array, k: Array, v: Array, causal: bool = False) -> Array:
    p = softmax(attention_scores(q, k, causal).astype(q.dtype))
    return np.asarray(widen(p) @ widen(v), q.dtype)
