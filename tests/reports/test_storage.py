import json
from pathlib import Path

import pytest

import softfuzz
from softfuzz.reports.storage import read_baseline

STORED = Path(__file__).with_name("format_1")


def finding_of(document):
    return document["cells"][0]["findings"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: run.update(format_version=2), "newer softfuzz"),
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


def test_files_of_format_1_open_whole(cli):
    softfuzz.Report.read(STORED / "run.json").write(".")
    assert json.loads(Path("run.json").read_text()) == json.loads((STORED / "run.json").read_text())
    assert cli("replay run.json").returncode == 1
    assert [entry.cause for entry in read_baseline(STORED / "baseline.json")] == ["no-shift"]
    assert softfuzz.check("naive", dtype="float32", n=2, baseline=STORED / "baseline.json").passed
