"""Row operations that the built-ins share."""

import numpy as np

from ...core.dtypes import Floats


def widen(x: Floats) -> Floats:
    """float32 for narrower types."""
    return x.astype(np.float32) if x.itemsize <= 2 else x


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


def scaled(x: Floats, softcap: float | None = None, temperature: float = 1.0) -> Floats:
    if softcap:
        x = np.asarray(softcap * np.tanh(x / softcap), x.dtype)
    return np.asarray(x / temperature, x.dtype)


def slope(x: Floats, softcap: float | None = None, temperature: float = 1.0) -> Floats | float:
    """The derivative of `scaled`."""
    return (1 - np.tanh(x / softcap) ** 2 if softcap else 1.0) / temperature


def weighted(weights: Floats, values: Floats) -> Floats:
    """A product in which a zero weight gives 0, even beside an infinity."""
    return weights * np.where(weights == 0, 0, values)


def by_query_head(array: Floats, q: Floats) -> Floats:
    """k or v, with each head repeated for the query heads that share it."""
    return widen(array).repeat(q.shape[-3] // array.shape[-3], axis=-3)


def attention_scores(
    q: Floats,
    k: Floats,
    bias: Floats | float = 0.0,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    window: int | None = None,
    align: str = "top-left",
) -> Floats:
    products: Floats = widen(q) @ by_query_head(k, q).swapaxes(-1, -2)
    scores = scaled(products * (scale or q.shape[-1] ** -0.5), softcap)
    scores += bias
    if not causal:
        return scores
    queries, keys = scores.shape[-2:]
    back = np.arange(queries)[:, None] - np.arange(keys)  # how far before the query each key is
    if align == "bottom-right":
        back += keys - queries
    return np.where((back >= 0) & (back < (window or np.inf)), scores, -np.inf)


def as_bias(keep: np.ndarray) -> Floats:
    return np.where(keep, np.float32(0), np.float32(-np.inf))
