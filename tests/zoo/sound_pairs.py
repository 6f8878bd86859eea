"""Sound kernels, each with a plain reference, and ordinary and hard arguments for both."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F

from softfuzz.core.arrays import as_tensor
from softfuzz.implementations.outputs import as_array
from zoo import attention_kernels, fused_kernels, gpu_kernels, kernels

from .plain_references import reference_of

DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Sound:
    name: str
    kernel: Callable
    reference: Callable
    arguments: Callable  # from a level of hardness to float32 arguments, at random
    op: str | None = None  # whose inputs suit it, if any does
    grad: bool = False
    dtypes: tuple = DTYPES
    options: dict = field(default_factory=dict)

    def drawn(self, level, dtype):
        given = (
            each.to(getattr(torch, dtype)) if each.is_floating_point() else each
            for each in self.arguments(level)
        )
        return [
            each.requires_grad_(self.grad) if each.is_floating_point() else each for each in given
        ]


def _one_over_many_tiny(rows, n):
    """As a language model's: a running float32 total loses most of these terms whole."""
    x = torch.randn(rows, n) * 2 - 125
    return x.scatter(1, torch.randint(n, (rows, 1)), -105.0)


LOGITS = (
    lambda: torch.randn(16, 257),
    lambda: torch.randn(300, 5) * 8,
    lambda: torch.randn(8, 1000) * 3 + 100,
    lambda: _one_over_many_tiny(2, 20000),
    lambda: torch.randint(3, (4, 4097)) * 0.3,
)
HEADS = ((33, 1.0, 0.0), (130, 3.0, 0.0), (257, 0.1, 2.0), (3, 2.0, 0.0), (64, 8.0, 1.0))
LEVELS = range(len(LOGITS))


def _rows(op):
    def arguments(level):
        x = LOGITS[level]()
        if op.endswith("_vjp"):
            return x, torch.randn(x.shape) + level % 2
        if op == "kl_divergence":
            return x, x + torch.randn(x.shape) * (1 + level)
        if op == "soft_cross_entropy":
            return x, torch.randn(x.shape).softmax(-1)
        if op == "masked_softmax":
            return x, (torch.rand(x.shape) < 0.7).index_fill(1, torch.tensor(0), True)
        if op.endswith("cross_entropy"):
            return x, torch.where(
                torch.rand(len(x)) < 0.3, x.argmax(-1), torch.randint(x.shape[1], x.shape[:1])
            )
        return (x,)

    return arguments


def _heads(level):
    length, scale, mean = HEADS[level]
    q, k, v = torch.randn(3, 1, 2, length, 64)
    return q * scale, k, v + mean


def _head(level):
    rows, scale = (24, 7, 64, 2, 33)[level], (1, 4, 0.1, 1, 10)[level]
    labels = torch.randint(300, (rows,))
    labels[1::5] = -100
    return torch.randn(rows, 96) * scale, torch.randn(300, 96) / 10, labels


def _on_tensors(variant, op):
    def run(*tensors):
        result = as_tensor(np.asarray(variant.kernel(op)(*map(as_array, tensors))))
        return result[:, 0] if op == "logsumexp" else result

    return run


def _textbook():
    ops = ("softmax", "log_softmax", "logsumexp", "cross_entropy", "softmax_vjp", "log_softmax_vjp")
    for variant in kernels.SOUND:
        for op in ("attention",) if variant is kernels.Flash else ops:
            arguments = _heads if op == "attention" else _rows(op)
            yield Sound(
                f"{variant.__name__} {op}",
                _on_tensors(variant(), op),
                reference_of(op),
                arguments,
                op,
            )


def _gpu_models():
    for model, (ops, dtypes) in gpu_kernels.MODELS.items():
        for op in ops:
            for name, direction in (("mixed", None), ("up", 1)):
                kernel, arguments = (
                    _on_tensors(model(direction), op),
                    _heads if op == "attention" else _rows(op),
                )
                yield Sound(
                    f"{model.__name__} {name} {op}",
                    kernel,
                    reference_of(op),
                    arguments,
                    op,
                    dtypes=dtypes,
                )


