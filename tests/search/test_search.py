import itertools
import math
import warnings
from dataclasses import replace

import hypothesis
import numpy as np
import pytest

import softfuzz
from softfuzz.oracle.plain import Plain
from zoo import kernels
from zoo.sweeping import failing_ops, picked, side_by_side, slightly_large

pytestmark = pytest.mark.usefixtures("one_search")

SOFTMAX = kernels.Textbook().kernel("softmax")


def recorder(seen, kernel=SOFTMAX):
    def record(x):
        seen.append(np.array(x))
        return kernel(x)

    return record


@pytest.mark.parametrize("op", kernels.OPS)
def test_sound_variants_raise_no_alarm(op):
    variants = [each for each in kernels.SOUND if picked(range(3), (op, each.__name__)) == 0]
    dtype = picked(("float64", "float32", "float16", "bfloat16"), op)
    targets = {variant.__name__: variant().kernel(op) for variant in variants} | {"s": "stable"}
    longest = 65 if op in ("attention", "linear_classifier") else 257
    report = side_by_side(targets, op=op, dtype=dtype, max_n=longest, max_rows=129)
    assert set(report.summary.verdict) == {"pass"}, report
    large = slightly_large(kernels.Textbook().kernel(op), dtype)
    assert any(failing_ops(large, op=op, dtype=dtype))


@pytest.mark.parametrize("op", ["log_softmax", "cross_entropy_grad", "log_softmax_vjp"])
def test_only_the_accurate_built_in_meets_the_accurate_grade(op):
    report = side_by_side(
        ["accurate", "stable"], op=op, dtype="float32", grade="accurate", max_n=257, max_rows=257
    )
    assert list(report.summary.verdict) == ["pass", "fail"]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_naive_softmax_overflows_and_underflows_where_exp_does(dtype):
    row = side_by_side(["naive"], dtype=dtype, max_n=4).overflow.iloc[0]
    info = np.finfo(dtype)
    vanishes = math.log(info.smallest_subnormal) - math.log(2)
    assert row.overflow_onset == pytest.approx(math.log(info.max), abs=0.01)
    assert row.underflow_onset == pytest.approx(vanishes, abs=0.02)
    assert row.nan_outputs > 0


def test_the_length_onset_is_exact():
    def zeros_past_700(x):
        return SOFTMAX(x) * (x.shape[1] <= 700)

    report = side_by_side([zeros_past_700], dtype="float32", max_n=1025)
    assert report.overflow.length_onset[0] == 701
    assert report.overflow.lost_to_zero_outputs[0] > 0


def test_one_seed_gives_one_result_whatever_the_company():
    def cell(seed, *company):
        report = side_by_side([*company, "stable"], dtype="float32", seed=seed, max_n=33)
        return repr(replace(report.run.cells[-1], seconds=0, timing=None, settings=None))

    assert cell(1) == cell(1, "naive") != cell(2)


def test_a_default_run_passes_131072_columns_in_few_shapes(tmp_path):
    seen = []
    assert softfuzz.check(lambda x: seen.append(x.shape) or SOFTMAX(x), dtype="float32").passed
    assert min(n for _, n in seen) == 1
    assert max(n for _, n in seen) > 131072
    assert len(set(seen)) <= 64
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


def test_a_batch_too_slow_to_run_is_untested_until_its_limit_is_declared(cli, write):
    write(
        "k.py",
        """
        import time
        import numpy as np

        def slow(x):
            time.sleep(len(x) * 5e-5)
            e = np.exp(x - x.max(axis=1, keepdims=True))
            return e / e.sum(axis=1, keepdims=True)
        """,
    )
    line = "check k.py:slow --dtype float32 --n 2 --timeout 1 --no-nan --no-masks"
    result = cli(line)
    assert result.returncode == 2
    assert "Declare --max-rows" in " ".join(result.stdout.split())
    assert cli(line, "--max-rows", "100").returncode == 0


def test_running_out_of_memory_on_a_tall_batch_is_untested():
    def hungry(x):
        if len(x) > 5000:
            raise MemoryError
        return SOFTMAX(x)

    (cell,) = softfuzz.check(hungry, dtype="float32", max_n=2).run.cells
    assert cell.verdict == "untested"
    assert "--max-rows" in cell.reason


