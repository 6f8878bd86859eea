"""Sixty faults in fused losses, attention, routers and backward passes, for the diagnosis.

Their kinds follow public bug reports, which are cited where one is behind a fault. The labels are
model-labelled: the causes that describe each fault, and text from the step that it is in.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

INF = math.inf


@dataclass(frozen=True)
class Fault:
    name: str
    make: Callable  # from a fault's name, or "" for none, to a kernel
    options: dict
    causes: tuple
    step: str

    def __str__(self):
        return self.name


def through(dtype, x):
    return x.to(dtype).to(x.dtype)


def differentiable(forward, backward):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, *arguments):
            context.arguments = arguments
            return forward(*arguments)

        @staticmethod
        def backward(context, g):
            found = backward(*context.arguments, g)
            return *found, *[None] * (len(context.arguments) - len(found))

    return lambda *arguments: Kernel.apply(*arguments)


def fused_loss(fault, label_smoothing=0.0, z_loss=0.0, softcap=None, ignore_index=None, mean=False):
    def capped(x):
        if fault == "fast tanh":
            return softcap * (1 - 2 / ((2 * x / softcap).exp() + 1)).where(x < 44 * softcap, INF)
        x = softcap * (x / softcap).tanh() if softcap else x
        return through(torch.bfloat16, x) if fault == "capped logits in bfloat16" else x

    def log_probabilities(x):
        top = x.amax(1, keepdim=True)
        terms = (x - top).exp()
        if fault == "no rescale":
            terms = torch.cat([(b - b.amax(1, keepdim=True)).exp() for b in x.split(32, 1)], 1)
        if fault == "no last block" and x.shape[1] > 16:
            terms = terms[:, : x.shape[1] // 16 * 16]
        total = terms.sum(1, keepdim=True)
        total = through(torch.float16, total) if fault == "sum in float16" else total
        if fault == "epsilon in the log":
            return (terms / total + 1e-9).log(), top + total.log()
        return x - top - total.log(), top + total.log()

    def weights(x, labels):
        kept = labels != ignore_index if ignore_index else torch.ones_like(labels).bool()
        return kept, functional.one_hot(labels * kept, x.shape[1]).to(x)

    def forward(x, labels):
        (log_p, log_z), (kept, hot) = log_probabilities(capped(x)), weights(x, labels)
        loss = -log_p.where(hot > 0, 0).sum(1)
        if label_smoothing and fault != "smoothing is not passed on":
            mass = 1 - label_smoothing if fault == "smoothing mass" else label_smoothing
            loss = (1 - label_smoothing) * loss - mass * log_p.mean(1)
        loss = (loss + z_loss * log_z[:, 0] ** 2 if z_loss else loss).where(kept, 0)
        return loss.sum() / kept.sum() if mean else loss

    def backward(x, labels, g):
        (log_p, log_z), (kept, hot) = log_probabilities(capped(x)), weights(x, labels)
        if fault == "logsumexp kept in bfloat16":
            log_p = capped(x) - through(torch.bfloat16, log_z)
        spread = 0 if fault == "no smoothing in the gradient" else label_smoothing / x.shape[1]
        dx = log_p.exp() - (1 - label_smoothing) * hot - spread
        if z_loss:
            dx += (1 if fault == "half of z-loss's gradient" else 2) * z_loss * log_z * log_p.exp()
        if softcap and fault != "no derivative of the cap":
            dx *= 1 - (x / softcap).tanh() ** 2
        count = len(x) if fault == "gradient over all rows" else kept.sum()
        dx *= g / count if mean else g[:, None]
        return (dx if fault == "gradient in ignored rows" else dx.where(kept[:, None], 0),)

    return differentiable(forward, backward)


def flash(fault, causal=False, window=None, softcap=None, group=1):
    def raw(q, k, bias):
        products = q @ k.repeat_interleave(group, 1).mT
        if fault == "bias before the scale":
            return (products + bias[0]) / 8
        products = through(torch.float16, products) if fault == "scores in float16" else products
        return products / 8

    def probabilities(q, k, added, masked=True):
        s = raw(q, k, added)
        s = softcap * (s / softcap).tanh() if softcap else s
        if added and added[0].dtype == torch.bool:
            s = s.where(added[0], -1e4 if fault == "finite mask" else -INF)
        elif added and fault != "bias before the scale":
            s = s + added[0]
        gap = torch.arange(s.shape[-2])[:, None] - torch.arange(s.shape[-1])
        seen = gap >= -(fault == "sees one later key")
        seen &= gap < (window + (fault == "window is inclusive") if window else INF)
        return (s.where(seen, -INF) if causal and masked else s).softmax(-1).nan_to_num()

    def forward(q, k, v, *added):
        p = probabilities(q, k, added)
        p = through(torch.bfloat16, p) if fault == "weights in bfloat16" else p
        return p @ v.repeat_interleave(group, 1)

    def backward(q, k, v, g):
        p = probabilities(q, k, (), masked=fault != "backward is not causal")
        dp = g @ v.repeat_interleave(group, 1).mT
        ds = p * (dp - (0 if fault == "no delta" else (p * dp).sum(-1, keepdim=True)))
        if softcap and fault != "cap is not differentiated":
            ds = ds * (1 - (raw(q, k, ()) / softcap).tanh() ** 2)
        dq = ds @ k.repeat_interleave(group, 1) / (1 if fault == "dq is unscaled" else 8)
        dk = ds.mT @ q / (1 if fault == "dk is unscaled" else 8)
        heads = (each.unflatten(1, (-1, group)) for each in (dk, p.mT @ g))
        return dq, *(e[:, :, -1] if fault == "last head of a group" else e.sum(2) for e in heads)

    return differentiable(forward, backward)


def divergence(fault, temperature=1.0):
    def kernel(x, y):
        x, y = (each / temperature for each in (x, y))
        if fault == "gradient has no temperature":
            x = x.detach() + (x - x.detach()) * temperature
        log_q, log_p = x.log_softmax(1), y.log_softmax(1)
        if fault == "clamped probabilities":
            log_q = x.softmax(1).clamp(min=1e-12).log()
        if fault == "log of the target":
            log_p = y.softmax(1).log()
        total = (y.softmax(1) * (log_p - log_q)).sum(1)
        return total / math.log(2) if fault == "in bits" else total

    return kernel


# References for --like, each followed by its kernel.


def router(h, gate):
    logits = h @ gate.T
    p = logits.softmax(-1)
    top, experts = p.topk(2)
    weights = top / top.sum(-1, keepdim=True)
    return weights * 2.5, experts


def plain_router(logits):
    p = logits.softmax(-1)
    return tuple(p.topk(2))


def biased_router(logits, bias):
    scores = logits.sigmoid()
    experts = (scores + bias).topk(2).indices
    chosen = scores.gather(-1, experts)
    return chosen / chosen.sum(-1, keepdim=True), experts


def balance_loss(logits):
    p = logits.softmax(-1)
    return 8 * (p.mean(0) ** 2).sum()


def routing(fault, reference):
    def probabilities(x):
        x = through(torch.bfloat16, x) if fault == "router logits in bfloat16" else x
        top = x.amax(-1, keepdim=True)
        e = (x - (top.clamp(min=0) if fault == "maximum starts at 0" else top)).exp()
        p = e / e.sum(-1, keepdim=True)
        return through(torch.bfloat16, p) if fault == "probabilities in bfloat16" else p

    def scaled(h, gate):
        top, experts = probabilities(functional.linear(h, gate)).topk(2)
        total = top.sum(-1, keepdim=True) + 1e-4 * (fault == "epsilon in the renormalisation")
        top = top if fault == "not renormalised" else top / total
        return top * (1 if fault == "no routed scaling" else 2.5), experts

    def plain(x):
        top, experts = (x if fault == "raw logits as weights" else probabilities(x)).topk(2)
        return top / top.sum(-1, True) if fault == "always renormalised" else top, experts

    def biased(x, bias):
        bias = through(torch.bfloat16, bias) if fault == "expert bias in bfloat16" else bias
        top, experts = (x.sigmoid() + bias).topk(2)
        top = top if fault == "bias leaks into the weights" else x.sigmoid().gather(-1, experts)
        return top / top.sum(-1, keepdim=True), experts

    def balance(x):
        p = probabilities(probabilities(x) if fault == "softmax twice" else x)
        return 8 * p.mean(0).square().sum()

    return {router: scaled, plain_router: plain, biased_router: biased, balance_loss: balance}[
        reference
    ]


def linear_loss(h, w, bias, labels):
    products = h @ w.T
    logits = products + bias
    return functional.cross_entropy(logits, labels)


def chunked_loss(fault):
    def forward(h, w, bias, labels):
        sums, counts = [], []
        for rows, wanted in zip(h.split(5), labels.split(5), strict=True):
            x = rows @ w.T + (0 if fault == "no bias" else bias)
            x = through(torch.float16, x) if fault == "chunk logits in float16" else x
            sums.append(functional.cross_entropy(x, wanted, reduction="sum"))
            counts.append(len(rows))
        if fault == "mean of means":
            return sum(s / c for s, c in zip(sums, counts, strict=True)) / len(sums)
        return sum(sums) / len(h)

    def backward(h, w, bias, labels, g):
        dx = ((h @ w.T + bias).softmax(1) - functional.one_hot(labels, len(w))) / len(h)
        return g * dx @ w, (1 if fault == "dw ignores grad_output" else g) * dx.T @ h, g * dx.sum(0)

    return differentiable(forward, backward)


def jensen_shannon(student, teacher):
    log_q = (student / 2).log_softmax(-1)
    log_p = (teacher.detach() / 2).log_softmax(-1)
    log_m = torch.logaddexp(log_p + math.log(0.3), log_q + math.log(0.7))
    to_teacher = 0.3 * (log_p.exp() * (log_p - log_m)).sum(-1)
    to_student = 0.7 * (log_q.exp() * (log_q - log_m)).sum(-1)
    loss = to_teacher + to_student
    return loss * 4


def distilling(fault):
    def kernel(x, y):
        y = y if fault == "teacher is trained" else y.detach()
        a, b = (y * 0.5).log_softmax(-1), (x * 0.5).log_softmax(-1)
        m = torch.stack([a + math.log(0.3), b + math.log(0.7)]).logsumexp(0)
        m = m.exp().clamp(min=1e-12).log() if fault == "clamped mixture" else m
        beta = 0.7 if fault == "weights are swapped" else 0.3
        terms = beta * a.exp() * (a - m) + (1 - beta) * b.exp() * (b - m)
        return terms.sum(-1) * (1 if fault == "no squared temperature" else 4)

    return kernel


def preference(logits, tokens, mask, frozen):
    log_p = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    kept = log_p * mask
    ratios = kept.sum(-1) - frozen
    margin = ratios[0] - ratios[1]
    return -functional.logsigmoid(0.1 * margin)


def preferring(fault):
    def kernel(x, tokens, mask, frozen):
        each = -functional.cross_entropy(x.movedim(-1, 1), tokens, reduction="none")
        total = (each if fault == "prompt is counted" else each * mask).sum(-1)
        total = total / mask.sum(-1) if fault == "mean over tokens" else total
        chosen, rejected = total + (frozen if fault == "frozen model's sign" else -frozen)
        return functional.softplus(-0.1 * (chosen - rejected), threshold=50)

    return kernel


def policy_loss(logits, tokens, old, advantages):
    log_p = logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]
    gap = (log_p - old).clamp(-20, 20)
    ratio = gap.exp()
    clipped = ratio.clamp(0.8, 1.2)
    surrogate = torch.minimum(ratio * advantages, clipped * advantages)
    penalty = 0.04 * ((-gap).exp() + gap - 1)
    return penalty - surrogate


def policy(fault):
    def kernel(x, tokens, old, advantages):
        gap = (-functional.cross_entropy(x, tokens, reduction="none") - old).clamp(-20, 20)
        bounded = gap.exp() if fault == "ratio is not clipped" else gap.exp().clamp(0.8, 1.2)
        kl = ((-gap).exp() + gap - 1) * (-0.04 if fault == "penalty's sign" else 0.04)
        return kl - torch.minimum(gap.exp() * advantages, bounded * advantages)

    return kernel


def local_attention(q, k, v, sinks):
    gap = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    scores = q @ k.mT
    scores = scores * 0.25
    scores = 20 * torch.tanh(scores / 20)
    scores = scores - 0.1 * gap
    scores = scores.masked_fill((gap < 0) | (gap >= 4), -INF)
    sink = sinks[:, None, None].expand(*scores.shape[:-1], 1)
    p = torch.cat([scores, sink], -1).softmax(-1)
    return p[..., :-1] @ v


def local(fault):
    def kernel(q, k, v, sinks):
        gap = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
        hidden = (gap < 0) | (gap >= 4 + (fault == "window is one too wide"))
        s = (q * (0.25 if fault == "scaled twice" else 1)) @ k.mT / 4
        early = fault == "masked before the cap"
        s = 20 * ((s.masked_fill(hidden, -INF) if early else s) / 20).tanh()
        s = s + gap * (0.1 if fault == "slopes' sign" else -0.1)
        s = s if early else s.masked_fill(hidden, -INF)
        sink = (sinks.detach() if fault == "sinks get no gradient" else sinks)[:, None, None]
        top = torch.maximum(s.amax(-1, keepdim=True), sink).detach()
        e, extra = (s - top).exp(), (sink - top).exp() * (fault != "sinks are left out")
        return e / (e.sum(-1, keepdim=True) + extra) @ v

    return kernel


def _examples(*shapes):
    def make():
        torch.manual_seed(0)
        return tuple(e() if callable(e) else torch.randn(e).requires_grad_() for e in shapes)

    return make


def _whole(most, *shape):
    return lambda: torch.randint(most, shape)


_EXAMPLES = {
    router: _examples((12, 16), (8, 16)),
    plain_router: _examples((12, 8)),
    biased_router: _examples((12, 8), lambda: torch.randn(8) / 10),
    balance_loss: _examples((12, 8)),
    linear_loss: _examples((12, 16), (40, 16), (40,), _whole(40, 12)),
    jensen_shannon: _examples((6, 40), (6, 40)),
    preference: _examples(
        (2, 3, 7, 40),
        _whole(40, 2, 3, 7),
        lambda: (torch.arange(7) > 1).float().expand(2, 3, 7).contiguous(),
        lambda: torch.randn(2, 3) - 20,
    ),
    policy_loss: _examples(
        (12, 40), _whole(40, 12), lambda: torch.randn(12) / 2 - 4, lambda: torch.randn(12)
    ),
    local_attention: _examples((2, 3, 9, 16), (2, 3, 9, 16), (2, 3, 9, 16), (3,)),
}
FAULTS: list[Fault] = []


def _on_op(maker, op, params, grad, *rows):
    causal = {"causal": True} if params.get("causal") else {}
    given = {name: value for name, value in params.items() if name not in ("causal", "mean")}
    options = {"op": op, "params": given, "grad": grad, "framework": "torch", **causal}
    options |= {"max_n": 257, "max_rows": 33, "max_abs": 1e5, "no_nan": True}
    options |= {"no_masks": op != "masked_attention"}
    FAULTS.extend(Fault(name, partial(maker, **params), options, *rest) for name, *rest in rows)


def _like(maker, reference, grad, *rows):
    options = {"reference": reference, "like": _EXAMPLES[reference], "grad": grad}
    options |= {"max_abs": 50} if reference is biased_router else {}  # or its sigmoids underflow
    FAULTS.extend(Fault(name, maker, options, *rest) for name, *rest in rows)


MISSING, FACTOR, OPERAND = ("missing-step",), ("wrong-factor",), ("wrong-operand",)
NARROW, MASK, SIZE, CLIP = (
    ("low-precision",),
    ("masking",),
    ("size-boundary",),
    ("epsilon-or-clip",),
)
CE, SMOOTH, CAP = "cross_entropy", {"label_smoothing": 0.1}, {"softcap": 30.0}
# fmt: off
_on_op(fused_loss, CE, SMOOTH, False,
       ("smoothing mass", FACTOR, "label_smoothing"),  # paiml/aprender, pull request 2199
       ("smoothing is not passed on", MISSING, "label_smoothing"))  # linkedin/Liger-Kernel, 243
_on_op(fused_loss, CE, SMOOTH, True, ("no smoothing in the gradient", MISSING, "label_smoothing"))
_on_op(fused_loss, CE, CAP, False,
       ("fast tanh", NARROW, "tanh"),  # unslothai/unsloth-zoo, pull request 1277
       ("capped logits in bfloat16", NARROW, "tanh"))
_on_op(fused_loss, CE, CAP, True, ("no derivative of the cap", MISSING, "tanh"))
_on_op(fused_loss, CE, {"z_loss": 0.01}, True, ("half of z-loss's gradient", FACTOR, "z_loss"))
_on_op(fused_loss, "mean_cross_entropy", {"ignore_index": -100, "mean": True}, True,
       ("gradient over all rows", FACTOR, "count"), ("gradient in ignored rows", MISSING, "kept"))
_on_op(fused_loss, CE, {}, True, ("logsumexp kept in bfloat16", NARROW, "logsumexp"))
_on_op(fused_loss, CE, {}, False,
       ("sum in float16", ("narrow-accumulator",), "sum"), ("no last block", SIZE, "sum"),
       ("no rescale", SIZE, "rescal"), ("epsilon in the log", CLIP, "before the log"))
_on_op(flash, "attention", {"causal": True, "window": 8}, False,
       ("window is inclusive", MASK, "window"))  # huggingface/transformers, 39408
_on_op(flash, "attention", {"causal": True}, False, ("sees one later key", MASK, "mask"))
_on_op(flash, "attention", {"causal": True}, True,
       ("backward is not causal", MASK, "mask"))  # meta-pytorch/MSLK, pull request 263
_on_op(flash, "attention", {}, True,
       ("dq is unscaled", FACTOR, "q @ k"), ("dk is unscaled", FACTOR, "q @ k"),
       ("no delta", MISSING, "row sum"))
_on_op(flash, "attention", {}, False,
       ("weights in bfloat16", NARROW, "softmax"), ("scores in float16", NARROW, "q @ k"))
_on_op(flash, "attention", {"softcap": 5.0}, True, ("cap is not differentiated", MISSING, "tanh"))
_on_op(flash, "attention", {"group": 2}, True, ("last head of a group", MISSING, "sum"))
_on_op(flash, "biased_attention", {}, False, ("bias before the scale", FACTOR, "bias"))
_on_op(flash, "masked_attention", {}, False, ("finite mask", MASK, "mask"))
_on_op(divergence, "kl_divergence", {"temperature": 2.0}, True,
       ("gradient has no temperature", FACTOR, "temperature"))
_on_op(divergence, "kl_divergence", {}, False,
       ("clamped probabilities", CLIP, "log_softmax"),  # MakazhanAlpamys/Soup, 719
       ("log of the target", ("log-of-softmax",), "log_softmax"),  # the same
       ("in bits", FACTOR, "sum"))

_like(partial(routing, reference=router), router, False,
      ("not renormalised", MISSING, "top /"),  # flashinfer-ai/flashinfer, pull request 2889
      ("no routed scaling", MISSING + FACTOR, "2.5"),  # sgl-project/sglang, pull request 31449
      ("probabilities in bfloat16", NARROW, "softmax"),  # kyegomez/OpenMythos, pull request 41
      ("router logits in bfloat16", NARROW, "h @ gate"),
      ("epsilon in the renormalisation", CLIP, "top.sum"))
_like(partial(routing, reference=plain_router), plain_router, False,
      ("always renormalised", FACTOR, "topk"),  # lablup/mlxcel, pull request 391
      ("raw logits as weights", MISSING, "softmax"),  # sgl-project/sglang, pull request 35160
      ("maximum starts at 0", ("wrong-shift",), "maximum"))  # flashinfer-ai/flashinfer, 2822
_like(partial(routing, reference=biased_router), biased_router, False,
      ("expert bias in bfloat16", NARROW, "bias"),  # NVIDIA/Megatron-LM, 1482
      ("bias leaks into the weights", OPERAND, "gather"))
_like(partial(routing, reference=balance_loss), balance_loss, False,
      ("softmax twice", OPERAND, "softmax"))  # huggingface/transformers, pull request 45315
_like(chunked_loss, linear_loss, False,
      ("no bias", MISSING, "bias"), ("mean of means", FACTOR, "cross_entropy"),
      ("chunk logits in float16", NARROW, "products + bias"))
_like(chunked_loss, linear_loss, True, ("dw ignores grad_output", FACTOR, "h @ w"))
_like(distilling, jensen_shannon, False,
      ("weights are swapped", FACTOR, "0.3 *"),  # huggingface/trl, 6780
      ("clamped mixture", CLIP, "logaddexp"),  # MakazhanAlpamys/Soup, 719
      ("no squared temperature", MISSING + FACTOR, "* 4"))
_like(distilling, jensen_shannon, True, ("teacher is trained", (), "detach"))
_like(preferring, preference, False,
      ("prompt is counted", MISSING, "mask"), ("mean over tokens", FACTOR, "kept.sum"),
      ("frozen model's sign", FACTOR, "frozen"))
_like(policy, policy_loss, False,
      ("ratio is not clipped", MISSING, "clamp(0.8"), ("penalty's sign", FACTOR, "0.04"))
_like(local, local_attention, False,
      ("sinks are left out", MISSING, "sink"), ("slopes' sign", FACTOR, "gap"),
      ("window is one too wide", MASK, "masked_fill"), ("scaled twice", FACTOR, "0.25"),
      ("masked before the cap", MASK, "masked_fill"))
_like(local, local_attention, True, ("sinks get no gradient", MISSING, "sink"))
# fmt: on
