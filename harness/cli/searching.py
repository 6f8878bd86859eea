"""`softfuzz check` and `softfuzz compare`."""

import importlib
import os
from collections.abc import Sequence
from typing import Any

from ..core.dtypes import FORMATS
from ..core.errors import UsageError
from ..core.records import Interrupted, Known, Run
from ..core.settings import CHECK_DTYPES, OPTIONS, parse_jobs, parse_settings
from ..implementations.builtin import builtins_for
from ..implementations.isolation import Kernels
from ..reports import messages, terminal
from ..reports.files import check_outputs
from ..reports.report import Report
from ..reports.text import printable
from ..running.baseline import open_baseline, update_baseline
from ..running.config import read_config
from ..running.job import Job, ops_for
from .console import progress_bar, show

INTERRUPTED_STATUS = 130  # as shells report SIGINT
_PATHS = ("inputs", "out", "junit", "baseline")


def check(targets: Sequence[str], options: dict[str, Any], default_out: str) -> int:
    if targets:
        jobs = _jobs(targets, options)
    else:
        # The config's paths start at its folder, and those on the command line where the user is.
        options |= {key: os.path.abspath(options[key]) for key in _PATHS if key in options}
        config = read_config(_settings(options))
        os.chdir(config.folder)
        jobs, options = config.jobs, config.run | options
    baseline, updating = options.get("baseline"), options.get("update_baseline", False)
    out = options.get("out", default_out)
    run = _run(jobs, CHECK_DTYPES, options, out, open_baseline(baseline, updating))
    replay = os.path.join(out, "run.json")
    lines = [line for cell in run.cells for line in messages.cell_lines(cell, replay)]
    lines += messages.closing_lines(run)
    # The files come first, as a pager may hold the output up; but it is shown even if they fail.
    try:
        lines.append(_write(run, out, options.get("junit")))
        if not (baseline and updating):
            return run.exit_status
        if all(cell.verdict == "untested" for cell in run.cells):
            raise UsageError("Nothing could be tested, so the baseline is as it was.")
        lines.append(f"Recorded {update_baseline(baseline, run.cells)} known faults in {baseline}.")
        return 0
    finally:
        show(lines)


def compare(targets: Sequence[str], options: dict[str, Any], default_out: str) -> int:
    targets = targets or builtins_for(ops_for(parse_settings(_settings(options))))
    if not targets:
        raise UsageError("No built-in computes this, so name the targets to compare.")
    out = options.get("out", default_out)
    run = _run(_jobs(targets, options), tuple(FORMATS), options, out)
    lines = terminal.comparison_lines(run)
    try:
        lines.append(_write(run, out, options.get("junit")))
    finally:
        show(lines)
    return 2 if all(cell.verdict == "untested" for cell in run.cells) else 0


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in OPTIONS}


def _jobs(targets: Sequence[str], options: dict[str, Any]) -> list[Job]:
    settings = parse_settings(_settings(options))
    return [Job(target, target, settings) for target in dict.fromkeys(targets)]


def _files_of(job: Job) -> list[str]:
    """Its inputs, and the files in targets such as `file.py:function` and `model.onnx`."""
    targets = filter(None, (job.target, job.settings.reference, job.settings.like))
    places = [job.settings.inputs, *(str(target).rsplit(":", 1)[0] for target in targets)]
    return [place for place in places if place and os.path.isfile(place)]


def _run(
    jobs: Sequence[Job],
    dtypes: Sequence[str],
    options: dict[str, Any],
    out: str,
    baseline: Sequence[Known] = (),
) -> Run:
    workers = parse_jobs(options.get("jobs", 1))
    reads = [file for job in jobs for file in _files_of(job)]
    check_outputs(out, options.get("junit"), options.get("baseline"), reads)
    with Kernels(isolate=True) as kernels, progress_bar() as progress:
        # Our slow imports run while the kernels' processes do theirs.
        half = any("bfloat16" in (job.settings.dtype or dtypes) for job in jobs)
        for job in jobs:
            kernels.prepare(job.target, *["ml_dtypes"] * half)
        if half:
            importlib.import_module("ml_dtypes")
        from ..running.runner import run_jobs

        try:
            return run_jobs(
                jobs, kernels, dtypes, baseline=baseline, workers=workers, progress=progress
            )
        except Interrupted as stop:
            interrupted = stop.run
    # No file is written, so the last whole report stays.
    show(line for cell in interrupted.cells for line in messages.cell_lines(cell))
    show(["", "Interrupted; this is what was found so far."])
    raise SystemExit(INTERRUPTED_STATUS)


def _write(run: Run, out: str, junit: str | None) -> str:
    """Returns the line that says where the report is."""
    report = Report(run)
    report.write(out)
    if junit:
        report.write_junit(junit)
    report.add_to_github_summary()
    return printable(f"Report: {os.path.join(out, 'report.html')}")
