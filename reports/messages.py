"""A cell's verdict and findings in words."""

import math
import shlex
from collections import Counter

from ..core.records import REALISTIC, Cell, Finding, Run
from .text import number, printable, wrapped


def title(cell: Cell) -> str:
    return printable(f"{cell.implementation}  {cell.op}  {cell.dtype}")


def evidence_lines(finding: Finding) -> list[str]:
    """The input, and the output beside the true value."""
    table = dict(finding.shown)
    if finding.onset and table:
        table[next(iter(table))] += f"    ({finding.onset - 1} columns pass)"
    if finding.got is not None and finding.expected is not None:
        table[finding.position] = _values(finding.got, finding.expected, finding.allowed)
    width = max(map(len, table), default=0)
    lines = [f"{name:{width}}  {text}" for name, text in table.items()]
    return lines + [f"shrunk from {finding.origin}"] * finding.origin.startswith("row ")


def finding_lines(cell: Cell, finding: Finding, replay: str | None = None) -> list[str]:
    label = "KNOWN" if finding.status == "known" else "FAIL"
    lines = wrapped(f"{label}  {title(cell)}: {finding.symptom}", hanging="      ")
    for line in evidence_lines(finding):
        lines += wrapped(line, "  ", " " * 11)
    if finding.change:
        lines += wrapped(f"When the baseline was recorded, {finding.change}.", "  ")
    for line in (_reach(finding), _triggers(finding), _cause(finding)):
        lines += wrapped(line, "  ")
    if cell.passes_with and finding is cell.findings[-1]:
        lines.append(printable(f"  passes with: {cell.passes_with}"))
    if replay and finding.status != "known":
        lines.append(printable(f"  replay: softfuzz replay {shlex.quote(replay)}"))
    return lines


def _reach(finding: Finding) -> str:
    """Where it starts, and what it does to realistic logits."""
    parts, error = [], finding.realistic_error
    if finding.magnitude_onset is not None:
        parts.append(f"starts at logits of about {number(finding.magnitude_onset, 3)}.")
    if error is not None:
        seen = f"at most {number(error, 2)} off" if math.isfinite(error) else "an output is lost"
        parts.append(f"Within ±{REALISTIC:g}: {seen}.")
    return " ".join(parts)


def _triggers(finding: Finding) -> str:
    return f"goes away when {', or when '.join(finding.triggers)}." if finding.triggers else ""


def _cause(finding: Finding) -> str:
    if not finding.cause:
        return finding.remedy
    where = f", on rows of up to {finding.longest}" if finding.longest else ""
    return f"likely cause: {finding.cause}{where}. {finding.remedy}"


def _values(got: float, true: float, allowed: float | None) -> str:
    """With enough digits to show the difference."""
    digits = 6
    if math.isfinite(got - true) and got != true and true:
        digits = min(17, max(6, math.ceil(math.log10(abs(true)) - math.log10(abs(got - true))) + 2))
    text = f"{got:.{digits}g}    true {true:.{digits}g}".replace("nan", "NaN")
    return f"{text}    allowed ±{allowed:.2g}" if allowed and math.isfinite(true) else text


def verdict_line(cell: Cell) -> str:
    """One line, of any length."""
    if cell.verdict == "untested":
        return f"UNTESTED  {title(cell)}: {cell.reason}"
    if cell.findings:
        causes = ", ".join(finding.cause or finding.kind for finding in cell.findings)
        return f"{'FAIL' if cell.verdict == 'fail' else 'KNOWN'}  {title(cell)}: {causes}"
    statistics = cell.statistics
    if not statistics.elements:
        return f"PASS  {title(cell)}"
    used = number(statistics.budget_used, 2)
    half = cell.inside and cell.dtype in ("float16", "bfloat16")
    steps = f", steps in {cell.inside}" if half else ""
    return f"PASS  {title(cell)}: {statistics.elements:,} logits, {used} of the budget{steps}"


def _fixed_lines(cell: Cell) -> list[str]:
    lines = (f"FIXED  {title(cell)}: {fault}" for fault in cell.fixed)
    return [part for line in lines for part in wrapped(line, hanging="      ")]


def _note_lines(cell: Cell) -> list[str]:
    return [line for note in cell.notes for line in wrapped(note, "  ")]


def cell_lines(cell: Cell, replay: str | None = None) -> list[str]:
    lines = [line for finding in cell.findings for line in finding_lines(cell, finding, replay)]
    lines = lines or wrapped(verdict_line(cell), hanging="      ")
    if cell.findings and cell.verdict == "untested":
        lines += wrapped(verdict_line(cell), hanging="      ")
    return lines + _note_lines(cell) + _fixed_lines(cell)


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
        lines += _note_lines(cell) + _fixed_lines(cell)
    return lines + closing_lines(run)
