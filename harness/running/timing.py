"""Time the kernels of a comparison side by side, and judge what they give meanwhile."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.errors import UnsupportedError, UsageError
from ..core.records import Cell, Finding, Timing
from ..core.signatures import Shape
from ..diagnosis.triage import as_it_was, explain
from ..implementations.isolation import Kernels
from ..inputs.case import Case
from ..search.batches import rows_in
from ..search.hunt import OUT_OF_MEMORY
from ..search.ordinary import ordinary_case
from ..search.space import LARGEST_PROBE
from ..search.tester import Tester
from ..search.trial import FATAL_KINDS, Failure, Trial
from .group import tester_for
from .job import Plan

ROWS, ATTENTION = (64, 4096), (1, 4, 128, 128)  # the default shapes
# On a GPU, launches would decide the ranking at those. These rows are larger than its cache.
GPU_ROWS, GPU_ATTENTION = (8192, 4096), (1, 8, 2048, 2048)
# A kernel's turns, and the seconds of each: by default, and at a shape that is asked for.
BRIEF, THOROUGH = (5, 0.004), (15, 0.02)
SLOW, TURNS_IF_SLOW = 0.1, 3  # seconds for one call


def check_shape(plan: Plan, kernels: Kernels, shape: Shape) -> None:
    """Raises UsageError if the kernel may not be given arrays of that shape."""
    if plan.spec.settings.like or plan.spec.settings.task:
        raise UsageError("Kernels are timed at their examples' shapes, so --bench cannot apply.")
    space = tester_for(plan, kernels).space
    if len(shape) == 4 and "q" not in space.op.roles:
        raise UsageError(f"For {space.op.name}, --bench is ROWSxLENGTH, such as 64x32000.")
    rows, n = shape[-2:]
    if not (space.rows.allows(rows) and space.n.allows(n) and (rows == n or not space.square)):
        raise UsageError(f"--bench has {rows} rows of {n}, which the limits of {plan.name} forbid.")


class _Entrant:
    """One kernel of a race: its times so far, and the first call on which it went wrong."""

    def __init__(self, tester: Tester, case: Case) -> None:
        self.tester, self.case = tester, case
        self.seconds: list[float] = []
        self.failure: Failure | None = None
        self.is_out = False  # it gave no answer
        self._last: Trial | None = None

    def take_a_turn(self, span: float) -> None:
        try:
            outcome = self.tester.kernel(self.case.arguments, self.case.layouts, span)
        except UnsupportedError:
            self.is_out = True
            return
        self.seconds.append(outcome.seconds)
        self.is_out = math.isnan(outcome.seconds)
        seen_before = self._last and self._last.same_results_as(Trial(self.case, outcome))
        # A kernel that overwrites its arguments has been working on its own results.
        if self.failure or seen_before or outcome.mutated or OUT_OF_MEMORY.search(outcome.message):
            return
        self._last = self.tester.judged(self.case, outcome)
        failures = (failure for failure, _ in self._last.failures())
        self.failure = next(filter(self.tester.confirmed, failures), None)

    def findings(self) -> tuple[Finding, ...]:
        failure = self.failure
        assert failure
        failure = replace(failure, origin="the timed shape")
        if self.case.size <= LARGEST_PROBE and (shown := explain(self.tester, [failure])):
            return tuple(finding for finding, _ in shown)
        if failure.row is None and self.tester.space.op.signature.by_rows:
            failure = replace(failure, case=self.case.take("rows", np.arange(1)))
        why = f"it was met among the {self.case.rows} rows that are timed"
        return (as_it_was(self.tester, failure, why)[0],)

    def entered_in(self, cell: Cell) -> Cell:
        if self.failure and cell.verdict != "fail":
            return replace(cell, verdict="fail", reason="", findings=self.findings())
        if self.is_out:
            return replace(cell, notes=(*cell.notes, "not timed: it gave no result at that shape"))
        quartiles = np.quantile(self.seconds, (0.5, 0.25, 0.75)) * 1e6
        timing = Timing((rows_in(self.case.sizes), self.case.n), *quartiles.tolist())
        # Only a kernel that is right where it is timed can be the best choice.
        return replace(cell, timing=replace(timing, unbeaten=not self.failure))


def with_times(
    pairs: Sequence[tuple[Plan, Cell]], kernels: Kernels, shape: Shape = ()
) -> list[Cell]:
    """The cells, each with its time, or with the fault that its timed calls showed."""
    kernels.deadline, cells = math.inf, [cell for _, cell in pairs]
    races: dict[object, dict[int, Tester]] = defaultdict(dict)
    for at, (plan, cell) in enumerate(pairs):
        fatal = any(each.kind in FATAL_KINDS for each in cell.findings)
        # A file's logits may be all that a kernel takes.
        if cell.groups and not fatal and (shape or not cell.settings.inputs):
            tester = tester_for(plan, kernels)
            races[tester.kernel.traits.of_its_inputs, cell.op, cell.dtype][at] = tester
    for testers in races.values():
        first = min(testers)
        space, on_a_cpu = testers[first].space, cells[first].settings.device in (None, "cpu")
        defaults = (ROWS, ATTENTION) if on_a_cpu else (GPU_ROWS, GPU_ATTENTION)
        case = ordinary_case(
            space, shape or defaults["q" in space.op.roles], np.random.default_rng(0)
        )
        entrants = {at: _Entrant(tester, case) for at, tester in testers.items()}
        turns, span = THOROUGH if shape else BRIEF
        # One kernel at a time, so that a busy spell of the machine slows them all alike.
        for turn in range(turns):
            for each in (each for each in entrants.values() if not each.is_out):
                if turn < TURNS_IF_SLOW or min(each.seconds) <= SLOW:
                    each.take_a_turn(span)
        for at, each in entrants.items():
            cells[at] = each.entered_in(cells[at])
    return [_with_speed(cell, cells) for cell in cells]


def _with_speed(cell: Cell, cells: Sequence[Cell]) -> Cell:
    if not (own := cell.timing):
        return cell
    rivals = [
        (each.timing.median_us, each.realistic_error)
        for each in cells
        if each.timing
        and (each.op, each.dtype, each.timing.shape) == (cell.op, cell.dtype, own.shape)
    ]
    error = math.inf if cell.realistic_error is None else cell.realistic_error
    beaten = error == math.inf or any(
        time < own.median_us and other is not None and other <= error for time, other in rivals
    )
    speed = min(time for time, _ in rivals) / own.median_us
    return replace(cell, timing=replace(own, speed=speed, unbeaten=own.unbeaten and not beaten))
