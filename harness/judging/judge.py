"""Judge whole calls, piece by piece."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Literal

import numpy as np

from ..budgets.precision import Precision
from ..core.dtypes import Array, Format, count_runs, format_of, is_float
from ..core.errors import RefusedError
from ..core.heap import keep_temporaries_on_the_heap
from ..core.program import plain_arithmetic
from ..core.settings import Settings
from ..inputs.case import Case
from ..ops.derived import Formula
from ..ops.op import Op
from ..oracle.pairs import Pair
from .expectation import Expectation, Measure, expect, expect_exactly, fast_tier, unjudged, widen
from .noise_measures import ByNoise, tighten, too_loose

# screen: the fast tier alone. Its verdicts are sure; its ULP errors are lower bounds where a
#     result cancels.
# settle: pass the rows that a tier cannot settle on to the next.
# confirm: mpmath alone; for the noise test, many fresh runs.
Depth = Literal["screen", "settle", "confirm"]
Expect = Callable[[Precision, Case], Sequence[Expectation]]

# Elements judged at once: enough to outweigh NumPy's cost per call, yet within the cache.
BLOCK = 2**16
RECORDED_BLOCK = 2**18  # a reference is recorded anew for each
# Runs of equal values in a case that cannot be cut by rows. With more, a matrix product would take
# mpmath minutes, so double-double confirms it.
MOST_FOR_MPMATH = 2**13


@dataclass(frozen=True)
class Judge:
    op: Op
    format: Format
    grade: str
    inside: str | None = None
    accuracy: float | None = None

    @classmethod
    def of(cls, op: Op, format: Format, settings: Settings) -> "Judge":
        return cls(op, format, settings.grade, settings.inside, settings.accuracy)

    def pieces(
        self,
        case: Case,
        results: Sequence[Sequence[Array]],
        depth: Depth = "screen",
        vets: bool = False,
    ) -> Iterator[list[Measure]]:
        """For each piece, one measure for each kernel's result. They share the reference.

        A measure has a row for each of the piece's; under a pooled op, one flat row. If it
        `vets`, a failure of the noise test is confirmed at once, so that no figure counts a fluke.
        """
        keep_temporaries_on_the_heap()
        precisions = [self.precision_of(values) for values in results]
        for rows in self._blocks(case, depth):
            piece, outputs = case, results
            if rows:
                piece = Case(case.roles, {name: array[rows] for name, array in case.arrays.items()})
                outputs = [[values[0].reshape(case.rows, -1)[rows]] for values in results]
            with plain_arithmetic():
                try:
                    measures = self._of_piece(piece, precisions, outputs, depth, vets)
                except RefusedError:
                    measures = [self._joined(list(map(unjudged, values))) for values in outputs]
            yield measures

    def _of_piece(
        self,
        piece: Case,
        precisions: Sequence[Precision],
        outputs: Sequence[Sequence[Array]],
        depth: Depth,
        vets: bool,
    ) -> list[Measure]:
        """A formula has derived budgets. Any other reference is judged by its noise."""
        by_noise = ByNoise(self.op, piece, confirms=depth == "confirm")
        pairs = list(zip(precisions, outputs, strict=True))
        if not isinstance(self.op.expect, Formula):
            return [self._joined(by_noise.measures(*pair, vets)) for pair in pairs]
        first, *later = self._tiers(piece, depth)
        expected = {precision: first(precision, piece) for precision in set(precisions)}
        measures = [
            self._measure(piece, expected[precision], values, later) for precision, values in pairs
        ]
        for measure, pair in zip(measures, pairs, strict=True):
            if too_loose(pair[0], measure.true, measure.budget) and by_noise.multiplies(pair[0]):
                tighten(measure, self._joined(by_noise.measures(*pair, vets)))
        return measures

    def _joined(self, measures: Sequence[Measure]) -> Measure:
        return _flat(measures) if self.op.pooled else measures[0]

    def measure(self, case: Case, values: Sequence[Array], depth: Depth) -> Measure:
        return _join([measure for (measure,) in self.pieces(case, [values], depth)])

    def is_undefined(self, case: Case) -> bool:
        """Whether the op's reference raises on these arguments, as topk(2) does on rows of one."""
        try:
            with np.errstate(all="ignore"):
                self.op.expect.record(self.op, Precision.of(self.format), case)
        except RefusedError:
            return True
        return False

    def precision_of(self, values: Sequence[Array]) -> Precision:
        floats = [format_of(value.dtype) for value in values if is_float(value)]
        returned = min(floats, key=lambda format: format.precision, default=self.format)
        return Precision.of(self.format, self.grade, self.inside, self.accuracy).returning(returned)

    def _blocks(self, case: Case, depth: Depth) -> Sequence[slice | None]:
        # mpmath is quickest on everything at once, as it then sees each distinct value once.
        if self.op.pooled or (depth == "confirm" and isinstance(self.op.expect, Formula)):
            return [None]
        block = BLOCK if isinstance(self.op.expect, Formula) else RECORDED_BLOCK
        count = min(case.rows, max(1, round(case.rows * case.n / block)))
        step = -(-case.rows // count)
        return [slice(start, start + step) for start in range(0, case.rows, step)]

    def _tiers(self, case: Case, depth: Depth) -> Sequence[Expect]:
        exact = functools.partial(expect_exactly, self.op)
        fast = [
            functools.partial(expect, self.op, tier=tier)
            for tier in dict.fromkeys((fast_tier(self.format), Pair))
        ]
        if depth != "confirm":
            return [*fast, exact] if depth == "settle" else fast[:1]
        large = self.op.pooled and sum(map(count_runs, case.arguments)) > MOST_FOR_MPMATH
        return fast[-1:] if large else [exact]

    def _measure(
        self,
        piece: Case,
        expected: Sequence[Expectation],
        values: Sequence[Array],
        later: Sequence[Expect],
    ) -> Measure:
        tables = [
            widen(value.reshape(each.true.shape))
            for each, value in zip(expected, values, strict=True)
        ]
        measures = [each.measure(table) for each, table in zip(expected, tables, strict=True)]
        if self.op.pooled:
            return _flat(measures)
        (measure,), (only,) = measures, expected
        if later and (vague := only.unsettled(measure)).any():
            piece = piece.take("rows", np.flatnonzero(vague))
            finer = later[0](only.precision, piece)
            settled = self._measure(piece, finer, [tables[0][vague]], later[1:])
            for name in ("error", "ulps", "used"):
                getattr(measure, name)[vague] = getattr(settled, name)
        return measure


def _flat(measures: Sequence[Measure]) -> Measure:
    flat = {
        field.name: np.concatenate([getattr(each, field.name).ravel() for each in measures])[None]
        for field in fields(Measure)
    }
    sizes = np.abs(flat["peak"])
    flat["peak"] = np.where(np.isfinite(sizes), sizes, 0).max(axis=1, keepdims=True)
    flat["special"] = flat["special"].max(axis=1, keepdims=True)
    return Measure(**flat)


def _join(measures: Sequence[Measure]) -> Measure:
    if len(measures) == 1:
        return measures[0]
    return Measure(
        *(np.concatenate([getattr(m, field.name) for m in measures]) for field in fields(Measure))
    )
