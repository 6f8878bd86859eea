"""The Markdown and HTML reports."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import jinja2
from markupsafe import Markup, escape

from ..core.records import Cell, Run
from ..core.settings import LIMITS, OPTIONS, WHAT
from . import answers, audits, charts, grouping, messages, scans, text
from .finding_lines import finding_lines, parts
from .tables import TABLES

# The settings that change what a verdict means. An op and a dtype are shown with each cell.
_CHECKED = (
    *(name for name, each in OPTIONS.items() if each.topic == WHAT and name not in ("op", "dtype")),
    *("call", "inputs"),
)
_LIMITS = tuple(name for name, option in OPTIONS.items() if option.topic == LIMITS)


@functools.cache
def environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=lambda name: ".md" not in (name or ""),
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: text.printable(value, "\n") if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"md": _markdown_cell, "fenced": text.fenced, "number": text.number}
    environment.filters["coded"] = _with_code
    environment.globals |= {
        "answers": answers,
        "audits": audits,
        "charts": charts,
        "messages": messages,
        "finding_lines": finding_lines,
        "parts": parts,
        "scans": scans,
        "tables": TABLES,
    }
    return environment


def render(page: str, run: Run, **more: Any) -> str:
    if run.is_a_scan:
        return environment().get_template(f"scan/{page}.j2").render(run=run)
    run = grouping.told_apart(run)
    faults = grouping.faults(run)
    plots: dict[tuple[str, str], list[Cell]] = {}
    grid: dict[tuple[str, str], dict[str, Cell]] = {}
    for cell in run.cells:
        grid.setdefault((cell.implementation, cell.op), {})[cell.dtype] = cell
        if cell.groups:
            plots.setdefault((cell.op, cell.dtype), []).append(cell)
    checked, limits = (grouping.common_flags(run.cells, names) for names in (_CHECKED, _LIMITS))

    def own_flags(cell: Cell) -> str:
        """Those that neither the whole run nor the kernel's name shows."""
        flags = cell.settings.flags((*_CHECKED, *_LIMITS))
        own = (flag for flag in flags if flag not in (*checked, *limits))
        return " ".join(flag for flag in own if f" {flag} " not in f"{cell.implementation} ")

    def first_fault(cell: Cell) -> int:
        return next(at for at, f in enumerate(faults) if any(cell is c for c, _ in f.cases))

    context = {
        "run": run,
        "grid": grid,
        "dtypes": list(dict.fromkeys(cell.dtype for cell in run.cells)),
        "checked": checked,
        "limits": limits,
        "own_flags": own_flags,
        "faults": faults,
        "first_fault": first_fault,
        "plots": plots,
        "conventions": _by_note(run, lambda cell: cell.conventions),
        "untested": _by_note(run, lambda cell: filter(None, (cell.reason, *cell.untested))),
        "remarks": _by_note(run, lambda cell: cell.notes),
        "options": _by_note(run, _options),
        "brief": False,
    }
    return environment().get_template(f"{page}.j2").render(context | more)


def _options(cell: Cell) -> list[str]:
    names = ("effort", "time", "framework", "device", "axis", "rowwise", "cflags")
    return [f"--grade {cell.settings.grade}", *cell.settings.flags(names)]


def _by_note(run: Run, notes: Callable[[Cell], Iterable[str]]) -> dict[str, str]:
    """Each note once, with whom it applies to."""
    cells: dict[str, list[Cell]] = {}
    for cell in run.cells:
        for note in notes(cell):
            cells.setdefault(note, []).append(cell)
    return {note: _name_cells(run, found) for note, found in sorted(cells.items())}


def _name_cells(run: Run, cells: list[Cell]) -> str:
    if len(cells) == len(run.cells):
        return "all"
    several_ops, names = len({cell.op for cell in run.cells}) > 1, []
    for name, op in dict.fromkeys((cell.implementation, cell.op) for cell in cells):
        own, every = (
            [cell.dtype for cell in among if (cell.implementation, cell.op) == (name, op)]
            for among in (cells, run.cells)
        )
        label = f"{name} {op}" if several_ops else name
        names.append(label if own == every else f"{label} ({', '.join(own)})")
    return "; ".join(names)


def _with_code(sentence: str) -> Markup:
    """As HTML, in which what stands between backticks is code. All of it is escaped first."""
    escaped = str(escape(text.printable(sentence)))
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped))


def _markdown_cell(value: Any) -> str:
    if value is None or isinstance(value, int | float):
        return "" if value is None else text.number(value, 5)
    return text.markdown(value)
