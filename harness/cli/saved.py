"""`softfuzz replay` and `softfuzz report`, which start from a run.json."""

import os

from ..implementations.isolation import Kernels
from ..reports import messages
from ..reports.files import check_outputs
from ..reports.report import Report
from ..reports.storage import read_run
from ..reports.text import printable
from .console import show


def _run_file(path: str) -> str:
    return os.path.join(path, "run.json") if os.path.isdir(path) else path


def replay(file: str, **options: str) -> int:
    from ..running.replay import replay

    def announce(target: str) -> None:
        show([printable(f"Loading {target}")])

    with Kernels(isolate=True) as kernels:
        run = replay(read_run(_run_file(file)), kernels, announce, **options)
    show(line for cell in run.cells for line in messages.cell_lines(cell))
    return run.exit_status


def report(file: str, out: str | None = None, junit: str | None = None) -> int:
    file = _run_file(file)
    saved, out = Report(read_run(file)), out or os.path.dirname(file) or "."
    check_outputs(out, junit)
    # The file that was read stays as it is.
    saved.write(out, keep=file)
    if junit:
        saved.write_junit(junit)
    show([printable(f"Report: {os.path.join(out, 'report.html')}")])
    return 0
