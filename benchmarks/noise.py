"""How true and how sharp the noise test is.

python benchmarks/noise.py sharpness
python benchmarks/noise.py operators [REGEX]
python benchmarks/noise.py sound [SEEDS [REGEX]]
python benchmarks/noise.py climb [REGEX]
"""

import os
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

os.environ.setdefault("OMP_NUM_THREADS", "1")  # each process has one core

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import softfuzz
from softfuzz.judging import comparison, noise_measures, noise_test

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from zoo.plain_references import reference_of
from zoo.sound_pairs import LEVELS, SOUND, linear_loss

FACTORS = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 1)
SHARPNESS_SEEDS, OPERATOR_SAMPLES = 5, 25


def outcome(got, reference, *arguments, **options):
    try:
        with warnings.catch_warnings(action="ignore"):
            softfuzz.assert_close(got, reference, *arguments, **options)
    except AssertionError as error:
        return "can't tell" if "can't tell" in str(error) else "fail"
    return "pass"


def sharpness():
    """The least common factor that makes a sound result fail, under each of several seeds."""

    def heads(*shape):
        return lambda: list(torch.randn(3, 1, 2, *shape))

    def head():
        return torch.randn(64, 256), torch.randn(2048, 256) / 16, torch.randint(2048, (64,))

    cases = {
        "softmax, 64 × 32000": (reference_of("softmax"), lambda: [torch.randn(64, 32000)]),
        "causal attention, 1024 × 128": (reference_of("attention", True), heads(1024, 128)),
        "dense attention, 512 × 64": (F.scaled_dot_product_attention, heads(512, 64)),
        "linear layer and loss": (linear_loss, head),
        "KL divergence": (reference_of("kl_divergence"), lambda: list(torch.randn(2, 32, 4096))),
    }
    for name, (reference, make) in cases.items():
        for dtype in (torch.bfloat16, torch.float32):
            least = []
            for seed in range(SHARPNESS_SEEDS):
                torch.manual_seed(seed)
                given = [each.to(dtype) if each.is_floating_point() else each for each in make()]
                true = reference(*(x.double() if x.is_floating_point() else x for x in given))
                results = {each: (true * (1 + each)).to(dtype) for each in FACTORS}
                least.append(
                    next(f for f in FACTORS if outcome(results[f], reference, *given) == "fail")
                )
            print(f"| {name} | {dtype} | {max(least):g} |", flush=True)


def followed(info):
    """Its own result passes on each sample, and one that is 1% large fails on some."""
    torch.manual_seed(0)
    seen = False
    for sample in list(info.sample_inputs("cpu", torch.float32))[:OPERATOR_SAMPLES]:

        def call(*arguments, sample=sample):
            return info.op(*arguments, **sample.kwargs)

        given = (sample.input, *sample.args)
        got = call(*tree_map_only(torch.Tensor, torch.clone, given))
        try:
            if outcome(got, call, *given) == "fail":
                return "its own result fails"
            if any(
                getattr(each, "is_floating_point", bool)()
                or (torch.is_tensor(each) and each.is_complex())
                for each in tree_leaves(got)
            ) or isinstance(got, float):
                large = tree_map_only(
                    torch.Tensor,
                    lambda y: y * 1.01 if y.dtype.is_floating_point or y.dtype.is_complex else y,
                    got,
                )
                seen = seen or outcome(large, call, *given) == "fail"
        except softfuzz.UsageError as error:
            return f"refused: {str(error).splitlines()[0][:90]}"
    return "" if seen else "1% is not seen"


def operators(pattern=""):
    from torch.testing._internal.common_methods_invocations import op_db

    wanted = [
        info
        for info in op_db
        if info.supports_autograd and torch.float32 in info.supported_dtypes("cpu")
        if re.search(pattern, info.full_name)
    ]
    missed = 0
    for info in wanted:
        with warnings.catch_warnings(action="ignore"):
            if reason := followed(info):
                missed += 1
                print(f"{info.full_name}: {reason}", flush=True)
    print(f"{len(wanted) - missed} of {len(wanted)} are followed")


def _largest_share(pair, arguments):
    """Of the final limit, with every run made."""
    shares = [0.0]

    def judged(noise, results, precisions, schedule):
        every_run = replace(schedule, fewest_runs=schedule.runs)
        tests = noise_test.judged(noise, results, precisions, every_run)
        shares.extend(max(each.share, each.factor_share) for each in tests)
        return tests

    with mock.patch.object(comparison, "judged", judged):
        outcome(pair.kernel(*arguments), pair.reference, *arguments, grad=pair.grad)
    return max(shares)


def _sound(at, seeds):
    pair, outcomes, largest = SOUND[at], Counter(), (0.0, "")
    for dtype in pair.dtypes:
        for seed in range(seeds):
            for level in LEVELS:
                torch.manual_seed(seed)
                arguments, case = (
                    pair.drawn(level, dtype),
                    f"{pair.name}, {dtype}, inputs {level}, seed {seed}",
                )
                found = outcome(pair.kernel(*arguments), pair.reference, *arguments, grad=pair.grad)
                outcomes[found] += 1
                if found == "fail" or seed == 0:
                    largest = max(largest, (_largest_share(pair, arguments), case))
    return outcomes, largest


def _summarise(function, pattern, *options):
    chosen = [at for at, pair in enumerate(SOUND) if re.search(pattern, pair.name)]
    total, shares = Counter(), []
    with ProcessPoolExecutor() as pool:
        for run in [pool.submit(function, at, *options) for at in chosen]:
            outcomes, largest = run.result()
            total += outcomes
            shares.append(largest)
            if outcomes.keys() - {"pass"}:
                print(f"{largest[0]:.2f} {largest[1]}: {dict(outcomes)}", flush=True)
    print(*(f"{share:.2f} {case}" for share, case in sorted(shares)[-10:]), sep="\n")
    print(f"{len(chosen)} kernels: {dict(total)}")
    return bool(total["fail"])


def sound(seeds="20", pattern=""):
    return _summarise(_sound, pattern, int(seeds))


# A check stops as soon as a result fits. The climb needs shares that more runs have settled.
MORE_RUNS = replace(noise_test.SCREENING, fewest_runs=8)


def _climb(at):
    pair = SOUND[at]
    options = {"reference": pair.reference, "framework": "torch", "grad": pair.grad}
    if pair.op and pair.op.endswith("_vjp"):  # a search differentiates the reference itself
        options["reference"] = reference_of(pair.op.removesuffix("_vjp"))
    cells = []
    for dtype in pair.dtypes:
        torch.manual_seed(0)
        # PyTorch's own references are not for NaN, whose passing on is no matter of noise.
        inputs = (
            {"op": pair.op, "max_n": 4097, "no_nan": True, **pair.options}
            if pair.op
            else {"like": pair.drawn(0, dtype)}
        )
        with mock.patch.object(noise_measures, "SCREENING", MORE_RUNS):
            result = softfuzz.check(pair.kernel, dtype=dtype, **options, **inputs)
        cells += result.run.cells
        if result.findings:
            print(pair.name, result, sep="\n", flush=True)
    largest = max(
        (cell.statistics.budget_used, f"{pair.name}, {cell.op}, {cell.dtype}") for cell in cells
    )
    return Counter(cell.verdict for cell in cells), largest


def climb(pattern=""):
    return _summarise(_climb, pattern)


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]](*sys.argv[2:]))
