"""Search groups of cells side by side, each in a worker process."""

import functools
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait

import numpy as np

from ..baseline.store import Baseline
from ..core.records import Cell
from ..implementations.isolation import Kernels
from ..implementations.process import Child
from ..inputs.logit_files import read_logits
from ..reports.progress import Progress
from .group import SharedState, run_group
from .job import Plan
from .pace import Allowance

WINDING_UP_SECONDS = 5.0  # for workers to say what they had found, after Ctrl-C


@np.errstate(all="ignore")
def _run_isolated(plans: Sequence[Plan], baseline: Baseline, allowance: Allowance) -> list[Cell]:
    return run_group(plans, _WORKER, baseline, allowance)


# In a worker; its children end when the worker does.
_WORKER = SharedState(Kernels(isolate=True), functools.cache(read_logits))


def in_parallel(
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
