"""Cells by kernel, and findings by fault."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..core.records import Cell, Finding, Run
from ..core.settings import OPTIONS

# A cell has one op and one dtype of its own, whichever others were asked for with it.
_SETTINGS = tuple(name for name in OPTIONS if name not in ("op", "dtype"))


def told_apart(run: Run) -> Run:
    """The same run, where a target that is listed twice is named with what sets each apart."""
    cells, seen = [], Counter[tuple[str, str, str]]()
    listings: dict[tuple[str, str], list[Cell]] = {}
    for cell in run.cells:
        listings.setdefault((cell.implementation, cell.op), []).append(cell)
    for cell in run.cells:
        namesakes = listings[cell.implementation, cell.op]
        shared = common_flags(namesakes, _SETTINGS)
        own = [flag for flag in cell.settings.flags(_SETTINGS) if flag not in shared]
        name = " ".join([cell.implementation, *own])
        seen[name, cell.op, cell.dtype] += 1
        count = seen[name, cell.op, cell.dtype]
        cells.append(replace(cell, implementation=name if count == 1 else f"{name} ({count})"))
    return replace(run, cells=tuple(cells))


def common_flags(cells: Sequence[Cell], names: Sequence[str]) -> list[str]:
    """Those of the named settings that are off their default in the same way in every cell."""
    counts = Counter(flag for cell in cells for flag in cell.settings.flags(names))
    return [flag for flag, count in counts.items() if count == len(cells)]


@dataclass(frozen=True)
class Fault:
    """One kernel's fault, in each dtype that has it."""

    cases: list[tuple[Cell, Finding]] = field(default_factory=list)

    @property
    def example(self) -> tuple[Cell, Finding]:
        """In float32 if it can be, whose limits most readers know."""
        return min(self.cases, key=lambda case: case[0].dtype != "float32")

    @property
    def dtypes(self) -> list[str]:
        return [cell.dtype for cell, _ in self.cases]

    @property
    def other_dtypes(self) -> list[str]:
        return [dtype for dtype in self.dtypes if dtype != self.example[0].dtype]


def faults(run: Run) -> list[Fault]:
    """Of a run whose kernels are told apart. Two findings of one cell are always two faults."""
    found: dict[tuple[object, ...], Fault] = {}
    for cell in run.cells:
        seen = Counter[tuple[object, ...]]()
        for finding in cell.findings:
            likeness = (finding.cause or (finding.kind, finding.triggers), finding.status)
            seen[likeness] += 1
            key = (cell.implementation, cell.op, likeness, seen[likeness])
            found.setdefault(key, Fault()).cases.append((cell, finding))
    return list(found.values())
