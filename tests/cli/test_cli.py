import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from softfuzz.cli.main import app
from zoo.softmax_source import SOFTMAX


def results(output, name):
    block = output.split(f"\n{name}\n")[1]
    (line, *_) = (line for line in block.splitlines() if line.startswith("  result"))
    return [float(cell) for cell in line.split()[1:]]


def test_explain_shows_where_a_value_is_lost(cli):
    output = cli("explain 1000,1001").stdout
    assert str(results(output, "naive")) == "[nan, nan]"
    assert results(output, "stable") == pytest.approx([0.269, 0.731], abs=5e-4)
    assert "exp overflows" in output


@pytest.mark.parametrize(
    ("row", "expected"),
    [("2,1,0.1", [0.659, 0.242, 0.099]), ("-5,-5,-5,-5", [0.25] * 4), ("-inf,-.5", [0, 1])],
)
def test_explain_gives_the_textbook_values(cli, row, expected):
    output = cli(f"explain {row} naive stable --dtype float64").stdout
    for name in ("naive", "stable"):
        assert results(output, name) == pytest.approx(expected, abs=5e-4)


def test_compare_writes_every_file_and_fits_80_columns(cli):
    result = cli("compare --max-n 9 --quick --dtype float32,float16 --out here")
    assert (result.returncode, result.stderr) == (0, "")
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "Declared limits: --max-n 9" in result.stdout
    summary = pd.read_csv("here/summary.csv")
    assert set(summary.implementation[summary.verdict == "fail"]) == {"naive", "log-sum-exp"}
    assert list(summary.verdict).count("pass") == 6
    page = Path("here/report.html").read_text()
    assert cli("report here/run.json --out again").returncode == 0
    assert Path("again/report.html").read_text() == page
    assert sorted(os.listdir("here")) == sorted(os.listdir("again"))
    assert len(os.listdir("here")) == 7


def test_help_is_grouped_by_topic_and_fits_80_columns():
    text = CliRunner().invoke(app, ["check", "--help"], prog_name="softfuzz").output
    assert text.startswith("Usage: softfuzz check [OPTIONS] [TARGET]...\n")
    assert max(map(len, text.splitlines())) <= 80
    sections = {part.split(":")[0]: part for part in text.split("\n\n")}
    assert "--max-abs" in sections["Limits"]
    assert "--baseline" in sections["Files and jobs"]


@pytest.mark.parametrize(
    ("line", "status", "files"),
    [
        ("stable --baseline b.json --update-baseline", 0, ["b.json", "softfuzz-report"]),
        ("stabel", 2, []),
    ],
)
def test_a_closed_pipe_changes_neither_the_files_nor_the_status(line, status, files):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "softfuzz", "check", *line.split(), "--n=2", "--dtype=float32"]
    assert subprocess.run(command, stdout=writer, stderr=writer).returncode == status
    os.close(writer)
    assert sorted(set(os.listdir()) - {".hypothesis"}) == files


def test_list_names_ops_implementations_and_regimes(cli):
    output = cli("list").stdout
    assert all(word in output for word in ("attention", "log-sum-exp", "onnxruntime", "mask-start"))
    assert max(map(len, output.splitlines())) <= 80


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check stabel", "Did you mean 'stable'"),
        ("check missing.py:f", "no file missing.py"),
        ("check k.py:sofmax", "Did you mean 'softmax'"),
        ("check broken.py:f", "Cannot import broken.py: SyntaxError"),
        ("check k.py:softmax --op cross_entropy", "is called as f(x, labels)"),
        ("check stable --out k.py/below", "Cannot write in k.py/below"),
        ("compare --inputs k.py", "--inputs takes"),
        ("check", "[tool.softfuzz]"),
        ("explain 1,x", "'x' is not a number"),
        ("replay k.py", "k.py is damaged"),
    ],
)
def test_bad_input_gets_one_message_and_exit_2(cli, write, line, message):
    write("k.py", SOFTMAX.format(shift=0, extra=""))
    write("broken.py", "def f(:")
    result = cli(line)
    assert result.returncode == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not Path("softfuzz-report").exists()


def test_a_fault_outranks_an_untested_cell(cli):
    assert cli("check online --op softmax_vjp").returncode == 2
    assert cli("check online naive --op softmax_vjp --max-n 2 --dtype float32").returncode == 1


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('targets = ["stable"]\nmax-abz = 3', "Did you mean 'max-abs'"),
        ('targets = [{ target = "stable", dtyp = "float32" }]', "Did you mean 'dtype'"),
        ('targets = "stable"', "must be a list"),
        ('targets = ["stable"]\nno-nan = "yes"', "true or false"),
    ],
)
def test_a_bad_config_is_named(cli, write, table, message):
    write("pyproject.toml", f"[tool.softfuzz]\n{table}")
    result = cli("check")
    assert result.returncode == 2
    assert message in result.stderr


def test_jobs_give_the_same_results(cli):
    def cells(jobs):
        options = f"--max-n 9 --max-rows 9 --dtype float32,float64 --jobs {jobs}"
        assert not cli(f"compare naive stable {options}").stderr
        saved = json.loads(Path("softfuzz-report/run.json").read_text())["cells"]
        return [cell | {"seconds": 0, "timing": None} for cell in saved]

    assert cells(1) == cells(2)


@pytest.mark.parametrize("module", ["softfuzz.cli.main", "softfuzz.pytest_plugin"])
def test_starting_up_imports_nothing_heavy(module):
    heavy = {"numpy", "pandas", "mpmath", "hypothesis"}
    code = f"import sys, {module}; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
