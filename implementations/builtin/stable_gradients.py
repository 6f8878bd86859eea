"""The gradients of the `stable` built-in.

Where the forward op gives one value for each row, or one in all, the caller multiplies by its
cotangent.
"""

from typing import Any

import numpy as np

from ...core.dtypes import Floats
from .arrays import as_bias, attention_scores, by_query_head, one_hot, row_sum, weighted, widen
from .stable import log_softmax, logsumexp, mean_cross_entropy, softmax, steps


def logsumexp_grad(x: Floats) -> Floats:
    return softmax(x)


def softmax_vjp(x: Floats, g: Floats) -> Floats:
    p, g = softmax(widen(x)), widen(g)
    return (p * (g - row_sum(p * g))).astype(x.dtype, copy=False)


def log_softmax_vjp(x: Floats, g: Floats) -> Floats:
    p, g = softmax(widen(x)), widen(g)
    return (g - p * row_sum(g)).astype(x.dtype, copy=False)


def cross_entropy_grad(
    x: Floats,
    labels: np.ndarray,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    z_loss: float = 0.0,
) -> Floats:
    p = softmax(widen(x))
    gradient = p - (1 - label_smoothing) * one_hot(labels, x.shape[1]).astype(p.dtype)
    if label_smoothing:
        gradient -= label_smoothing / x.shape[1]
    if z_loss:
        gradient += 2 * z_loss * logsumexp(widen(x))[:, None] * p
    return np.where((labels != ignore_index)[:, None], gradient, 0).astype(x.dtype)


def mean_cross_entropy_grad(x: Floats, labels: np.ndarray, **params: Any) -> Floats:
    counted = int(np.sum(labels != params.get("ignore_index")))
    return np.asarray(cross_entropy_grad(widen(x), labels, **params) / counted, x.dtype)


def soft_cross_entropy_grad(x: Floats, targets: Floats) -> Floats:
    return np.asarray(softmax(widen(x)) - widen(targets), x.dtype)


def masked_softmax_grad(x: Floats, keep: np.ndarray, g: Floats) -> Floats:
    return softmax_vjp(np.where(keep, widen(x), -np.inf), g).astype(x.dtype)


def entropy_grad(x: Floats) -> Floats:
    log_p = log_softmax(widen(x))
    terms = weighted(np.exp(log_p), log_p)
    return np.asarray(np.exp(log_p) * row_sum(terms) - terms, x.dtype)


def kl_divergence_grad(x: Floats, y: Floats) -> Floats:
    return np.asarray(softmax(widen(x)) - softmax(widen(y)), x.dtype)


def weighted_logsumexp_grad(x: Floats, b: Floats) -> Floats:
    terms = widen(b) * steps(np.where(b == 0, -np.inf, widen(x)))[1]
    return np.asarray(terms / row_sum(terms), x.dtype)


def logcumsumexp_grad(x: Floats, g: Floats) -> Floats:
    y = np.logaddexp.accumulate(widen(x), axis=-1)

    def part(cotangent: Floats) -> Floats:
        terms = np.log(cotangent.clip(0)) - y
        return np.exp(np.logaddexp.accumulate(terms[:, ::-1], axis=-1)[:, ::-1] + widen(x))

    return np.asarray(part(widen(g)) - part(-widen(g)), x.dtype)


def linear_classifier(X: Floats, W: Floats, labels: np.ndarray) -> tuple[Floats, Floats]:
    scores = widen(X) @ widen(W)
    dW = widen(X).T @ cross_entropy_grad(scores, labels) / len(X)
    return mean_cross_entropy(scores, labels).astype(W.dtype), dW.astype(W.dtype)


def biased_attention_grad(
    q: Floats, k: Floats, v: Floats, bias: Floats | float, g: Floats, **params: Any
) -> tuple[Floats, Floats, Floats]:
    scale, softcap = params.get("scale") or q.shape[-1] ** -0.5, params.get("softcap")
    scores = attention_scores(q, k, bias, **params)
    of_scores = softmax_vjp(scores, widen(g) @ by_query_head(v, q).swapaxes(-1, -2)) * scale
    if softcap:
        of_scores *= 1 - (attention_scores(q, k, scale=scale, softcap=softcap) / softcap) ** 2

    def by_key_head(array: Floats) -> Floats:
        return np.asarray(array.reshape(*k.shape[:2], -1, *array.shape[2:]).sum(axis=2), q.dtype)

    return (
        np.asarray(of_scores @ by_query_head(k, q), q.dtype),
        by_key_head(of_scores.swapaxes(-1, -2) @ widen(q)),
        by_key_head(softmax(scores).swapaxes(-1, -2) @ widen(g)),
    )


def attention_grad(q: Floats, k: Floats, v: Floats, g: Floats, **params: Any) -> tuple[Floats, ...]:
    return biased_attention_grad(q, k, v, 0.0, g, **params)


def masked_attention_grad(
    q: Floats, k: Floats, v: Floats, keep: np.ndarray, g: Floats, **params: Any
) -> tuple[Floats, ...]:
    return biased_attention_grad(q, k, v, as_bias(keep), g, **params)


def merge_attention_grad(
    a: Floats, lse_a: Floats, b: Floats, lse_b: Floats, g_y: Floats, g_lse: Floats
) -> tuple[Floats, ...]:
    both, g = widen(np.stack([lse_a, lse_b], axis=1)), widen(g_y)
    weights = softmax(both)
    of_weights = np.concatenate([row_sum(g * widen(a)), row_sum(g * widen(b))], axis=1)
    of_both = softmax_vjp(both, of_weights) + widen(g_lse)[:, None] * weights
    gradients = (weights[:, :1] * g, of_both[:, 0], weights[:, 1:] * g, of_both[:, 1])
    return tuple(gradient.astype(a.dtype) for gradient in gradients)
