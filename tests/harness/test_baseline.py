import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import kernels
import softfuzz

SOFTMAX = """
import numpy as np

def softmax(x):
    e = np.exp(x - {shift})
    {extra}
    return e / e.sum(axis=-1, keepdims=True)
"""
MAXIMUM = "x.max(axis=-1, keepdims=True)"


def check(*variants, name="mine", **options):
    kernel = type("Kernel", variants, {})().kernel("softmax")
    return softfuzz.check(
        kernel, name=name, dtype="float64", max_n=33, baseline="known.json", **options
    )


def causes(result):
    return {finding.cause: finding.status for finding in result.findings}


def test_a_known_fault_passes_under_any_seed_and_a_second_one_fails():
    assert not check(kernels.Absorbing, update_baseline=True).passed
    assert all(check(kernels.Absorbing, seed=seed).passed for seed in (1, 2))
    both = check(kernels.Absorbing, kernels.FiniteFloor)
    assert causes(both) == {"offset-absorption": "known", "wrong-shift": "new"}
    assert not both.passed


def test_a_fix_is_reported_and_then_dropped():
    check(kernels.NoShift, update_baseline=True)
    fixed = check(kernels.Textbook, update_baseline=True)
    assert fixed.passed
    assert "FIXED  mine  softmax  float64: nonfinite, no-shift" in repr(fixed)
    assert json.loads(Path("known.json").read_text())["faults"] == []


@pytest.mark.parametrize(("factor", "status"), [(3, "known"), (30, "grown")])
def test_a_known_error_may_not_grow_tenfold(factor, status):
    def with_epsilon(epsilon):
        def total(self, terms):
            return terms.sum(axis=-1, keepdims=True) + epsilon

        return type("Epsilon", (kernels.Textbook,), {"sum": total})

    check(with_epsilon(1e-9), update_baseline=True)
    result = check(with_epsilon(1e-9 * factor))
    assert causes(result) == {"epsilon-or-clip": status}
    assert result.passed == (status == "known")


def test_updating_one_target_keeps_the_others_and_is_idempotent():
    check(kernels.NoShift, name="b", update_baseline=True)
    check(kernels.Absorbing, name="a", update_baseline=True)
    text = Path("known.json").read_text()
    assert [entry["target"] for entry in json.loads(text)["faults"]] == ["a", "b"]
    check(kernels.NoShift, name="b", seed=5, update_baseline=True)
    assert Path("known.json").read_text() == text


def test_a_damaged_baseline_is_not_overwritten():
    Path("known.json").write_text('{"faults": [\n<<<<<<< ours')
    with pytest.raises(softfuzz.UsageError, match="merge conflict on line 2"):
        check(kernels.NoShift, update_baseline=True)
    assert Path("known.json").read_text().endswith("ours")


def test_a_gate_goes_red_green_red_and_reports_the_fix(cli, write, monkeypatch):
    write(
        "pyproject.toml",
        """
        [tool.softfuzz]
        baseline = "known.json"
        max-n = 9
        targets = [{ target = "k.py:softmax", dtype = ["float32"] }]
        """,
    )
    write("k.py", SOFTMAX.format(shift=0, extra=""))
    write("known.json", '{"format": "softfuzz baseline", "format_version": 1, "faults": []}')
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    assert cli("check --junit junit.xml").returncode == 1
    assert "no-shift" in ElementTree.parse("junit.xml").find(".//failure").text
    assert "no-shift" in Path("summary.md").read_text()
    replayed = cli("replay softfuzz-report/run.json")
    assert (replayed.returncode, replayed.stdout.splitlines()[0]) == (1, "Loading k.py:softmax")

    assert cli("check --update-baseline").returncode == 0
    assert cli("check --seed 7").returncode == 0
    write("k.py", SOFTMAX.format(shift=0, extra="x *= 2"))
    assert "FAIL  k.py:softmax  softmax  float32: overwrites x" in cli("check").stdout

    write("k.py", SOFTMAX.format(shift=MAXIMUM, extra=""))
    assert cli("replay softfuzz-report").returncode == 0
    Path("below").mkdir()
    monkeypatch.chdir("below")
    fixed = cli("check")
    assert fixed.returncode == 0
    assert "FIXED" in fixed.stdout
