"""Measure how often a cause is named rightly, and whether `passes_with` is true.

python benchmarks/diagnosis.py [held-out | tuned] [EVERY]

With EVERY, it takes one mutant in so many.
"""

import sys
import time
from collections import Counter
from pathlib import Path

import softfuzz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from zoo import held_out_kernels, kernels
from zoo.command_lines import keywords

SETS = {"held-out": held_out_kernels.MUTANTS, "tuned": kernels.MUTANTS}


def grade(label, causes):
    """Any cause but the label is wrong, in whichever finding."""
    if not causes:
        return "not caught"
    if set(causes) - {label, None}:
        return "wrong"
    if label is None:
        return "rightly none"
    return "right" if label in causes else "none"


def main(which="held-out", every="1"):
    mutants, counts, seconds = SETS[which][:: int(every)], Counter(), []
    for mutant in mutants:
        cell, start = {"op": mutant.op, "dtype": mutant.dtype}, time.process_time()
        result = softfuzz.check(mutant.kernel(), **cell)
        seconds.append(time.process_time() - start)
        causes = [finding.cause for finding in result.findings]
        counts[verdict := grade(mutant.cause, causes)] += 1
        counts["one finding"] += len(causes) == 1
        (options,) = result.report.summary.passes_with
        if options:
            again = softfuzz.check(mutant.kernel(), **cell | keywords(options))
            counts["options"] += 1
            counts["true options"] += again.passed
            options += "" if again.passed else " (FALSE)"
        print(f"{verdict:12} {seconds[-1]:4.1f} s  {mutant}: {causes} {options}", flush=True)

    labelled = sum(mutant.cause is not None for mutant in mutants)
    print(f"Named rightly: {counts['right']} of the {labelled} that have a cause")
    print(f"Named wrongly: {counts['wrong']} of all {len(mutants)}")
    print(f"Not caught: {counts['not caught']}; exactly one finding: {counts['one finding']}")
    print(f"Passed with the options given: {counts['true options']} of {counts['options']}")
    print(f"CPU seconds: median {sorted(seconds)[len(seconds) // 2]:.1f}, most {max(seconds):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
