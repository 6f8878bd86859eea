"""Through x − logsumexp(x); every step rounds to the dtype."""

import numpy as np

from ...core.dtypes import Array
from .arrays import finite_or_zero, one_hot, pick, row_max, row_sum


def steps(x: Array) -> tuple[Array, Array, Array]:
    """The shift, the exponentials and their sum, which should be 1."""
    shift = logsumexp(x)[:, None]
    exponentials = np.exp(x - shift)
    return shift, exponentials, row_sum(exponentials)


def logsumexp(x: Array) -> Array:
    peak = finite_or_zero(row_max(x)).astype(x.dtype)
    return (peak + np.log(row_sum(np.exp(x - peak))))[:, 0]


def log_softmax(x: Array) -> Array:
    return x - logsumexp(x)[:, None]


def softmax(x: Array) -> Array:
    return np.exp(log_softmax(x))


def cross_entropy(x: Array, labels: Array) -> Array:
    return logsumexp(x) - pick(x, labels)


def cross_entropy_grad(x: Array, labels: Array) -> Array:
    return softmax(x) - one_hot(labels, x.shape[1]).astype(x.dtype)


def logsumexp_grad(x: Array) -> Array:
    return softmax(x)


def softmax_vjp(x: Array, g: Array) -> Array:
    p = softmax(x)
    return p * (g - row_sum(p * g))


def log_softmax_vjp(x: Array, g: Array) -> Array:
    return g - softmax(x) * row_sum(g)
