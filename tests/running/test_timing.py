"""The kernels here move a clock of their own, so no test depends on the machine's speed."""

import itertools

import numpy as np
import pytest

import softfuzz
from softfuzz.implementations.stopwatch import Stopwatch
from zoo import kernels

SOFTMAX = kernels.Textbook().kernel("softmax")
SMALL = {"dtype": "float32", "max_n": 40, "max_rows": 8, "quick": True}


@pytest.fixture
def taking(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("softfuzz.implementations.stopwatch.perf_counter", lambda: now[0])

    def taking(seconds_a_logit, error=0.0):
        def kernel(x):
            now[0] += seconds_a_logit * x.size
            return SOFTMAX(x) * np.float32(1 + error)

        return kernel

    return taking


def test_each_kernel_is_timed_at_the_shape_asked_for(taking):
    targets = {"slow": taking(4e-5), "fast": taking(1e-5)}
    summary = softfuzz.compare(targets, bench="8x25", **SMALL).summary
    assert list(summary.time_us) == pytest.approx([8000, 2000])
    assert list(summary.speed) == pytest.approx([0.25, 1])


def test_a_slow_start_is_not_counted(taking):
    cold, warm, calls = taking(1e-3), taking(1e-4), itertools.count()
    stopwatch = Stopwatch()
    stopwatch.span = 0.02
    stopwatch(lambda x: (cold if next(calls) < 12 else warm)(x), np.zeros((1, 1), "float32"))
    assert stopwatch.seconds == pytest.approx(1e-4)


def test_only_a_kernel_that_another_beats_on_both_counts_is_unmarked(taking):
    targets = {"exact": taking(4e-5), "fast": taking(1e-5, 1e-4), "worst": taking(8e-5, 1e-3)}
    cells = softfuzz.compare(targets, bench="8x25", accuracy=1e-2, **SMALL).run.cells
    assert [cell.timing.unbeaten for cell in cells] == [True, True, False]
    assert {cell.verdict for cell in cells} == {"pass"}


@pytest.mark.parametrize(
    ("bench", "message"), [("0x5", "ROWSxLENGTH"), ("big", "ROWSxLENGTH"), ("8x99", "forbid")]
)
def test_a_bad_shape_is_refused_by_name(bench, message):
    with pytest.raises(softfuzz.UsageError, match=message):
        softfuzz.compare(["stable"], bench=bench, **SMALL)


@pytest.mark.parametrize("at_that_shape", [np.zeros_like, lambda x: 1 / 0])
def test_a_timed_call_is_judged_too(at_that_shape):
    def kernel(x):
        return at_that_shape(x) if x.shape == (7, 37) else SOFTMAX(x)

    report = softfuzz.compare({"odd": kernel, "sound": SOFTMAX}, bench="7x37", **SMALL)
    assert list(report.summary.verdict) == ["fail", "pass"]
