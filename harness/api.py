"""The Python API. Keywords mirror the command line's options: `max_abs=50`, `no_masks=True`."""

import atexit
import contextlib
import functools
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .baseline.store import Baseline, namesake_error, open_baseline
from .baseline.store import update_baseline as record_baseline
from .core.dtypes import USUAL_DTYPES
from .core.errors import UsageError
from .core.keywords import Targets, taking, taking_for_several
from .core.naming import name_of, target_of
from .core.records import Cell, Finding, Run
from .core.settings import (
    CHECK_DTYPES,
    CheckOptions,
    CompareOptions,
    parse_bench,
    parse_jobs,
    parse_settings,
)
from .core.signatures import Shape
from .implementations.builtin import builtins_for
from .implementations.isolation import Kernels
from .implementations.kernel import Target
from .reports.files import File, check_outputs, write_files
from .reports.interface import Interface
from .reports.messages import accepting_lines, cell_lines
from .reports.progress import progress_bar
from .reports.report import Report
from .reports.snippets import inputs_in
from .running.job import Job
from .running.names import Names
from .running.resolving import ops_for
from .running.runs import run_jobs

# By baseline, the callables that this process has recorded under a name that they may share.
_RECORDED: dict[str, Names] = defaultdict(Names)
_PYTHON = Interface(keywords=True, update="call it once with update_baseline=True")


@dataclass(frozen=True, repr=False)
class Result:
    run: Run

    @property
    def passed(self) -> bool:
        """Whether every op and dtype was tested, with no fault beyond the baseline's."""
        return self.run.exit_status == 0

    @property
    def findings(self) -> list[Finding]:
        """Most serious first, within each op and dtype."""
        return [finding for cell in self.run.cells for finding in cell.findings]

    @property
    def report(self) -> Report:
        return Report(self.run)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return _message(self.run.cells, _PYTHON)


def _message(cells: Sequence[Cell], interface: Interface) -> str:
    lines = [line for cell in cells for line in cell_lines(cell, interface)]
    return "\n".join(lines + accepting_lines(cells, interface))


@taking(CheckOptions)
def check(target: Target, **options: Any) -> Result:
    """Search for faults in one kernel.

    >>> import softfuzz
    >>> softfuzz.check("naive", dtype="float32", quick=True).findings[0].cause
    'no-shift'
    """
    return _check(target, **options)


def _check(
    target: Target,
    *,
    name: str | None = None,
    baseline: File | None = None,
    update_baseline: bool = False,
    out: File | None = None,
    jobs: int = 1,
    update_later: bool = False,
    **options: Any,
) -> Result:
    """With `update_later`, the search is recorded, and it is for the caller to write that."""
    job = Job(name or name_of(target), target, parse_settings(options))
    unnamed = not name and target_of(target) is None
    if baseline and update_baseline and unnamed:
        names = _RECORDED[os.path.realpath(baseline)]
        if not names.claim(job.name, target, job.settings):
            raise namesake_error(job.name)
    known = open_baseline(baseline, update_baseline or update_later)
    run = _run([job], CHECK_DTYPES, jobs, out, baseline, known)
    if baseline and update_baseline:
        record_baseline(baseline, run.cells)
    return Result(run)


@taking(CheckOptions)
def assert_stable(target: Target, **options: Any) -> None:
    """Raise AssertionError, with a reproducer and a cause, unless `check` passes.

    >>> import softfuzz
    >>> softfuzz.assert_stable("stable", op="log_softmax", dtype="float32", quick=True)
    """
    __tracebackhide__ = True
    # The plugin is loaded by pytest, or not at all.
    session = getattr(sys.modules.get(f"{__package__}.pytest_plugin"), "session", None)
    try:
        result = _check(target, **(session.options(target, options) if session else options))
    except UsageError as error:
        raise error.with_traceback(None) from None
    if session:
        session.record(result.run)
    recording = options.get("update_baseline") or (session and session.updating)
    refused = ("untested",) if recording else ("untested", "fail")
    cells = [cell for cell in result.run.cells if cell.verdict in refused]
    if cells:
        folder = options.get("out") or (session and session.out)
        run_file = str(Path(folder, "run.json")) if folder else ""
        update = session.update_command(options.get("baseline")) if session else _PYTHON.update
        raise AssertionError(_message(cells, Interface(True, run_file, update)))


@taking_for_several(CompareOptions)
def compare(
    targets: Targets = None,
    *,
    out: File | None = None,
    jobs: int = 1,
    bench: object = None,
    **options: Any,
) -> Report:
    """Run several kernels on the same inputs; by default, the built-ins.

    >>> import softfuzz
    >>> softfuzz.compare(["naive", "stable"], dtype="float32", quick=True).summary.verdict.tolist()
    ['fail', 'pass']
    """
    settings = parse_settings(options)
    if targets is None:
        targets = builtins_for(ops_for(settings))
    if isinstance(targets, str) or callable(targets):
        targets = [targets]
    if not isinstance(targets, Mapping):
        names = [name_of(target) for target in targets]
        if len(set(names)) < len(names):
            raise UsageError(f"Two targets share a name in {names}; pass a dict of names instead.")
        targets = dict(zip(names, targets, strict=True))
    if not targets:
        raise UsageError("There is nothing to compare: the list of targets is empty.")
    listed = [Job(str(name), target, settings) for name, target in targets.items()]
    return Report(_run(listed, USUAL_DTYPES, jobs, out, bench=parse_bench(bench)))


def _run(
    jobs: list[Job],
    dtypes: Sequence[str],
    workers: int,
    out: File | None,
    baseline: File | None = None,
    known: Baseline | None = None,
    bench: Shape | None = None,
) -> Run:
    check_outputs(out=out, baseline=baseline, reads=[job.settings.inputs for job in jobs])
    # A kernel may change directory, and files must still go where they were named.
    with (
        Kernels(isolate=False) as kernels,
        contextlib.chdir(os.getcwd()),
        _left_alone(jobs),
        progress_bar(after=1) as progress,
    ):
        run = run_jobs(
            jobs,
            kernels,
            dtypes,
            workers=parse_jobs(workers),
            baseline=known,
            bench=bench,
            progress=progress,
        )
    if out is not None:
        Report(run).write(out)
    if any(finding.file for cell in run.cells for finding in cell.findings):
        run, inputs = inputs_in(Path(out or _scratch_folder().name), run)
        write_files(inputs)
    return run


def _left_alone(jobs: Sequence[Job]) -> contextlib.AbstractContextManager[None]:
    """A module that is checked gets its buffers, caches and gradients back."""
    if "torch" not in sys.modules:
        return contextlib.nullcontext()
    from .recording.restoring import as_found

    owners = (getattr(job.target, "__self__", job.target) for job in jobs)
    return as_found([x for x in owners if hasattr(x, "named_parameters")], watching=False)


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """For snippets' large inputs, where there is no report. It goes when Python exits."""
    folder = tempfile.TemporaryDirectory(prefix="softfuzz-")
    atexit.register(folder.cleanup)
    return folder
