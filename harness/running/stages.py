"""What is tried once a cell's search has found nothing, and how that enters its verdict."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..baseline.compare import GROWTH
from ..core.dtypes import Array
from ..core.records import Cell, Finding, Known, Statistics, Stored
from ..reports.snippets import with_snippet
from ..search.tester import Tester
from .job import Plan


@dataclass(frozen=True)
class StageResult:
    finding: Finding | None = None
    doubt: str = ""  # why the cell can't pass, though nothing failed
    notes: tuple[str, ...] = ()
    statistics: Statistics | None = None  # if the search has none of its own


# With the finding to try again, in a replay.
Stage = Callable[[Plan, Tester, Finding | None], StageResult]


def finding_on(
    arrays: Iterable[Array], plan: Plan, tester: Tester, wrapper: str | None, **fields: Any
) -> Finding:
    """`wrapper` is Python that makes `kernel` do the stage's calls, for a snippet."""
    spec, arguments = plan.spec, tuple(map(Stored.of, arrays))
    finding = Finding(op=spec.op, dtype=spec.dtype, arguments=arguments, **fields)
    source = f"{tester.kernel.traits.source}\n{wrapper}"
    return with_snippet(finding, spec.signature, source) if wrapper else finding


def entered(cell: Cell, name: str, result: StageResult, entries: Sequence[Known]) -> Cell:
    """`entries` are the cell's in a baseline."""
    cell = replace(
        cell, notes=(*cell.notes, *result.notes), statistics=result.statistics or cell.statistics
    )
    if not (finding := result.finding):
        doubted = result.doubt and cell.verdict == "pass"
        return replace(cell, verdict="untested", reason=result.doubt) if doubted else cell
    # Before format 4, a large task's faults were recorded as regions.
    known = [each.stages.get(name, 0) for each in entries]
    known += [x.budgets for each in entries for x in each.regions if result.statistics]
    is_known = finding.budget_used <= GROWTH * max(known, default=0)
    if cell.recorded:
        stages = cell.recorded.stages | {name: float(f"{finding.budget_used:.3g}")}
        cell = replace(cell, recorded=replace(cell.recorded, stages=stages))
    finding = replace(finding, stage=name, status="known" if is_known else "new")
    verdict = cell.verdict if is_known else "fail"
    return replace(cell, verdict=verdict, findings=(*cell.findings, finding))
