"""The examples in the README, the docs and the docstrings run, and print what is shown."""

import doctest
import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import softfuzz
from softfuzz.cli.main import app

ROOT = Path(__file__).parents[1]
# The survey's snippets are run as that page is written.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/survey.md"})]
NUMBER = r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)"


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text.replace("\\\n", "") for language, text in found if language in languages]


def assert_shown(shown, printed):
    """A figure's last digits may differ between processors, but a whole number may not."""
    parts = re.split(NUMBER, " ".join(shown.split()))
    found = re.search(NUMBER.join(map(re.escape, parts[::2])), " ".join(printed.split()))
    assert found, printed
    for figure, real in zip(parts[1::2], found.groups(), strict=True):
        assert float(real) == pytest.approx(float(figure), rel=0 if figure.isdigit() else 0.1)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python", "console")], ids=lambda p: p.name
)
def test_a_pages_examples_run_and_print_what_it_shows(page, monkeypatch):
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.syspath_prepend(Path.cwd())
    for block in blocks(page, "python", "console"):
        if file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
        elif not block.startswith("$ "):
            exec(block, {"__name__": "example"})
        elif "hf:" not in block:  # which would download a model
            line, _, shown = block.partition("\n")
            _, program, *arguments = shlex.split(line)
            module = ["-m", "softfuzz"] if program == "softfuzz" else []
            result = subprocess.run(
                [sys.executable, *module, *arguments], capture_output=True, text=True
            )
            assert_shown(shown, result.stdout + result.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_and_options_exist(page):
    from typer.main import get_command

    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text()
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"\W", "-", each.lower()) for each in titles]
    for line in re.findall(r"^(?:\$ )?softfuzz (.*)", "".join(blocks(page, "sh", "console")), re.M):
        command, *arguments = shlex.split(line, comments=True)
        get_command(app).commands[command].make_context(command, arguments)


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in softfuzz.__all__ if name.islower() and name not in softfuzz._MODULES),
        "strategies.logits",
        "strategies.arguments",
    ],
)
def test_each_public_function_has_an_example_that_runs(name):
    module, _, function = f"softfuzz.{name}".rpartition(".")
    text = getattr(importlib.import_module(module), function).__doc__
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert (result.failed, result.attempted > 0) == (0, True)
