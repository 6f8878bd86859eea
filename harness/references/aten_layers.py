"""PyTorch's losses and layers, spelled out in simpler steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import formula as f
from ..core.errors import UsageError
from ..formula import Traced
from ..formula.rearranging import permuted
from ..formula.traced import lift
from .aten import Rule, safe_softmax, variance
from .aten_moves import known, pad

NONE, MEAN, SUM = range(3)  # how ATen names a loss's reduction


def _reduced(losses: Traced, reduction: int) -> Traced:
    return losses if reduction == NONE else (f.mean if reduction == MEAN else f.sum)(losses, None)


def _nll_loss(
    x: Traced, target: Traced, weight: Traced | None, reduction: int, ignore_index: int
) -> tuple[Traced, Traced]:
    labels = known(target, "labels")
    rows = permuted(x, [0, *range(2, x.ndim), 1]) if x.ndim > 2 else x
    counted = np.asarray(labels != ignore_index)
    labels = np.where(counted, labels, 0)
    if labels.shape != rows.shape[:-1] or labels.min(initial=0) < 0:
        raise IndexError(f"labels of {labels.shape}, from {labels.min()}, do not fit {x.shape}")
    losses, total = -f.take(rows, labels), lift(counted.sum())
    if weight is not None:
        losses = losses * weight[labels]
        total = f.sum(f.where(counted, weight[labels], 0.0), None)
    losses = losses if counted.all() else f.where(counted, losses, 0.0)
    return f.sum(losses, None) / total if reduction == MEAN else _reduced(losses, reduction), total


def _binary_loss(
    x: Traced, target: Traced, weight: Any = None, positive: Any = None, reduction: int = MEAN
) -> Traced:
    """PyTorch's own form, which cancels where x is very negative."""
    log_p = f.log_sigmoid(x)
    losses = (1 - target) * x - (
        log_p if positive is None else log_p * ((positive - 1) * target + 1)
    )
    return _reduced(losses if weight is None else losses * weight, reduction)


def _binary_loss_of_probabilities(
    p: Traced, target: Traced, weight: Any = None, reduction: int = MEAN
) -> Traced:
    """PyTorch holds each log at −100 or above."""
    log_p, log_q = (f.maximum(each, -100.0) for each in (f.log(p), f.log1p(-p)))
    losses = (target - 1) * log_q - target * log_p
    return _reduced(losses if weight is None else losses * weight, reduction)


def _attention(
    q: Traced,
    k: Traced,
    v: Traced,
    dropout: float = 0.0,
    causal: bool = False,
    attn_mask: Traced | None = None,
    scale: float | None = None,
) -> tuple[Traced, Traced]:
    if dropout:
        raise UsageError("The reference's attention has dropout, which is random.")
    if q.shape[1] != k.shape[1]:
        shared = np.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
        k, v = k[:, shared], v[:, shared]
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = f.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -math.inf)
    if attn_mask is None:
        return f.softmax(scores) @ v, f.logsumexp(scores)
    return safe_softmax(scores + attn_mask, -1) @ v, f.logsumexp(scores + attn_mask)


def _normalised(x: Traced, axes: Sequence[int], epsilon: float) -> tuple[Traced, Traced, Traced]:
    mean = f.mean(x, axes, keepdims=True)
    scale = (variance(x, axes, correction=0, keepdim=True) + epsilon) ** -0.5
    # Kernels also form x·scale − mean·scale, whose bound covers (x − mean)·scale.
    return x * scale - mean * scale, mean, scale


def _affine(x: Traced, weight: Traced | None, bias: Traced | None) -> Traced:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Traced, *vectors: Traced | None) -> list[Any]:
    return [None if each is None else each.reshape(-1, *[1] * (x.ndim - 2)) for each in vectors]


