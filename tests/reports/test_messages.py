"""What a reader is told, and in which order."""

import shlex

import pytest

import softfuzz
from softfuzz.reports.interface import Interface
from zoo.softmax_source import SOFTMAX


def test_a_finding_says_what_on_what_for_whom_why_and_what_to_do(cli):
    lines = cli("check naive --dtype float32 --max-n 4 --max-rows 2").stdout.splitlines()
    assert lines[0] == "FAIL  naive  softmax  float32: for y[0, 0], got NaN, should be 1"
    labels = [line[:16].strip() for line in lines if line[:2] == "  " and line[2] != " "]
    assert labels[:5] == [
        "on input:",
        "who meets it:",
        "likely cause:",
        "to fix it:",
        "to accept it:",
    ]
    text = " ".join(" ".join(lines).split())
    for words in ("x = [[100]]", "Real models may", "about 88.7", "no value lies beyond ±70"):
        assert words in text
    assert "passes with: --max-abs 70" in text


def test_an_extreme_input_is_called_so_and_an_ordinary_one_too():
    options = {"max_n": 4, "quick": True}
    assert "Only extreme inputs" in repr(softfuzz.check("naive", dtype="float64", **options))
    assert "Everyone" in repr(softfuzz.check(lambda x: x * 0, dtype="float32", **options))


@pytest.mark.parametrize(
    ("command", "python"),
    [
        ("--max-abs 1e+30 --no-masks --max-n 8", "max_abs=1e+30, no_masks=True, max_n=8"),
        ("pass --op log_softmax.", 'pass op="log_softmax".'),
        ("--causal --param align=bottom-right", 'causal=True, params={"align": "bottom-right"}'),
        ("--param a=0.5 --param b=2", 'params={"a": 0.5, "b": 2}'),
        ("--framework, --rowwise or --n.", "framework=, rowwise=True or n=."),
        ("gcc's -ffast-math, or --use_fast_math", "gcc's -ffast-math, or --use_fast_math"),
    ],
)
def test_options_are_spelled_for_the_interface(command, python):
    assert Interface().spelled(command) == command
    assert Interface(keywords=True).spelled(command) == python


def test_under_a_baseline_only_the_news_is_shown_and_the_last_line_accepts_it(cli, write):
    line = "check k.py:softmax --dtype float32 --max-n 3 --quick --baseline known.json"
    write("k.py", SOFTMAX.format(shift=0, extra=""))
    cli(line, "--update-baseline")
    write("k.py", SOFTMAX.format(shift=0, extra="x += 1"))
    output = cli(line).stdout
    assert output.startswith("FAIL  new since the baseline")
    assert "no-shift" not in output
    command = shlex.split(output.splitlines()[-1].partition(": softfuzz ")[2])
    assert cli("", *command).returncode == 0
    assert cli(line).returncode == 0
