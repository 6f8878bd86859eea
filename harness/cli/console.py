"""Colour and a progress bar, on a terminal only."""

import contextlib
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


def show(lines: Iterable[str]) -> None:
    def colour(word: re.Match[str]) -> str:
        return typer.style(word[0], fg=_COLOURS[word[0].upper()], bold=True)

    for line in lines:
        typer.echo(re.sub(rf"^({'|'.join(_COLOURS)})\b|(?<=  )(pass|fail)(?=  )", colour, line))


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float], None]]:
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("searching", total=1)
        yield lambda share: bar.update(task, completed=share)
