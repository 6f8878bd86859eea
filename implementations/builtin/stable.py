"""The textbook shift by the maximum; half types work in float32."""

import numpy as np

from ...core.dtypes import Array
from .arrays import attention_scores, finite_or_zero, one_hot, pick, row_max, row_sum, widen


def steps(x: Array) -> tuple[Array, Array, Array]:
    """The shift, the exponentials and their sum."""
    x = widen(x)
    shift = finite_or_zero(row_max(x))
    exponentials = np.exp(x - shift)
    return shift, exponentials, row_sum(exponentials)


def softmax(x: Array) -> Array:
    _, exponentials, total = steps(x)
    return (exponentials / total).astype(x.dtype, copy=False)


def log_softmax(x: Array) -> Array:
    shift, _, total = steps(x)
    # Subtract the two terms in turn: shift + log(total) would round to shift at a large offset.
    return ((widen(x) - shift) - np.log(total)).astype(x.dtype, copy=False)


def logsumexp(x: Array) -> Array:
    shift, _, total = steps(x)
    return (shift + np.log(total))[:, 0].astype(x.dtype)


def cross_entropy(x: Array, labels: Array) -> Array:
    return -pick(log_softmax(x), labels)


def cross_entropy_grad(x: Array, labels: Array) -> Array:
    return (softmax(widen(x)) - one_hot(labels, x.shape[1])).astype(x.dtype, copy=False)


def logsumexp_grad(x: Array) -> Array:
    return softmax(x)


def softmax_vjp(x: Array, g: Array) -> Array:
    p, g = softmax(widen(x)), widen(g)
    return (p * (g - row_sum(p * g))).astype(x.dtype, copy=False)


def log_softmax_vjp(x: Array, g: Array) -> Array:
    p, g = softmax(widen(x)), widen(g)
    return (g - p * row_sum(g)).astype(x.dtype, copy=False)


def linear_classifier(X: Array, W: Array, labels: Array) -> tuple[Array, Array]:
    scores = widen(X) @ widen(W)
    dW = widen(X).T @ cross_entropy_grad(scores, labels) / len(X)
    return mean_cross_entropy(scores, labels).astype(W.dtype), dW.astype(W.dtype)


def masked_softmax(x: Array, keep: Array) -> Array:
    return softmax(np.where(keep, widen(x), -np.inf)).astype(x.dtype, copy=False)


def soft_cross_entropy(x: Array, targets: Array) -> Array:
    # 0 × −inf is NaN, but a zero target adds nothing.
    terms = np.where(targets == 0, 0, widen(targets) * log_softmax(widen(x)))
    return -row_sum(terms)[:, 0].astype(x.dtype)


def mean_cross_entropy(x: Array, labels: Array) -> Array:
    return np.asarray(cross_entropy(widen(x), labels).mean(), x.dtype)


def attention(q: Array, k: Array, v: Array, causal: bool = False) -> Array:
    return np.asarray(softmax(attention_scores(q, k, causal)) @ widen(v), q.dtype)
