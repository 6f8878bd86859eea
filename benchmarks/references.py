"""Check each of the project's references against itself, and its mutant against it.

python benchmarks/references.py [NAME]...
"""

import sys
import time
from pathlib import Path

import torch

import softfuzz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from zoo.reference_pairs import PAIRS

DTYPES = (torch.float32, torch.bfloat16)


def outcome(kernel, pair, dtype):
    result = softfuzz.check(kernel, reference=pair.reference, like=pair.examples(dtype), grad=True)
    cells = [f"{cell.verdict} {cell.statistics.budget_used:.2g}" for cell in result.run.cells]
    return result, ", ".join(cells)


def main(names):
    print("| Reference | dtype | Itself: value, gradient | CPU seconds | Its mutant |")
    print("| --- | --- | --- | --- | --- |")
    alarms = []
    for name in names or PAIRS:
        pair = PAIRS[name]
        for dtype in DTYPES:
            start = time.process_time()
            result, itself = outcome(pair.reference, pair, dtype)
            seconds = time.process_time() - start
            alarms += [] if result else [f"{name}\n{result}"]
            _, mutant = outcome(pair.mutant, pair, dtype)
            label = str(dtype).removeprefix("torch.")
            print(f"| {name} | {label} | {itself} | {seconds:.1f} | {mutant} |", flush=True)
    print("", *alarms, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
