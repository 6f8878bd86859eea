"""Check everything that can be checked at once, then run the cells, in parallel if asked."""

import functools
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from ..baseline.store import Baseline
from ..core.records import Cell, Interrupted, Run
from ..core.signatures import Shape
from ..implementations.isolation import Kernels
from ..inputs.logit_files import read_logits
from ..reports.progress import Progress
from ..search.runner import StopReason
from .environment import run_of
from .group import SharedState, run_group
from .job import Job, Plan, check_options_are_used
from .pace import Allowance
from .parallel import in_parallel
from .planning import grouped, plan_each, refuse_namesakes
from .timing import check_shape, with_times

TYPICAL_BATCHES = 400  # in one round; only the progress bar depends on it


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
    start, baseline = time.monotonic(), baseline or Baseline()
    # Files are kept for this run only, as they may change after it.
    shared = SharedState(kernels, functools.cache(read_logits))
    for path in {job.settings.inputs for job in jobs if job.settings.inputs}:
        shared.read(path)
    check_options_are_used(jobs)
    entries = plan_each(jobs, kernels, default_dtypes)
    plans = [entry for entry in entries if isinstance(entry, Plan)]
    for cell in (entry for entry in entries if isinstance(entry, Cell)):
        on_cell(cell)
    if baseline.entries or baseline.updating:
        refuse_namesakes(plans)
    if bench:
        for plan in plans:
            check_shape(plan, kernels, bench)

    groups, lanes = grouped(plans, kernels), 1
    if workers > 1 and all(job.portable for job in jobs):
        if len(groups) < workers:
            groups = [[plan] for group in groups for plan in group]
        lanes = min(workers, len(groups))
    allowances = _allowances(groups, lanes, start, comparing=bench is not None)

    def on_searched(cell: Cell) -> None:
        if bench is None or cell.verdict == "fail":  # or else its timed calls may still fail it
            on_cell(cell)

    results: list[list[Cell]] = []
    if lanes > 1:
        results, shared.interrupted = in_parallel(
            groups, baseline, allowances, lanes, progress, on_searched
        )
    while len(results) < len(groups) and not shared.interrupted:
        at = len(results)
        tick = _ticker(progress, at, len(groups))
        results.append(run_group(groups[at], shared, baseline, allowances[at], tick, on_searched))
    # After Ctrl-C, some groups have no cells.
    searched = [
        pair for both in zip(groups, results, strict=False) for pair in zip(*both, strict=False)
    ]
    cells = {id(plan): cell for plan, cell in searched}

    if bench is not None and not shared.interrupted:
        try:
            for (plan, cell), timed in zip(
                searched, with_times(searched, kernels, bench), strict=True
            ):
                if cell.verdict != "fail":
                    on_cell(timed)
                cells[id(plan)] = timed
        except KeyboardInterrupt:
            shared.interrupted = True

    def cell_of(entry: Plan | Cell) -> Cell:
        if isinstance(entry, Cell):
            return entry
        return cells.get(id(entry)) or entry.untested(StopReason.INTERRUPTED.value)

    run = run_of(tuple(map(cell_of, entries)))
    if shared.interrupted:
        raise Interrupted(run)
    return run


def _allowances(
    groups: Sequence[Sequence[Plan]], lanes: int, start: float, comparing: bool
) -> list[Allowance]:
    specs = [group[0].spec for group in groups]
    # A comparison says in one dtype only how to accept a fault.
    float32_only = comparing and any(spec.dtype == "float32" for spec in specs)
    return [
        Allowance(
            deadline=start + (spec.settings.time or math.inf),
            seconds=(spec.settings.time or 0) * lanes / len(specs),
            groups_left=math.ceil((len(specs) - done) / lanes),
            seeks_options=spec.dtype == "float32" or not float32_only,
        )
        for done, spec in enumerate(specs)
    ]


def _ticker(progress: Progress, done: int, total: int) -> Callable[[], None]:
    batches = 0

    def tick() -> None:
        nonlocal batches
        batches += 1
        progress((done + batches / (batches + TYPICAL_BATCHES / 4)) / total)

    return tick
