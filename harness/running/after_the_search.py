"""The stages that follow a cell's search, in their order."""

from collections.abc import Sequence
from dataclasses import replace

from ..core.errors import UnsupportedError
from ..core.records import Cell, Known
from ..search.hunt import Hunt
from .invariance import invariant
from .job import Plan
from .other_shapes import at_other_shapes
from .overflowing_offsets import past_two_billion
from .own_size import at_own_size, on_plain_pytorch, still_fails
from .stages import Stage, StageResult, entered

OWN_SIZE = "own size"
STAGES: dict[str, Stage] = {
    OWN_SIZE: at_own_size,
    "fallback": on_plain_pytorch,
    "other shapes": at_other_shapes,
    "invariance": invariant,
    "2^31 values": past_two_billion,
}


def with_stages(plan: Plan, hunt: Hunt, cell: Cell, entries: Sequence[Known]) -> Cell:
    """Each runs only as long as no fault has been found, known or new."""
    stages = dict(STAGES)
    if hunt.tester.runner.unguarded:
        note = "not guarded: the arrays that it makes itself, as it runs compiled code"
        cell = replace(cell, notes=(*cell.notes, note))
    try:
        if plan.op.inputs.own_batch and hunt.failures and cell.verdict != "pass":
            cell = _unless_only_when_cut(plan, hunt, cell)
            del stages[OWN_SIZE]
        for name, stage in stages.items():
            if cell.verdict == "pass" and not cell.findings and not hunt.tester.runner.stopped:
                cell = entered(cell, name, stage(plan, hunt.tester, None), entries)
    except UnsupportedError as error:
        return entered(cell, "", StageResult(doubt=str(error)), entries)
    return cell


def _unless_only_when_cut(plan: Plan, hunt: Hunt, cell: Cell) -> Cell:
    """A task promises only its own batch."""
    result = still_fails(plan, hunt.tester, hunt.failures.values())
    if result.finding:
        return cell
    what = cell.findings[0].symptom if cell.findings else cell.reason
    note = f"at the shorter batch, which the task does not promise: {what}"
    cleared = replace(plan.untested(""), verdict="pass", notes=(*cell.notes, note))
    return entered(cleared, OWN_SIZE, result, ())
