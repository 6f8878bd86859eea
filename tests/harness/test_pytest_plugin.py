import pandas as pd
import pytest

TESTS = """
import pytest, softfuzz

@pytest.mark.parametrize("target", ["naive", "log-sum-exp", "stable"])
def test_kernel(target):
    softfuzz.assert_stable(target, dtype="float32", max_n=4)
"""


def test_a_failure_shows_the_message_and_none_of_our_frames(pytester):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_subprocess("--softfuzz-seed=3")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["E * likely cause: no-shift*", "*= softfuzz =*", "*seed 3."])
    assert "api.py" not in result.stdout.str()


def test_xdist_workers_share_one_baseline_and_one_report(pytester):
    pytester.makepyfile(TESTS)
    options = ("-n", "2", "--softfuzz-baseline=known.json", "--softfuzz-out=report")
    pytester.runpytest_subprocess(*options, "--softfuzz-update-baseline").assert_outcomes(passed=3)
    assert len(pd.read_csv(pytester.path / "report/summary.csv")) == 3
    result = pytester.runpytest_subprocess("--softfuzz-baseline=known.json")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(["3 passed, 2 known; seed 0."])


def test_a_missing_baseline_stops_the_run(pytester):
    result = pytester.runpytest_subprocess("--softfuzz-baseline=missing.json")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*Record one with --softfuzz-update-baseline*"])
