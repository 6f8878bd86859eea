"""A cell's verdict and findings in words."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..core.records import SCAN, Cell, Finding, Run
from . import scans
from .answers import share_text
from .finding_lines import finding_lines, title
from .interface import COMMAND_LINE, Interface
from .text import printable, wrapped

LONGEST_INPUT = 500  # characters, in a line of JSON


def _news(cell: Cell) -> list[Finding]:
    return [each for each in cell.findings if each.status != "known"]


def verdict_line(cell: Cell) -> str:
    """One line, of any length."""
    if cell.op == SCAN:
        return scans.summary(cell)
    if cell.verdict == "untested":
        return f"UNTESTED  {title(cell)}: {cell.reason}"
    if cell.findings:
        shown = _news(cell) or cell.findings
        causes = ", ".join(finding.cause or finding.kind for finding in shown)
        return f"{'FAIL' if cell.verdict == 'fail' else 'KNOWN'}  {title(cell)}: {causes}"
    statistics = cell.statistics
    if not statistics.elements:
        return f"PASS  {title(cell)}"
    half = cell.inside and cell.dtype in ("float16", "bfloat16")
    steps = f", and it works in {cell.inside}" if half else ""
    reasons = "rounding and its stated accuracy" if cell.settings.accuracy else "rounding"
    worst = f"the worst error is {share_text(cell)} what {reasons} can explain"
    return f"PASS  {title(cell)}: {statistics.elements:,} values; {worst}{steps}"


def _fixed_lines(cell: Cell) -> list[str]:
    lines = (f"FIXED  {title(cell)}: {fault}" for fault in cell.fixed)
    return [part for line in lines for part in wrapped(line, hanging="      ")]


def _note_lines(cell: Cell, interface: Interface) -> list[str]:
    return [line for note in cell.notes for line in wrapped(interface.spelled(note), "  ")]


def cell_lines(cell: Cell, interface: Interface = COMMAND_LINE) -> list[str]:
    """A fault that the baseline knows gets at most one line. The report has the rest."""
    if cell.op == SCAN:
        return scans.lines(cell, interface)
    lines = [line for each in _news(cell) for line in finding_lines(cell, each, interface)]
    if not lines or cell.verdict == "untested":
        spelled = replace(cell, reason=interface.spelled(cell.reason))
        lines += wrapped(verdict_line(spelled), hanging="      ")
    return lines + _note_lines(cell, interface) + _fixed_lines(cell)


def accepting_lines(cells: Sequence[Cell], interface: Interface) -> list[str]:
    """The last line of a failure under a baseline."""
    if not interface.update or not any(cell.gated and _news(cell) for cell in cells):
        return []
    return [printable(f"To accept what is new, and fix nothing: {interface.update}")]


def json_line(cell: Cell) -> str:
    finding = next(iter(_news(cell)), None)
    fields = {
        "target": cell.implementation,
        "op": cell.op,
        "dtype": cell.dtype,
        "verdict": cell.verdict,
        "cause": finding and finding.cause,
        "remedy": (finding and finding.remedy) or None,
        "message": f"{finding.symptom}. {finding.mistake}".strip() if finding else cell.reason,
        "notes": [*cell.notes, *(f"fixed: {fault}" for fault in cell.fixed)],
    }
    if cell.op == SCAN:
        fields |= scans.json_fields(cell)
    if finding and len(finding.input_text) <= LONGEST_INPUT and "..." not in finding.input_text:
        fields["input"] = finding.input_text
    more = {"line": finding and finding.line, "passes_with": cell.passes_with}
    return json.dumps(fields | {name: value for name, value in more.items() if value})


def limits(run: Run) -> list[str]:
    """The declared limits, once if all cells share them and otherwise by implementation."""
    declared = dict.fromkeys(
        (cell.implementation, " ".join(cell.settings.limits)) for cell in run.cells
    )
    if len({flags for _, flags in declared}) == 1:
        return [flags for _, flags in declared if flags][:1]
    return [f"{flags} ({name})" for name, flags in declared if flags]


def tally(run: Run) -> str:
    verdicts = Counter(cell.verdict for cell in run.cells)
    statuses = Counter(finding.status for cell in run.cells for finding in cell.findings)
    counts = {
        "failed": verdicts["fail"],
        "passed": verdicts["pass"],
        "untested": verdicts["untested"],
        "known": statuses["known"],
        "fixed": sum(len(cell.fixed) for cell in run.cells),
    }
    return ", ".join(f"{count} {word}" for word, count in counts.items() if count)


def seeds(run: Run) -> str:
    return ", ".join(dict.fromkeys(str(cell.settings.seed) for cell in run.cells))


def closing_lines(run: Run) -> list[str]:
    lines = ["", f"{tally(run)}; seed {seeds(run)}."]
    if declared := limits(run):
        lines += wrapped(f"Declared limits: {'; '.join(declared)}")
    if any(cell.fixed for cell in run.cells):
        lines.append("Update the baseline, so that a fixed fault cannot come back unseen.")
    return lines


def brief_lines(run: Run) -> list[str]:
    lines = []
    for cell in run.cells:
        lines += wrapped(verdict_line(cell), hanging="      ")
        lines += _note_lines(cell, COMMAND_LINE) + _fixed_lines(cell)
    return lines + closing_lines(run)
