"""The tidy tables, as rows and as pandas DataFrames."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from ..core.records import Cell, Layer, Overflow, Run, Site, Statistics
from .text import printable

if TYPE_CHECKING:
    import pandas as pd

_STATISTICS = tuple(field.name for field in fields(Statistics))
_FINDING = ("got", "expected", "allowed", "budget_used", "worst_budget_used", "onset")
_BLAME = ("mistake", "step", "line")
_REACH = ("magnitude_onset", "realistic_error")
_TIME = ("time_us", "speed")
_NULLABLE = dict.fromkeys(("length_onset", "onset"), "Int64") | dict.fromkeys(
    ("overflow_onset", "underflow_onset", *_REACH, *_TIME, *_FINDING[:-1]), "float64"
)


@dataclass(frozen=True)
class Table:
    own_columns: tuple[str, ...]
    cell_rows: Callable[[Cell], Iterable[Iterable[Any]]]
    keys: tuple[str, ...] = ("implementation", "op", "dtype")  # of the cell

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.keys, *self.own_columns)

    def rows(self, run: Run) -> list[tuple[Any, ...]]:
        return [
            (*(getattr(cell, key) for key in self.keys), *row)
            for cell in run.cells
            for row in self.cell_rows(cell)
        ]

    def frame(self, run: Run) -> pd.DataFrame:
        import pandas as pd  # only here, as it would add a quarter of a second to every check

        frame = pd.DataFrame(self.rows(run), columns=list(self.columns))
        return frame.astype(
            {name: kind for name, kind in _NULLABLE.items() if name in self.columns}
        )

    def csv(self, run: Run) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [self.columns, *(map(csv_cell, row) for row in self.rows(run))]
        )
        return text.getvalue()


def csv_cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet would run it as a formula
        quote = "'" if value.lstrip().startswith(("=", "+", "-", "@")) else ""
        return quote + printable(value)
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def _summary(cell: Cell) -> list[tuple[Any, ...]]:
    settings = cell.settings
    notes = (
        cell.untested_rows,
        settings.grade,
        " ".join(settings.limits),
        cell.reason,
        cell.inside,
        cell.realistic_error,
        cell.passes_with,
        cell.timing and cell.timing.median_us,
        cell.timing and cell.timing.speed,
    )
    return [(cell.verdict, *vars(cell.statistics).values(), cell.seconds, *notes)]


TABLES = {
    "summary": Table(
        (
            "verdict",
            *_STATISTICS,
            "seconds",
            "untested_rows",
            "grade",
            "limits",
            "reason",
            "inside",
            "realistic_error",
            "passes_with",
            *_TIME,
        ),
        _summary,
    ),
    "errors": Table(
        ("regime", "n", *_STATISTICS),
        lambda cell: ((g.regime, g.n, *vars(g.statistics).values()) for g in cell.groups),
    ),
    "overflow": Table(
        tuple(field.name for field in fields(Overflow)), lambda cell: [vars(cell.overflow).values()]
    ),
    "findings": Table(
        (
            *("kind", "cause", "status", "input", "position", *_FINDING),
            *("symptom", "remedy", "origin", "triggers", *_REACH, *_BLAME),
        ),
        lambda cell: (
            (
                *(f.kind, f.cause, f.status, f.input_text, f.position),
                *(getattr(f, name) for name in _FINDING),
                *(f.symptom, f.remedy, f.origin, "; ".join(f.triggers)),
                *(getattr(f, name) for name in (*_REACH, *_BLAME)),
            )
            for f in cell.findings
        ),
    ),
}
LAYERS = Table(
    tuple(field.name for field in fields(Layer)),
    lambda cell: (vars(each).values() for each in cell.layers),
    ("dtype",),
)
_SITE = tuple(field.name for field in fields(Site) if field.name != "scores")
SITES = Table(
    _SITE, lambda cell: ([getattr(each, name) for name in _SITE] for each in cell.sites), ()
)
