"""The time that a default check against a reference takes, and what guards and repeats add.

python benchmarks/waiting.py
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import softfuzz
from softfuzz.implementations.adapters.torch_runner import TorchRunner

BATCHED_C = """
#include <math.h>
#include <stddef.h>
void f(const float *x, float *y, int rows, int n) {
    for (size_t row = 0; row < rows; row++, x += n, y += n) {
        float top = -INFINITY; double total = 0;
        for (int i = 0; i < n; i++) top = x[i] > top ? x[i] : top;
        for (int i = 0; i < n; i++) total += y[i] = expf(x[i] - top);
        for (int i = 0; i < n; i++) y[i] /= total;
    }
}
"""


def attention(q, k, v):
    later = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / 8).masked_fill(later, -torch.inf).softmax(-1) @ v


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1 / 8)


def loss(x, w, labels):
    return F.cross_entropy(x @ w.T, labels)


def wide_loss(x, w, labels):
    return loss(x.float(), w.float(), labels).to(x.dtype)


def by_token(q, k, v, g):
    state, outputs = q.new_zeros(q.shape[1], v.shape[1]), []
    for at in range(len(q)):
        state = state * g[at].exp()[:, None] + k[at][:, None] * v[at]
        outputs.append(q[at] @ state)
    return torch.stack(outputs)


def seconds(kernel, **options):
    start = time.perf_counter()
    result = softfuzz.check(kernel, framework="torch", **options)
    return time.perf_counter() - start, result


def searches():
    torch.manual_seed(0)
    head = torch.randn(64, 128).bfloat16(), (torch.randn(1000, 128) / 11).bfloat16()
    cases = {
        "attention, 1 × 2 × 64 × 64": (fused, attention, torch.randn(3, 1, 2, 64, 64).bfloat16()),
        "attention, 2 × 4 × 128 × 64": (fused, attention, torch.randn(3, 2, 4, 128, 64).bfloat16()),
        "linear loss, 64 × 128 × 1000": (wide_loss, loss, (*head, torch.randint(1000, (64,)))),
        "a loop over 80 tokens": (
            by_token,
            by_token,
            (*torch.randn(3, 80, 16), -torch.rand(80, 16)),
        ),
    }
    print("| Reference | A pass, s | A failure, s |")
    for name, (kernel, reference, like) in cases.items():
        options = {"reference": reference, "like": tuple(like), "grad": reference is not by_token}
        passing, sound = seconds(kernel, **options)
        failing, wrong = seconds(lambda *given, kernel=kernel: kernel(*given) * 1.1, **options)
        assert (sound.passed, wrong.findings[0].cause) == (True, "wrong-factor"), (sound, wrong)
        print(f"| {name} | {passing:.1f} | {failing:.1f} |", flush=True)


def guards():
    def once():
        return seconds(lambda x: x.softmax(-1), dtype="float32")[0]

    def bare(runner, arguments, *rest):
        return runner.native(*arguments())

    guarded, plain = [], []
    for _ in range(10):  # by turns, so that a busy spell slows both
        guarded.append(once())
        with (
            mock.patch.multiple(TorchRunner, _called=bare, _housed=lambda runner, x, name: x),
            mock.patch("softfuzz.running.group.repeat"),
        ):
            plain.append(once())
    print(f"Guards and repeats add {min(guarded) / min(plain) - 1:.0%}, to {min(plain):.2f} s.")


def large():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.c").write_text(BATCHED_C)
        line = ["check", "k.c:f", "--call", "f(x, out, rows, n)", "--large", "--no-nan"]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "softfuzz", *line], cwd=folder, check=True)
        spent, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"A C kernel takes {spent:.0f} s and {peak.ru_maxrss / 2**20:.1f} GB under --large.")


if __name__ == "__main__":
    searches()
    guards()
    large()
