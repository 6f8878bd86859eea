"""`softfuzz check` and `softfuzz compare`."""

import functools
import gc
import importlib
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..baseline.store import Baseline, open_baseline, update_baseline
from ..core.dtypes import USUAL_DTYPES
from ..core.errors import UsageError
from ..core.heap import importing
from ..core.records import Cell, Interrupted, Run
from ..core.settings import CHECK_DTYPES, OPTIONS, parse_bench, parse_jobs, parse_settings
from ..core.signatures import Shape
from ..implementations.builtin import builtins_for
from ..implementations.isolation import Kernels
from ..reports import messages, terminal
from ..reports.files import check_outputs, write_files
from ..reports.interface import Interface
from ..reports.junit import unfinished_junit_text
from ..reports.progress import progress_bar
from ..reports.report import Report
from ..reports.text import printable, wrapped
from ..running.config import jobs_of, read_config
from ..running.environment import run_of
from ..running.job import Job
from ..running.resolving import ops_for
from ..running.tasks import task_jobs
from .console import INTERRUPTED_STATUS, show

MOST_WORKERS = 4  # by default; each has processes of its own for the kernels
_PATHS = ("inputs", "task", "out", "junit", "baseline")


def check(targets: Sequence[str], options: dict[str, Any], default_out: str) -> int:
    start = os.getcwd()
    if targets or "task" in options:
        jobs = _jobs(targets, options)
    else:
        # The config's paths start at its folder, and those on the command line where the user is.
        options |= {key: os.path.abspath(options[key]) for key in _PATHS if key in options}
        config = read_config(Path.cwd())
        os.chdir(config.folder)
        jobs, options = jobs_of(config, _settings(options)), config.run | options
    baseline, updating = options.get("baseline"), options.get("update_baseline", False)
    out = options.get("out", default_out)
    replay = os.path.join(out, "run.json")
    replay = replay if os.getcwd() == start else os.path.relpath(replay, start)
    known = open_baseline(baseline, updating)
    update = shlex.join(["softfuzz", *sys.argv[1:], "--update-baseline"]) * (not updating)
    interface = Interface(run_file=replay, update=update)
    describe = functools.partial(messages.cell_lines, interface=interface)
    if len({job.settings.task for job in jobs} - {None}) > 1:
        run = _run_tasks(jobs, options, out, known)
    else:
        run = _run(jobs, CHECK_DTYPES, options, out, describe, known)
    lines = messages.closing_lines(run)
    # The files come first, as a pager may hold the output up; but it is shown even if they fail.
    try:
        lines.append(
            write_outputs(run, out, options.get("junit"), os.path.dirname(replay), interface)
        )
        lines += messages.accepting_lines(run.cells, interface)
        if not (baseline and updating):
            return run.exit_status
        untested = [cell for cell in run.cells if cell.verdict == "untested"]
        if len(untested) == len(run.cells):
            raise UsageError("Nothing could be tested, so the baseline is as it was.")
        lines.append(f"Recorded {update_baseline(baseline, run.cells)} known faults in {baseline}.")
        return 2 if untested else 0
    finally:
        show(lines, err=options.get("json", False))


def compare(targets: Sequence[str], options: dict[str, Any], default_out: str) -> int:
    targets = targets or builtins_for(ops_for(parse_settings(_settings(options))))
    if not targets:
        raise UsageError("No built-in computes this, so name the targets to compare.")
    out = options.get("out", default_out)
    bench = parse_bench(options.get("bench"))
    if options.get("device", "cpu") == "cpu":  # on a GPU, the workers would share its memory
        options = {"jobs": min(_free_cores(), MOST_WORKERS)} | options
    run = _run(_jobs(targets, options), USUAL_DTYPES, options, out, _verdict_lines, bench=bench)
    lines = ["", *terminal.comparison_lines(run)]
    try:
        lines.append(write_outputs(run, out, options.get("junit"), out, Interface()))
    finally:
        show(lines, err=options.get("json", False))
    return 2 if all(cell.verdict == "untested" for cell in run.cells) else 0


