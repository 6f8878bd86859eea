import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

PROJECT = Path(__file__).with_name("project.py")
LINES = {
    match[1]: number
    for number, line in enumerate(PROJECT.read_text().splitlines(), 1)
    if (match := re.search(r"  # (\w+)$", line))
}
FAILING_ALONE = {"test_too_tight", "test_rightly_failing"}
pytestmark = pytest.mark.xdist_group("audit")


def run(folder, *options, helpers='["test_project:check"]'):
    shutil.copy(PROJECT, folder / "test_project.py")
    (folder / "pyproject.toml").write_text(f"[tool.softfuzz]\naudit-helpers = {helpers}")
    command = [sys.executable, "-m", "pytest", "--tb=short", "--softfuzz-out=out", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    table = folder / "out/audit.csv"
    return SimpleNamespace(
        folder=folder,
        text=" ".join((done.stdout + done.stderr).split()),
        failed=set(re.findall(r"^FAILED \S+::(\w+)", done.stdout, re.MULTILINE)),
        rows=pd.read_csv(table, index_col="line") if table.exists() else None,
    )


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    return run(tmp_path_factory.mktemp("audit"), "--softfuzz-audit")


def test_it_changes_no_outcome_no_bit_and_no_random_stream(audit, tmp_path):
    plain = run(tmp_path)
    assert audit.failed == plain.failed == FAILING_ALONE
    assert (audit.folder / "bits").read_text() == (tmp_path / "bits").read_text()


def test_each_comparison_gets_its_verdict(audit):
    expected = {
        "pass": "sound blind loose tight named listed within narrow made marked custom",
        "fail": "wrong gradient failing shown plain weights many more scaled",
        "untested": "literal numpy other",
    }
    wanted = {name: verdict for verdict, names in expected.items() for name in names.split()}
    assert {name: audit.rows.verdict[LINES[name]] for name in wanted} == wanted
    assert audit.rows.cause[LINES["wrong"]] == "wrong-factor"
    assert audit.rows.dtype[LINES["narrow"]] == "bfloat16"


def test_one_that_is_meant_to_be_false_or_zero_is_no_finding(audit):
    assert not {LINES[name] for name in ("false", "raises", "zero")} & set(audit.rows.index)


def test_it_says_what_a_comparison_lets_through(audit):
    assert set(audit.rows.query("zeros_pass > 0").index) == {LINES["blind"], LINES["numpy"]}
    assert 0.2 <= audit.rows.least_error_seen[LINES["loose"]] <= 0.25
    assert 0.8e-5 <= audit.rows.least_error_seen[LINES["sound"]] <= 1.3e-5


def test_the_tolerances_are_near_the_dtypes_rounding(audit):
    assert 2**-23 < audit.rows.rtol[LINES["blind"]] <= 2e-5
    assert audit.rows.atol[LINES["blind"]] < 1e-6


def test_a_line_is_judged_ever_more_seldom_unless_its_error_grows(audit):
    row = audit.rows.loc[LINES["many"]]
    assert row.calls == 21
    assert 7 <= row.judged < 12


def test_the_summary_has_the_worst_first_and_a_failure_says_if_it_is_rounding(audit):
    summary = audit.text.partition("softfuzz audit")[2]
    labels = re.findall("WRONG|BLIND|TIGHT|LOOSE", summary)
    assert labels == ["WRONG"] * 9 + ["BLIND"]
    assert f"TIGHT test_project.py:{LINES['tight']} float32: It failed, but only by" in audit.text
    assert (audit.folder / "out/audit.html").read_text().count("<circle") > 10


def test_strict_is_a_gate_under_xdist_too(audit, tmp_path):
    strict = run(tmp_path, "--softfuzz-strict", "-n", "1")
    assert strict.failed - FAILING_ALONE == {
        *("test_blind", "test_wrong", "test_wrong_gradient", "test_unwritten", "test_numpy"),
        *("test_both_plain", "test_weights_are_followed_by_their_memory", "test_many_calls"),
        *("test_a_kernel_that_takes_more_than_the_reference", "test_a_wrong_custom_operator"),
    }
    assert strict.rows.cause[LINES["unwritten"]] == "unwritten-memory"
    assert set(audit.rows.index) <= {*strict.rows.index, LINES["unwritten"] - 1}


def test_a_helper_that_does_not_exist_gets_a_message(pytester):
    pytester.makepyprojecttoml('[tool.softfuzz]\naudit-helpers = ["nowhere:check"]')
    result = pytester.runpytest_subprocess("--softfuzz-audit")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*audit-helpers names nowhere:check*"])
