"""Through x − logsumexp(x); every step rounds to the dtype."""

import numpy as np

from ...core.dtypes import Floats
from .arrays import finite_or_zero, one_hot, pick, row_max, row_sum


def steps(x: Floats) -> tuple[Floats, Floats, Floats]:
    """The shift, the exponentials and their sum, which should be 1."""
    shift = logsumexp(x)[:, None]
    exponentials = np.exp(x - shift)
    return shift, exponentials, row_sum(exponentials)


def logsumexp(x: Floats) -> Floats:
    peak = finite_or_zero(row_max(x)).astype(x.dtype)
    return (peak + np.log(row_sum(np.exp(x - peak))))[:, 0]


def log_softmax(x: Floats) -> Floats:
    return x - logsumexp(x)[:, None]


def softmax(x: Floats) -> Floats:
    return np.exp(log_softmax(x))


def cross_entropy(x: Floats, labels: np.ndarray) -> Floats:
    return logsumexp(x) - pick(x, labels)


def cross_entropy_grad(x: Floats, labels: np.ndarray) -> Floats:
    return softmax(x) - one_hot(labels, x.shape[1]).astype(x.dtype)


def logsumexp_grad(x: Floats) -> Floats:
    return softmax(x)


def softmax_vjp(x: Floats, g: Floats) -> Floats:
    p = softmax(x)
    return p * (g - row_sum(p * g))


def log_softmax_vjp(x: Floats, g: Floats) -> Floats:
    return g - softmax(x) * row_sum(g)
