"""`softfuzz replay` and `softfuzz report`, which start from a run.json."""

import os
from pathlib import Path

from ..core.records import Run
from ..implementations.adapters.native import SUFFIXES
from ..implementations.isolation import Kernels
from ..reports import messages
from ..reports.files import check_outputs
from ..reports.report import Report
from ..reports.storage import read_run
from ..reports.text import printable
from .console import show


def _run_file(path: str) -> str:
    return os.path.join(path, "run.json") if os.path.isdir(path) else path


def _folder_of_targets(run: Run, file: Path) -> Path:
    """Their paths start where the check ran: here, or else in a folder above the report."""
    places = [
        (cell.target or "").rsplit(":", 1)[0]
        for cell in run.cells
        if cell.verdict != "pass" or cell.findings
    ]
    paths = [place for place in places if Path(place).suffix in (".py", ".onnx", *SUFFIXES)]
    folders = (Path.cwd(), *file.resolve().parents)
    return next(
        (each for each in folders if all((each / path).exists() for path in paths)), Path.cwd()
    )


def replay(file: str, **options: str) -> int:
    from ..running.replay import replay

    def announce(target: str) -> None:
        show([printable(f"Loading {target}")])

    saved = read_run(_run_file(file))
    if not options:
        os.chdir(_folder_of_targets(saved, Path(file).absolute()))
    if saved.is_a_scan:
        from . import scan_command as scanning

        return scanning.replay(saved, options.get("target"))
    with Kernels(isolate=True) as kernels:
        run = replay(saved, kernels, announce, **options)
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
