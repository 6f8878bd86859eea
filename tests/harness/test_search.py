import math
import time
import warnings
from dataclasses import replace

import numpy as np
import pytest

import kernels
import softfuzz
from softfuzz.core.signatures import SIGNATURES

SOFTMAX = kernels.Textbook().kernel("softmax")


def recorder(seen, kernel=SOFTMAX):
    def record(x):
        seen.append(np.array(x))
        return kernel(x)

    return record


@pytest.mark.parametrize(("at", "op"), list(enumerate(SIGNATURES)))
def test_sound_variants_raise_no_alarm(at, op):
    variants = kernels.SOUND[at % 3 :: 3]
    dtype = ("float64", "float32", "float16", "bfloat16")[at % 4]
    targets = {variant.__name__: variant().kernel(op) for variant in variants} | {"s": "stable"}
    report = softfuzz.compare(targets, op=op, dtype=dtype, max_n=129 if op == "attention" else 2049)
    assert set(report.summary.verdict) == {"pass"}, report


@pytest.mark.parametrize("op", ["log_softmax", "cross_entropy_grad", "log_softmax_vjp"])
def test_only_the_accurate_built_in_meets_the_accurate_grade(op):
    report = softfuzz.compare(
        ["accurate", "stable"], op=op, dtype="float32", grade="accurate", max_n=257
    )
    assert list(report.summary.verdict) == ["pass", "fail"]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_naive_softmax_overflows_and_underflows_where_exp_does(dtype):
    row = softfuzz.compare(["naive"], dtype=dtype, max_n=4).overflow.iloc[0]
    info = np.finfo(dtype)
    vanishes = math.log(info.smallest_subnormal) - math.log(2)
    assert row.overflow_onset == pytest.approx(math.log(info.max), abs=0.01)
    assert row.underflow_onset == pytest.approx(vanishes, abs=0.02)
    assert row.nan_outputs > 0


def test_the_length_onset_is_exact():
    def zeros_past_700(x):
        return SOFTMAX(x) * (x.shape[1] <= 700)

    report = softfuzz.compare([zeros_past_700], dtype="float32", max_n=1025)
    assert report.overflow.length_onset[0] == 701
    assert report.overflow.lost_to_zero_outputs[0] > 0


def test_one_seed_gives_one_result_whatever_the_company():
    def cell(seed, *company):
        report = softfuzz.compare([*company, "stable"], dtype="float32", seed=seed, max_n=33)
        return repr(replace(report.run.cells[-1], seconds=0, settings=None))

    assert cell(1) == cell(1, "naive") != cell(2)


def test_a_default_run_passes_131072_columns_in_few_shapes(tmp_path):
    seen = []
    assert softfuzz.check(lambda x: seen.append(x.shape) or SOFTMAX(x), dtype="float32").passed
    assert min(n for _, n in seen) == 1
    assert max(n for _, n in seen) > 131072
    assert len(set(seen)) <= 45
    assert not list(tmp_path.iterdir())


def test_a_long_fixed_length_comes_in_short_batches():
    heights = set()
    result = softfuzz.check(lambda x: heights.add(len(x)) or SOFTMAX(x), dtype="float32", n=200000)
    assert result.passed
    assert max(heights) <= 2


def test_search_and_shrinking_stay_inside_the_limits():
    seen = []
    kernel = recorder(seen, kernels.EpsilonInSum().kernel("softmax"))
    limits = {"max_abs": 0.3, "n": [5, 12], "no_masks": True, "no_nan": True}
    result = softfuzz.check(kernel, dtype="float64", framework="numpy", **limits)
    assert result.findings[0].inputs[0].shape == (1, 5)
    assert {x.shape[1] for x in seen} == {5, 12}
    assert all((np.abs(x) <= 0.3).all() for x in seen)
    assert result.report.summary.limits[0] == "--max-abs 0.3 --n 5,12 --no-masks --no-nan"


@pytest.mark.parametrize(
    ("variant", "limit"),
    [
        (kernels.NoShift, {"max_abs": 20}),
        (kernels.StopsAt3000, {"max_n": 3000}),
        (kernels.FiniteStandIn, {"no_masks": True}),
        (kernels.SkipsNan, {"no_nan": True}),
        (kernels.Overwrites, {"in_place": True}),
    ],
)
def test_a_declared_limit_excuses_its_fault(variant, limit):
    assert softfuzz.check(
        variant().kernel("softmax"), dtype="float64", **{"max_n": 33} | limit
    ).passed


def test_refusing_special_rows_and_strides_is_no_fault():
    def strict(x):
        assert x.flags.c_contiguous
        assert np.isfinite(x.max(axis=1)).all()
        return SOFTMAX(x)

    result = softfuzz.check(strict, dtype="float32", max_n=9)
    assert result.passed
    assert "rows that the kernel refused, with NaN" in " ".join(repr(result).split())


def test_a_slow_kernel_is_spared_the_batches_that_would_time_out():
    heights = []

    def slow(x):
        heights.append(len(x))
        time.sleep(len(x) * 1e-5)
        return SOFTMAX(x)

    result = softfuzz.check(slow, dtype="float32", max_n=2, timeout=1)
    assert result.passed
    assert max(heights) < 65537
    assert "too long for --timeout" in repr(result)


def test_a_missing_dtype_is_untested_and_never_a_pass():
    def single_only(x):
        if x.dtype != np.float32:
            raise TypeError("float32 only")
        return SOFTMAX(x)

    result = softfuzz.check(single_only, max_n=4)
    assert list(result.report.summary.verdict) == ["pass", "untested"]
    assert not result.passed
    assert not result.findings


def test_effort_and_time_add_inputs():
    def elements(**options):
        result = softfuzz.check("stable", dtype="float32", max_n=4, **options)
        return result.report.summary.elements[0]

    once = elements()
    assert elements(effort=3) > 2 * once
    assert elements(time="0.01s") >= once


def test_a_kernels_warnings_and_error_state_do_not_leak():
    def careless(x):
        warnings.warn("careless", stacklevel=1)
        np.seterr(all="raise")
        return SOFTMAX(x)

    with np.errstate(all="raise"), warnings.catch_warnings(action="error"):
        assert softfuzz.check(careless, dtype="float16", max_n=4).passed
    before = np.geterr()
    softfuzz.check(careless, dtype="float32", max_n=1)
    assert np.geterr() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float8"}, "Unknown dtype 'float8'"),
        ({"max_abz": 1}, "Did you mean 'max_abs'"),
        ({"n": 2**22}, "from 1 to 2097152"),
        ({"time": "soon"}, "a duration"),
        ({"seed": -1}, "--seed is -1"),
        ({"axis": 2}, "--axis is 2"),
        ({"causal": True}, "applies to attention"),
        ({"op": "attention", "grade": "accurate"}, "no accurate grade"),
        ({"baseline": "missing.json"}, "--update-baseline"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(softfuzz.UsageError, match=message):
        softfuzz.check("stable", **options)
