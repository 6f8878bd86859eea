"""A bar with the time that is left, on a terminal only."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

Progress = Callable[[float], None]  # takes the share of the work that is done


@contextlib.contextmanager
def progress_bar(doing: str = "searching", after: float = 0.0) -> Iterator[Progress]:
    """It appears with the first progress that is made after so many seconds."""
    start, bar = time.monotonic(), None

    def update(share: float) -> None:
        nonlocal bar
        if not bar and time.monotonic() - start >= after and sys.stderr and sys.stderr.isatty():
            from rich import console, progress

            bar = progress.Progress(console=console.Console(stderr=True), transient=True)
            bar.add_task(doing, total=1, completed=share)  # type: ignore[arg-type]
            bar.start()
        if bar:
            bar.update(bar.task_ids[0], completed=share)

    try:
        update(0)
        yield update
    finally:
        if bar:
            bar.stop()
