import csv
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest

import softfuzz
from softfuzz.implementations.builtin.stable import softmax

NAME = '=1+1 <script>alert("x")</script> | [a](b) \x1b[2J'
TABLES = ("summary", "errors", "overflow", "findings")


def rude(x):
    if x.shape[-1] != 4:
        return softmax(x)
    raise ValueError("</pre><img src=x>\n```\n# heading \x00")


@pytest.fixture(scope="module")
def report():
    return softfuzz.compare(
        {NAME: rude, "naive": "naive", "stable": "stable"}, dtype="float32", max_n=4
    )


@pytest.mark.parametrize("name", TABLES)
def test_tables_are_tidy_and_survive_csv_and_json(report, name):
    report.write("out")
    table, saved = getattr(report, name), pd.read_csv(f"out/{name}.csv")
    assert list(table.columns[:3]) == ["implementation", "op", "dtype"]
    numbers = table.select_dtypes("number").columns
    assert len(numbers) >= 4
    pd.testing.assert_frame_equal(table[numbers].astype(float), saved[numbers].astype(float))
    pd.testing.assert_frame_equal(table, getattr(softfuzz.Report.read("out/run.json"), name))


def test_the_errors_table_adds_up_to_the_summary(report):
    summary = report.summary.set_index("implementation").loc["naive"]
    errors = report.errors.query("implementation == 'naive'")
    assert not errors.duplicated(["regime", "n"]).any()
    assert (errors.rows * errors.n).sum() == summary.elements
    assert errors.nonfinite_rows.sum() == summary.nonfinite_rows > 0
    assert errors.max_ulp.max() == summary.max_ulp


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_users_text_as_text(report):
    report.write("out")
    for text in (Path("out/report.html").read_text(), report._repr_html_()):
        page = Page(text)
        assert not {"script", "img", "link"} & set(page.tags)
        assert page.tags.count("svg") == 4
        assert '<script>alert("x")</script>' in page.text
        parts = ("Findings", "overflow 88.72", "subnormal results: kept", "Not tested", "Seed 0")
        assert re.search(".*".join(parts), page.text, re.DOTALL)


def test_users_text_stays_text_in_every_other_format(report):
    report.write("out")
    report.write_junit("out/junit.xml")
    assert not any(re.search("[\x00\x1b]", path.read_text()) for path in Path("out").iterdir())
    assert "\x1b" not in repr(report)
    with open("out/summary.csv") as file:
        assert list(csv.reader(file))[1][0].startswith("'=1+1")
    assert "</pre><img" in ElementTree.parse("out/junit.xml").find(".//failure").text
    prose = re.sub(r"(?ms)^(`{3,}).*?^\1$", "", Path("out/report.md").read_text())
    assert not re.search(r"<script|<img|\[a\]\(|^# heading", prose, re.MULTILINE)
    rows = [line for line in prose.split("##")[0].splitlines() if line.startswith("|")]
    assert len({len(re.findall(r"(?<!\\)\|", row)) for row in rows}) == 1


def test_a_cell_listed_more_than_once_has_a_junit_name_for_each(report):
    cell = report.run.cells[-1]
    narrow = replace(cell, settings=replace(cell.settings, max_n=2))
    cells = (report.run.cells[1], cell, narrow, narrow)
    softfuzz.Report(replace(report.run, cells=cells)).write_junit("junit.xml")
    names = [case.get("name") for case in ElementTree.parse("junit.xml").iter("testcase")]
    ends = ["", " --max-n 4", " --max-n 2", " --max-n 2 (2)"]
    assert names == [f"softmax[float32]{end}" for end in ends]


def test_a_failed_write_leaves_the_previous_report_whole(report, monkeypatch):
    report.write("out")
    before = {path: path.read_text() for path in Path("out").iterdir()}
    write = Path.write_bytes

    def interrupted(path, *arguments):
        if "run.json" in path.name:
            raise KeyboardInterrupt
        write(path, b"new")

    monkeypatch.setattr(Path, "write_bytes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        report.write("out")
    assert {path: path.read_text() for path in Path("out").iterdir()} == before
