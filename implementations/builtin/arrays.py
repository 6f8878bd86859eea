"""Row operations that the built-ins share."""

import numpy as np

from ...core.dtypes import Array


def widen(x: Array) -> Array:
    """float32 for the half types."""
    return x.astype(np.float32) if x.itemsize == 2 else x


def row_max(x: Array) -> Array:
    return np.asarray(x.max(axis=-1, keepdims=True))


def finite_or_zero(shift: Array) -> Array:
    """inf − inf is NaN, so a maximum that is not finite cannot be the shift."""
    return np.where(np.isfinite(shift), shift, 0)


def row_sum(x: Array) -> Array:
    """Pairwise in float32 or better, then rounded to the dtype."""
    return np.asarray(np.ascontiguousarray(widen(x)).sum(axis=-1, keepdims=True), x.dtype)


def pick(x: Array, labels: Array) -> Array:
    return np.asarray(x[np.arange(len(x)), labels])


def one_hot(labels: Array, n: int) -> Array:
    return np.asarray(np.arange(n) == labels[:, None])


def attention_scores(q: Array, k: Array, causal: bool) -> Array:
    scores: Array = widen(q) @ widen(k).swapaxes(-1, -2) / q.shape[-1] ** 0.5
    return np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf) if causal else scores
