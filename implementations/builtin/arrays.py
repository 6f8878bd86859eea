"""Row operations that the built-ins share."""

import numpy as np

from ...core.dtypes import Floats


def widen(x: Floats) -> Floats:
    """float32 for the half types."""
    return x.astype(np.float32) if x.itemsize == 2 else x


def row_max(x: Floats) -> Floats:
    return np.asarray(x.max(axis=-1, keepdims=True))


def finite_or_zero(shift: Floats) -> Floats:
    """inf − inf is NaN, so a maximum that is not finite cannot be the shift."""
    return np.where(np.isfinite(shift), shift, 0)


def row_sum(x: Floats) -> Floats:
    """Pairwise in float32 or better, then rounded to the dtype."""
    return np.asarray(np.ascontiguousarray(widen(x)).sum(axis=-1, keepdims=True), x.dtype)


def pick(x: Floats, labels: np.ndarray) -> Floats:
    return np.asarray(x[np.arange(len(x)), labels])


def one_hot(labels: np.ndarray, n: int) -> np.ndarray:
    return np.asarray(np.arange(n) == labels[:, None])


def attention_scores(q: Floats, k: Floats, causal: bool) -> Floats:
    scores: Floats = widen(q) @ widen(k).swapaxes(-1, -2) / q.shape[-1] ** 0.5
    return np.where(np.tri(q.shape[-2], k.shape[-2]) == 1, scores, -np.inf) if causal else scores
