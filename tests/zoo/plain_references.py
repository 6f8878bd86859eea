"""Each op as a user would write its reference in PyTorch."""

import math

import torch
import torch.nn.functional as F


def _vjp(forward):
    return lambda x, g: torch.func.vjp(forward, x)[1](g)[0]


def _scaled(x, softcap=None, temperature=None, **others):
    x = softcap * torch.tanh(x / softcap) if softcap else x
    return x / temperature if temperature else x


def _losses(x, labels, label_smoothing=0.0, ignore_index=-100, z_loss=0.0, **others):
    options = {"label_smoothing": label_smoothing, "ignore_index": ignore_index}
    losses = F.cross_entropy(x, labels, reduction="none", **options)
    if z_loss:
        losses = losses + torch.where(labels != ignore_index, z_loss * x.logsumexp(-1) ** 2, 0)
    return losses


def _mean_loss(x, labels, ignore_index=-100, **others):
    return (
        _losses(x, labels, ignore_index=ignore_index, **others).sum()
        / (labels != ignore_index).sum()
    )


def _divergence(x, y, **params):
    log_p = _scaled(y, **params).log_softmax(-1)
    return (log_p.exp() * (log_p - x.log_softmax(-1))).sum(-1)


_ON_LOGITS = {
    "softmax": lambda x, **params: x.softmax(-1),
    "log_softmax": lambda x, **params: x.log_softmax(-1),
    "logsumexp": lambda x, **params: x.logsumexp(-1),
    "logcumsumexp": lambda x, **params: x.logcumsumexp(-1),
    "masked_softmax": lambda x, keep, **params: x.masked_fill(~keep, -math.inf).softmax(-1),
    "entropy": lambda x, **params: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1),
    "kl_divergence": _divergence,
    "cross_entropy": _losses,
    "mean_cross_entropy": _mean_loss,
    "soft_cross_entropy": lambda x, targets: F.cross_entropy(x, targets, reduction="none"),
    "softmax_vjp": _vjp(lambda x: x.softmax(-1)),
    "log_softmax_vjp": _vjp(lambda x: x.log_softmax(-1)),
}


def reference_of(op, causal=False, **params):
    if op == "attention":
        return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    return lambda x, *others: _ON_LOGITS[op](_scaled(x, **params), *others, **params)
