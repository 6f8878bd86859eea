"""log1p of the other terms, so that tiny results are accurate too."""

import numpy as np

from ...core.dtypes import Floats
from .arrays import finite_or_zero, one_hot, pick, row_max, row_sum, widen


def split(x: Floats) -> tuple[np.ndarray, Floats, Floats, Floats]:
    """Where the maximum is, the shift, the exponentials, and the sum of all but the maximum's."""
    x = widen(x)
    top = one_hot(x.argmax(axis=-1), x.shape[1])
    shift = finite_or_zero(row_max(x))
    exponentials = np.exp(x - shift)
    return top, shift, exponentials, row_sum(np.where(top, exponentials - 1, exponentials))


def steps(x: Floats) -> tuple[Floats, Floats, Floats]:
    """The shift, the exponentials and their sum."""
    _, shift, exponentials, others = split(x)
    return shift, exponentials, 1 + others


def softmax(x: Floats) -> Floats:
    _, exponentials, total = steps(x)
    return (exponentials / total).astype(x.dtype, copy=False)


def log_softmax(x: Floats) -> Floats:
    _, shift, _, others = split(x)
    return ((widen(x) - shift) - np.log1p(others)).astype(x.dtype, copy=False)


def logsumexp(x: Floats) -> Floats:
    _, shift, _, others = split(x)
    return (shift + np.log1p(others))[:, 0].astype(x.dtype)


def cross_entropy(x: Floats, labels: np.ndarray) -> Floats:
    return -pick(log_softmax(x), labels)


def cross_entropy_grad(x: Floats, labels: np.ndarray) -> Floats:
    top, _, exponentials, others = split(x)
    label = one_hot(labels, x.shape[1])
    # At the maximum, p − 1 would cancel; it is minus the sum of the other probabilities.
    gradient = np.where(top & label, -others / (1 + others), exponentials / (1 + others) - label)
    return gradient.astype(x.dtype, copy=False)


def logsumexp_grad(x: Floats) -> Floats:
    return softmax(x)


def softmax_vjp(x: Floats, g: Floats) -> Floats:
    p, g = softmax(widen(x)), widen(g)
    # The result ignores a shift of g, and this one removes the term that would cancel.
    g = g - pick(g, widen(x).argmax(axis=-1))[:, None]
    return (p * (g - row_sum(p * g))).astype(x.dtype, copy=False)


def log_softmax_vjp(x: Floats, g: Floats) -> Floats:
    top, _, exponentials, others = split(x)
    p, g = exponentials / (1 + others), widen(g)
    # At the maximum, g − p·Σg would cancel; it is g·(1 − p) less p times the other cotangents.
    at_top = g * (others / (1 + others)) - p * row_sum(np.where(top, 0, g))
    return np.where(top, at_top, g - p * row_sum(g)).astype(x.dtype, copy=False)


def linear_classifier(X: Floats, W: Floats, labels: np.ndarray) -> tuple[Floats, Floats]:
    scores = widen(X) @ widen(W)
    dW = widen(X).T @ cross_entropy_grad(scores, labels) / len(X)
    return np.asarray(cross_entropy(scores, labels).mean(), W.dtype), dW.astype(W.dtype)
