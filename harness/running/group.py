"""Search the cells that can share their inputs and references."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..core.records import Cell, Known
from ..implementations.isolation import Kernels
from ..inputs.files import read_logits
from ..ops import op_named
from ..search.climb import climb
from ..search.fuzz import fuzz
from ..search.given import given_batches
from ..search.hunt import Hunt, run_batch
from ..search.space import Space
from ..search.sweep import Batch, sweep
from ..search.trial import Bench
from ..triage.state import find_stale_state
from .job import Task
from .verdict import conclude

# The first sweep is the same under every seed, so that a baseline's faults are too.
SWEEP_SEED = 20210831


def bench_for(task: Task, kernels: Kernels) -> Bench:
    spec, kernel = task.spec, kernels.open(task.spec)
    op = op_named(spec.op, spec.settings.causal)
    return Bench(
        kernel, Space.of(op, spec.format, spec.settings, kernel.traits), spec.settings.grade
    )


def run_group(
    tasks: Sequence[Task],
    kernels: Kernels,
    baseline: Sequence[Known],
    seconds: float,
    tick: Callable[[], None] = lambda: None,
) -> list[Cell]:
    """Do the effort asked for, and then go on until `seconds` have passed."""
    deadline, settings = time.monotonic() + seconds, tasks[0].spec.settings
    hunts = [
        Hunt(bench_for(task, kernels), settings.inputs is not None, settings.timeout)
        for task in tasks
    ]
    space, rng = hunts[0].bench.space, np.random.default_rng(settings.seed)
    stale = [None if settings.inputs else find_stale_state(hunt.bench) for hunt in hunts]
    skipped: Counter[str] = Counter()

    def run(batches: Iterable[Batch], until: float = np.inf) -> bool:
        for batch in batches:
            if all(hunt.halted for hunt in hunts) or time.monotonic() > until:
                return False
            run_batch(hunts, batch)
            tick()
        return True

    if settings.inputs:
        run(given_batches(space, rng, read_logits(settings.inputs), skipped))
    for number in () if settings.inputs else itertools.count():
        sweep_rng = rng if number else np.random.default_rng(SWEEP_SEED)
        batches = itertools.chain(sweep(space, sweep_rng, first=not number), fuzz(space, rng))
        if not run(batches, np.inf if number < settings.effort else deadline):
            break
        # The same for each, so that a cell does not depend on its company.
        seed = rng.integers(2**32)
        for hunt in hunts:
            climb(space, np.random.default_rng(seed), hunt.score)
        if number + 1 >= settings.effort and time.monotonic() > deadline:
            break
    return [
        conclude(task, hunt, state, task.known(baseline), skipped, kernels)
        for task, hunt, state in zip(tasks, hunts, stale, strict=True)
    ]
