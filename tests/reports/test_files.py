import os
from pathlib import Path

import pytest

import softfuzz
from softfuzz.cli import check_command, saved
from softfuzz.reports.files import check_outputs, write_files

STORED = Path(__file__).with_name("format_1") / "run.json"
# How each file began in the first release.
RELEASED = {
    "summary.csv": "implementation,op,dtype,verdict,rows,",
    "errors.csv": "implementation,op,dtype,regime,n,rows,",
    "overflow.csv": "implementation,op,dtype,overflow_onset,underflow_onset,",
    "findings.csv": "implementation,op,dtype,kind,cause,status,",
    "report.md": "# softfuzz: 1 failed\n",
    "report.html": '<!doctype html>\n<html lang="en">\n<head>\n<title>softfuzz: 1 failed</title>',
    "run.json": '{"format":"softfuzz run","format_version":1,',
    "junit.xml": '<testsuites>\n  <testsuite name="softfuzz" tests="1"',
}
USERS = {
    "summary.csv": "implementation,op,dtype,seconds\nmine,softmax,float32,0.1\n",
    "errors.csv": "1.5,2.5\n",
    "overflow.csv": "\n",
    "findings.csv": "my findings",
    "report.md": "# softfuzz: what we found with it\n",
    "report.html": "<!doctype html>\n<title>Coverage</title>",
    "run.json": '{"format": "softfuzz baseline", "format_version": 1, "faults": []}',
    "junit.xml": '<testsuites><testsuite name="pytest"/></testsuites>',
}


def draw_here():
    return saved.report(str(STORED), out=".", junit="junit.xml")


def test_softfuzz_replaces_its_own_files_old_and_new():
    for name, text in RELEASED.items():
        Path(name).write_text(text)
    assert draw_here() == draw_here() == 0
    assert all(Path(name).read_text() != text for name, text in RELEASED.items())


@pytest.mark.parametrize("name", USERS)
def test_a_users_file_is_kept_and_nothing_is_written(name):
    Path(name).write_text(USERS[name])
    report = softfuzz.Report.read(STORED)
    write = (lambda: report.write_junit(name)) if name == "junit.xml" else lambda: report.write(".")
    for attempt in (draw_here, write):
        with pytest.raises(softfuzz.UsageError, match=f"{name}, which softfuzz did not write"):
            attempt()
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: USERS[name]}


def test_an_empty_file_may_be_replaced():
    Path("junit.xml").touch()
    draw_here()
    assert "testcase" in Path("junit.xml").read_text()


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_that_the_run_reads_is_kept_under_any_name(link):
    Path("errors.csv").write_text(RELEASED["errors.csv"])
    link("errors.csv", "logits.csv")
    with pytest.raises(softfuzz.UsageError, match=r"logits\.csv, which this run reads"):
        check_outputs(".", reads=["logits.csv"])


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("stable", {"junit": "b.json", "baseline": "./b.json"}, "need the same place"),
        ("stable", {"baseline": "out/run.json"}, "need the same place"),
        ("stable", {"junit": "out/report.md"}, "need the same place"),
        ("stable", {"junit": "out"}, "need the same place"),
        ("stable", {"junit": "pipe"}, "not a regular file"),
        ("stable", {"junit": "loop"}, "Cannot write loop"),
        ("k.py:f", {"junit": "k.py"}, "k.py, which this run reads"),
    ],
)
def test_outputs_that_clash_are_refused_before_the_search(target, options, message):
    Path("k.py").touch()
    os.mkfifo("pipe")
    os.symlink("loop", "loop")
    with pytest.raises(softfuzz.UsageError, match=message):
        check_command.check([target], options | {"update_baseline": "baseline" in options}, "out")
    assert sorted(os.listdir()) == ["k.py", "loop", "pipe"]


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_followed(exists):
    os.mkdir("kept")
    if exists:
        Path("kept/b.json").write_text("old")
    os.symlink("kept/b.json", "b.json")
    write_files({Path("b.json"): "new"})
    assert Path("b.json").is_symlink()
    assert Path("kept/b.json").read_text() == "new"
