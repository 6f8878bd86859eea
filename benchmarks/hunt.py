"""A long hunt for false alarms, on every sound built-in and variant, in every op and dtype.

python benchmarks/hunt.py [EFFORT [FAMILY...]]

The families are textbook, parameters, attention and gpu-models.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # each process has one core

import pandas as pd

import softfuzz
from softfuzz.core.dtypes import USUAL_DTYPES
from softfuzz.ops import OPS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from zoo import attention_kernels, fused_kernels, gpu_kernels, kernels

HALF_TYPES = ("float16", "bfloat16")


# Each family gives, for a dtype, its runs: the targets, and the options that they share.


def textbook(dtype):
    for op in kernels.OPS:
        targets = {variant.__name__: variant().kernel(op) for variant in kernels.SOUND}
        yield targets | {name: name for name in ("stable", "online", "accurate")}, {"op": op}
        if OPS[op].accurate:
            yield {"accurate": "accurate"}, {"op": op, "grade": "accurate"}
        if op != "attention":
            yield {"Absorbing": kernels.Absorbing().kernel(op)}, {"op": op, "grade": "fused"}


def parameters(dtype):
    for op, params in fused_kernels.SETTINGS:
        variants = fused_kernels.sound_variants(params, dtype)
        targets = {variant.__name__: variant(**params).kernel(op) for variant in variants}
        # Long rows add nothing that the textbook family lacks, but for a longer sum.
        options = {"op": op, "params": params, "grad": True, "framework": "torch", "max_n": 4097}
        yield targets | {"stable": "stable"}, options
        if dtype == "bfloat16":
            del targets["InTheDtype"]
            yield targets | {"stable": "stable"}, options | {"inside": "float32", "max_n": 129}


def attention(dtype):
    for op, params, causal in attention_kernels.SETTINGS:
        variants = attention_kernels.SOUND
        targets = {each.__name__: each(**params, causal=causal).kernel(op) for each in variants}
        options = {"op": op, "params": params, "causal": causal, "grad": True, "framework": "torch"}
        yield targets | {"stable": "stable"}, options


def gpu_models(dtype):
    for op in (*gpu_kernels.ROW_OPS, "attention"):
        targets = {
            f"{model.__name__} {name}": model(direction).kernel(op)
            for model, (ops, dtypes) in gpu_kernels.MODELS.items()
            for name, direction in (("mixed", None), ("up", 1), ("down", -1))
            if op in ops and dtype in dtypes and (direction is None or dtype not in HALF_TYPES)
        }
        if targets:
            yield targets, {"op": op, "max_n": 4097}


FAMILIES = {
    family.__name__.replace("_", "-"): family
    for family in (attention, parameters, textbook, gpu_models)
}


def hunt(family, dtype, effort):
    summaries = []
    for targets, options in FAMILIES[family](dtype):
        report = softfuzz.compare(targets, dtype=dtype, effort=effort, seed=1, **options)
        if len(report.findings):
            print(options, report, sep="\n", flush=True)
        summaries.append(report.summary.query("verdict != 'untested'").assign(family=family))
    return summaries


def main(effort="1", *families):
    with ProcessPoolExecutor() as pool:
        runs = [
            pool.submit(hunt, family, dtype, effort)
            for family in families or FAMILIES
            for dtype in USUAL_DTYPES
        ]
        summary = pd.concat((each for run in runs for each in run.result()), ignore_index=True)
    worst = summary.loc[summary.groupby(["family", "grade", "op"]).budget_used.idxmax()]
    columns = ["family", "grade", "op", "dtype", "implementation", "budget_used"]
    print(worst[columns].to_string(index=False))
    totals = summary.groupby("family").agg(
        cells=("op", "size"),
        logits=("elements", "sum"),
        alarms=("verdict", lambda verdicts: (verdicts == "fail").sum()),
        budget_used=("budget_used", "max"),
    )
    print(totals.to_string())
    return bool(totals.alarms.sum())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
