"""Check everything that can be checked at once, then run the cells, in parallel if asked."""

import functools
import math
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait

import numpy as np

from ..baseline.store import Baseline, namesake_error
from ..core.errors import InapplicableError, UnsupportedError, UsageError
from ..core.records import Cell, Interrupted, Run
from ..core.signatures import Shape
from ..implementations.isolation import Kernels
from ..implementations.kernel import Target
from ..implementations.loading import declares_dtypes
from ..implementations.process import Child
from ..inputs.logit_files import read_logits
from ..reports.progress import Progress
from ..search.runner import StopReason
from .environment import run_of
from .group import SharedState, run_group
from .job import Job, Plan, check_options_are_used
from .pace import Allowance
from .resolving import ops_for
from .timing import check_shape, with_times

TYPICAL_BATCHES = 400  # in one round; only the progress bar depends on it
WINDING_UP_SECONDS = 5.0  # for workers to say what they had found, after Ctrl-C


@np.errstate(all="ignore")  # whatever the caller has set
def run_jobs(
    jobs: Sequence[Job],
    kernels: Kernels,
    default_dtypes: Sequence[str],
    *,
    baseline: Baseline | None = None,
    workers: int = 1,
    bench: Shape | None = None,
    progress: Progress = lambda share: None,
    on_cell: Callable[[Cell], None] = lambda cell: None,
) -> Run:
    """`on_cell` is shown each cell as soon as its verdict is known.

    Unless `bench` is None, the kernels are then timed at that shape, or by default if it is empty.
    """
    start = time.monotonic()
    read = functools.cache(read_logits)  # for this run only, as the file may change after it
    for path in {job.settings.inputs for job in jobs if job.settings.inputs}:
        read(path)
    check_options_are_used(jobs)
    entries = _plan_each(jobs, kernels, default_dtypes)
    for cell in (entry for entry in entries if isinstance(entry, Cell)):
        on_cell(cell)
    baseline = baseline or Baseline()
    if baseline.entries or baseline.updating:
        _refuse_namesakes([entry for entry in entries if isinstance(entry, Plan)])
    groups: dict[object, list[Plan]] = {}
    for plan in (entry for entry in entries if isinstance(entry, Plan)):
        if bench:
            check_shape(plan, kernels, bench)
        traits = kernels.open(plan.spec).traits.of_its_inputs
        groups.setdefault((plan.spec.op, plan.spec.dtype, plan.spec.settings, traits), []).append(
            plan
        )
    work = list(groups.values())
    parallel = workers > 1 and all(job.portable for job in jobs)
    if parallel and len(work) < workers:
        work = [[plan] for plans in work for plan in plans]
    lanes = min(workers, len(work)) if parallel else 1
    # A comparison says in one dtype only how to accept a fault.
    in_float32 = any(plans[0].spec.dtype == "float32" for plans in work)
    allowances = [
        Allowance(
            start + (plans[0].spec.settings.time or math.inf),
            (plans[0].spec.settings.time or 0) * lanes / len(work),
            math.ceil((len(work) - done) / lanes),
            bench is None or plans[0].spec.dtype == "float32" or not in_float32,
        )
        for done, plans in enumerate(work)
    ]
    place = SharedState(kernels, read)

    def is_final(cell: Cell) -> bool:
        """Its timed calls may still fail it."""
        return bench is None or cell.verdict == "fail"

    def on_searched(cell: Cell) -> None:
        if is_final(cell):
            on_cell(cell)

    if lanes > 1:
        results, place.interrupted = _in_parallel(
            work, baseline, allowances, lanes, progress, on_searched
        )
    else:
        results = []
        for done, plans in enumerate(work):
            tick = _ticker(progress, done, len(work))
            stopped = place.interrupted
            results.append(
                []
                if stopped
                else run_group(plans, place, baseline, allowances[done], tick, on_searched)
            )
    cells = {
        id(plan): cell
        for pair in zip(work, results, strict=True)
        for plan, cell in zip(*pair, strict=False)
    }
    if bench is not None and not place.interrupted:
        plans = [plan for plans in work for plan in plans]
        try:
            timed = with_times([(plan, cells[id(plan)]) for plan in plans], kernels, bench)
            for plan, cell in zip(plans, timed, strict=True):
                if not is_final(cells[id(plan)]):
                    on_cell(cell)
                cells[id(plan)] = cell
        except KeyboardInterrupt:
            place.interrupted = True
    ordered = tuple(
        entry
        if isinstance(entry, Cell)
        else cells.get(id(entry)) or entry.untested(StopReason.INTERRUPTED.value)
        for entry in entries
    )
    run = run_of(ordered)
    if place.interrupted:
        raise Interrupted(run)
    return run


