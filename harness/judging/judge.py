"""Judge whole calls, piece by piece."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Literal

import numpy as np

from ..core.dtypes import Array, Format
from ..ops.op import Arrays, Op, row_blocks
from ..oracle.pairs import Pair
from .expectation import Expectation, Measure, Outputs, expect, expect_exactly, fast_tier

# screen: the fast tier alone. Its verdicts are sure; its ULP errors are lower bounds where a
#     result cancels.
# settle: pass the rows that a tier cannot settle on to the next.
# confirm: mpmath alone.
Depth = Literal["screen", "settle", "confirm"]


@functools.cache
def _keep_temporaries_on_the_heap() -> None:
    """Freeing one large block stops glibc from returning the judge's temporaries to the system
    after every piece, which would double its time."""
    np.empty(30 * 2**20, np.uint8)


@dataclass(frozen=True)
class Judge:
    op: Op
    format: Format
    grade: str

    def pieces(
        self, arguments: Arrays, results: Sequence[Sequence[Array]], depth: Depth = "screen"
    ) -> Iterator[list[Measure]]:
        """For each piece, one measure for each kernel's result. They share the reference."""
        _keep_temporaries_on_the_heap()
        outputs = [Outputs(values) for values in results]
        # mpmath is quickest on everything at once, as it then sees each distinct value once.
        together = depth == "confirm" and self.op.pieces is row_blocks
        for piece in [arguments] if together else self.op.pieces(*arguments):
            with np.errstate(all="ignore"):
                first, *later = self._tiers(depth)
                expected = first(piece)
                measures = [
                    self._measure(piece, expected, list(output.next_tables(expected)), later)
                    for output in outputs
                ]
            yield measures

    def measure(self, arguments: Arrays, values: Sequence[Array], depth: Depth) -> Measure:
        return _join([measure for (measure,) in self.pieces(arguments, [values], depth)])

    def _tiers(self, depth: Depth) -> Sequence[Callable[[Arrays], list[Expectation]]]:
        exact = functools.partial(expect_exactly, self.op, self.format, self.grade)
        fast = [
            functools.partial(expect, self.op, self.format, self.grade, tier=tier)
            for tier in dict.fromkeys((fast_tier(self.format), Pair))
        ]
        return {"screen": [fast[0]], "settle": [*fast, exact], "confirm": [exact]}[depth]

    def _measure(
        self,
        piece: Arrays,
        expected: list[Expectation],
        tables: list[Array],
        later: Sequence[Callable[[Arrays], list[Expectation]]],
    ) -> Measure:
        measures = [each.measure(table) for each, table in zip(expected, tables, strict=True)]
        vague = [each.unsettled(m) for each, m in zip(expected, measures, strict=True) if later]
        if any(rows.any() for rows in vague):
            if self.op.pieces is not row_blocks:
                return self._measure(piece, later[0](piece), tables, later[1:])
            piece = tuple(array[vague[0]] for array in piece)
            finer = self._measure(piece, later[0](piece), [tables[0][vague[0]]], later[1:])
            for name in ("error", "ulps", "used"):
                getattr(measures[0], name)[vague[0]] = getattr(finer, name)
        if len(measures) == 1:
            return measures[0]
        # Several outputs make one flat row. Such an op has no special rows.
        flat = {
            field.name: np.concatenate([getattr(m, field.name).ravel() for m in measures])[None]
            for field in fields(Measure)
        }
        return Measure(**flat | {name: flat[name][:, :1] for name in ("special", "peak")})


def _join(measures: Sequence[Measure]) -> Measure:
    if len(measures) == 1:
        return measures[0]
    return Measure(
        *(np.concatenate([getattr(m, field.name) for m in measures]) for field in fields(Measure))
    )
