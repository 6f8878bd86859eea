"""Check everything that can be checked at once, then run the cells, in parallel if asked."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ..core.errors import UnsupportedError, UsageError
from ..core.records import Cell, Known, Run
from ..implementations.isolation import Kernels
from ..implementations.kernel import Spec, Target
from ..implementations.loading import declares_dtypes
from ..implementations.process import Child
from ..inputs.files import read_logits
from ..ops import OPS
from .baseline import Updating, namesake_error
from .environment import hardware, versions
from .group import run_group
from .job import Job, Task

Progress = Callable[[float], None]  # takes the share of the work that is done
TYPICAL_BATCHES = 330  # in one round; only the progress bar depends on it


@np.errstate(all="ignore")  # whatever the caller has set
def run_jobs(
    jobs: Sequence[Job],
    kernels: Kernels,
    default_dtypes: Sequence[str],
    *,
    baseline: Sequence[Known] = (),
    workers: int = 1,
    progress: Progress = lambda share: None,
) -> Run:
    for path in {job.settings.inputs for job in jobs if job.settings.inputs}:
        read_logits(path)
    plan = [entry for job in jobs for entry in _plan(job, kernels, default_dtypes)]
    if baseline or isinstance(baseline, Updating):
        _refuse_namesakes([entry for entry in plan if isinstance(entry, Task)])
    groups: dict[object, list[Task]] = {}
    for task in (entry for entry in plan if isinstance(entry, Task)):
        traits = replace(kernels.open(task.spec).traits, source="")
        groups.setdefault((task.spec.op, task.spec.dtype, task.spec.settings, traits), []).append(
            task
        )
    work = list(groups.values())
    # A callable lives in this process, so only targets named by a string can go to another.
    parallel = workers > 1 and all(isinstance(job.target, str) for job in jobs)
    if parallel and len(work) < workers:
        work = [[task] for tasks in work for task in tasks]
    lanes = min(workers, len(work)) if parallel else 1
    seconds = [(tasks[0].spec.settings.time or 0) * lanes / len(work) for tasks in work]
    if lanes > 1:
        results = _in_parallel(work, baseline, seconds, lanes, progress)
    else:
        results, spoilt = [], list[Target]()
        for done, tasks in enumerate(work):
            tick = _ticker(progress, done, len(work))
            results.append(run_group(tasks, kernels, baseline, seconds[done], spoilt, tick))
    cells = {
        id(task): cell
        for pair in zip(work, results, strict=True)
        for task, cell in zip(*pair, strict=True)
    }
    ordered = tuple(entry if isinstance(entry, Cell) else cells[id(entry)] for entry in plan)
    return Run(versions(), hardware(), ordered)


def _refuse_namesakes(tasks: Sequence[Task]) -> None:
    targets: dict[object, Target] = {}
    for task in tasks:
        if targets.setdefault(task.blank_entry.cell, task.spec.target) != task.spec.target:
            raise namesake_error(task.name)


def _plan(job: Job, kernels: Kernels, default_dtypes: Sequence[str]) -> list[Task | Cell]:
    """Load each cell's kernel. One that the target lacks has its record already."""
    plan: list[Task | Cell] = []
    for op in job.settings.ops:
        if job.settings.grade not in OPS[op].grades:
            raise UsageError(f"{op} has no {job.settings.grade} grade; use --grade stable.")
        own_dtype = not job.settings.dtype and declares_dtypes(job.target)
        entries: list[Task | Cell] = []
        for dtype in job.settings.dtype or (
            ("float64", "float32", "float16") if own_dtype else default_dtypes
        ):
            task = Task(job.name, Spec(job.target, op, dtype, job.settings))
            try:
                kernels.open(task.spec)
                entries.append(task)
            except UnsupportedError as error:
                entries.append(task.untested(str(error)))
        tasks = [entry for entry in entries if isinstance(entry, Task)]
        plan += tasks if own_dtype and tasks else entries
    return plan


def _ticker(progress: Progress, done: int, total: int) -> Callable[[], None]:
    batches = 0

    def tick() -> None:
        nonlocal batches
        batches += 1
        progress((done + batches / (batches + TYPICAL_BATCHES / 4)) / total)

    return tick


def _run_isolated(tasks: Sequence[Task], baseline: Sequence[Known], seconds: float) -> list[Cell]:
    return run_group(tasks, _WORKER_KERNELS, baseline, seconds, spoilt=[])


_WORKER_KERNELS = Kernels(isolate=True)  # in a worker; its children end when the worker does


def _in_parallel(
    work: Sequence[Sequence[Task]],
    baseline: Sequence[Known],
    seconds: Sequence[float],
    lanes: int,
    progress: Progress,
) -> list[list[Cell]]:
    children = [Child(__name__) for _ in range(lanes)]
    idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
    for child in children:
        child.start()
        idle.put(child)

    def run(tasks: Sequence[Task], seconds: float) -> list[Cell]:
        child = idle.get()
        try:
            return child.run(_run_isolated, tasks, baseline, seconds)
        finally:
            idle.put(child)

    results: list[list[Cell]] = []
    pool = ThreadPoolExecutor(lanes)
    try:
        for cells in pool.map(run, work, seconds):
            results.append(cells)
            progress(len(results) / len(work))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in children:
            child.kill()
        pool.shutdown()
        for child in children:
            child.close()
    return results