def _refuse_namesakes(plans: Sequence[Plan]) -> None:
    targets: dict[object, Target] = {}
    for plan in plans:
        if targets.setdefault(plan.blank_entry.cell, plan.spec.target) != plan.spec.target:
            raise namesake_error(plan.name)


def _plan_each(
    jobs: Sequence[Job], kernels: Kernels, default_dtypes: Sequence[str]
) -> list[Plan | Cell]:
    """A target that can't be loaded is untested, and the rest run. If none loads, it raises."""
    planned: list[Plan | Cell] = []
    errors = []
    for job in jobs:
        try:
            planned += _plan(job.settled(), kernels, default_dtypes)
        except UsageError as error:
            errors.append(error)
            planned.append(job.unloadable(str(error), default_dtypes))
    if len(errors) == len(jobs):
        raise errors[0]
    return planned


def _plan(job: Job, kernels: Kernels, default_dtypes: Sequence[str]) -> list[Plan | Cell]:
    """Load each cell's kernel. One that the target lacks has its record already."""
    planned: list[Plan | Cell] = []
    if (job.settings.device or "").startswith("mps"):  # it has no float64
        default_dtypes = [dtype for dtype in default_dtypes if dtype != "float64"]
    for op in ops_for(job.settings):
        own_dtype = not job.settings.dtype and declares_dtypes(job.target)
        entries: list[Plan | Cell] = []
        for dtype in job.settings.dtype or (
            ("float64", "float32", "float16") if own_dtype else default_dtypes
        ):
            plan = Plan.of(job.name, job.target, op, dtype, job.settings)
            try:
                kernels.open(plan.spec)
                entries.append(plan)
            except InapplicableError:
                continue
            except UnsupportedError as error:
                entries.append(plan.untested(str(error)))
        plans = [entry for entry in entries if isinstance(entry, Plan)]
        planned += plans if own_dtype and plans else entries
    return planned


def _ticker(progress: Progress, done: int, total: int) -> Callable[[], None]:
    batches = 0

    def tick() -> None:
        nonlocal batches
        batches += 1
        progress((done + batches / (batches + TYPICAL_BATCHES / 4)) / total)

    return tick


@np.errstate(all="ignore")
def _run_isolated(plans: Sequence[Plan], baseline: Baseline, allowance: Allowance) -> list[Cell]:
    return run_group(plans, _WORKER, baseline, allowance)


# In a worker; its children end when the worker does.
_WORKER = SharedState(Kernels(isolate=True), functools.cache(read_logits))


def _in_parallel(
    work: Sequence[Sequence[Plan]],
    baseline: Baseline,
    allowances: Sequence[Allowance],
    lanes: int,
    progress: Progress,
    on_cell: Callable[[Cell], None],
) -> tuple[list[list[Cell]], bool]:
    """Each group's cells, none if Ctrl-C came first; and whether it did."""
    children = [Child(__name__, quiet=False) for _ in range(lanes)]
    idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
    for child in children:
        child.start()
        idle.put(child)

    def run(plans: Sequence[Plan], allowance: Allowance) -> list[Cell]:
        child = idle.get()
        try:
            return child.run(_run_isolated, plans, baseline, allowance)
        finally:
            idle.put(child)

    pool = ThreadPoolExecutor(lanes)
    futures = [pool.submit(run, *pair) for pair in zip(work, allowances, strict=True)]
    try:
        for done, future in enumerate(as_completed(futures), 1):
            for cell in future.result():
                on_cell(cell)
            progress(done / len(work))
        return [future.result() for future in futures], False
    except KeyboardInterrupt:
        started = [future for future in futures if not future.cancel()]
        for child in children:
            child.interrupt()
        finished = {each for each in wait(started, WINDING_UP_SECONDS).done if not each.exception()}
        return [future.result() if future in finished else [] for future in futures], True
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in children:
            child.kill()
        pool.shutdown()
        for child in children:
            child.close()
