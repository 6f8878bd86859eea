"""A scan's sites in words. Like layers share a line."""

import math
import re
from collections.abc import Iterable, Sequence

from ..core.records import SITE_LIMIT, Cell, Site
from .finding_lines import LABEL_WIDTH, title
from .text import number, percent, printable, table, wrapped

HEADS = ("site", "kind", "verdict", "max score", "error", "inputs", "headroom")


def alike(sites: Iterable[Site]) -> list[list[Site]]:
    groups: dict[object, list[Site]] = {}
    for site in sites:
        key = re.sub(r"\d+", "", site.module), site.line, site.kind, site.verdict, site.cause
        groups.setdefault(key, []).append(site)
    return list(groups.values())


def modules(sites: Sequence[Site]) -> str:
    """As in `layers.3-5.attention`."""
    parts = zip(*(re.split(r"(\d+)", each.module) for each in sites), strict=True)
    joined = (_spans(each) if each[0].isdigit() else each[0] for each in parts)
    return "".join(joined) or "(the model)"


def _spans(numbers: Iterable[str]) -> str:
    spans: list[list[int]] = []
    for each in sorted(set(map(int, numbers))):
        if spans and spans[-1][-1] == each - 1:
            spans[-1][1:] = [each]
        else:
            spans.append([each])
    return ",".join("-".join(map(str, span)) for span in spans)


def worst(sites: Sequence[Site]) -> Site:
    return max(sites, key=lambda each: _most([each.error, each.input_error, each.masked_mass, 0]))


def _most(values: Iterable[float]) -> float:
    return max((each for each in values if not math.isnan(each)), default=math.nan)


def row(sites: Sequence[Site]) -> tuple[str, ...]:
    """The worst of each figure."""
    headroom = -_most(-each.headroom for each in sites)
    return (
        modules(sites),
        sites[0].kind,
        sites[0].verdict,
        number(_most(each.largest_score for each in sites)),
        percent(_most(each.error for each in sites)),
        percent(_most(each.input_error for each in sites)),
        "-" if math.isnan(headroom) else f"{number(headroom, 2)}×" if headroom < 1e3 else ">1000×",
    )


def parts(sites: Sequence[Site]) -> dict[str, str]:
    """Of a failure, by their labels."""
    site = worst(sites)
    among = f"In {site.module}, the worst of them, " if sites[1:] else ""
    found = {
        "what": f"{among}{site.symptom if among else site.symptom[0].upper() + site.symptom[1:]}.",
        "line": site.line,
        "likely cause": site.cause or "",
        "to fix it": site.remedy,
        "its scores": site.file and f"A report keeps some rows in {site.file}, for --inputs.",
    }
    return {label: text for label, text in found.items() if text}


def summary(cell: Cell) -> str:
    failing = [each for each in cell.sites if each.verdict == "fail"]
    if failing:
        return f"FAIL  {title(cell)}: {len(failing)} of {len(cell.sites)} sites"
    if cell.verdict == "untested":
        return f"UNTESTED  {title(cell)}: {cell.reason}"
    error = _most(each for site in cell.sites for each in (site.error, site.input_error))
    count = f"{len(cell.sites)} site{'s' * (len(cell.sites) > 1)}"
    limit = percent(SITE_LIMIT)
    return f"PASS  {title(cell)}: {count}; the worst is {percent(error)} off, and {limit} fails"


def lines(cell: Cell) -> list[str]:
    groups, found = alike(cell.sites), wrapped(summary(cell), hanging="      ")
    found += (
        [f"  {line}".rstrip() for line in table(HEADS, list(map(row, groups)), 3, 78)]
        if groups
        else []
    )
    for group in groups:
        name = printable(f"{modules(group)} ({group[0].kind})")
        if group[0].verdict == "untested" and cell.verdict == "fail":
            found += wrapped(f"UNTESTED  {name}: {group[0].symptom}", hanging="      ")
        if group[0].verdict == "fail":
            found.append(f"FAIL  {name}")
            for label, text in parts(group).items():
                found += wrapped(text, f"  {label}:".ljust(LABEL_WIDTH), " " * LABEL_WIDTH)
    stopped = [f"It did not run to its end: {cell.reason}"] * (
        cell.verdict == "fail" and bool(cell.reason)
    )
    return found + [line for note in (*stopped, *cell.notes) for line in wrapped(note, "  ")]
