from pathlib import Path

import numpy as np
import pytest

import softfuzz
from softfuzz.inputs import logit_files

GOOD, TOO_HIGH = [0, 1], [1e6, 0]
SPECIAL = [[np.inf, 0], [np.nan, 0], [-np.inf, -np.inf]]


def check(target, rows, **options):
    np.save("x.npy", rows)
    return softfuzz.check(target, dtype="float16", inputs="x.npy", **options)


def test_every_output_says_what_was_read_and_skipped():
    np.savez("x.npz", logits=[GOOD, *SPECIAL, [0, -1e6]], labels=[0] * 5)
    result = softfuzz.check("stable", dtype="float16", inputs="x.npz", out="out")
    assert result.passed
    texts = [Path("out", name).read_text() for name in ("report.md", "report.html", "run.json")]
    for text in (repr(result), repr(result.report), *texts):
        text = " ".join(text.split())
        assert "read: logits in x.npz, shape (5, 2)" in text
        assert "skipped in x.npz: labels (int64, shape (5,))" in text
        assert "1 of 5 holding NaN; 1 of 5 holding +inf; 1 of 5 fully masked; 1 of 5 with" in text


@pytest.mark.parametrize(
    ("rows", "options", "status"),
    [
        ([GOOD, TOO_HIGH], {}, 0),
        ([GOOD, TOO_HIGH, TOO_HIGH], {}, 2),
        ([GOOD, [9, 0], [9, 0]], {"max_abs": 5}, 2),
        ([GOOD, [0, -1e6], [0, -1e6]], {}, 0),
        ([GOOD, [0, -1e6], [0, -1e6]], {"no_masks": True}, 2),
        (SPECIAL, {}, 2),
        ([[1.5], [2.5]], {}, 2),
    ],
)
def test_a_pass_needs_half_the_rows_and_one_that_tells_something(rows, options, status):
    assert check("stable", rows, **options).run.exit_status == status


def test_a_fault_stands_however_few_rows_could_be_tested():
    assert check("naive", [[20, 0], TOO_HIGH, TOO_HIGH]).run.exit_status == 1


def test_a_file_is_read_once_in_each_run(monkeypatch):
    opened, reader = [], logit_files._READERS[".csv"]
    monkeypatch.setitem(
        logit_files._READERS, ".csv", lambda file: opened.append(file) or reader(file)
    )
    for text, passed in (("0.5,1.5", True), ("800,1.5", False)):
        Path("x.csv").write_text(text)
        assert softfuzz.check("naive", inputs="x.csv").passed == passed
    assert len(opened) == 2
