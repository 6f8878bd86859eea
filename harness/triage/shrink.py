"""Shrink a failing case to few rows, few columns and round numbers, with the error still plain."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..core.dtypes import Array, Format, bits, is_float, wide
from ..core.layouts import CONTIGUOUS
from ..ops.case import Case
from ..search.hunt import PLAIN
from ..search.onsets import first_failing
from ..search.trial import Bench, Trial, visible
from . import cures
from .probes import gross

# A candidate must stay plainly wrong. The bar is low while cutting, so that a size fault ends at
# its true start, and this many budgets while rounding; but at most half of what the case used.
PLAIN_WHILE_ROUNDING = 100.0
# Effort is counted, not timed, so that a slow machine gives the same result.
MOST_CALLS = 1200
MOST_ELEMENTS = 2**23
FEW_VALUES = 12
ROUND_SIZES = (
    *(0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000),
    *(10.0**power for power in (4, 5, 6, 7, 8, 9, 10, 12, 16, 20, 30, 38, 39, 100, 300, 308)),
)


class Shrinker:
    def __init__(self, bench: Bench, fit: Callable[[Case], Case], kind: str) -> None:
        """A candidate counts if, once fitted, it fails in this way."""
        self.bench, self.space, self.op = bench, bench.space, bench.space.op
        self.fit, self.kind = fit, kind
        self.calls = self.elements = 0

    def shrink(self, trial: Trial) -> Trial:
        self.best = trial
        cutting = self.goal = self._goal(PLAIN)
        self._drop_context()
        for _ in range(3):
            start = self.best
            self.goal = cutting
            self._cut()
            if self.best is start is not trial:
                break
            # An error that anyone can see stays so.
            visible_error = gross(self.space.format)
            stark = self.best.faults[self.kind].used > 2 * visible_error
            self.goal = self._goal(max(PLAIN_WHILE_ROUNDING, visible_error * stark))
            self._round()
        return self.best

    @property
    def case(self) -> Case:
        return self.best.case

    def _goal(self, plain: float) -> float:
        used = self.best.faults[self.kind].used
        return min(plain, max(used / 2, PLAIN if used > PLAIN else math.sqrt(used)))

    def _try(self, candidate: Case) -> bool:
        """Adopt the candidate if it is simpler and still fails."""
        if self.calls > MOST_CALLS or self.elements > MOST_ELEMENTS:
            return False
        candidate = self.fit(candidate)
        if _complexity(candidate, self.space.format) >= _complexity(self.case, self.space.format):
            return False
        self.calls += 1
        self.elements += candidate.x.size
        trial = self.bench.attempt(candidate)
        fault = trial.faults.get(self.kind)
        if fault and fault.used > self.goal:
            self.best = trial
        return self.best is trial

    def _drop_context(self) -> None:
        if self._try(replace(self.case, layouts=())):
            return
        for position in range(len(self.case.layouts)):
            layouts = list(self.case.layouts)
            layouts[position] = CONTIGUOUS
            self._try(replace(self.case, layouts=tuple(layouts)))

    # Cutting rows and columns.

    def _cut(self) -> None:
        if self.case.rows > 8 and not self._keep_few("rows"):
            # Alike rows can be cut anywhere.
            rows = self.case.rows
            any(self._take(self.case, "rows", np.full(rows, at)) for at in self._notable("rows"))
        self._cut_axis("rows")
        if self.case.n > 8:
            self._keep_few("n")
        if self.case.n > 8:
            self._flatten(0)  # first, since a flat row can then be cut anywhere
        for axis in dict.fromkeys(("n", *(axis for axes in self.op.axes for axis in axes))):
            self._cut_axis(axis)

    def _notable(self, axis: str) -> list[int]:
        """The positions likeliest to matter, most likely first."""
        case, fault, measure = self.case, self.best.faults[self.kind], self.best.measure
        by_rows = measure is not None and len(measure.used) == case.rows
        seen = visible(self.space, case)
        if axis == "rows":
            peak = seen.max(axis=1)
            found = [fault.row * by_rows, peak.argmax(), peak.argmin(), seen.min(axis=1).argmin()]
        elif axis == "n":
            row = fault.row * by_rows
            labels = [
                part[min(row, len(part) - 1)] for part in case.parts if part.dtype.kind == "i"
            ]
            sides = [np.abs(wide(p[row])).argmax() for p in case.parts[1:] if p.shape == seen.shape]
            found = [seen[row].argmax(), *labels, fault.column, seen[row].argmin(), *sides]
            found.append(wide(case.x[row]).argmax())
        else:
            found = []
        length = self.op.length(case, axis)
        return list(dict.fromkeys(int(at) for at in (*found, length - 1, 0) if at < length))

    def _take(self, case: Case, axis: str, kept: Array | list[int]) -> bool:
        allowed = self.space.extent(axis).allows(len(kept))
        return allowed and self._try(self.op.take(case, axis, np.asarray(kept)))

    def _keep_few(self, axis: str) -> bool:
        first, *others = self._notable(axis)
        choices = [[first], *(sorted([first, other]) for other in others), *([at] for at in others)]
        return any(
            self._take(self.case, axis, kept) for kept in (*choices, sorted([first, *others]))
        )

    def _cut_axis(self, axis: str) -> None:
        extent = self.space.extent(axis)
        if self.op.length(self.case, axis) == 1:
            return
        self._keep_few(axis)
        for way in range(3):
            case, length = self.case, self.op.length(self.case, axis)
            notable = self._notable(axis)
            # From the most wanted position to the least: the notable ones, the start, or the end.
            everything = np.arange(length)
            order = (np.r_[notable, np.delete(everything, notable)], everything, everything[::-1])[
                way
            ]

            def fails(size: int, case: Case = case, order: Array = order) -> bool:
                return size >= len(order) or self._take(case, axis, np.sort(order[:size]))

            edges = (2**power + step for power in range(length.bit_length()) for step in (0, 1))
            if extent.only:
                any(map(fails, sorted(extent.only)))
            elif length <= 64 or not self._is_edge(fails, length):
                first_failing(fails, [*sorted({size for size in edges if size < length}), length])
        if self.op.length(self.case, axis) <= FEW_VALUES:
            for position in reversed(range(self.op.length(self.case, axis))):
                kept = np.delete(np.arange(self.op.length(self.case, axis)), position)
                self._take(self.case, axis, kept)

    @staticmethod
    def _is_edge(fails: Callable[[int], bool], length: int) -> bool:
        """Whether a long case passes just below its length and at some far shorter ones."""
        return not any(map(fails, (3, 33, length // 2 + 1, length - 2, length - 1)))

    # Rounding values.

    def _round(self) -> None:
        self._try(replace(self.case, parts=self.op.plain(self.space.format, self.case.x).parts))
        for cure in (cures.ordinary, cures.unmasked, cures.recentred, cures.calmed):
            self._try(cure(self.space, self.case))
        self._move_offset()
        for position, part in enumerate(self.case.parts):
            if is_float(part):
                self._flatten(position)
                self._round_values(position)
            else:
                self._try(self.case.with_part(position, np.full_like(part, part.dtype == bool)))
        order = np.argsort(wide(self.case.x[0]), kind="stable")
        any(self._take(self.case, "n", sorting) for sorting in (order, order[::-1]))
        if before := self.case.before:
            for size in ROUND_SIZES[: ROUND_SIZES.index(1000) + 1]:
                if self._try(
                    replace(self.case, before=before.with_part(0, np.full(before.x.shape, size)))
                ):
                    break

    def _put(self, position: int, values: Array) -> bool:
        part = self.space.format.saturate(values)
        return self._try(self.case.with_part(position, part))

    def _move_offset(self) -> None:
        """Slide the rows to a round maximum, gaps kept."""
        case, peak = self.case, float(cures.peaks(self.space, self.case).flat[0])
        centred = cures.shifted(self.space, case, peak)
        if case.n > 1 or case.rows > 1:
            any(self._try(cures.shifted(self.space, centred, -to)) for to in _rounder(peak))

    def _flatten(self, position: int) -> None:
        """Replace stretches of different values by runs of one."""
        values = wide(self.case.parts[position])
        if _runs(values) <= 2:
            return
        typical = np.sort(values, axis=None)[values.size // 2]
        fills = list(dict.fromkeys((0.0, 1.0, typical, values.min(), values.max())))
        if any(self._put(position, np.full_like(values, fill)) for fill in fills):
            return
        if values.shape == self.case.x.shape:
            rows, columns = self._notable("rows"), self._notable("n")
            for count in (1, 2, len(columns)):
                spared = np.zeros(values.shape, bool)
                spared[np.ix_(rows[:count], columns[:count])] = True
                if any(self._put(position, np.where(spared, values, fill)) for fill in fills):
                    break
        for pieces in (2, 4, 8, 16):
            for piece in np.array_split(np.arange(values.size), pieces):
                values = wide(self.case.parts[position])
                if len(piece) > 1 and _runs(values) > FEW_VALUES // 2:
                    stretch = values.reshape(-1)[piece[0] : piece[-1] + 1]
                    for fill in (np.sort(stretch)[len(piece) // 2], stretch.max()):
                        stretch[:] = fill
                        if self._put(position, values):
                            break

    def _round_values(self, position: int) -> None:
        values = wide(self.case.parts[position])
        if len(np.unique(values)) > 2:
            small = np.abs(values) < 1e15
            rounded = (np.round(np.where(small, values, 0), places) + 0.0 for places in range(3))
            any(self._put(position, np.where(small, each, values)) for each in rounded)
        distinct = np.unique(wide(self.case.parts[position]))
        for value in sorted(distinct.tolist(), key=abs, reverse=True)[:FEW_VALUES]:
            values = wide(self.case.parts[position])
            here = np.isnan(values) if math.isnan(value) else values == value
            others = distinct.tolist() if len(distinct) <= 4 else []
            if here.any():
                choices = (0.0, *others, *_rounder(value))
                any(self._put(position, np.where(here, simpler, values)) for simpler in choices)


def _rounder(value: float) -> Iterator[float]:
    """Round numbers of the same sign, smallest first; then the value to more and more digits."""
    if math.isnan(value):
        return
    for size in ROUND_SIZES:
        yield math.copysign(size, value) + 0.0
        if size > 4 * abs(value):
            break
    if value and math.isfinite(value):
        for digits in (0, 1, 2, 4):
            mantissa, exponent = f"{value:.15e}".split("e")
            for rounding in (math.floor, math.ceil):
                near = float(f"{rounding(float(mantissa) * 10**digits)}e{int(exponent) - digits}")
                if math.isfinite(near):
                    yield near


def _runs(array: Array) -> int:
    flat = bits(array).ravel()
    return int(np.count_nonzero(flat[1:] != flat[:-1])) + 1


@functools.lru_cache(4096)
def _cost(value: float, format: Format) -> float:
    """How far a value is from round: its digits, then its size. An infinity is a last resort."""
    if not math.isfinite(value):
        return 1e4
    if value == 0:
        return 0
    digits = format.shortest(abs(value)).partition("e")[0].replace(".", "").strip("0")
    return (
        10 * len(digits)
        + math.log1p(abs(math.log2(abs(value))))
        + (abs(value) < 1)
        + (value < 0) / 100
    )


def _complexity(case: Case, format: Format) -> tuple[float, ...]:
    """Shrinking only ever lowers this, so it ends."""
    cost = 0.0
    for part in case.parts:
        if not is_float(part):
            cost += _runs(part) + (part.dtype == bool and not part.all()) * 1e4
        elif (runs := _runs(part)) > 4 * FEW_VALUES:
            cost += 1e5 + runs
        else:
            flat = bits(part).ravel()
            starts = flat[np.r_[True, flat[1:] != flat[:-1]]].view(part.dtype)
            cost += runs + sum(_cost(value, format) for value in set(wide(starts).tolist()))
    earlier = _complexity(case.before, format) if case.before else ()
    strided = sum(layout != CONTIGUOUS for layout in case.layouts)
    return (sum(part.size for part in case.parts), strided, cost, *earlier)
