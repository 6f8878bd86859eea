"""Forty faults in tiled kernels that are checked against a reference, for the diagnosis.

The labels are model-labelled: the causes that describe each fault.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F

from .reported_faults import Fault


def decoding(fault, q, keys, values, table):
    """Paged, with each page a split of its own."""
    outputs, totals = [], []
    pages = table.shape[1] - (fault == "the last page is dropped")
    for at in range(fault == "the first page is dropped", pages):
        page = table[:, at]
        page = (
            table[0, at].expand(len(q)) if fault == "each sequence reads the first table" else page
        )
        page = (page + 1) % len(keys) if fault == "the pages count from 1" else page
        scale = 1 / q.shape[-1] if fault == "the scale has no root" else q.shape[-1] ** -0.5
        scores = (keys[page] @ q[:, :, None])[..., 0] * scale
        top = scores.amax(-1, True) * (fault != "a page is not shifted")
        e = (scores - top).exp()
        v = values[page].flip(1) if fault == "a page's values are reversed" else values[page]
        outputs.append((e[:, None] @ v)[:, 0] / e.sum(-1, True))
        log = torch.log2 if fault == "a split's logsumexp is to base 2" else torch.log
        totals.append(top + log(e.sum(-1, True)))
    totals = torch.stack(totals)
    totals = (
        totals.bfloat16().float() if fault == "the logsumexps are stored in bfloat16" else totals
    )
    weights = totals.softmax(0) if fault != "the splits are averaged" else 1 / len(totals)
    return (torch.stack(outputs) * weights).sum(0)


def paged(q, keys, values, table):
    k, v = keys[table].flatten(1, 2), values[table].flatten(1, 2)
    return ((q[:, None] @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v)[:, 0]


def prefill(fault, q, k, v, slopes):
    """Causal, with ALiBi and grouped heads."""
    heads, at = torch.arange(len(q)), torch.arange(q.shape[1])
    group = heads % len(k) if fault == "heads are grouped by turns" else heads // (len(q) // len(k))
    slopes = slopes.roll(1) if fault == "a head has its neighbour's slope" else slopes
    top, total, out = torch.full((*q.shape[:2], 1), -math.inf), 0, 0
    for block in at.split(8):
        distance = at[:, None] - block
        bias = (
            slopes[:, None, None] * distance * (1 if fault == "the bias has the wrong sign" else -1)
        )
        scores = q @ k[group][:, block].mT / 4 + bias
        scores = scores.masked_fill(distance < -(fault == "a query sees the next key"), -math.inf)
        new = torch.maximum(top, scores.amax(-1, True))
        old, e = (top - new).exp(), (scores - new).exp()
        total = total * (1 if fault == "the total is not rescaled" else old) + e.sum(-1, True)
        e = e.half().float() if fault == "the weights are cut to float16" else e
        values = v[0 * group if fault == "every head reads the first values" else group][:, block]
        out, top = out * (1 if fault == "the output is not rescaled" else old) + e @ values, new
    return out / (total + 1e-3 * (fault == "an epsilon guards the total"))


def alibi(q, k, v, slopes):
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    distance = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    scores = q @ k.mT / 4 - slopes[:, None, None] * distance
    return scores.masked_fill(distance < 0, -math.inf).softmax(-1) @ v


def norm(fault, x, residual, w):
    h = x if fault == "the residual is left out" else x + residual
    blocks = h.split(16, -1)[: -1 if fault == "the last block is not summed" else None]
    squares = 0
    for block in blocks:
        squares = squares + block.square().sum(-1, True)
        squares = squares.half().float() if fault == "the squares add up in float16" else squares
    n = -(-h.shape[-1] // 16) * 16 if fault == "the padding is counted" else h.shape[-1]
    root = (squares / n + (1e-3 if fault == "the epsilon is too large" else 1e-6)).rsqrt()
    root = root[:1] if fault == "each row takes the first row's scale" else root
    return h * root * (w if fault == "the weight lacks its 1" else 1 + w)


def gemma_norm(x, residual, w):
    h = x + residual
    return h * (h.square().mean(-1, True) + 1e-6).rsqrt() * (1 + w)


def rotation(fault, x, cos, sin, positions):
    positions = positions - (fault == "positions are one early") * 1
    positions = positions[:1] if fault == "each sequence has the first positions" else positions
    c, s = cos[positions], (cos if fault == "the cosine stands for the sine" else sin)[positions]
    c, s = (
        each.bfloat16().float() if fault == "the tables are bfloat16" else each for each in (c, s)
    )
    a, b = x.chunk(2, -1)
    s = -s if fault == "it turns the other way" else s
    return torch.cat([a * c - b * s, b * c + a * s], -1)


def rope(x, cos, sin, positions):
    c, s, (a, b) = cos[positions], sin[positions], x.chunk(2, -1)
    return torch.cat([a * c - b * s, b * c + a * s], -1)


def loss(fault, x, w, labels):
    labels = labels.roll(-1) if fault == "the labels are shifted twice" else labels
    total, picked = torch.full((len(x),), -math.inf), 0
    for start in range(0, len(w) - 20 * (fault == "the last chunk is skipped"), 32):
        logits = x @ w[start : start + 32].T
        capped = logits if fault == "the cap is left out" else 8 * (logits / 8).tanh()
        total = total.logaddexp(capped.logsumexp(-1))
        mine = labels[:, None] == torch.arange(start, start + logits.shape[1])
        picked = picked + (
            (logits if fault == "the label's logit has no cap" else capped) * mine
        ).sum(-1)
    return (total - picked) / (math.log(2) if fault == "the loss is in bits" else 1)


def capped_loss(x, w, labels):
    return F.cross_entropy(8 * (x @ w.T / 8).tanh(), labels, reduction="none")


def gated(fault, x, gate, up):
    a, b = 0, 0
    for block in torch.arange(x.shape[1]).split(16)[
        : -1 if fault == "the last K is lost" else None
    ]:
        a = a + x[:, block] @ gate[block]
        other = up.T if fault == "a weight is read transposed" else up
        b = b + x[:, block] @ other[block]
    a, b = (b, a) if fault == "the gate and the value are swapped" else (a, b)
    return a * a.sigmoid() * (b.clamp(-7, 7) if fault == "the value is clipped" else b)


def swiglu(x, gate, up):
    return F.silu(x @ gate) * (x @ up)


def _normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


_TABLE = torch.tensor([[4, 0, 7], [2, 6, 1], [5, 3, 8]])
_POSITIONS = torch.arange(5) + torch.tensor([[3], [9]])
_EXAMPLES = {
    decoding: (paged, lambda: (*_normal((3, 16), (9, 8, 16), (9, 8, 16)), _TABLE)),
    prefill: (
        alibi,
        lambda: (*_normal((4, 20, 16), (2, 20, 16), (2, 20, 16)), 0.5 ** torch.arange(1.0, 5)),
    ),
    norm: (gemma_norm, lambda: _normal((5, 40), (5, 40), (40,))),
    rotation: (rope, lambda: (*_normal((2, 5, 12), (16, 6), (16, 6)), _POSITIONS)),
    loss: (capped_loss, lambda: (*_normal((6, 12), (80, 12)), torch.tensor([3, 70, 41, 9, 9, 55]))),
    gated: (swiglu, lambda: [x / 3 for x in _normal((5, 40), (40, 40), (40, 40))]),
}
_CAUSES = {
    decoding: {
        "the last page is dropped": "size-boundary",
        "the first page is dropped": "size-boundary",
        "each sequence reads the first table": "wrong-index",
        "the pages count from 1": "wrong-index",
        "the scale has no root": "wrong-factor",
        "a page is not shifted": "no-shift",
        "a page's values are reversed": "wrong-index",
        "a split's logsumexp is to base 2": "wrong-factor",
        "the logsumexps are stored in bfloat16": "low-precision",
        "the splits are averaged": "size-boundary",
    },
    prefill: {
        "heads are grouped by turns": "wrong-index",
        "a head has its neighbour's slope": "wrong-index",
        "the bias has the wrong sign": "wrong-factor",
        "a query sees the next key": "masking wrong-index",
        "the total is not rescaled": "size-boundary",
        "the weights are cut to float16": "low-precision",
        "every head reads the first values": "wrong-index",
        "the output is not rescaled": "size-boundary",
        "an epsilon guards the total": "epsilon-or-clip",
    },
    norm: {
        "the residual is left out": "missing-step",
        "the last block is not summed": "size-boundary",
        "the squares add up in float16": "narrow-accumulator low-precision",
        "the padding is counted": "wrong-factor size-boundary",
        "the epsilon is too large": "epsilon-or-clip",
        "each row takes the first row's scale": "wrong-index",
        "the weight lacks its 1": "missing-step",
    },
    rotation: {
        "positions are one early": "wrong-index",
        "each sequence has the first positions": "wrong-index",
        "the cosine stands for the sine": "wrong-operand",
        "the tables are bfloat16": "low-precision",
        "it turns the other way": "wrong-factor",
    },
    loss: {
        "the labels are shifted twice": "wrong-index",
        "the last chunk is skipped": "size-boundary",
        "the cap is left out": "missing-step wrong-operand",
        "the label's logit has no cap": "missing-step wrong-operand",
        "the loss is in bits": "wrong-factor",
    },
    gated: {
        "the last K is lost": "size-boundary",
        "a weight is read transposed": "wrong-index",
        "the gate and the value are swapped": "wrong-operand",
        "the value is clipped": "epsilon-or-clip",
    },
}
FAULTS = [
    Fault(
        name,
        partial(partial, kernel),
        {"reference": _EXAMPLES[kernel][0], "like": _EXAMPLES[kernel][1], "framework": "torch"},
        tuple(causes.split()),
        "no step is labelled",
    )
    for kernel, faults in _CAUSES.items()
    for name, causes in faults.items()
]
