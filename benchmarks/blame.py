"""Measure how often the diagnosis names the right step or cause of a reported kind of fault.

python benchmarks/blame.py [tiled] [sound] [PATTERN]

With `sound`, each kernel runs without its fault, and has to pass. With `tiled`, the faults are
those of tiled kernels against a reference.
"""

import re
import sys
from collections import Counter
from pathlib import Path

import softfuzz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from zoo import reported_faults, tiled_faults


def grade(fault, findings):
    """Any finding that names neither the fault's cause nor its step is wrong."""
    named = [each for each in findings if each.cause or each.hints]
    right = [
        each.cause in fault.causes or fault.step in f"{each.mistake} {each.hints}" for each in named
    ]
    return "missed" if not findings else "none" if not named else "right" if all(right) else "wrong"


def main(arguments):
    sound, counts = "sound" in arguments, Counter()
    pattern = "".join(each for each in arguments if each not in ("sound", "tiled"))
    faults = (tiled_faults if "tiled" in arguments else reported_faults).FAULTS
    for fault in (each for each in faults if re.search(pattern, each.name)):
        like = {"like": fault.options["like"]()} if "like" in fault.options else {}
        kernel = fault.make("" if sound else fault.name)
        result = softfuzz.check(kernel, dtype="float32", **fault.options | like)
        verdict = ("pass" if result else "ALARM") if sound else grade(fault, result.findings)
        counts["--like" if like else "ops", verdict] += 1
        said = [f"{each.cause or each.hints or '-'} {each.mistake}" for each in result.findings]
        print(f"{verdict:6} {fault.name}: {said}", flush=True)
    for (kind, verdict), count in sorted(counts.items()):
        print(f"{kind}, {verdict}: {count}")


if __name__ == "__main__":
    main(sys.argv[1:])
