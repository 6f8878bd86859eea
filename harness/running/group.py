"""Search the cells that can share their inputs and references."""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..baseline.observer import Observer
from ..baseline.store import Baseline
from ..core.records import KINDS, Cell
from ..implementations.builtin import BUILTINS
from ..implementations.isolation import Kernels
from ..implementations.kernel import Target
from ..inputs.logit_files import LogitsFile
from ..judging.judge import Judge
from ..search.batches import Batch
from ..search.climb import climb
from ..search.file_batches import Coverage, coverage, file_batches
from ..search.hunt import Hunt, run_batch
from ..search.repeats import repeat
from ..search.runner import KernelRunner, StopReason
from ..search.space import Space
from ..search.state import probe_state
from ..search.sweep import sweep
from ..search.tester import Tester
from .after_the_search import with_stages
from .job import Plan
from .pace import Allowance, Forecast
from .passes_with import passing_options
from .verdict import conclude

# The first sweep is the same under every seed, so that a baseline's faults are too.
SWEEP_SEED = 20210831


@dataclass
class SharedState:
    """What the groups of one run share, within one process."""

    kernels: Kernels
    read: Callable[[str], LogitsFile]
    spoilt: list[Target] = field(default_factory=list)  # they answer nothing any more
    forecast: Forecast = field(default_factory=Forecast)
    interrupted: bool = False  # by Ctrl-C


def tester_for(plan: Plan, kernels: Kernels) -> Tester:
    spec, settings, op = plan.spec, plan.spec.settings, plan.op
    kernel = kernels.open(spec)
    space = Space.of(op, spec.format, settings, kernel.traits)
    return Tester(
        KernelRunner(kernel, spec.format),
        space,
        Judge.of(op, spec.format, settings),
    )


def run_group(
    plans: Sequence[Plan],
    place: SharedState,
    baseline: Baseline,
    allowance: Allowance,
    tick: Callable[[], None] = lambda: None,
    on_cell: Callable[[Cell], None] = lambda cell: None,
) -> list[Cell]:
    """Do the effort asked for, and then go on while there is time. Ctrl-C leaves what is known."""
    place.kernels.deadline = allowance.deadline
    group, cells = _Group(plans, place, baseline, allowance, tick), list[Cell]()
    try:
        group.search()
        again = functools.partial(_search_again, place)
        for position, (plan, hunt) in enumerate(zip(plans, group.hunts, strict=True)):
            cell = with_stages(plan, hunt, group.conclude(position), baseline.of(plan.blank_entry))
            cells.append(cell)
            if allowance.seeks_options:
                cells[-1] = replace(cell, passes_with=passing_options(plan, hunt, cell, again))
            on_cell(cells[-1])
    except KeyboardInterrupt:
        place.interrupted = True
        for hunt in group.hunts:
            hunt.tester.runner.stop(StopReason.INTERRUPTED)
        rest = map(group.conclude, range(len(cells), len(plans)))
        why = StopReason.INTERRUPTED.value  # its later stages have not run
        cells += (
            x if x.verdict == "fail" else replace(x, verdict="untested", reason=why) for x in rest
        )
    return cells


def _search_again(place: SharedState, plan: Plan) -> tuple[bool, Hunt]:
    """Up to its first failure, with no baseline. Tells whether the cell passes."""

    def stop_if_failed() -> None:
        if hunt.failures:
            hunt.tester.runner.stop(StopReason.FAILED)

    silent = replace(place, forecast=Forecast(lambda text: None))
    group = _Group([plan], silent, Baseline(), Allowance(), stop_if_failed)
    (hunt,) = group.hunts
    group.search()
    return not hunt.failures and group.conclude(0).verdict == "pass", hunt


