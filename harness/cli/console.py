"""What the commands print: in colour, on a terminal."""

import os
import re
import sys
from collections.abc import Iterable
from typing import TextIO

import typer

INTERRUPTED_STATUS, TERMINATED_STATUS = 130, 143  # as shells report SIGINT and SIGTERM
_COLOURS = {
    "PASS": "green",
    "FIXED": "green",
    "FAIL": "red",
    "KNOWN": "yellow",
    "UNTESTED": "yellow",
}
_stdout: TextIO | None = None


def keep_stdout_to_ourselves() -> None:
    """What a reference or its libraries print goes to stderr, so that --json stays JSON."""
    global _stdout
    if sys.stdout:
        _stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")  # noqa: SIM115
        os.dup2(2, 1)


def show(lines: Iterable[str], err: bool = False) -> None:
    def colour(word: re.Match[str]) -> str:
        return typer.style(word[0], fg=_COLOURS[word[0].upper()], bold=True)

    for line in lines:
        _echo(re.sub(rf"^({'|'.join(_COLOURS)})\b|(?<=  )(pass|fail)(?=  )", colour, line), err)


def warn(text: str) -> None:
    _echo(text, err=True)


def _echo(text: str, err: bool = False) -> None:
    """A reader that has left, as `head` does, changes neither the files nor the exit status."""
    stream = sys.stderr if err else _stdout or sys.stdout
    try:
        typer.echo(text, stream)
    except BrokenPipeError:
        # Python flushes the stream again as it exits.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
