"""Check KernelBench's problems against themselves, 1% too large, and as zeros.

python benchmarks/tasks.py FOLDER [FOLDER ...]

A folder is a level of a clone of https://github.com/ScalingIntelligence/KernelBench.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FAMILY = re.compile(r"softmax|logsumexp|attention|cross_entropy", re.IGNORECASE)
SOLUTION = """
import runpy

class ModelNew(runpy.run_path({task!r})["Model"]):
    def forward(self, *arguments):
        return super().forward(*arguments) * {factor}
"""
WANTED = {1: "pass", 1.01: "fail", 0: "fail"}


def verdict(task, factor, folder):
    solution = Path(folder, "solution.py")
    solution.write_text(SOLUTION.format(task=str(task), factor=factor))
    command = ["softfuzz", "check", solution, "--task", task, "--json", "--out", folder]
    start = time.perf_counter()
    result = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    found = json.loads(result.stdout)["verdict"] if result.stdout else result.stderr.strip()
    return found, time.perf_counter() - start


def main(*folders):
    tasks = [file.resolve() for folder in folders for file in sorted(Path(folder).glob("*.py"))]
    wrong = 0
    for task in (each for each in tasks if FAMILY.search(each.read_text())):
        results = []
        for factor, wanted in WANTED.items():
            with tempfile.TemporaryDirectory() as folder:
                found, seconds = verdict(task, factor, folder)
            wrong += found != wanted
            results.append(f"× {factor}: {found} in {seconds:.1f} s")
        print(f"{task.stem[:40]:40}  {'  '.join(results)}", flush=True)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
