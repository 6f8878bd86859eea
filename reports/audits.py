"""The audit of a test suite: in a few lines, as a table and as a page."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

from ..core.audit_rows import AuditRow
from .files import check_audit_outputs, write_files
from .text import counted, percent, wrapped

# Worst first: each kind's label, and what it counts.
KINDS = {
    "WRONG": "wrong",
    "BLIND": "that zeros would pass",
    "TIGHT": "that failed by rounding alone",
    "LOOSE": "loose",
}
MOST_SHOWN = 10
# A comparison is loose if it misses an error of this many times its rounding, and of this share.
LOOSE_TIMES, LOOSE_SHARE, LOOSE_WITH_NO_REFERENCE = 3, 0.01, 0.1


def kind_of(row: AuditRow) -> str:
    """Empty if there is nothing to say against it."""
    limit = max(LOOSE_TIMES * row.rounding, LOOSE_SHARE) if row.judged else LOOSE_WITH_NO_REFERENCE
    applies = {
        "WRONG": row.verdict == "fail",
        "BLIND": row.zeros_pass,
        "TIGHT": row.failed and row.verdict == "pass",
        "LOOSE": row.least_error_seen > limit,
    }
    return next((kind for kind in KINDS if applies[kind]), "")


def worst_first(rows: Sequence[AuditRow]) -> list[AuditRow]:
    def rank(row: AuditRow) -> tuple[object, ...]:
        bluntness = 0 if math.isnan(row.least_error_seen) else row.least_error_seen
        return [*KINDS, ""].index(kind_of(row)), -bluntness, row.file, row.line, row.dtype

    return sorted(rows, key=rank)


def sentence(row: AuditRow) -> str:
    kind = kind_of(row)
    if not kind:
        return f"Untested, as {row.reason}." if row.verdict == "untested" else ""
    if not row.judged:
        return _complaint(row, kind)
    advice = f"Write `rtol={row.rtol:g}, atol={row.atol:g}`."
    if row.rounding >= 1:
        advice = "In some call, rounding can change the result wholly, so try other inputs."
    return f"{_complaint(row, kind)} {advice}"


def _complaint(row: AuditRow, kind: str) -> str:
    if kind == "WRONG":
        cause = f" The likely cause is {row.cause}." if row.cause else ""
        return (
            f"The result is wrong{'' if row.failed else ', though it passed'}: {row.message}{cause}"
        )
    if kind == "BLIND":
        calls = f"in {row.zeros_pass} of its {row.calls} calls" if row.calls > 1 else "here"
        return f"A result of zeros would pass {calls}."
    if kind == "TIGHT":
        return "It failed, but only by rounding: the result is sound."
    error = row.least_error_seen
    return (
        f"An error of {'any size' if error == math.inf else f'up to {percent(error)}'} would pass."
    )


def lines_of(rows: Sequence[AuditRow]) -> list[str]:
    texts = (
        f"{kind_of(x)}  {x.file}:{x.line}  {x.dtype}: {sentence(x)}" for x in worst_first(rows)
    )
    return [line for text in texts for line in wrapped(text.replace("`", ""), hanging="       ")]


def tally(rows: Sequence[AuditRow]) -> str:
    kinds = Counter(map(kind_of, rows))
    found = ", ".join(f"{kinds[kind]} {words}" for kind, words in KINDS.items() if kinds[kind])
    return f"{counted(len(rows), 'comparison')}: {found or 'none wrong, blind or loose'}"


def coverage(rows: Sequence[AuditRow]) -> str:
    judged, calls = (sum(getattr(row, name) for row in rows) for name in ("judged", "calls"))
    reasons = Counter(row.reason for row in rows if row.verdict == "untested")
    text = f"The noise test judged {judged} of their {calls} calls."
    for reason, _ in reasons.most_common(1):
        text += (
            f" It judged none of {reasons.total()}, {'mostly ' * (len(reasons) > 1)}as {reason}."
        )
    return text


def summary(rows: Sequence[AuditRow]) -> list[str]:
    if not rows:
        return ["No comparison of arrays of floats was met. List any helper under audit-helpers."]
    found = [row for row in worst_first(rows) if kind_of(row)]
    more = [f"... and {len(found) - MOST_SHOWN} more; --softfuzz-out=DIR writes them all."]
    closing = wrapped(f"{tally(rows)}. {coverage(rows)}", hanging="")
    return [*lines_of(found[:MOST_SHOWN]), *more * (len(found) > MOST_SHOWN), *closing]


def write(rows: Sequence[AuditRow], folder: str) -> Path:
    """Returns the page."""
    import pandas as pd

    from .pages import environment
    from .tables import csv_cell

    check_audit_outputs(folder)
    rows, page = worst_first(rows), Path(folder, "audit.html")
    table = pd.DataFrame(map(asdict, rows), columns=[each.name for each in fields(AuditRow)])
    text = table.map(csv_cell, na_action="ignore").to_csv(index=False, lineterminator="\n")
    html = environment().get_template("audit.html.j2").render(rows=rows)
    write_files({Path(folder, "audit.csv"): text, page: html})
    return page
