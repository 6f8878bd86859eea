"""A comparison, in 80 columns."""

from ..core.records import Cell, Run
from . import answers, grouping, messages
from .finding_lines import finding_lines, title
from .text import number, table, wrapped


def comparison_lines(run: Run) -> list[str]:
    if run.is_a_scan:
        return [line for cell in run.cells for line in messages.cell_lines(cell)]
    closing, run = messages.closing_lines(run), grouping.told_apart(run)
    lines: list[str] = []
    for op in dict.fromkeys(cell.op for cell in run.cells):
        cells = [cell for cell in run.cells if cell.op == op]
        heads = (op, "dtype", "verdict", "max ULP", "realistic error", "time, µs", "speed")
        lines += table(heads, [_summary(cell) for cell in cells], left=3)
        if onsets := [row for row in map(_onsets, cells) if set(row[2:]) != {"-"}]:
            lines += table(("onsets", "dtype", "overflow", "underflow", "length"), onsets, left=2)
    common = [note for note in run.cells[0].notes if all(note in c.notes for c in run.cells)]
    for fault in grouping.faults(run):  # the report has its reproducer in every dtype
        lines += finding_lines(*fault.example)
        if fault.other_dtypes:
            lines.append(f"  also in {', '.join(fault.other_dtypes)}")
    for cell in run.cells:
        if cell.verdict == "untested":
            lines += wrapped(messages.verdict_line(cell), hanging="      ")
        for note in cell.notes:
            if note not in common:
                lines += wrapped(f"{title(cell)}: {note}")
    lines += [line for note in common for line in wrapped(note)]
    return [
        *lines,
        *(closing if lines[-1] else closing[1:]),  # which starts with an empty line
        *wrapped(
            f"{answers.legend(run)} Maxima are sampled, so they are lower bounds.", hanging=""
        ),
    ]


def _summary(cell: Cell) -> tuple[str, ...]:
    errors = number(cell.statistics.max_ulp), number(cell.realistic_error, 2)
    return (cell.implementation, cell.dtype, cell.verdict, *errors, *answers.pace(cell))


def _onsets(cell: Cell) -> tuple[str, ...]:
    found = cell.overflow
    values = (found.overflow_onset, found.underflow_onset)
    figures = (f"{value:.2f}" if value and abs(value) < 1e5 else number(value) for value in values)
    return (cell.implementation, cell.dtype, *figures, number(found.length_onset))
