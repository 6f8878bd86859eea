"""softfuzz check examples/triton_softmax.py:softmax --device cuda --dtype float32,float16

`softmax` is meant to pass. `zero_padded` loads 0 past the end of a row, a size-boundary fault.
"""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _softmax(x, y, n, PADDING: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * n
    columns = tl.arange(0, BLOCK)
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for block in range(0, n, BLOCK):
        logits = tl.load(x + start + block + columns, block + columns < n, PADDING)
        peaks = tl.maximum(peaks, logits.to(tl.float32))
    peak = tl.max(peaks, 0)
    totals = tl.zeros([BLOCK], tl.float32)
    for block in range(0, n, BLOCK):
        logits = tl.load(x + start + block + columns, block + columns < n, PADDING)
        totals += tl.exp(logits.to(tl.float32) - peak)
    total = tl.sum(totals, 0)
    for block in range(0, n, BLOCK):
        inside = block + columns < n
        logits = tl.load(x + start + block + columns, inside, PADDING)
        tl.store(y + start + block + columns, tl.exp(logits.to(tl.float32) - peak) / total, inside)


def _launch(x, padding):
    if x.dtype == torch.float64:
        raise NotImplementedError("this kernel works in float32")
    x = x.contiguous()
    y = torch.empty_like(x)
    _softmax[(x.shape[0],)](x, y, x.shape[1], PADDING=padding, BLOCK=BLOCK)
    return y


def softmax(x):
    return _launch(x, float("-inf"))


def zero_padded(x):
    return _launch(x, 0.0)
