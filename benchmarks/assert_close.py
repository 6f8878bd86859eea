"""The time and memory that assert_close takes.

python benchmarks/assert_close.py time
python benchmarks/assert_close.py memory [CASE]
"""

import contextlib
import resource
import subprocess
import sys
import time

import torch
import torch.nn.functional as F

import softfuzz
from softfuzz import formula as f

ROWS, VOCABULARY, HIDDEN = 4096, 32000, 64
TIMED_SECONDS = 0.5


def softmax(x):
    return x.softmax(-1)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def linear_loss(h, w, labels):
    return F.cross_entropy(F.linear(h, w).to(torch.promote_types(h.dtype, torch.float32)), labels)


def divergence(x, y):
    return (y.softmax(-1) * (y.log_softmax(-1) - x.log_softmax(-1))).sum(-1)


def head(rows, hidden, vocabulary):
    weights = torch.randn(vocabulary, hidden) / hidden**0.5
    return torch.randn(rows, hidden), weights, torch.randint(vocabulary, (rows,))


TIMED = {
    "softmax, 8 × 128": (softmax, lambda: [torch.randn(8, 128)]),
    "softmax, 64 × 1000": (softmax, lambda: [torch.randn(64, 1000)]),
    "softmax, 256 × 32000": (softmax, lambda: [torch.randn(256, 32000)]),
    "causal attention, 2 × 128 × 64": (causal, lambda: torch.randn(3, 1, 2, 128, 64)),
    "causal attention, 8 × 1024 × 128": (causal, lambda: torch.randn(3, 1, 8, 1024, 128)),
    "linear loss, 32 × 256 × 1000": (linear_loss, lambda: head(32, 256, 1000)),
    "linear loss, 512 × 1024 × 32000": (linear_loss, lambda: head(512, 1024, 32000)),
    "KL divergence, 32 × 4096": (divergence, lambda: torch.randn(2, 32, 4096)),
    "KL divergence, 256 × 32000": (divergence, lambda: torch.randn(2, 256, 32000)),
}


def seconds(function, *arguments):
    """The least of several calls, after a first."""
    times, start = [], time.perf_counter()
    while len(times) < 2 or time.perf_counter() - start < TIMED_SECONDS:
        before = time.perf_counter()
        with contextlib.suppress(AssertionError):
            function(*arguments)
        times.append(time.perf_counter() - before)
    return min(times[1:])


def timing():
    print("| Reference | float64 run, ms | bfloat16: pass, fail | float32: pass, fail |")
    print("| --- | --- | --- | --- |")
    for name, (reference, make) in TIMED.items():
        torch.manual_seed(0)
        drawn = make()

        def cast(dtype, drawn=drawn):
            return [each.to(dtype) if each.is_floating_point() else each for each in drawn]

        base, ratios = seconds(reference, *cast(torch.float64)), []
        for dtype in (torch.bfloat16, torch.float32):
            got = reference(*(given := cast(dtype)))
            softfuzz.assert_close(got, reference, *given)
            times = [seconds(softfuzz.assert_close, y, reference, *given) for y in (got, got * 1.1)]
            ratios.append(", ".join(f"{each / base:.0f}×" for each in times))
        print(f"| {name} | {base * 1e3:.3g} | {' | '.join(ratios)} |", flush=True)
    x = torch.randn(8, 128)
    ours = seconds(softfuzz.assert_close, got := softmax(x), softmax, x)
    theirs = seconds(lambda: torch.testing.assert_close(got, softmax(x)))
    print(f"On 8 × 128: {ours * 1e6:.0f} µs, or {ours / theirs:.0f} times torch.testing's")


def in_chunks(loss):
    """So that making the result does not itself set the peak."""
    return torch.stack([loss(slice(at, at + 16)) for at in range(0, ROWS, 16)]).mean()


def probabilities():
    x = torch.randn(ROWS, VOCABULARY)
    return x.softmax(-1), lambda x: x.float().softmax(-1), x


def loss_of_sequences():
    x, y = torch.randn(ROWS, VOCABULARY), torch.randint(VOCABULARY, (ROWS,))

    def reference(x, y):
        return F.cross_entropy(x.flatten(0, 1), y.flatten(), label_smoothing=0.1)

    got = in_chunks(lambda part: reference(x[None, part], y[None, part]))
    return got, reference, x.view(4, -1, VOCABULARY), y.view(4, -1)


def formula():
    x, y = torch.randn(ROWS, VOCABULARY), torch.randint(VOCABULARY, (ROWS,))
    got = in_chunks(lambda part: F.cross_entropy(x[part], y[part]))
    return got, lambda x, y: -f.mean(f.take(f.log_softmax(x), y)), x, y


def fused_loss():
    h, w, y = head(ROWS, HIDDEN, VOCABULARY)
    return in_chunks(lambda part: linear_loss(h[part], w, y[part])), linear_loss, h, w, y


LARGE = {each.__name__: each for each in (probabilities, loss_of_sequences, formula, fused_loss)}


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def memory(name=None):
    if name is None:  # each in a process of its own, since the peak never falls
        for each in LARGE:
            subprocess.run([sys.executable, __file__, "memory", each], check=True)
        return
    torch.manual_seed(0)
    got, *arguments = LARGE[name]()
    before, start = peak_megabytes(), time.perf_counter()
    softfuzz.assert_close(got, *arguments)
    passing = time.perf_counter() - start
    with contextlib.suppress(AssertionError):
        softfuzz.assert_close(got.mul_(1.01), *arguments)
        sys.exit(f"{name} passed when it was 1% large")
    failing = time.perf_counter() - start - passing
    grown = peak_megabytes() - before
    print(
        f"{name}: a pass in {passing:.1f} s, a failure in {failing:.1f} s; "
        f"the peak grew by {grown:.0f} MB"
    )


if __name__ == "__main__":
    {"time": timing, "memory": memory}[sys.argv[1]](*sys.argv[2:])
