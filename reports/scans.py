"""A scan in words: the whole model, its sites and its layers. Like layers share a line."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from ..core.records import SITE_LIMIT, Cell, Layer, ModelOutput, Site
from .finding_lines import title
from .interface import Interface
from .text import counted, labelled, number, percent, printable, table, wrapped

Part = TypeVar("Part", Site, Layer)

HEADS = ("site", "kind", "verdict", "max score", "error", "inputs", "headroom")


def alike(parts: Iterable[Part]) -> list[list[Part]]:
    groups: dict[object, list[Part]] = {}
    for part in parts:
        key = re.sub(r"\d+", "", part.module), part.line, _kind(part), part.verdict, part.cause
        groups.setdefault(key, []).append(part)
    return list(groups.values())


def _kind(part: Site | Layer) -> str:
    return part.kind if isinstance(part, Site) else "layer"


def modules(sites: Sequence[Site | Layer]) -> str:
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


def _gravity(part: Site | Layer) -> float:
    return _most([getattr(part, name, 0) for name in ("error", "input_error", "masked_mass")] + [0])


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


def faults(cell: Cell) -> dict[str, dict[str, str]]:
    """By its heading, each fault's paragraphs, by their labels. A site speaks for its own layer."""
    sites = [each for each in cell.sites if each.verdict == "fail"]
    told = {each.line for each in sites}
    layers = [each for each in cell.layers if each.verdict == "fail" and each.line not in told]
    groups: list[Sequence[Site | Layer]] = [*alike(layers), *alike(sites)]
    found: dict[str, dict[str, str]] = {}
    for group in groups:
        part = max(group, key=_gravity)
        what = f"In {part.module}, the worst of them, {part.symptom}" if group[1:] else part.symptom
        paragraphs = {
            "what": f"{what[0].upper()}{what[1:]}.",
            "line": part.line,
            "likely cause": part.cause or "",
        }
        if isinstance(part, Site):
            paragraphs["to fix it"] = part.remedy
            paragraphs["its scores"] = part.file and f"{part.file} in the report, for --inputs"
        heading = f"{modules(group)} ({_kind(part)})"
        heading += " again" * sum(each.startswith(heading) for each in found)
        found[printable(heading)] = {label: text for label, text in paragraphs.items() if text}
    return found


def output_text(output: ModelOutput) -> str:
    if math.isnan(output.divergence):
        return f"its output is {percent(output.error)} off"
    text = f"its logits have a KL divergence of {number(output.divergence, 2)}"
    if not math.isnan(output.true_loss):
        text += f", its loss goes from {output.true_loss:.4g} to {output.loss:.4g}"
    return f"{text}, and {output.top_agreement:.0%} of its top tokens agree"


def summary(cell: Cell) -> str:
    if cell.verdict == "untested":
        return f"UNTESTED  {title(cell)}: {cell.reason}"
    said, counts = [output_text(cell.output)] if cell.output else [], []
    parts: dict[str, Sequence[Site | Layer]] = {"layer": cell.layers, "site": cell.sites}
    for word, own in parts.items():
        total = counted(len(own), word)
        if failing := sum(each.verdict == "fail" for each in own):
            counts.append(f"{failing} of {total}")
        elif own and cell.verdict == "pass":
            counts.append(total)
    if counts and cell.verdict == "pass":
        worst = max(_gravity(each) for own in parts.values() for each in own)
        limit = percent(SITE_LIMIT)
        said.append(
            f"of {' and '.join(counts)} the worst is {percent(worst)} off, and {limit} fails"
        )
    elif cell.verdict == "fail":
        said.append(
            f"{' and '.join(counts)} at fault" if counts else "no one layer or site is to blame"
        )
    return f"{cell.verdict.upper()}  {title(cell)}: {'; '.join(said)}"


def fix_text(cell: Cell) -> str:
    if not cell.fix:
        return ""
    count = len(cell.fix.modules)
    kept = "this module" if count == 1 else f"these {count} modules"
    return f"With {kept} in float32, {output_text(cell.fix.output)}:"


def json_fields(cell: Cell) -> dict[str, Any]:
    fields: dict[str, Any] = {"output_error": cell.output and cell.output.error}
    parts: list[Site | Layer] = [*cell.sites, *cell.layers]
    if part := next((each for each in parts if each.verdict == "fail"), None):
        place = f"in {part.module or 'the model'}" + (f" at {part.line}" if part.line else "")
        remedy = getattr(part, "remedy", None) or fix_text(cell) or None
        fields |= {"cause": part.cause, "remedy": remedy, "message": f"{place}, {part.symptom}"}
    elif cell.verdict == "fail":
        fields["message"] = summary(cell).partition(": ")[2]
    return fields | ({"fix": cell.fix.code} if cell.fix else {})


def lines(cell: Cell, interface: Interface) -> list[str]:
    groups, found = alike(cell.sites), wrapped(interface.spelled(summary(cell)), hanging="      ")
    if groups:
        found += [f"  {line}".rstrip() for line in table(HEADS, list(map(row, groups)), 3, 78)]
    for heading, paragraphs in faults(cell).items():
        found.append(f"FAIL  {heading}")
        for label, text in paragraphs.items():
            found += labelled(label, text)
    for group in groups:
        if group[0].verdict == "untested" and cell.verdict == "fail":
            name = printable(f"{modules(group)} ({group[0].kind})")
            found += wrapped(f"UNTESTED  {name}: {group[0].symptom}", hanging="      ")
    if cell.fix:
        found += ["", *wrapped(fix_text(cell)), ""]
        found += [printable(f"    {line}").rstrip() for line in cell.fix.code.splitlines()]
    if cell.verdict == "fail" and cell.reason:
        found += wrapped(f"It did not run to its end: {cell.reason}", "  ")
    return found + [line for note in cell.notes for line in wrapped(note, "  ")]
