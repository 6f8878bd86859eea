import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import softfuzz
from softfuzz.implementations.isolation import Kernels
from softfuzz.reports.storage import read_baseline, read_run
from softfuzz.running.replay import replay

pytestmark = pytest.mark.usefixtures("one_search")

STORED, SECOND = (Path(__file__).with_name(name) for name in ("format_1", "format_2"))
# Each was written by version 0.1.0, from `naive` in float32 with `--n 2` and these options.
FOLDERS = (STORED, STORED / "gradient", STORED / "attention")
OPTIONS = ({}, {"op": "cross_entropy", "grad": True}, {"op": "attention", "causal": True})
# These by version 0.2.0, from `naive`, and in the first also `log-sum-exp`.
OF_FORMAT_2 = {
    SECOND / "softmax": {"dtype": "float32", "max_n": 33},
    SECOND / "attention": {"op": "attention", "dtype": "float16", "max_n": 17},
    SECOND / "gradient": {"op": "softmax_vjp", "dtype": "float32", "max_n": 9},
}


# And these by version 0.3.0. One more has a reference of its own, and a scan.
THIRD = Path(__file__).with_name("format_3")
OF_FORMAT_3 = {THIRD / folder.name: options for folder, options in OF_FORMAT_2.items()}


def finding_of(document):
    return document["cells"][0]["findings"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: run.update(format_version=5), "newer softfuzz"),
        (lambda run: run.update(format="other"), "not a softfuzz run"),
        (lambda run: run["cells"][0].pop("verdict"), "'verdict' is missing"),
        (lambda run: run["cells"][0]["settings"].update(axis="__import__('os')"), "damaged"),
        (lambda run: finding_of(run)["arguments"][0].update(layout="print()"), "damaged"),
        (lambda run: finding_of(run)["arguments"][0].update(bits="0*99999999999"), "damaged"),
        (lambda run: finding_of(run).update(arguments=[]), "damaged"),
    ],
)
def test_a_damaged_or_newer_file_gets_a_message(damage, message):
    document = json.loads((STORED / "run.json").read_text())
    damage(document)
    Path("run.json").write_text(json.dumps(document))
    with pytest.raises(softfuzz.UsageError, match=message):
        softfuzz.Report.read("run.json")


def holds(whole, part):
    """Whether a document has all that an older one has."""
    if isinstance(part, dict):
        return all(holds(whole[key], item) for key, item in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize(
    "folder", [*FOLDERS, *OF_FORMAT_2, *OF_FORMAT_3], ids=lambda folder: folder.name
)
def test_a_released_run_opens_whole_draws_and_replays(folder):
    softfuzz.Report.read(folder / "run.json").write(".")
    old, new = (json.loads((place / "run.json").read_text()) for place in (folder, Path()))
    assert holds(new, old | {"format_version": 4})
    assert "no-shift" in Path("report.html").read_text()
    with Kernels(isolate=False) as kernels:
        replayed = replay(read_run(folder / "run.json"), kernels, print)
    assert [cell.verdict for cell in replayed.cells] == ["fail"] * len(old["cells"])


@pytest.mark.parametrize(("folder", "options"), list(zip(FOLDERS, OPTIONS, strict=True)))
def test_a_baseline_of_format_1_passes_its_kernel_and_says_how_to_upgrade(folder, options):
    result = softfuzz.check(
        "naive", dtype="float32", n=2, max_rows=33, baseline=folder / "baseline.json", **options
    )
    assert result.passed
    assert {finding.status for finding in result.findings} == {"known"}
    assert "update_baseline=True" in repr(result)


@pytest.mark.parametrize(("folder", "options"), (OF_FORMAT_2 | OF_FORMAT_3).items())
def test_a_baseline_of_format_2_or_3_passes_its_kernel(folder, options):
    result = softfuzz.check("naive", baseline=folder / "baseline.json", **options)
    assert result.passed
    assert {finding.status for finding in result.findings} == {"known"}


@pytest.mark.parametrize("folder", [SECOND, THIRD], ids=lambda folder: folder.name)
def test_a_baseline_of_format_2_or_3_fails_a_kernel_with_a_second_fault(folder):
    def worse(x):
        return np.exp(x) / np.exp(x)[:, :16].sum(axis=1, keepdims=True)

    options = {"dtype": "float32", "max_n": 33, "baseline": folder / "softmax/baseline.json"}
    assert not softfuzz.check(worse, name="naive", **options).passed


def test_files_of_format_3_with_a_reference_replay_and_gate():
    shutil.copytree(THIRD / "reference", ".", dirs_exist_ok=True)
    with Kernels(isolate=False) as kernels:
        assert replay(read_run("run.json"), kernels, print).cells[0].verdict == "fail"
    options = {"reference": "loss.py:reference", "like": "loss.py:examples", "quick": True}
    assert softfuzz.check("loss.py:kernel", baseline="baseline.json", **options).passed
    assert not softfuzz.check("loss.py:kernel", **options).passed


def test_a_scan_of_format_3_opens_whole():
    report = softfuzz.Report.read(THIRD / "reference/scan.json")
    report.write(".")
    old = json.loads((THIRD / "reference/scan.json").read_text())
    assert holds(json.loads(Path("run.json").read_text()), old | {"format_version": 4})
    assert len(report.sites) == sum(len(cell["sites"]) for cell in old["cells"]) > 0


def test_a_baseline_of_format_1_fails_a_kernel_that_is_newly_wrong_on_ordinary_rows():
    def worse(x):
        return np.exp(x) / np.exp(x)[:, :16].sum(axis=1, keepdims=True)

    options = {"dtype": "float32", "max_n": 17, "baseline": STORED / "baseline.json"}
    result = softfuzz.check(worse, name="naive", **options)
    assert [each.inputs[0].shape for each in result.findings if each.status == "new"] == [(1, 17)]


def test_an_update_upgrades_what_it_tests_and_keeps_the_rest():
    shutil.copy(STORED / "baseline.json", "known.json")
    options = {"dtype": "float32", "n": 2, "max_rows": 2, "baseline": "known.json"}
    softfuzz.check("log-sum-exp", update_baseline=True, **options)
    assert json.loads(Path("known.json").read_text())["format_version"] == 4
    assert read_baseline("known.json")[1:] == read_baseline(STORED / "baseline.json")
    softfuzz.check("naive", update_baseline=True, **options)
    assert "update_baseline" not in repr(softfuzz.check("naive", **options))


@pytest.mark.parametrize(
    "damage",
    [
        {"regions": [{"kind": "other"}]},
        {"regions": [{"kind": "values", "n": "many"}]},
        {"swept": {"nonfinite": {"zeros": ["1-x", 1, 2.0]}}},
        {"swept": {"nonfinite": {"zeros": ["1"]}}},
    ],
)
def test_a_damaged_baseline_gets_a_message(damage):
    entry = {"target": "naive", "op": "softmax", "dtype": "float32"} | damage
    document = {"format": "softfuzz baseline", "format_version": 2, "faults": [entry]}
    Path("known.json").write_text(json.dumps(document))
    with pytest.raises(softfuzz.UsageError, match="damaged"):
        read_baseline("known.json")
