"""The textbook shift by the maximum; half types work in float32."""

import numpy as np

from ...core.dtypes import Floats
from .arrays import attention_scores, finite_or_zero, one_hot, pick, row_max, row_sum, widen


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


def cross_entropy(x: Floats, labels: np.ndarray) -> Floats:
    return -pick(log_softmax(x), labels)


def cross_entropy_grad(x: Floats, labels: np.ndarray) -> Floats:
    return np.asarray(softmax(widen(x)) - one_hot(labels, x.shape[1]), x.dtype)


def logsumexp_grad(x: Floats) -> Floats:
    return softmax(x)


def softmax_vjp(x: Floats, g: Floats) -> Floats:
    p, g = softmax(widen(x)), widen(g)
    return (p * (g - row_sum(p * g))).astype(x.dtype, copy=False)


def log_softmax_vjp(x: Floats, g: Floats) -> Floats:
    p, g = softmax(widen(x)), widen(g)
    return (g - p * row_sum(g)).astype(x.dtype, copy=False)


def linear_classifier(X: Floats, W: Floats, labels: np.ndarray) -> tuple[Floats, Floats]:
    scores = widen(X) @ widen(W)
    dW = widen(X).T @ cross_entropy_grad(scores, labels) / len(X)
    return mean_cross_entropy(scores, labels).astype(W.dtype), dW.astype(W.dtype)


def masked_softmax(x: Floats, keep: np.ndarray) -> Floats:
    return softmax(np.where(keep, widen(x), -np.inf)).astype(x.dtype, copy=False)


def soft_cross_entropy(x: Floats, targets: Floats) -> Floats:
    # 0 × −inf is NaN, but a zero target adds nothing.
    terms = np.where(targets == 0, 0, widen(targets) * log_softmax(widen(x)))
    return -row_sum(terms)[:, 0].astype(x.dtype)


def mean_cross_entropy(x: Floats, labels: np.ndarray) -> Floats:
    return np.asarray(cross_entropy(widen(x), labels).mean(), x.dtype)


def attention(q: Floats, k: Floats, v: Floats, causal: bool = False) -> Floats:
    return np.asarray(softmax(attention_scores(q, k, causal)) @ widen(v), q.dtype)