def _layer_norm(x: Traced, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Any:
    y, mean, scale = _normalised(x, range(x.ndim - len(shape), x.ndim), epsilon)
    return _affine(y, weight, bias), mean, scale


def _group_norm(x: Traced, weight: Any, bias: Any, *sizes: Any) -> Any:
    *_, groups, epsilon = sizes
    y, mean, scale = _normalised(x.reshape(len(x), groups, -1), [2], epsilon)
    return _affine(y.reshape(x.shape), *_by_channel(x, weight, bias)), mean[..., 0], scale[..., 0]


def _batch_norm(x: Traced, weight: Any, bias: Any, mean: Any, spread: Any, *options: Any) -> Any:
    training, _, epsilon = options
    if training:
        y, mean, scale = _normalised(x, [0, *range(2, x.ndim)], epsilon)
    else:
        mean, scale = _by_channel(x, mean, (spread + epsilon) ** -0.5)
        y = x * scale - mean * scale
    return _affine(y, *_by_channel(x, weight, bias)), mean.reshape(-1), scale.reshape(-1)


def _windows(
    x: Traced, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any, fill: float
) -> Traced:
    """(batch, channels, *space) as (batch, channels, *positions, entries in a window)."""
    rank = len(kernel)
    stride, padding, dilation = (
        np.broadcast_to(each, rank) for each in (stride, padding, dilation)
    )
    x = pad(x, np.repeat(padding[::-1], 2).tolist(), fill)
    reach = dilation * (np.array(kernel) - 1)
    starts = np.ix_(*map(np.arange, [0] * rank, x.shape[-rank:] - reach, stride))
    offsets = np.indices(kernel).reshape(rank, -1) * dilation[:, None]
    return x[(..., *(start[..., None] + offsets[axis] for axis, start in enumerate(starts)))]


def _convolution(x: Traced, weight: Traced, bias: Any, *options: Any) -> Traced:
    stride, padding, dilation, transposed, extra, groups = options
    kernel, rank = weight.shape[2:], weight.ndim - 2
    if transposed:  # the same as a plain one, with the kernel reversed, on x spread out by zeros
        settings = np.broadcast_arrays(kernel, stride, padding, dilation, extra)
        for axis, (size, step, cut, gap, more) in enumerate(zip(*settings, strict=True), start=2):
            margin, n = gap * (size - 1) - cut, x.shape[axis]
            at, between = np.divmod(np.arange(-margin, (n - 1) * step + 1 + margin + more), step)
            kept = (between == 0) & (at >= 0) & (at < n)
            spread = x[(*[slice(None)] * axis, at.clip(0, n - 1))]
            x = f.where(kept.reshape(-1, *[1] * (x.ndim - 1 - axis)), spread, 0.0)
        weight = weight[(..., *[slice(None, None, -1)] * rank)]
        weight = weight.reshape(groups, -1, weight.shape[1], math.prod(kernel)).swapaxes(1, 2)
        weight, stride, padding = weight.reshape(groups * weight.shape[1], -1), 1, 0
    windows = _windows(x, kernel, stride, padding, dilation, 0.0)
    space = windows.shape[2:-1]
    columns = windows.reshape(len(x), groups, -1, math.prod(space), math.prod(kernel)).mT
    rows = weight.reshape(groups, len(weight) // groups, -1)
    y = (rows @ columns.reshape(len(x), groups, -1, math.prod(space))).reshape(len(x), -1, *space)
    return _affine(y, None, *_by_channel(y, bias))


def _pooled(x: Traced, rank: int, kernel: Any, stride: Any, ceil: bool, *more: Any) -> Traced:
    if ceil:
        raise UsageError("The reference pools with ceil_mode, which softfuzz has no rule for.")
    return _windows(x, np.broadcast_to(kernel, rank).tolist(), stride or kernel, *more)


def _max_pool(rank: int) -> Rule:
    def rule(
        x: Traced,
        kernel: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil: bool = False,
    ) -> tuple[Traced, Traced]:
        largest = f.amax(_pooled(x, rank, kernel, stride, ceil, padding, dilation, -math.inf))
        return largest, largest * math.nan  # its indices are not followed

    return rule


def _average_pool(rank: int) -> Rule:
    def rule(
        x: Traced,
        kernel: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil: bool = False,
        count_padding: bool = True,
        divisor: int | None = None,
    ) -> Traced:
        def windows(x: Traced) -> Traced:
            return _pooled(x, rank, kernel, stride, ceil, padding, 1, 0.0)

        if count_padding and not divisor:
            return f.mean(windows(x))
        return f.sum(windows(x)) / (divisor or f.sum(windows(lift(np.ones(x.shape[-rank:])))))

    return rule


def _squared_error(a: Traced, b: Traced, reduction: int = MEAN) -> Traced:
    return _reduced((a - b) ** 2, reduction)


LAYERS: dict[str, Callable[..., Any]] = {
    "nll_loss_forward": _nll_loss,
    "nll_loss2d_forward": _nll_loss,
    "binary_cross_entropy_with_logits": _binary_loss,
    "binary_cross_entropy": _binary_loss_of_probabilities,
    "mse_loss": _squared_error,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "convolution": _convolution,
    **{f"max_pool{rank}d_with_indices": _max_pool(rank) for rank in (2, 3)},
    **{f"avg_pool{rank}d": _average_pool(rank) for rank in (2, 3)},
}