def _fused():
    for op, params in fused_kernels.SETTINGS:
        if op in ("weighted_logsumexp", "merge_attention"):
            continue
        for variant in fused_kernels.sound_variants(params, "bfloat16"):
            dtypes = ("bfloat16",) if variant is fused_kernels.InTheDtype else DTYPES
            name, kernel = f"{variant.__name__} {op} {params}", variant(**params).kernel(op)
            yield Sound(
                name,
                kernel,
                reference_of(op, **params),
                _rows(op),
                op,
                True,
                dtypes,
                {"params": params},
            )


def _written_out(q, k, v, causal):
    """Every step in the dtype, as eager code has it."""
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if causal:
        scores = scores.masked_fill(
            torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf
        )
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return (weights / weights.sum(-1, keepdim=True)) @ v


def _attention():
    for causal in (False, True):
        fused = reference_of("attention", causal)

        def eager(q, k, v, causal=causal):
            return _written_out(q, k, v, causal)

        variants = {
            each.__name__: each(causal=causal).kernel("attention")
            for each in attention_kernels.SOUND
        }
        for name, kernel in (variants | {"PyTorch": fused, "WrittenOut": eager}).items():
            for against, reference in (("sdpa", fused), ("steps", eager)):
                label = f"{name} {'causal ' * causal}attention against {against}"
                yield Sound(label, kernel, reference, _heads, grad=True)


def linear_loss(h, w, labels):
    return F.cross_entropy(F.linear(h, w).float(), labels)


class _Recomputed(torch.autograd.Function):
    """It saves only a float32 logsumexp, and works the logits out again for the gradient."""

    @staticmethod
    def forward(context, h, w, labels):
        kept = labels >= 0
        totals = [(h.float() @ part.float().T).logsumexp(-1) for part in w.split(128)]
        lse = torch.stack(totals).logsumexp(0)
        context.save_for_backward(h, w, labels, lse)
        return (
            (lse - (h.float() * w[labels.clamp(min=0)].float()).sum(-1)) * kept
        ).sum() / kept.sum()

    @staticmethod
    def backward(context, g):
        h, w, labels, lse = context.saved_tensors
        kept = labels >= 0
        slope = (h.float() @ w.float().T - lse[:, None]).exp() - F.one_hot(
            labels.clamp(min=0), len(w)
        )
        slope = (slope * kept[:, None]).to(h.dtype).float() * (g / kept.sum())
        return (slope @ w.float()).to(h.dtype), (slope.T @ h.float()).to(h.dtype), None


def _in_chunks(h, w, labels):
    chunks = zip(h.split(16), labels.split(16), strict=True)
    losses = [F.cross_entropy(F.linear(a, w).float(), b, reduction="sum") for a, b in chunks]
    return sum(losses) / (labels >= 0).sum()


def _in_the_dtype(h, w, labels):
    """PyTorch's own mean adds up its rows in 16 bits on a CPU, which is not sound."""
    losses = F.cross_entropy(h @ w.T, labels, reduction="none")
    return (losses.float().sum() / (labels >= 0).sum()).to(h.dtype)


def _linear_losses():
    variants = {
        "Recomputed": _Recomputed.apply,
        "InChunks": _in_chunks,
        "InFloat32": lambda h, w, labels: linear_loss(h.float(), w.float(), labels),
        "InTheDtype": _in_the_dtype,
    }
    for name, kernel in variants.items():
        yield Sound(f"{name} linear loss", kernel, linear_loss, _head, grad=True)


def router(h, w, labels):
    weights, experts = F.linear(h, w[:16]).softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True), experts


def _logits_first(h, w, labels):
    logits, experts = F.linear(h.float(), w[:16].float()).topk(2)
    return logits.softmax(-1).to(h.dtype), experts


def _one_pass_divergence(x, y):
    """The maxima are taken out first, and each row is read once."""
    x, y = (each.float() - each.detach().amax(-1, keepdim=True) for each in (x, y))
    return (y.softmax(-1) * (y - x)).sum(-1) - y.logsumexp(-1) + x.logsumexp(-1)


SOUND = [
    *_textbook(),
    *_gpu_models(),
    *_fused(),
    *_attention(),
    *_linear_losses(),
    Sound("LogitsFirst router", _logits_first, router, _head, grad=True),
    Sound("PyTorch router", router, router, _head, grad=True),
    Sound(
        "OnePass kl_divergence",
        _one_pass_divergence,
        reference_of("kl_divergence"),
        _rows("kl_divergence"),
        grad=True,
    ),
]
