"""Search the cells that can share their inputs and references."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..core.records import Cell, Known
from ..implementations.isolation import Kernels
from ..implementations.kernel import Target
from ..inputs.files import read_logits
from ..ops import op_named
from ..search.climb import climb
from ..search.fuzz import fuzz
from ..search.given import coverage, given_batches
from ..search.hunt import Hunt, run_batch
from ..search.space import Space
from ..search.state import probe_state
from ..search.sweep import Batch, sweep
from ..search.trial import SPOILT, Bench, Caller
from .baseline import Updating
from .gate import Gate
from .job import Task
from .verdict import conclude

# The first sweep is the same under every seed, so that a baseline's faults are too.
SWEEP_SEED = 20210831


def bench_for(task: Task, kernels: Kernels) -> Bench:
    spec, kernel = task.spec, kernels.open(task.spec)
    op = op_named(spec.op, spec.settings.causal)
    space = Space.of(op, spec.format, spec.settings, kernel.traits)
    return Bench(Caller(kernel), space, spec.settings.grade)


def run_group(
    tasks: Sequence[Task],
    kernels: Kernels,
    baseline: Sequence[Known],
    seconds: float,
    spoilt: list[Target],
    tick: Callable[[], None] = lambda: None,
) -> list[Cell]:
    """Do the effort asked for, and then go on until `seconds` have passed.

    `spoilt` lists the targets that answer nothing any more in this process, and is added to.
    """
    deadline, settings = time.monotonic() + seconds, tasks[0].spec.settings
    space = bench_for(tasks[0], kernels).space
    gates = [_gate(task, baseline, space) for task in tasks]
    hunts = [
        Hunt(
            kernels.open(task.spec),
            space,
            settings.grade,
            settings.timeout,
            settings.inputs is not None,
            gate,
        )
        for task, gate in zip(tasks, gates, strict=True)
    ]
    rng = np.random.default_rng(settings.seed)
    skipped: Counter[str] = Counter()
    usable = [all(task.spec.target is not target for target in spoilt) for task in tasks]
    searched = list(itertools.compress(hunts, usable))

    def run(batches: Iterable[Batch], until: float = np.inf) -> bool:
        for batch in batches:
            if all(hunt.halted for hunt in searched) or time.monotonic() > until:
                return False
            run_batch(searched, batch)
            tick()
        return True

    covered = None
    if settings.inputs:
        file = read_logits(settings.inputs)
        covered = coverage(space, file)
        run(given_batches(space, rng, file, skipped))
    else:
        for hunt in searched:
            probe_state(hunt.bench)
        run(sweep(space, np.random.default_rng(SWEEP_SEED), first=True))
    for hunt, gate in zip(hunts, gates, strict=True):
        gate.end_sweep(hunt.answered)

    for number in () if settings.inputs else itertools.count():
        again = sweep(space, rng, first=False) if number else ()
        batches = itertools.chain(again, fuzz(space, rng))
        if not run(batches, np.inf if number < settings.effort else deadline):
            break
        # The same for each, so that a cell does not depend on its company.
        seed = rng.integers(2**32)
        for hunt in searched:
            climb(space, np.random.default_rng(seed), hunt.score)
        if number + 1 >= settings.effort and time.monotonic() > deadline:
            break

    cells = []
    for task, hunt, gate in zip(tasks, hunts, gates, strict=True):
        if hunt in searched:
            cells.append(conclude(task, hunt, gate, skipped, covered, kernels))
        else:
            cells.append(task.untested(SPOILT))
        if hunt.bench.caller.stopped == SPOILT:
            spoilt.append(task.spec.target)
    return cells


def _gate(task: Task, baseline: Sequence[Known], space: Space) -> Gate:
    blank = task.blank_entry
    entries = [entry for entry in baseline if entry.cell == blank.cell]
    return Gate(blank, entries, space, isinstance(baseline, Updating))