@pytest.mark.parametrize("most", [1, 7])
def test_no_call_is_taller_than_max_rows(most):
    seen = []
    kernel = recorder(seen, kernels.DroppedTail().kernel("softmax"))
    assert not softfuzz.check(kernel, dtype="float32", max_n=33, max_rows=most).passed
    assert max(map(len, seen)) == most


@pytest.mark.parametrize("call", [0, 1, 2, 3, -2, -1])
def test_every_call_counts_from_the_first_probe_to_the_last(call):
    options, seen = {"dtype": "float32", "max_n": 2, "max_rows": 2, "no_nan": True}, []
    options |= {"no_masks": True, "framework": "numpy"}
    assert softfuzz.check(recorder(seen), **options).passed
    calls = itertools.count()
    wrong = call % len(seen)
    assert not softfuzz.check(lambda x: SOFTMAX(x) + (next(calls) == wrong), **options).passed


def test_hypothesis_finds_rows_that_no_regime_has():
    def picky(x):
        return SOFTMAX(x) + np.isin(np.abs(x), (3, 5, 7, 9, 11, 13)).any(axis=1, keepdims=True)

    (finding,) = softfuzz.check(picky, dtype="float64", max_n=8, max_rows=33).findings
    assert finding.origin == "short-rows"


def test_the_climb_follows_an_error_that_stays_within_budget_almost_everywhere():
    def peaked(x):
        # A slope of faint error leads up to one small spot, where it is gross.
        y, spot = SOFTMAX(x), np.array([0.0, -1.0, -2.0, -3.0])
        if x.shape[1] != 4:
            return y
        distance = np.abs(x.astype(float) - x[:, :1] - spot).max(axis=1, keepdims=True)
        error = np.where(distance < 0.02, 1e-3, 1e-6 / (1 + distance))
        return (y * (1 + np.nan_to_num(error))).astype(x.dtype)

    (finding,) = softfuzz.check(peaked, dtype="float32", max_n=4, effort=2).findings
    assert finding.origin == "climb"


def test_an_error_of_the_fast_oracle_is_no_alarm_as_mpmath_does_not_confirm_it(monkeypatch):
    miss = Plain.miss
    monkeypatch.setattr(Plain, "miss", lambda self, got: miss(self, got) + 1e-3)
    result = softfuzz.check("stable", dtype="float32", max_n=2, max_rows=2)
    assert result.run.cells[0].statistics.budget_used > 1
    assert result.passed


def test_a_check_inside_a_property_test_passes():
    @hypothesis.settings(max_examples=1, suppress_health_check=[])
    @hypothesis.given(hypothesis.strategies.just(2))
    def test(n):
        assert softfuzz.check("stable", dtype="float32", max_n=n, max_rows=2).passed

    test()


def test_a_process_that_flushes_subnormal_values_is_named():
    torch = pytest.importorskip("torch")
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush them")
    try:
        with pytest.raises(softfuzz.UsageError, match="set_flush_denormal"):
            softfuzz.check("stable", dtype="float64", max_n=4)
        assert softfuzz.check("stable", dtype="float32", max_n=4).passed
    finally:
        torch.set_flush_denormal(False)


def test_a_missing_dtype_is_untested_and_never_a_pass():
    def single_only(x):
        if x.dtype != np.float32:
            raise TypeError("float32 only")
        return SOFTMAX(x)

    result = softfuzz.check(single_only, max_n=4)
    assert list(result.report.summary.verdict) == ["pass", "untested"]
    assert not result.passed
    assert not result.findings


def test_effort_and_time_add_inputs(monkeypatch):
    def elements(**options):
        result = softfuzz.check("stable", dtype="float32", max_n=4, max_rows=33, **options)
        return result.report.summary.elements[0]

    once = elements()
    assert elements(effort=3) > 2 * once
    # A clock that moves only when it is read gives more rounds, however slow the machine.
    ticks = itertools.count()
    monkeypatch.setattr("time.monotonic", ticks.__next__)
    assert elements(time=4000) > 2 * once


def test_a_kernels_warnings_and_error_state_do_not_leak():
    def careless(x):
        warnings.warn("careless", stacklevel=1)
        np.seterr(all="raise")
        return SOFTMAX(x)

    with np.errstate(all="raise"), warnings.catch_warnings(action="error"):
        assert softfuzz.check(careless, dtype=["float16", "float64"], max_n=4).passed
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
