"""No shift; every step rounds to the dtype."""

import numpy as np

from ...core.dtypes import Floats
from .arrays import attention_scores, one_hot, pick, row_sum, widen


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


def cross_entropy(x: Floats, labels: np.ndarray) -> Floats:
    return -np.log(pick(softmax(x), labels))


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


def mean_cross_entropy(x: Floats, labels: np.ndarray) -> Floats:
    return np.asarray(row_sum(cross_entropy(x, labels))[0] / len(x), x.dtype)


def attention(q: Floats, k: Floats, v: Floats, causal: bool = False) -> Floats:
    p = softmax(attention_scores(q, k, causal).astype(q.dtype))
    return np.asarray(widen(p) @ widen(v), q.dtype)
