"""A long hunt for false alarms, on every sound built-in and variant, in every op and dtype.

python benchmarks/hunt.py [EFFORT]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd

import softfuzz
from softfuzz.core.dtypes import FORMATS
from softfuzz.ops import OPS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import kernels


def hunt(op, dtype, effort):
    options = {"op": op, "dtype": dtype, "effort": effort, "seed": 1}
    targets = {variant.__name__: variant().kernel(op) for variant in kernels.SOUND}
    targets |= {name: name for name in ("stable", "online", "accurate")}
    reports = [softfuzz.compare(targets, **options)]
    if "accurate" in OPS[op].grades:
        reports.append(softfuzz.compare("accurate", grade="accurate", **options))
    if OPS[op].causal:
        reports.append(softfuzz.compare(["stable", "online"], causal=True, **options))
    for report in reports:
        if len(report.findings):
            print(report, flush=True)
    return pd.concat(report.summary for report in reports).query("verdict != 'untested'")


def main(effort="1"):
    with ProcessPoolExecutor() as pool:
        runs = [pool.submit(hunt, op, dtype, effort) for op in OPS for dtype in FORMATS]
        summary = pd.concat((run.result() for run in runs), ignore_index=True)
    worst = summary.loc[summary.groupby(["grade", "op"]).budget_used.idxmax()]
    print(worst[["grade", "op", "dtype", "implementation", "budget_used"]].to_string(index=False))
    alarms = (summary.verdict == "fail").sum()
    print(
        f"{len(summary)} cells, {summary.elements.sum():,} elements, {alarms} alarms, "
        f"at most {summary.budget_used.max():.3f} of the budget"
    )
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
