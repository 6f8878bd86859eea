"""The geometry of the report's plots. `templates/chart.svg.j2` draws them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ..core.audit_rows import AuditRow
from ..core.records import REALISTIC, SITE_LIMIT, Cell, Group, Site

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
WIDTH, HEIGHT, TOP, RIGHT, BOTTOM = 420, 290, 22, 16, 44
REGIME_HEIGHT = 14
K = TypeVar("K")
Point = tuple[float, float]


@dataclass(frozen=True)
class Scale:
    """Logarithmic. What lies beyond an end is drawn at that end."""

    low: int  # powers of ten
    high: int
    start: float
    end: float

    def __call__(self, value: float) -> float:
        power = math.log10(min(max(value, 10.0**self.low), 10.0**self.high))
        share = (power - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        step = 1 + (self.high - self.low) // 8
        powers = (power for power in range(self.low, self.high + 1) if power % step == 0)
        return [(self(10.0**p), f"{10.0**p:g}" if -3 < p < 4 else f"1e{p}") for p in powers]


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    line: list[Point] = field(default_factory=list)
    dots: list[Point] = field(default_factory=list)
    crosses: list[Point] = field(default_factory=list)  # NaN or an infinity
    marks: list[tuple[float, str]] = field(default_factory=list)  # labelled vertical lines
    point: Point | None = None  # a large dot
    filled: bool = False


@dataclass(frozen=True)
class Chart:
    x_label: str
    y_label: str
    left: float
    height: float
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]
    limit: float | None = None  # where the budget ends
    realistic: float | None = None  # where realistic logits end
    band: Point | None = None  # the heights between which a value fails


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def by_size(cells: Sequence[Cell]) -> Chart:
    def onsets(cell: Cell) -> dict[str, float | None]:
        return {
            "overflow": cell.overflow.overflow_onset,
            "underflow": cell.overflow.underflow_onset,
        }

    curves = [dict(cell.by_size) for cell in cells]
    chart = _lines(cells, curves, onsets, "size of the row's logits", "worst error, ULP")
    return replace(chart, realistic=_x_scale(curves)(REALISTIC))


def by_length(cells: Sequence[Cell]) -> Chart:
    """On plain rows only, so that a fault of range does not hide one of length."""

    def error(cell: Cell, group: Group) -> float:
        if not cell.settings.inputs and group.regime not in ("zeros", "ordinary"):
            return math.nan
        return math.inf if group.statistics.nonfinite_rows else group.statistics.max_ulp

    def onsets(cell: Cell) -> dict[str, float | None]:
        return {"fails from": cell.overflow.length_onset}

    curves = [_worst((group.n, error(cell, group)) for group in cell.groups) for cell in cells]
    return _lines(cells, curves, onsets, "row length", "worst error on ordinary rows, ULP")


def by_regime(cells: Sequence[Cell]) -> Chart:
    shares = [_worst((g.regime, g.statistics.budget_used) for g in cell.groups) for cell in cells]
    regimes = sorted({regime for share in shares for regime in share})
    rows = {regime: TOP + REGIME_HEIGHT * (at + 0.5) for at, regime in enumerate(regimes)}
    x = Scale(
        -2, _ceiling((v for share in shares for v in share.values()), 1, 4), 120, WIDTH - RIGHT
    )
    series = []
    for at, (cell, share) in enumerate(zip(cells, shares, strict=True)):
        # Each implementation sits a little lower, so that equal values stay visible.
        drop = 8 * (at + 0.5) / len(cells) - 4
        points = [
            ((x(used), round(rows[regime] + drop, 1)), used == math.inf)
            for regime, used in share.items()
        ]
        dots, crosses = (
            [point for point, lost in points if lost == wanted] for wanted in (False, True)
        )
        series.append(Series(cell.implementation, colour(at), dots=dots, crosses=crosses))
    labels = [(y, regime if len(regime) < 20 else f"{regime[:18]}…") for regime, y in rows.items()]
    height = TOP + REGIME_HEIGHT * len(regimes) + BOTTOM
    return Chart(
        "share of the budget used; past 1 is a fault",
        "",
        120,
        height,
        x.ticks,
        labels,
        series,
        x(1),
    )


def by_time(cells: Sequence[Cell]) -> Chart:
    """Error against time. A kernel that no other beats on both has a filled dot."""
    timed = [(at, cell, cell.timing) for at, cell in enumerate(cells) if cell.timing]
    x = _around([timing.median_us for _, _, timing in timed], 58, WIDTH - RIGHT)
    y = _around([cell.realistic_error or 0 for _, cell, _ in timed], HEIGHT - BOTTOM, TOP)
    series = []
    for at, cell, timing in timed:
        error = math.inf if cell.realistic_error is None else cell.realistic_error
        height, name = y(error), cell.implementation
        spread = [(x(timing.low_us), height), (x(timing.high_us), height)]
        point = x(timing.median_us), height
        name += " (NaN or inf)" if error == math.inf else ""
        series.append(Series(name, colour(at), spread, point=point, filled=timing.unbeaten))
    ticks = x.ticks, y.ticks
    return Chart("time for one call, µs", "error on realistic logits", 58, HEIGHT, *ticks, series)


def tolerance_by_rounding(rows: Sequence[AuditRow], kind_of: Callable[[AuditRow], str]) -> Chart:
    x, y = Scale(-7, 1, 58, WIDTH - RIGHT), Scale(-7, 1, HEIGHT - BOTTOM, TOP)
    series = [Series("diagonal", "#999999", [(x(0), y(0)), (x(10), y(10))])]
    for kind, shade in {"": 2, "LOOSE": 4, "TIGHT": 0, "BLIND": 3, "WRONG": 1}.items():
        own = (row for row in rows if kind_of(row) == kind and row.judged)
        dots = [
            (x(row.rounding), y(row.least_error_seen)) for row in own if row.least_error_seen > 0
        ]
        series.append(Series(kind.lower() or "fine", colour(shade), dots=dots))
    labels = "error that rounding can explain", "least error that fails the test"
    return Chart(*labels, 58, HEIGHT, x.ticks, y.ticks, series)


def _around(values: Sequence[float], start: float, end: float) -> Scale:
    powers = [math.log10(each) for each in values if 0 < each < math.inf] or [0]
    return Scale(math.floor(min(powers) - 0.05), math.ceil(max(powers) + 0.05), start, end)


Figures = Mapping[tuple[str, str], float]  # by the module and the kind of a site or a layer


def error_by_layer(cells: Sequence[Cell]) -> Chart:
    return _errors(cells, [{(x.module, ""): x.error for x in cell.layers} for cell in cells])


def error_by_site(cells: Sequence[Cell]) -> Chart:
    return _errors(
        cells, [_of_sites(cell, lambda x: max(x.error, x.input_error)) for cell in cells]
    )


def headroom_by_site(cells: Sequence[Cell]) -> Chart:
    y = Scale(-2, 4, HEIGHT - BOTTOM, TOP)
    figures = [_of_sites(cell, lambda site: min(site.headroom, 1e4)) for cell in cells]
    chart = _by_place(cells, figures, y, "factor by which scores could grow")
    return replace(chart, band=(y(1), HEIGHT - BOTTOM))


def _of_sites(cell: Cell, figure: Callable[[Site], float]) -> Figures:
    return {(site.module, site.kind): figure(site) for site in cell.sites}


def _errors(cells: Sequence[Cell], figures: Sequence[Figures]) -> Chart:
    y = Scale(-8, 1, HEIGHT - BOTTOM, TOP)
    chart = _by_place(cells, figures, y, "error, as a share of the result")
    return replace(chart, band=(TOP, y(SITE_LIMIT)))


def _by_place(cells: Sequence[Cell], figures: Sequence[Figures], y: Scale, label: str) -> Chart:
    """Places lie in the order in which they ran. A tick has the number of a place's layer."""
    places = list(dict.fromkeys(place for own in figures for place in own))
    x = {
        place: round(58 + (WIDTH - RIGHT - 58) * (at + 0.5) / len(places), 1)
        for at, place in enumerate(places)
    }
    series = []
    for at, (cell, own) in enumerate(zip(cells, figures, strict=True)):
        values = sorted((x[place], value) for place, value in own.items())
        dots = [(place, y(value)) for place, value in values if math.isfinite(value)]
        crosses = [(place, TOP - 9.0) for place, value in values if value == math.inf]
        series.append(Series(cell.dtype, colour(at), [], dots, crosses))
    ticks = [
        (x[module, kind], [*re.findall(r"\d+", module), kind][0])
        for module, kind in places[:: -(1 + len(places) // 10)]
    ]
    return Chart("layer", label, 58, HEIGHT, ticks, y.ticks, series)


def _worst(pairs: Iterable[tuple[K, float]]) -> dict[K, float]:
    worst: dict[K, float] = {}
    for key, value in pairs:
        if value >= worst.get(key, 0):  # which a NaN is not
            worst[key] = value
    return worst


def _ceiling(values: Iterable[float], least: int, most: int) -> int:
    largest = max((value for value in values if 0 < value < math.inf), default=1)
    return min(max(math.ceil(math.log10(largest)), least), most)


def _x_scale(curves: Sequence[Mapping[Any, float]]) -> Scale:
    return Scale(0, _ceiling((size for curve in curves for size in curve), 1, 9), 58, WIDTH - RIGHT)


def _lines(
    cells: Sequence[Cell],
    curves: Sequence[Mapping[Any, float]],
    onsets: Callable[[Cell], Mapping[str, float | None]],
    x_label: str,
    y_label: str,
) -> Chart:
    x = _x_scale(curves)
    errors = (error for curve in curves for error in curve.values())
    y = Scale(-1, _ceiling(errors, 2, 8), HEIGHT - BOTTOM, TOP)
    series = []
    for at, (cell, curve) in enumerate(zip(cells, curves, strict=True)):
        line = [(x(size), y(error)) for size, error in sorted(curve.items()) if error < math.inf]
        crosses = [(x(size), TOP - 9.0) for size, error in curve.items() if error == math.inf]
        marks = [(x(abs(c)), f"{what} {round(c, 2):g}") for what, c in onsets(cell).items() if c]
        dots = line if len(line) == 1 else []
        series.append(Series(cell.implementation, colour(at), line, dots, crosses, marks))
    return Chart(x_label, y_label, 58, HEIGHT, x.ticks, y.ticks, series)
