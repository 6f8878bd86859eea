"""What a report says first of each cell: does it pass, where does it fail, and by how much."""

import math
import textwrap
from collections.abc import Iterator

from ..core.records import Cell, Finding, Run
from .finding_lines import REAL as WITHIN
from .text import number

UNANSWERED = ("crash", "timeout", "exception", "wrong-output")  # kinds with no value to measure
LONGEST_INPUT = 44  # characters; the finding itself has all of it


def verdict(cell: Cell) -> str:
    """`known` if it passes only by a baseline."""
    return "known" if cell.verdict == "pass" and cell.findings else cell.verdict


def grounds(cell: Cell) -> str:
    """The verdict's reason in a few words."""
    if cell.verdict == "untested":
        return cell.reason
    if cell.findings:
        return ", ".join(dict.fromkeys(each.cause or each.kind for each in cell.findings))
    parts = [f"{share_text(cell)} what rounding explains"] if cell.groups else []
    if cell.inside and cell.dtype in ("float16", "bfloat16"):
        parts.append(f"steps in {cell.inside}")
    return ", ".join(parts)


def share_text(cell: Cell) -> str:
    """Of a pass. The noise test stops as soon as a result fits, so its share tells no more."""
    by_noise = cell.settings.reference or cell.settings.task
    return "within" if by_noise else f"at most {number(cell.statistics.budget_used, 2)} of"


def start(cell: Cell) -> str:
    """The least logits and the shortest rows that fail, and each fault that needs neither."""
    if not cell.findings:
        return ""
    found = cell.overflow
    sizes = [found.overflow_onset, found.underflow_onset]
    sizes += [each.magnitude_onset for each in cell.findings]
    lengths = [found.length_onset, *(each.onset for each in cell.findings)]
    size = min((abs(size) for size in sizes if size), default=None)
    length = min(filter(None, lengths), default=None)
    others = (finding_start(each) for each in cell.findings if not _has_onset(each))
    return "; ".join(dict.fromkeys((*_onsets(size, length), *others)))


def finding_start(finding: Finding) -> str:
    if _has_onset(finding):
        return "; ".join(_onsets(finding.magnitude_onset, finding.onset))
    logits = next((f"{name} = {text}" for name, text in finding.shown.items()), "some input")
    return "on " + textwrap.shorten(logits, LONGEST_INPUT, placeholder=" …")


def realistic_error(cell: Cell) -> str:
    """It is not measured if no realistic row was judged, or the run is too old to have kept it."""
    errors = (cell.realistic_error, *(each.realistic_error for each in cell.findings))
    measured = [error for error in errors if error is not None]
    if cell.verdict == "untested" or not measured:
        return "not measured"
    if any(each.kind in UNANSWERED for each in cell.findings):
        return f"{error_text(max(measured))}, where it answers"
    return error_text(max(measured))


def pace(cell: Cell) -> tuple[str, str]:
    """Its time in microseconds, with the spread; and its speed, with a star if it is unbeaten."""
    if not (timing := cell.timing):
        return "-", "-  "
    spread = (timing.high_us - timing.low_us) / 2 / timing.median_us
    time = number(timing.median_us) if timing.median_us < 100 else f"{timing.median_us:.0f}"
    return f"{time} ±{spread:.0%}", f"{timing.speed:.2f} {'*' if timing.unbeaten else ' '}"


def legend(run: Run) -> str:
    text = f"The realistic error is the largest absolute one for logits {WITHIN}."
    shapes = dict.fromkeys(cell.timing.shape for cell in run.cells if cell.timing)
    if not shapes:
        return text
    inputs = " or ".join(f"{rows} rows of {n}" for rows, n in shapes)
    if all(cell.settings.like or cell.settings.task for cell in run.cells):
        inputs = "arguments like the examples"
    return (
        f"{text} Times are medians, on {inputs}. Speed is a share of the fastest in that dtype. "
        "A * marks a kernel that no other beats on both."
    )


def error_text(error: float) -> str:
    return "NaN or a wrong infinity" if error == math.inf else f"up to {number(error, 2)} off"


def _has_onset(finding: Finding) -> bool:
    return bool(finding.magnitude_onset or finding.onset)


def _onsets(size: float | None, length: int | None) -> Iterator[str]:
    if size:
        yield f"from logits of size {number(size, 4)}"
    if length:
        yield f"from rows of {length}"
