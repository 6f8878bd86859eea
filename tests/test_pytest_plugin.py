import pandas as pd
import pytest

TESTS = """
import pytest, softfuzz

@pytest.mark.parametrize("target", ["naive", "log-sum-exp", "stable"])
def test_kernel(target):
    softfuzz.assert_stable(target, dtype="float32", max_n=4, quick=True)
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


LAMBDAS = """
import os, numpy as np, softfuzz

def naive(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)

def test_two():
    softfuzz.assert_stable(lambda x: naive(x), dtype="float32", max_n=2)
    softfuzz.assert_stable(lambda x: naive({second}), dtype="float32", max_n=2)

def test_crash():
    if "PYTEST_XDIST_WORKER" in os.environ and os.path.exists("crash"):
        os._exit(1)
"""


def test_two_lambdas_are_kept_apart_and_outlive_a_workers_crash(pytester):
    pytester.makepyfile(LAMBDAS.format(second="x - x.max(axis=1, keepdims=True)"))
    (pytester.path / "crash").touch()
    baseline = "--softfuzz-baseline=known.json"
    recording = pytester.runpytest_subprocess("-n", "1", baseline, "--softfuzz-update-baseline")
    recording.assert_outcomes(passed=1, failed=1)
    (pytester.path / "crash").unlink()
    pytester.makepyfile(LAMBDAS.format(second="x"))
    result = pytester.runpytest_subprocess(baseline)
    result.stdout.fnmatch_lines(
        ["KNOWN *::test_two*", "FAIL *::test_two*", "*1 failed, 1 passed, 1 known*"]
    )


def test_pytest_reads_the_projects_table_and_gives_the_command_that_accepts(pytester):
    pytester.makepyprojecttoml('[tool.softfuzz]\nbaseline = "known.json"\ndtype = "float32"')
    test = "import softfuzz\ndef test_k(): softfuzz.assert_stable('naive', max_n=2, max_rows=2)"
    pytester.makepyfile(test_kernel=test)
    (pytester.path / "known.json").write_text(
        '{"format": "softfuzz baseline", "format_version": 2, "faults": []}'
    )
    command = "pytest test_kernel.py::test_k --softfuzz-update-baseline"
    lines = [
        "E *new since the baseline*float32*",
        "E *passes with: max_abs=70 *",
        f"E *: {command}",
    ]
    pytester.runpytest_subprocess().stdout.fnmatch_lines(lines)
    pytester.runpytest_subprocess(*command.split()[1:]).assert_outcomes(passed=1)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
