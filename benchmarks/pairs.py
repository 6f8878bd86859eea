"""Score the gate: record one softmax mutant in a baseline, then add a second to it.

python benchmarks/pairs.py [PAIRS] [SEEDS]

Each pair must fail the gate, and each unchanged mutant must pass under other seeds. PAIRS takes a
sample of that many ordered pairs, in place of all. A pair counts only if the second mutant changes
the kernel: where both replace the same step, the second takes the first's place.
"""

import itertools
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import softfuzz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import kernels

TARGET = 0.95
DTYPE = "float32"
LONGEST = 4097  # past the longest onset of any of these mutants
MUTANTS = list(
    dict.fromkeys(m.variant for m in kernels.MUTANTS if (m.op, m.dtype) == ("softmax", DTYPE))
)


def passes(variants, baseline, **options):
    # A class must come before those that it extends.
    bases = [one for one in variants if not any(one in other.__mro__[1:] for other in variants)]
    kernel = type("Kernel", tuple(bases), {})().kernel("softmax")
    options |= {"name": "kernel", "dtype": DTYPE, "max_n": LONGEST, "baseline": baseline}
    return softfuzz.check(kernel, **options).passed


def score(first, seconds, seeds):
    """The second mutants that the baseline hides, and the seeds under which it raises an alarm."""
    with tempfile.TemporaryDirectory() as folder:
        baseline = Path(folder, "baseline.json")
        passes([first], baseline, update_baseline=True)
        hidden = [second for second in seconds if passes([second, first], baseline)]
        return hidden, [
            seed for seed in range(1, seeds + 1) if not passes([first], baseline, seed=seed)
        ]


def main(sample=None, seeds=5):
    pairs = list(itertools.permutations(MUTANTS, 2))
    if sample:
        pairs = random.Random(0).sample(pairs, min(sample, len(pairs)))
    work = {first: [b for a, b in pairs if a is first] for first, _ in pairs}
    missed = alarms = 0
    with ProcessPoolExecutor(1 if sample else None) as pool:
        results = pool.map(score, work, work.values(), itertools.repeat(seeds))
        for first, (hidden, alarmed) in zip(work, results, strict=True):
            missed, alarms = missed + len(hidden), alarms + len(alarmed)
            for second in hidden:
                print(f"{first.__name__} hides {second.__name__}", flush=True)
            for seed in alarmed:
                print(f"{first.__name__} fails its own baseline under seed {seed}", flush=True)
    caught = 1 - missed / len(pairs)
    print(f"Pairs that fail the gate: {len(pairs) - missed} of {len(pairs)} ({caught:.1%})")
    print(f"False alarms: {alarms} of {len(work) * seeds}")
    return 0 if caught >= TARGET and not alarms else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
