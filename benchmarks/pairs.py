"""Score the gate: record one softmax mutant in a baseline, then add a second to it.

python benchmarks/pairs.py [PAIRS] [SEEDS]

Each pair must fail the gate, and each unchanged mutant must pass under other seeds. PAIRS takes a
sample of that many ordered pairs, in place of all. Where both mutants replace one step, the second
takes the first's place. Where the first bypasses the second's step, so that no error statistic
moves, there is no second fault to find; such pairs are counted apart.
"""

import itertools
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import softfuzz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from zoo import kernels

TARGET = 0.95
DTYPE = "float32"
LONGEST = 4097  # past the longest onset of any of these mutants
MUTANTS = list(
    dict.fromkeys(m.variant for m in kernels.MUTANTS if (m.op, m.dtype) == ("softmax", DTYPE))
)


def check(variants, baseline, **options):
    # A class must come before those that it extends.
    bases = [one for one in variants if not any(one in other.__mro__[1:] for other in variants)]
    kernel = type("Kernel", tuple(bases), {})().kernel("softmax")
    options |= {"name": "kernel", "dtype": DTYPE, "max_n": LONGEST, "baseline": baseline}
    return softfuzz.check(kernel, **options)


def score(first, seconds, seeds):
    """The second mutants that are hidden, those with no effect, and the seeds that raise alarms."""
    hidden, idle = [], []
    with tempfile.TemporaryDirectory() as folder:
        baseline = Path(folder, "baseline.json")
        recorded = check([first], baseline, update_baseline=True)
        for second in seconds:
            result = check([second, first], baseline)
            if result.passed:
                same = result.report.errors.equals(recorded.report.errors)
                (idle if same else hidden).append(second)
        alarms = [seed for seed in range(1, seeds + 1) if not check([first], baseline, seed=seed)]
    return hidden, idle, alarms


def main(sample=None, seeds=5):
    pairs = list(itertools.permutations(MUTANTS, 2))
    if sample:
        pairs = random.Random(0).sample(pairs, min(sample, len(pairs)))
    work = {first: [b for a, b in pairs if a is first] for first, _ in pairs}
    missed = idle = alarms = 0
    with ProcessPoolExecutor() as pool:
        results = pool.map(score, work, work.values(), itertools.repeat(seeds))
        for first, (hidden, unchanged, alarmed) in zip(work, results, strict=True):
            missed, alarms = missed + len(hidden), alarms + len(alarmed)
            idle += len(unchanged)
            for second in hidden:
                print(f"{first.__name__} hides {second.__name__}", flush=True)
            for seed in alarmed:
                print(f"{first.__name__} fails its own baseline under seed {seed}", flush=True)
    faulty = len(pairs) - idle
    caught = 1 - missed / faulty
    print(f"Pairs that fail the gate: {faulty - missed} of {faulty} ({caught:.1%})")
    print(f"Pairs in which the second mutant has no effect: {idle}")
    print(f"False alarms: {alarms} of {len(work) * seeds}")
    return 0 if caught >= TARGET and not alarms else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
