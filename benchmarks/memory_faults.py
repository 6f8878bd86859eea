"""Twenty Triton kernels with a fault of memory, order or batch, and their sound twins.

python benchmarks/memory_faults.py [PATTERN]

Without a GPU it needs TRITON_INTERPRET=1. The kinds follow public bug reports, and the labels are
model-labelled. The interpreter runs one program at a time, so there a race is played out: a
program's read is stale on some calls. Offsets wrap at 2^15, where real ones wrap at 2^31.
"""

import random
import re
import sys
from collections import Counter
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import softfuzz
from softfuzz.running import overflowing_offsets

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
overflowing_offsets.WRAP = 2**15
LUCK = random.Random(0)


@triton.jit
def _softmax(X, Y, rows, n, FAULT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None]
    inside = (row < rows) & (column < n)
    read, written = row * n + column, row * n + column
    kept = inside
    if FAULT == "the input's offset wraps":
        read = (row * n).to(tl.int16) + column
    if FAULT == "the output's offset wraps":
        written = (row * n).to(tl.int16) + column
    if FAULT == "the store has no mask on rows":
        kept = column < n
    if FAULT == "the store's mask takes one column more":
        kept = (row < rows) & (column <= n) & ((column < n) | (row == rows - 1))
    x = tl.load(X + read, mask=inside, other=-float("inf"))
    e = tl.exp(x - tl.max(x, 1)[:, None])
    tl.store(Y + written, e / tl.sum(e, 1)[:, None], mask=kept)


