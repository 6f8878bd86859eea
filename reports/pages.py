"""The Markdown and HTML reports."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jinja2

from ..core.records import Cell, Run
from . import charts, messages, text
from .tables import TABLES


@functools.cache
def _environment() -> jinja2.Environment:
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
    environment.globals |= {"messages": messages, "charts": charts, "tables": TABLES}
    return environment


def render(page: str, run: Run, **more: Any) -> str:
    plots: dict[tuple[str, str], list[Cell]] = {}
    grid: dict[tuple[str, str], dict[str, tuple[int, Cell]]] = {}
    for index, cell in enumerate(run.cells):
        row = grid.setdefault((cell.implementation, cell.op), {})
        if (
            cell.dtype not in row or row[cell.dtype][1].verdict == "pass"
        ):  # a repeat's failure shows
            row[cell.dtype] = (index, cell)
        if cell.groups:
            plots.setdefault((cell.op, cell.dtype), []).append(cell)
    context = {
        "run": run,
        "grid": grid,
        "dtypes": list(dict.fromkeys(cell.dtype for cell in run.cells)),
        "plots": plots,
        "conventions": _by_note(run, lambda cell: cell.conventions),
        "untested": _by_note(run, lambda cell: filter(None, (cell.reason, *cell.untested))),
        "remarks": _by_note(run, lambda cell: cell.notes),
        "options": _by_note(run, _options),
        "brief": False,
    }
    return _environment().get_template(f"{page}.j2").render(context | more)


def _options(cell: Cell) -> list[str]:
    names = ("effort", "time", "inputs", "framework", "device", "axis", "grad", "causal", "cflags")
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
        names.append(name + f" {op}" * several_ops + f" ({', '.join(own)})" * (own != every))
    return "; ".join(names)


def _markdown_cell(value: Any) -> str:
    if value is None or isinstance(value, int | float):
        return "" if value is None else text.number(value, 5)
    return text.markdown(value)
