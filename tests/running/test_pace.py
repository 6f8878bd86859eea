"""Slow kernels: --quick, --time, the forecast and Ctrl-C. The clock is a fake one."""

import re

import numpy as np
import pytest

import softfuzz
from softfuzz.core.records import Interrupted
from zoo import kernels

SOFTMAX = kernels.Textbook().kernel("softmax")


class Slow:
    """A kernel that takes 4 ms a row, by a clock that nothing else moves."""

    def __init__(self, monkeypatch, kernel=SOFTMAX):
        self.kernel, self.now, self.shapes = kernel, 0.0, []
        for name in ("monotonic", "perf_counter"):
            monkeypatch.setattr(f"time.{name}", lambda: self.now)

    def __call__(self, x):
        self.now += 0.004 * len(x)
        self.shapes.append(x.shape)
        return self.kernel(x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_quick_is_small_fixed_and_shown_as_a_limit(monkeypatch, dtype):
    first, second = Slow(monkeypatch), Slow(monkeypatch)
    result = softfuzz.check(first, dtype=dtype, quick=True)
    assert result.passed
    assert result.report.summary.limits[0] == "--quick"
    assert sum(rows for rows, _ in first.shapes) <= 1500
    assert len(set(first.shapes)) <= 12
    assert max(n for _, n in first.shapes) > 65536
    softfuzz.check(second, dtype=dtype, quick=True, seed=9)
    assert first.shapes == second.shapes


def test_a_first_round_that_time_cuts_short_is_untested_and_reported(monkeypatch):
    slow = Slow(monkeypatch)
    result = softfuzz.check(slow, dtype="float32,float64", time=5, out="report")
    assert slow.now <= 5.5
    summary = softfuzz.Report.read("report/run.json").summary
    assert list(summary.verdict) == ["untested"] * 2
    assert summary.rows[0] > 0
    assert "quick=True" in repr(result)


def test_a_fault_found_before_the_time_ran_out_stands(monkeypatch):
    slow = Slow(monkeypatch, kernels.NoShift().kernel("softmax"))
    (finding, *_) = softfuzz.check(slow, dtype="float32", time=2).findings
    assert finding.kind == "nonfinite"
    assert slow.now <= 2.5


def test_time_cuts_short_a_call_in_another_process(cli, write):
    write("k.py", "import time\ndef k(x): time.sleep(600)")
    result = cli("check k.py:k --dtype float32 --time 2 --timeout 600")
    assert result.returncode == 2
    assert "time ran out" in result.stdout


def test_a_long_run_says_so_early_and_once(monkeypatch):
    slow, told = Slow(monkeypatch), []
    monkeypatch.setattr("sys.stderr.write", lambda text: told.append((slow.now, text)))
    softfuzz.check(slow, dtype="float32", max_n=5)
    message = " ".join("".join(text for _, text in told).split())
    assert told[0][0] < 5
    assert message.count("--quick") == 1
    assert int(re.search(r"about (\d+) min", message)[1]) == pytest.approx(slow.now / 60, rel=0.3)


def test_ctrl_c_leaves_what_was_found():
    def kernel(x):
        if x.shape[1] > 8:
            raise KeyboardInterrupt
        return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)

    with pytest.raises(Interrupted) as raised:
        softfuzz.check(kernel)
    first, second = raised.value.run.cells
    assert (first.verdict, first.findings[0].kind) == ("fail", "nonfinite")
    assert (second.verdict, second.reason) == ("untested", "the run was interrupted")


def test_the_sweep_has_the_sizes_of_models_and_each_seed_new_ones():
    def lengths(seed):
        seen = set()
        softfuzz.check(
            lambda x: seen.add(x.shape[1]) or SOFTMAX(x),
            dtype="float32",
            max_n=4096,
            max_rows=7,
            seed=seed,
        )
        return seen

    first, second = lengths(0), lengths(1)
    assert {768, 1280, 1536, 2048, 3072} <= first & second
    assert first - second
    assert second - first


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_tried_beside_a_zero(dtype):
    seen = set()

    def kernel(x):
        if x.shape[1] == 2:
            seen.update(x[x[:, 1] == 0, 0].view(np.uint16).tolist())
        return SOFTMAX(x)

    assert softfuzz.check(kernel, dtype=dtype, max_n=2).passed
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(np.arange(2**16, dtype=np.uint16).view(dtype))
    assert set(np.flatnonzero(finite).tolist()) <= seen
