import itertools
import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import softfuzz
from softfuzz.core.settings import Settings
from softfuzz.running.job import baseline_name
from zoo import kernels
from zoo.softmax_source import MAXIMUM, SOFTMAX

pytestmark = pytest.mark.usefixtures("one_search")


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
    assert [each.cause for each in news(both)] == ["wrong-shift"]
    assert not both.passed


def test_a_fix_is_reported_and_then_dropped():
    check(kernels.NoShift, update_baseline=True)
    fixed = check(kernels.Textbook, update_baseline=True)
    assert fixed.passed
    assert "FIXED  mine  softmax  float64: nonfinite, no-shift" in repr(fixed)
    assert json.loads(Path("known.json").read_text())["faults"] == []


@pytest.mark.parametrize(("factor", "status"), [(1.5, "known"), (3, "grown")])
def test_a_known_error_may_not_double(factor, status):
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


def softmax(x, floor=-np.inf, summed=None):
    e = np.exp(x - np.maximum(x.max(axis=1, keepdims=True), floor))
    return e / e[:, :summed].sum(axis=1, keepdims=True)


def naive(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


def overwriting(x, result):
    x += 1
    return result


def gate(kernel, **options):
    defaults = {"name": "mine", "dtype": "float32", "max_n": 33, "max_rows": 129}
    return softfuzz.check(kernel, baseline="known.json", **defaults | options)


def news(result):
    return [finding for finding in result.findings if finding.status != "known"]


def raises_past(n):
    return lambda x: softmax(x) if x.shape[1] <= n else [][0]


def swallows_nan(x):
    return np.nan_to_num(softmax(x))


def racy(calls):
    return lambda x: swallows_nan(x) + np.float32(next(calls) % 50 == 49)


EDITS = {
    "nan everywhere": (naive, lambda x: naive(x) * np.nan),
    "a higher floor": (lambda x: softmax(x, floor=-1e4), lambda x: softmax(x, floor=0)),
    "a shorter sum": (lambda x: softmax(x, summed=32), lambda x: softmax(x, summed=16)),
    "an earlier onset": (lambda x: softmax(x, summed=30), lambda x: softmax(x, summed=20)),
    "an earlier exception": (raises_past(32), raises_past(8)),
    "a race": (swallows_nan, racy(itertools.count())),
    "an overwrite": (naive, lambda x: overwriting(x, naive(x))),
}


@pytest.mark.parametrize(("before", "after"), EDITS.values(), ids=EDITS)
def test_a_known_fault_does_not_hide_a_worse_one(before, after):
    gate(before, update_baseline=True)
    assert gate(before, seed=9).passed
    result = gate(after)
    assert not result.passed
    # What is shown as new must be so: the kernel did not fail like that on that input before.
    finding = news(result)[0]
    with np.errstate(all="ignore"):
        assert softfuzz.judge("softmax", before(*finding.inputs), *finding.inputs).passed


def test_a_milder_form_of_a_known_fault_passes_and_a_slight_second_one_fails():
    gate(naive, update_baseline=True)
    assert gate(lambda x: naive(x.astype(np.float64)).astype(x.dtype)).passed
    assert not gate(lambda x: naive(x * np.float32(1.0001))).passed


def test_a_fault_that_only_the_seeded_search_reaches_still_fails(monkeypatch):
    def picky(x):
        # No row of the first sweep has this length, but those of later rounds do.
        return naive(x) * (x.shape[1] != 40)

    gate(naive, max_n=64, update_baseline=True)
    assert gate(picky, max_n=64).passed
    monkeypatch.setattr("softfuzz.search.sweep.MORE_LENGTHS", (40,))
    assert gate(naive, max_n=64, effort=2).passed
    assert [each.inputs[0].shape[1] for each in news(gate(picky, max_n=64, effort=2))] == [40]


def test_a_baseline_outlives_a_change_to_the_sweep(monkeypatch):
    gate(naive, update_baseline=True)
    monkeypatch.setattr("softfuzz.running.group.SWEEP_SEED", 1)
    monkeypatch.setattr("softfuzz.search.sweep.SHAPES", ((99, 2), (50, 6), (70, 24), (9, 33)))
    result = gate(naive)
    assert result.passed
    assert "recorded on other inputs" in repr(result)
    assert not gate(lambda x: naive(x) * (x.shape[1] != 24)).passed


def test_a_fault_outside_the_limits_is_not_fixed_and_stays():
    gate(naive, update_baseline=True)
    narrow = gate(naive, max_abs=5, update_baseline=True)
    assert narrow.passed
    assert "FIXED" not in repr(narrow)
    assert "not tested" in repr(narrow)
    assert causes(gate(naive)) == {"no-shift": "known"}
    assert gate(naive).passed


def test_a_known_crash_does_not_end_the_search():
    def crashing(summed):
        return lambda x: sys.exit(1) if np.isnan(x).any() else softmax(x, summed=summed)

    gate(crashing(None), update_baseline=True)
    assert gate(crashing(None), seed=2).passed
    assert [each.inputs[0].shape for each in news(gate(crashing(32)))] == [(1, 33)]


@pytest.mark.parametrize(
    "variant",
    [
        {"grade": "accurate"},
        {"axis": 0},
        {"causal": True},
        {"device": "cuda"},
        {"cflags": "-O3"},
        {"params": (("softcap", 30.0),)},
        {"inside": "float32"},
        {"reference": "k.py:loss"},
        {"call": "f(out, x, n)"},
    ],
    ids=lambda variant: next(iter(variant)),
)
def test_a_variant_is_another_target(variant):
    assert baseline_name("mine", Settings(**variant)) != baseline_name("mine", Settings(seed=1))


def test_a_variants_fault_does_not_excuse_the_plain_target():
    gate(naive, grade="accurate", max_n=2, update_baseline=True)
    assert not gate(naive, max_n=2).passed


def test_two_unnamed_kernels_cannot_be_recorded_as_one():
    gate(lambda x: naive(x), name=None, max_n=2, update_baseline=True)
    with pytest.raises(softfuzz.UsageError, match="share the name"):
        gate(lambda x: softmax(x), name=None, max_n=2, update_baseline=True)


def test_two_targets_of_one_name_are_refused(cli, write):
    targets = ", ".join(f'{{ target = "{each}", name = "k" }}' for each in ("naive", "stable"))
    write("pyproject.toml", f"[tool.softfuzz]\nmax-n = 2\ntargets = [{targets}]")
    result = cli("check --baseline known.json --update-baseline")
    assert (result.returncode, Path("known.json").exists()) == (2, False)


def test_an_update_follows_a_link_and_leaves_no_other_file():
    Path("known.json").symlink_to("real.json")
    gate(naive, max_n=2, update_baseline=True)
    assert Path("known.json").is_symlink()
    assert sorted(path.name for path in Path().iterdir()) == ["known.json", "real.json"]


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
    assert (
        "new since the baseline: k.py:softmax  softmax  float32: overwrites x"
        in cli("check").stdout
    )

    write("k.py", SOFTMAX.format(shift=MAXIMUM, extra=""))
    assert cli("replay softfuzz-report").returncode == 0
    Path("below").mkdir()
    monkeypatch.chdir("below")
    fixed = cli("check")
    assert fixed.returncode == 0
    assert "FIXED" in fixed.stdout


def test_a_row_that_passed_may_not_fail_even_among_known_failures():
    def kernel(x, lost=()):
        # It is wrong on all large logits but the ladder's [110, 0], and later on that too.
        spared = (x[:, :1] == 110) & (x[:, -1:] == 0) & (110 not in lost)
        return np.where((x.max(axis=1, keepdims=True) > 50) & ~spared, 7, softmax(x))

    gate(kernel, update_baseline=True, max_n=2)
    assert gate(kernel, seed=1, max_n=2).passed
    assert not gate(lambda x: kernel(x, lost=[110]), max_n=2).passed