def softmax(fault, x):
    x, y = x.contiguous(), torch.empty(x.shape, device=x.device)
    programs = len(x) // 4 if fault == "the grid rounds down" else triton.cdiv(len(x), 4)
    _softmax[(max(programs, 1),)](x, y, *x.shape, fault, 4, triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def _attend(Q, K, V, Out, keys, FAULT: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr):
    d, key = tl.arange(0, D), tl.arange(0, BLOCK)
    inside, q = key < keys, tl.load(Q + tl.program_id(0) * D + d)
    offsets = key[:, None] * D + d[None]
    every = key[:, None] >= 0
    k = tl.load(
        K + offsets, mask=every if FAULT == "K is loaded whole" else inside[:, None], other=0
    )
    v = tl.load(
        V + offsets, mask=every if FAULT == "V is loaded whole" else inside[:, None], other=0
    )
    scores = tl.sum(k * q[None], 1) + tl.where(inside, 0, -1e30)
    e = tl.exp(scores - tl.max(scores, 0))
    tl.store(Out + tl.program_id(0) * D + d, tl.sum(e[:, None] * v, 0) / tl.sum(e, 0))


def attention(fault, q, k, v):
    out = torch.empty(q.shape, device=q.device)
    _attend[(len(q),)](q.contiguous(), k.contiguous(), v.contiguous(), out, len(k), fault, 8, 16)
    return out


@triton.jit
def _add_parts(X, Totals, n, stale, FAULT: tl.constexpr, PARTS: tl.constexpr):
    row, part = tl.program_id(0), tl.program_id(1)
    column = part + PARTS * tl.arange(0, 64)
    total = tl.sum(tl.load(X + row * n + column, mask=column < n, other=0), 0)
    if FAULT == "a sum is stored with no atomic":
        before = tl.load(Totals + row)
        tl.store(Totals + row, tl.where((part == 1) & (row == stale), 0, before) + total)
    else:
        tl.atomic_add(Totals + row, total)


def sums(fault, x):
    x = x.contiguous()
    x = x.flip(1) if LUCK.random() < 0.5 and not fault else x  # as atomics reorder a sum
    make = torch.empty if fault == "atomics add to an empty array" else torch.zeros
    totals = make(
        len(x) - (fault == "the totals have one row too few" and len(x) > 1), device=x.device
    )
    parts = 4 if fault == "the parts follow the batch" and len(x) > 12 else 2
    stale = 0 if LUCK.random() < 1 / 30 else -1
    _add_parts[(len(x), parts)](x, totals, x.shape[1], stale, fault, parts)
    return F.pad(totals, (0, len(x) - len(totals)))


@triton.jit
def _split_totals(X, Parts, n, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if tl.program_id(1) * BLOCK < n:
        x = tl.load(X + row * n + column, mask=column < n, other=-float("inf"))
        top = tl.max(x, 0)
        top = tl.where(top == -float("inf"), 0, top)
        tl.store(Parts + row * SPLITS + tl.program_id(1), top + tl.log(tl.sum(tl.exp(x - top), 0)))


def logsumexp(fault, x):
    x, block = x.contiguous(), 16
    block = 8 if fault == "the splits follow the batch" and len(x) < 3 else block
    splits = triton.cdiv(x.shape[1], block) + 1
    parts = torch.full((len(x), splits), -torch.inf, device=x.device)
    parts = torch.empty_like(parts) if fault == "an empty split is merged" else parts
    early = fault == "the merge does not wait" and LUCK.random() < 1 / 30
    _split_totals[(len(x), max(splits - 2, 1) if early else splits)](
        x, parts, x.shape[1], splits, block
    )
    return parts.double().logsumexp(1).float()


@triton.jit
def _shift(X, W, Y, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    inside, has_one_before = at < n, (at > 0) & (at < n)
    if FAULT == "the first position reads the one before it":
        earlier = tl.load(X + row * n + at - 1, mask=inside, other=0) * has_one_before
    else:
        earlier = tl.load(X + row * n + at - 1, mask=has_one_before, other=0)
    w = tl.load(
        W + at, mask=(at >= 0) if FAULT == "the weights are loaded whole" else inside, other=0
    )
    y = earlier * w
    start = -1 if FAULT == "a zero is stored before each row" else 0
    tl.store(Y + row * n + start, 0.0, mask=row == 0)
    tl.store(
        Y + row * n + at,
        y + 0 * tl.sum(y, 0),
        mask=has_one_before if FAULT == "position 0 is skipped" else inside,
    )


def shifted(fault, x, w):
    y = torch.empty(x.shape, device=x.device)
    _shift[(len(x),)](x.contiguous(), w.contiguous(), y, x.shape[1], fault, 32)
    return y


@triton.jit
def _loss_gradient(P, Labels, Dx, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    label = tl.load(Labels + row)
    p = tl.load(P + row * n + at, mask=at < n)
    if label >= 0:
        tl.store(Dx + row * n + at, p - (at == label), mask=at < n)
    elif FAULT != "ignored rows get no gradient":
        tl.store(Dx + row * n + at, 0.0, mask=at < n)
        if FAULT == "the ignored label is an index":
            tl.store(Dx + row * n + label, 0.0)


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(context, fault, x, labels):
        context.kept = fault, x.double().softmax(1).float().contiguous(), labels.contiguous()
        return F.cross_entropy(x, labels, reduction="none")

    @staticmethod
    def backward(context, g):
        fault, p, labels = context.kept
        dx = torch.empty_like(p)
        _loss_gradient[(len(p),)](p, labels, dx, p.shape[1], fault, 32)
        return None, dx * g[:, None], None


def normal(*shapes):
    return tuple(torch.randn(shape, device=DEVICE) for shape in shapes)


# Each kernel's reference and examples, and its faults by their causes.
KERNELS = {
    softmax: (lambda x: x.softmax(1), normal((6, 50))),
    attention: (lambda q, k, v: (q @ k.T).softmax(1) @ v, normal((3, 8), (11, 8), (11, 8))),
    sums: (lambda x: x.sum(1), normal((3, 100))),
    logsumexp: (lambda x: x.logsumexp(1), normal((3, 40))),
    shifted: (lambda x, w: F.pad(x, (1, -1)) * w, normal((3, 20), (20,))),
    Loss.apply: (
        lambda x, labels: F.cross_entropy(x, labels, reduction="none"),
        (*normal((3, 20)), torch.tensor([-100, 4, 0], device=DEVICE)),
    ),
}
FAULTS = [
    (softmax, "the store has no mask on rows", "out-of-bounds"),
    (softmax, "the store's mask takes one column more", "out-of-bounds"),
    (softmax, "the grid rounds down", "unwritten-memory"),
    (softmax, "the input's offset wraps", "index-overflow"),
    (softmax, "the output's offset wraps", "index-overflow"),
    (attention, "K is loaded whole", "out-of-bounds"),
    (attention, "V is loaded whole", "out-of-bounds"),
    (sums, "atomics add to an empty array", "unwritten-memory"),
    (sums, "the totals have one row too few", "out-of-bounds"),
    (sums, "a sum is stored with no atomic", "race"),
    (sums, "the parts follow the batch", "batch-dependence"),
    (logsumexp, "an empty split is merged", "unwritten-memory"),
    (logsumexp, "the merge does not wait", "race"),
    (logsumexp, "the splits follow the batch", "batch-dependence"),
    (shifted, "the first position reads the one before it", "out-of-bounds"),
    (shifted, "the weights are loaded whole", "out-of-bounds"),
    (shifted, "a zero is stored before each row", "out-of-bounds"),
    (shifted, "position 0 is skipped", "unwritten-memory"),
    (Loss.apply, "ignored rows get no gradient", "unwritten-memory"),
    (Loss.apply, "the ignored label is an index", "out-of-bounds"),
]


def main(pattern=""):
    counts = Counter()
    for seed, (kernel, fault, cause) in enumerate(FAULTS):
        if not re.search(pattern, fault):
            continue
        reference, like = KERNELS[kernel]
        options = {"reference": reference, "like": like, "framework": "torch", "seed": seed}
        options |= {"large": cause == "index-overflow", "invariant": cause == "batch-dependence"}
        options |= {"grad": kernel == Loss.apply, "grade": "fused"}
        result = softfuzz.check(partial(kernel, fault), **options)
        found = [each.cause for each in result.findings]
        twin = softfuzz.check(partial(kernel, "none" * options["invariant"]), **options)
        counts.update(right=found == [cause], sound=twin.passed)
        print(f"{fault}: {found or result}; its twin {'passes' if twin else twin}", flush=True)
    print(f"{counts['right']} right causes, and {counts['sound']} sound kernels pass")
    return counts["right"] < 19 or counts["sound"] < 20


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
