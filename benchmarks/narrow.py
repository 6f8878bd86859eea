"""Run the whole search, climb included, on the kernels of each approximate or 8-bit mode.

python benchmarks/narrow.py [MODE]
"""

import sys
from pathlib import Path

import softfuzz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from zoo.narrow_kernels import MODES


def main(pattern=""):
    wrong = 0
    for name, mode in ((name, mode) for name, mode in MODES.items() if pattern in name):
        report = softfuzz.compare(mode.sound | mode.faulty, **mode.options)
        summary = report.summary
        sound = summary.implementation.isin(mode.sound)
        unexpected = summary[summary.verdict != sound.map({True: "pass", False: "fail"})]
        used = summary.budget_used[sound].max()
        print(f"{name}: {len(mode.faulty)} faulty, {len(mode.sound)} sound within {used:.2g}")
        for cell in unexpected.itertuples():
            print(f"  {cell.implementation}: {cell.verdict} {cell.reason}", flush=True)
        for found in report.findings.drop_duplicates("implementation").itertuples():
            print(f"  {found.implementation}: {found.cause}")
        wrong += len(unexpected)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