class _Group:
    def __init__(
        self,
        plans: Sequence[Plan],
        place: SharedState,
        baseline: Baseline,
        allowance: Allowance,
        tick: Callable[[], None],
    ) -> None:
        self.plans, self.place, self.allowance, self.tick = plans, place, allowance, tick
        self.settings, self.baseline = plans[0].spec.settings, baseline
        tester = tester_for(plans[0], place.kernels)
        self.space = tester.space
        self.observers = [self._observer(plan) for plan in plans]
        self.hunts = [
            self._hunt(plan, tester.judge, observer)
            for plan, observer in zip(plans, self.observers, strict=True)
        ]
        self.skipped: Counter[str] = Counter()
        self.file: Coverage | None = None

    def _observer(self, plan: Plan) -> Observer | None:
        updating = self.baseline.updating
        watched = updating or self.baseline.of(plan.blank_entry)
        return Observer(plan.blank_entry, self.space, updating) if watched else None

    def _hunt(self, plan: Plan, judge: Judge, observer: Observer | None) -> Hunt:
        kernel = self.place.kernels.open(plan.spec)
        runner = KernelRunner(kernel, plan.spec.format, self.allowance.deadline)
        if any(plan.spec.target is target for target in self.place.spoilt):
            runner.stop(StopReason.SPOILT)
        entries = self.baseline.of(plan.blank_entry)
        known = {region.kind for entry in entries for region in entry.regions}
        tolerated = KINDS if self.baseline.updating else known
        timeout, from_file = self.settings.timeout, self.settings.inputs is not None
        return Hunt(runner, self.space, judge, timeout, from_file, observer, tolerated)

    def search(self) -> None:
        settings, space, until = self.settings, self.space, self.allowance.until()
        rng = np.random.default_rng(settings.seed)
        if space.op.inputs.is_large:  # it is searched in the kernel's own process
            return
        if settings.inputs:
            file = self.place.read(settings.inputs)
            self.file = coverage(space, file)
            self._run(file_batches(space, rng, file, self.skipped))
        else:
            for hunt in self.hunts:
                probe_state(hunt.tester)
            self._run(sweep(space, np.random.default_rng(SWEEP_SEED), first=True))
        for hunt, observer in zip(self.hunts, self.observers, strict=True):
            hunt.in_first_sweep = False
            if observer:
                observer.end_sweep(hunt.answered)

        fixed = bool(settings.inputs or settings.quick or space.op.inputs.costly)
        if not fixed:
            self._explore(rng, np.inf)
        for plan, hunt in zip(self.plans, self.hunts, strict=True):
            if not settings.inputs and plan.spec.target not in tuple(BUILTINS):
                repeat(hunt, np.random.default_rng(settings.seed))
            hunt.finished = not hunt.tester.runner.stopped
        rounds = range(1, settings.effort) if settings.quick else itertools.count(1)
        for number in () if settings.inputs else rounds:
            limit = np.inf if number < settings.effort else until
            if not self._run(sweep(space, rng, first=False), limit):
                break
            if not fixed:
                self._explore(rng, limit)

    def _explore(self, rng: np.random.Generator, until: float) -> None:
        from ..search.fuzz import fuzz  # Hypothesis is slow to load, and --quick does without it

        if self._run(fuzz(self.space, rng), until):
            seed = rng.integers(2**32)  # the same for each, so that no cell depends on its company
            for hunt in self.hunts:
                climb(self.space, np.random.default_rng(seed), hunt.score)

    def _run(self, batches: Iterable[Batch], until: float = np.inf) -> bool:
        """False if it was cut short."""
        for batch in batches:
            if (
                all(hunt.halted or hunt.has_enough for hunt in self.hunts)
                or time.monotonic() >= until
            ):
                return False
            run_batch(self.hunts, batch)
            self.tick()
            if not self.settings.inputs and not self.settings.time:
                rounds = self.settings.effort * self.allowance.groups_left
                self.place.forecast.update(self.hunts, rounds)
        return True

    def conclude(self, position: int) -> Cell:
        plan, hunt, observer = self.plans[position], self.hunts[position], self.observers[position]
        recorded = self.baseline.of(plan.blank_entry)
        if self.space.op.inputs.is_large:
            stopped, note = hunt.tester.runner.why_stopped, self.space.op.inputs.note
            return replace(
                plan.untested(stopped),
                verdict="untested" if stopped else "pass",
                notes=(note,) if note else (),
                recorded=plan.blank_entry if self.baseline.updating else None,
                gated=self.baseline.given,
            )
        cell = conclude(plan, hunt, recorded, observer, self.skipped, self.file, self.place.kernels)
        if hunt.tester.runner.stopped is StopReason.SPOILT:
            self.place.spoilt.append(plan.spec.target)
        return replace(cell, gated=self.baseline.given)
