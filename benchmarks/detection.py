"""Score softfuzz on the project's mutants and sound variants, beside two things people do today.

python benchmarks/detection.py [SEED]
"""

import functools
import sys
from pathlib import Path

import hypothesis
import numpy as np
from hypothesis import strategies as st

import softfuzz
from softfuzz.core.dtypes import FORMATS, is_float
from softfuzz.inputs.draw import Draw
from softfuzz.ops import OPS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from zoo import attention_kernels, fused_kernels, kernels

# Relative and absolute: the defaults of torch.testing.assert_close.
TOLERANCES = {
    "float64": (1e-7, 1e-7),
    "float32": (1.3e-6, 1e-5),
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
}
SOUND = [
    kernels.Mutant(variant, op, dtype, None)
    for variant in kernels.SOUND
    for op, dtype in (("softmax", "float32"), ("log_softmax", "float16"), ("attention", "bfloat16"))
]


def agrees(kernel, case, x, reference):
    op, format = OPS[case.op], FORMATS[case.dtype]
    x = format.round(x)
    with np.errstate(all="ignore"):
        plain = op.plain(format, x)
        if "g" in op.roles:
            g = Draw(np.random.default_rng(0), format, *x.shape).noise()
            plain = plain.with_arrays(g=format.round(g))
        arguments = op.inputs.fit(format, plain, None).arguments
    true, got = reference(case.op, *arguments), kernel(*(array.copy() for array in arguments))
    pairs = zip(got, true, strict=True) if isinstance(got, tuple) else [(got, true)]
    return all(
        np.allclose(
            np.ravel(a).astype(float),
            format.round(np.ravel(b).astype(float)).astype(float),
            *TOLERANCES[case.dtype],
        )
        for a, b in pairs
    )


def in_float64(op, *arguments):
    wide = (array.astype(float) if is_float(array) else array for array in arguments)
    return kernels.Textbook().kernel(op)(*wide)


def allclose_on_random_inputs(case, seed):
    rng, kernel = np.random.default_rng(seed), case.kernel()
    shapes = ((4, 10), (32, 128), (16, 1000), (8, 4096))
    return all(agrees(kernel, case, rng.standard_normal(shape), in_float64) for shape in shapes)


def plain_hypothesis(case, seed):
    """200 rows of up to 50 finite floats, against mpmath."""
    kernel, largest = case.kernel(), FORMATS[case.dtype].largest

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=200, database=None, deadline=None, phases=["generate"])
    @hypothesis.given(st.lists(st.floats(-largest, largest), min_size=1, max_size=50))
    def test(row):
        assert agrees(kernel, case, [row], softfuzz.exact)

    try:
        test()
    except (AssertionError, hypothesis.errors.Flaky):
        return False
    return True


def caught(entries, seed, **more):
    return sum(
        not softfuzz.check(each.kernel(), seed=seed, **each.options, **more) for each in entries
    )


def main(seed="0"):
    def passes(case, seed, **more):
        return softfuzz.check(case.kernel(), op=case.op, dtype=case.dtype, seed=seed, **more).passed

    methods = {
        "`allclose` on random inputs": allclose_on_random_inputs,
        "a plain Hypothesis script": plain_hypothesis,
        "softfuzz `--quick`": functools.partial(passes, quick=True),
        "softfuzz": passes,
    }
    print(f"| Method | Caught, of {len(kernels.MUTANTS)} | False alarms, of {len(SOUND)} |")
    print("| --- | --- | --- |")
    for name, method in methods.items():
        with np.errstate(all="ignore"):
            counts = [
                sum(not method(case, int(seed)) for case in cases)
                for cases in (kernels.MUTANTS, SOUND)
            ]
        print(f"| {name} | {counts[0]} | {counts[1]} |", flush=True)
    entries = [*fused_kernels.MUTANTS, *attention_kernels.MUTANTS]
    counts = (caught(entries, seed, quick=quick) for quick in (False, True))
    print(
        "Of {} with parameters or gradients: {}, and {} under --quick".format(len(entries), *counts)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
