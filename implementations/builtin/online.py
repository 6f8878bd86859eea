"""One blocked pass with a running maximum; half types in float32.

After Milakov and Gimelshein, "Online normalizer calculation for softmax" (2018).
"""

from typing import Any

import numpy as np

from ...core.dtypes import Floats
from .arrays import attention_scores, by_query_head, finite_or_zero, pick, row_max, row_sum, widen

BLOCK = 1024


def shift_and_total(x: Floats) -> tuple[Floats, Floats]:
    peak = np.full_like(x[..., :1], -np.inf)
    shift, total = np.zeros_like(peak), np.zeros_like(peak)
    for start in range(0, x.shape[-1], BLOCK):
        block = x[..., start : start + BLOCK]
        previous, peak = peak, np.maximum(peak, row_max(block))
        shift = finite_or_zero(peak)
        # The sum so far was taken under the previous maximum, so rescale it to the new one.
        total = total * np.exp(previous - shift) + row_sum(np.exp(block - shift))
    return shift, total


def steps(x: Floats) -> tuple[Floats, Floats, Floats]:
    """The shift, the exponentials and their sum."""
    x = widen(x)
    shift, total = shift_and_total(x)
    return shift, np.exp(x - shift), total


def softmax(x: Floats) -> Floats:
    _, exponentials, total = steps(x)
    return (exponentials / total).astype(x.dtype, copy=False)


def log_softmax(x: Floats) -> Floats:
    shift, total = shift_and_total(widen(x))
    return ((widen(x) - shift) - np.log(total)).astype(x.dtype, copy=False)


def logsumexp(x: Floats) -> Floats:
    shift, total = shift_and_total(widen(x))
    return (shift + np.log(total))[:, 0].astype(x.dtype)


def cross_entropy(x: Floats, labels: np.ndarray) -> Floats:
    return -pick(log_softmax(x), labels)


def attention(q: Floats, k: Floats, v: Floats, **params: Any) -> Floats:
    return np.asarray(softmax(attention_scores(q, k, **params)) @ by_query_head(v, q), q.dtype)
