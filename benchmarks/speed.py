"""How fast softfuzz judges, on one core, beside mpmath, python-flint and NumPy itself.

python benchmarks/speed.py [OP...]
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import sys
import time

import flint
import mpmath
import numpy as np

import softfuzz
from softfuzz.core.dtypes import FORMATS, USUAL_DTYPES
from softfuzz.implementations.builtin import function_of, stable
from softfuzz.inputs.draw import Draw
from softfuzz.ops import OPS

LENGTHS = (8, 1024, 131072)
SHOWN = (
    *("softmax", "log_softmax", "cross_entropy", "softmax_vjp", "kl_divergence"),
    *("linear_classifier", "attention"),
)
ELEMENTS = 2**20
LOOP_ELEMENTS = 2**14  # the loops get no more than this, unless one row is longer


def best_seconds(run, repeats=5):
    def once():
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return min(once() for _ in range(repeats))


def loop(x, y, number, exp):
    """The plain way: softmax at 128 bits, and each output's error."""
    for row, got in zip(x.tolist(), y.tolist(), strict=True):
        peak = number(max(row))
        weights = [exp(number(value) - peak) for value in row]
        total = sum(weights)
        [float(abs(value - weight / total)) for value, weight in zip(got, weights, strict=True)]


def yardsticks(n):
    """Elements a second."""
    x = 4 * np.random.default_rng(0).standard_normal((ELEMENTS // n, n))
    few = x[: max(1, LOOP_ELEMENTS // n)]
    y = stable.softmax(few)
    mpmath.mp.prec = flint.ctx.prec = 128
    return {
        "mpmath": few.size / best_seconds(lambda: loop(few, y, mpmath.mpf, mpmath.exp), 3),
        "flint": few.size / best_seconds(lambda: loop(few, y, flint.arb, flint.arb.exp), 3),
        "numpy": x.size / best_seconds(lambda: stable.softmax(x)),
    }


def arguments_for(op, format, n):
    """Ordinary logits, with ordinary labels, cotangents and targets."""
    rng = np.random.default_rng(0)
    rows = ELEMENTS // n
    if not op.signature.by_rows:
        rows = min(rows, 64)
    x = format.round(4 * rng.standard_normal((rows, n)))
    if op.name == "linear_classifier":
        X = format.round(rng.standard_normal((max(1, ELEMENTS // 64 // n), min(rows, 4))))
        return len(X) * n, (X, x[:4], rng.integers(n, size=len(X)))
    with np.errstate(all="ignore"):
        case = op.drawn(Draw(rng, format, rows, n), x)
        dense = (name for name in ("g", "y", "a") if name in op.roles)
        case = case.with_arrays(
            **{name: format.round(rng.standard_normal(x.shape)) for name in dense}
        )
        return x.size, op.inputs.fit(format, case, None).arguments


def judge_rate(op, format, n):
    logits, arguments = arguments_for(op, format, n)
    with np.errstate(all="ignore"):
        got = function_of("stable", op.name)(*arguments)
    return logits / best_seconds(lambda: softfuzz.judge(op.name, got, *arguments))


def run_rate(op, format):
    def run():
        return softfuzz.check("stable", op=op.name, dtype=format.name)

    return run().run.cells[0].statistics.elements / best_seconds(run, 3)


def main(names):
    rates = {n: yardsticks(n) for n in LENGTHS}
    base = {n: rates[n]["mpmath"] for n in LENGTHS}

    def row(label, dtype, figures, whole=""):
        print(f"| {label} | {dtype} | {' | '.join(figures)} | {whole} |", flush=True)

    row("", "dtype", (f"n = {n}" for n in LENGTHS), "whole run")
    row("---", "---", ["---"] * len(LENGTHS), "---")
    row("mpmath loop, elements a second", "", (f"{base[n]:,.0f}" for n in LENGTHS))
    for name, label in (("flint", "python-flint loop"), ("numpy", "NumPy's softmax, the limit")):
        row(label, "float64", (f"{rates[n][name] / base[n]:.0f}×" for n in LENGTHS))
    for op in (OPS[name] for name in names or SHOWN):
        for dtype in USUAL_DTYPES if op.name == "softmax" else ("float64", "float32"):
            format = FORMATS[dtype]
            figures = [f"{judge_rate(op, format, n) / base[n]:.0f}×" for n in LENGTHS]
            row(op.name, dtype, figures, f"{run_rate(op, format) / base[1024]:.0f}×")


if __name__ == "__main__":
    main(sys.argv[1:])