def _free_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _verdict_lines(cell: Cell) -> list[str]:
    return wrapped(messages.verdict_line(cell), hanging="      ")


def _json_lines(cell: Cell) -> list[str]:
    return [messages.json_line(cell)]


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in OPTIONS}


def _jobs(targets: Sequence[str], options: dict[str, Any]) -> list[Job]:
    settings = parse_settings(_settings(options))
    if settings.task:
        return task_jobs(targets, settings)
    return [Job(target, target, settings) for target in dict.fromkeys(targets)]


def _run_tasks(jobs: Sequence[Job], options: dict[str, Any], out: str, known: Baseline) -> Run:
    """One after another, since each has weights of its own, and with one line for each."""
    cells: list[Cell] = []
    for job in jobs:
        gc.collect()  # or cycles keep the weights of earlier tasks
        try:
            cells += _run([job], CHECK_DTYPES, options, out, _one_line, known).cells
        except UsageError as error:
            cells.append(job.unloadable(str(error), CHECK_DTYPES))
            show((_json_lines if options.get("json") else _one_line)(cells[-1]))
    return run_of(cells)


def _one_line(cell: Cell) -> list[str]:
    return [printable(messages.verdict_line(cell))]


def _files_of(job: Job) -> list[str]:
    """Its inputs, and the files in targets such as `file.py:function` and `model.onnx`."""
    targets = filter(None, (job.target, job.settings.reference, job.settings.like))
    places = [
        job.settings.inputs,
        job.settings.task,
        *(str(target).rsplit(":", 1)[0] for target in targets),
    ]
    return [place for place in places if place and os.path.isfile(place)]


def _run(
    jobs: Sequence[Job],
    dtypes: Sequence[str],
    options: dict[str, Any],
    out: str,
    describe: Callable[[Cell], list[str]],
    baseline: Baseline | None = None,
    bench: Shape | None = None,
) -> Run:
    workers = parse_jobs(options.get("jobs", 1))
    reads = [file for job in jobs for file in _files_of(job)]
    prepare_outputs(out, options.get("junit"), options.get("baseline"), reads)
    shown: list[Cell] = []
    if as_json := options.get("json", False):
        describe = _json_lines

    def on_cell(cell: Cell) -> None:
        shown.append(cell)
        show(describe(cell))

    with Kernels(isolate=True) as kernels, progress_bar() as progress:
        # Our slow imports run while the kernels' processes do theirs.
        half = any("bfloat16" in (job.settings.dtype or dtypes) for job in jobs)
        for job in jobs:
            kernels.prepare(job.target, *(["ml_dtypes"] if half else []))
        with importing():
            if half:
                importlib.import_module("ml_dtypes")
            from ..running.runs import run_jobs

        try:
            return run_jobs(
                jobs,
                kernels,
                dtypes,
                baseline=baseline,
                workers=workers,
                bench=bench,
                progress=progress,
                on_cell=on_cell,
            )
        except Interrupted as stop:
            interrupted = stop.run
    # No report is written, so the last whole report stays.
    rest = (cell for cell in interrupted.cells if not any(cell is each for each in shown))
    show(line for cell in rest for line in (describe if as_json else messages.cell_lines)(cell))
    show(["", "Interrupted; this is what was found so far."], err=as_json)
    raise SystemExit(INTERRUPTED_STATUS)


def prepare_outputs(
    out: str, junit: str | None, baseline: str | None, reads: Sequence[str]
) -> None:
    check_outputs(out, junit, baseline, reads)
    if junit:  # however this run ends, the last one's pass must not stay
        write_files({Path(junit): unfinished_junit_text()})


def write_outputs(run: Run, out: str, junit: str | None, seen_as: str, interface: Interface) -> str:
    """Returns the line that says where the report is, as `seen_as` from where the user is."""
    report = Report(run)
    report.write(out)
    if junit:
        report.write_junit(junit, interface)
    report.add_to_github_summary()
    return printable(f"Report: {os.path.join(seen_as, 'report.html')}")
