import math
import re
from dataclasses import replace
from html import unescape
from pathlib import Path

import pytest

import softfuzz
from softfuzz.core.records import Overflow

SAVED = softfuzz.Report.read(Path(__file__).parent / "format_1" / "run.json").run
FAILING = replace(SAVED.cells[0], overflow=Overflow())
(FINDING,) = FAILING.findings
PASSING = replace(FAILING, verdict="pass", findings=())
DTYPES = ("float64", "float32", "float16", "bfloat16")


def report(*cells):
    return softfuzz.Report(replace(SAVED, cells=cells))


def with_settings(cell, **settings):
    return replace(cell, settings=replace(cell.settings, **settings))


def failing(*changes, **fields):
    return replace(FAILING, findings=tuple(replace(FINDING, **each) for each in changes), **fields)


@pytest.fixture(params=["report.html", "report.md", "summary.md"])
def page(request, monkeypatch):
    """From cells to the words of one kind of page: those before its findings, and the rest."""
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")

    def words(*cells):
        Path("summary.md").unlink(missing_ok=True)
        report(*cells).write(".")
        report(*cells).add_to_github_summary()
        text = re.sub(r"(?s)<style>.*</style>|<[^>]*>|[\\*]", "", Path(request.param).read_text())
        return unescape(" ".join(text.split())).split("Findings")

    return words


def test_a_page_leads_with_the_three_answers(page):
    cell = failing(
        {"magnitude_onset": 300.0},
        {"magnitude_onset": 16.0, "onset": 4097},
        realistic_error=7.6e-6,
        passes_with="--grade fused",
    )
    lead, _ = page(cell)
    assert re.search(r"fail.*from logits of size 16; from rows of 4097.*up to 7.6e-06 off", lead)
    assert "--grade fused" in lead


def test_a_fault_with_no_onset_is_not_hidden_by_one_that_has(page):
    lead, _ = page(failing({"magnitude_onset": 1e6}, {"shown": {"x": "[[-inf, 0]]"}}))
    assert "from logits of size 1e+06; on x = [[-inf, 0]]" in lead


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        (FAILING, "not measured"),
        (failing({"realistic_error": math.inf}, realistic_error=1e-7), "NaN or a wrong infinity"),
        (failing({"kind": "crash"}, realistic_error=1e-7), "up to 1e-07 off, where it answers"),
    ],
)
def test_the_realistic_error_claims_no_more_than_was_seen(page, cell, answer):
    assert answer in page(cell)[0]


def test_an_untested_cell_is_not_shown_as_passing_by_its_baseline(page):
    lead, _ = page(failing({"status": "known"}, verdict="untested", reason="it was interrupted"))
    assert re.search("untested:? it was interrupted", lead)


def test_a_fault_in_four_dtypes_is_shown_once(page):
    cells = [replace(FAILING, dtype=dtype) for dtype in DTYPES]
    for text in (page(*cells)[1], " ".join(repr(report(*cells)).split())):
        assert text.count(FINDING.remedy) == 1
        assert "float16, bfloat16" in text


def test_two_faults_of_unknown_cause_in_one_cell_are_both_shown(page):
    cell = failing({"cause": None, "symptom": "the first"}, {"cause": None, "symptom": "another"})
    for text in (page(cell)[1], repr(report(cell))):
        assert re.search("the first.*another", text, re.DOTALL)


def test_a_target_listed_more_than_once_shows_each_time(page):
    capped = with_settings(PASSING, params=(("softcap", 30.0),))
    lead, _ = page(FAILING, capped, with_settings(PASSING, max_n=2), FAILING)
    rows = ("naive ?", "naive --param softcap=30.0", "naive --max-n 2", r"naive \(2\)")
    verdicts = ("fail", "pass", "pass", "fail")
    pattern = (f"{row}[ |]*softmax.*?{word}" for row, word in zip(rows, verdicts, strict=True))
    assert re.search(".*".join(pattern), lead)


def test_a_page_leads_with_what_was_checked(page):
    own = {"inside": "float32", "reference": "r.py:f", "like": "r.py:g", "call": "f(out, x)"}
    shared = with_settings(PASSING, quick=True, square=True)
    half = replace(shared, implementation="other", dtype="float16", inside="float32")
    lead, _ = page(with_settings(shared, **own), half)
    for name, value in own.items():
        assert re.search(f"naive.*--{name} {re.escape(value)}.*other", lead)
    assert re.search("Declared limits: .*--square --quick.*other.*steps in float32", lead)


def test_a_name_between_double_underscores_is_not_emphasis_in_markdown():
    report(replace(PASSING, implementation="__main__:my_kernel")).write(".")
    assert r"| \_\_main\_\_:my_kernel |" in Path("report.md").read_text()
