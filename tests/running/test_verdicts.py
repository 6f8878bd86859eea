"""A pass needs evidence, the kernel is tested as it was given, and each target stands alone."""

import functools
import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.special

import softfuzz
from zoo import kernels
from zoo.softmax_source import MAXIMUM, SOFTMAX

pytestmark = pytest.mark.usefixtures("one_search")

SOUND = kernels.Textbook().kernel("softmax")
QUICK = {"dtype": "float32", "quick": True, "max_n": 33}


def cell_of(kernel, **options):
    (cell,) = softfuzz.check(kernel, **QUICK | options).run.cells
    return cell


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("variant", [kernels.Textbook, kernels.NoShift, kernels.DroppedTail])
def test_no_verdict_changes_with_diagnosis_turned_off(variant, gated, monkeypatch):
    options = {"name": "k", "baseline": "known.json"} if gated else {}
    if gated:
        cell_of(kernels.NoShift().kernel("softmax"), update_baseline=True, **options)
    expected = variant is kernels.Textbook or (gated and variant is kernels.NoShift)
    diagnosed = cell_of(variant().kernel("softmax"), **options)
    monkeypatch.setattr("softfuzz.running.verdict.findings_of", lambda *given: [])
    plain = cell_of(variant().kernel("softmax"), **options)
    assert diagnosed.verdict == plain.verdict == ("pass" if expected else "fail")


def test_a_keyword_that_the_user_bound_stays():
    assert cell_of(functools.partial(scipy.special.softmax, axis=1)).verdict == "pass"
    assert cell_of(functools.partial(scipy.special.softmax, axis=0)).verdict == "fail"


@pytest.mark.parametrize(("error", "verdict"), [(ValueError, "pass"), (NameError, "fail")])
def test_only_an_error_that_is_meant_is_a_refusal(error, verdict):
    def kernel(x):
        if np.isnan(x).any():
            raise error("NaN")
        return SOUND(x)

    assert cell_of(kernel).verdict == verdict


def test_a_parameter_that_never_takes_effect_is_untested():
    options = {"op": "attention", "causal": True, "max_n": 9, "max_rows": 9}
    assert cell_of("stable", params={"window": 3}, **options).verdict == "pass"
    cell = cell_of("stable", params={"window": 100}, **options)
    assert (cell.verdict, "window=100" in cell.reason) == ("untested", True)


@pytest.mark.parametrize(
    "spoilt",
    [
        lambda rows, n: n >= 2**16 and n % 1024 == 0,
        lambda rows, n: rows > 1024 and n > 16,
    ],
    ids=["long and aligned", "tall and wide"],
)
@pytest.mark.usefixtures("verdict_only")
def test_the_sweep_crosses_its_axes(spoilt):
    cell = cell_of(lambda x: SOUND(x) * (1 + spoilt(*x.shape)), quick=False, max_n=None)
    assert cell.verdict == "fail"


@pytest.mark.parametrize("options", [{"causal": True}, {"square": True}, {"cflags": "-O3"}])
def test_an_option_that_has_no_use_is_refused(options):
    with pytest.raises(softfuzz.UsageError, match=next(iter(options))):
        softfuzz.check(SOUND, **options)


def test_a_target_that_cannot_be_loaded_leaves_the_others_to_run(cli, write):
    write("broken.py", "import nowhere")
    result = cli("check broken.py:f naive stable --dtype float32 --quick --max-n 3 --json")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(line["target"], line["verdict"], line["cause"]) for line in lines] == [
        ("broken.py:f", "untested", None),
        ("naive", "fail", "no-shift"),
        ("stable", "pass", None),
    ]
    assert "nowhere" in lines[0]["message"]
    assert (lines[1]["input"], result.returncode) == ("x = [[100]]", 1)


def test_a_run_that_is_killed_has_shown_its_verdicts_and_leaves_no_passing_junit(cli, write):
    write("k.py", SOFTMAX.format(shift=MAXIMUM, extra="import os; os.kill(os.getppid(), 15)"))
    write("junit.xml", '<testsuites><testsuite name="softfuzz" errors="0" /></testsuites>')
    result = cli("check --junit junit.xml --max-n 3 --quick --dtype float32 stable k.py:softmax")
    assert result.returncode == 143
    assert ElementTree.parse("junit.xml").find("testsuite").get("errors") == "1"


def test_a_private_report_stays_private_and_where_it_was_named():
    def kernel(x):
        os.chdir(folder / "out")
        return SOUND(x)

    folder = Path.cwd()
    cell_of(SOUND, out="out", max_n=2)
    Path("out/run.json").chmod(0o600)
    cell_of(kernel, out="out", max_n=2)
    assert Path("out/run.json").stat().st_mode & 0o777 == 0o600
    assert "kernel" in Path("out/run.json").read_text()
