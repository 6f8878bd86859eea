"""What the audit knows of one comparison in a project's source, in one dtype."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

_TELLING = ("untested", "pass", "fail")  # one call that was judged outweighs any that were not


@dataclass(frozen=True)
class AuditRow:
    file: str
    line: int
    dtype: str  # the narrowest on either side
    calls: int = 1
    zeros_pass: int = 0
    least_error_seen: float = math.nan
    verdict: str = "untested"
    cause: str = ""
    rtol: float = math.nan
    atol: float = math.nan
    rounding: float = math.nan  # the least error that those tolerances would see
    judged: int = 0  # calls that the noise test gave a verdict on
    failed: int = 0  # calls that made their test fail
    message: str = ""  # how a result is wrong
    reason: str = ""  # why a call got no verdict


def merged(rows: Iterable[AuditRow]) -> list[AuditRow]:
    """One for each line and dtype, with its gravest verdict and its bluntest figures."""
    groups: dict[object, list[AuditRow]] = {}
    for row in rows:
        groups.setdefault((row.file, row.line, row.dtype), []).append(row)
    return list(map(_of_one_line, groups.values()))


def _of_one_line(rows: list[AuditRow]) -> AuditRow:
    gravest = max(rows, key=lambda row: (_TELLING.index(row.verdict), bool(row.cause)))
    changes: dict[str, Any] = {
        name: sum(getattr(row, name) for row in rows)
        for name in ("calls", "zeros_pass", "judged", "failed")
    }
    for name in ("least_error_seen", "rtol", "atol", "rounding"):
        known = (getattr(row, name) for row in rows if not math.isnan(getattr(row, name)))
        changes[name] = max(known, default=math.nan)
    return replace(gravest, **changes, reason=max(row.reason for row in rows))
