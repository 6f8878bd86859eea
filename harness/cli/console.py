"""What the commands print: with colour and a progress bar, on a terminal only."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator

import typer

_COLOURS = {
    "PASS": "green",
    "FIXED": "green",
    "FAIL": "red",
    "KNOWN": "yellow",
    "UNTESTED": "yellow",
}


def show(lines: Iterable[str], err: bool = False) -> None:
    def colour(word: re.Match[str]) -> str:
        return typer.style(word[0], fg=_COLOURS[word[0].upper()], bold=True)

    for line in lines:
        _echo(re.sub(rf"^({'|'.join(_COLOURS)})\b|(?<=  )(pass|fail)(?=  )", colour, line), err)


def warn(text: str) -> None:
    _echo(text, err=True)


def _echo(text: str, err: bool = False) -> None:
    """A reader that has left, as `head` does, changes neither the files nor the exit status."""
    try:
        typer.echo(text, err=err)
    except BrokenPipeError:
        # Python flushes the stream again as it exits.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), (sys.stderr if err else sys.stdout).fileno())


@contextlib.contextmanager
def progress_bar(doing: str = "searching") -> Iterator[Callable[[float], None]]:
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(doing, total=1)
        yield lambda share: bar.update(task, completed=share)
