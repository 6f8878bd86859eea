"""The record that defines an op."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.dtypes import Array, Format
from ..core.settings import GRADES, LONGEST_ROW
from ..core.signatures import SIGNATURES, Signature
from ..oracle.number import Number
from .case import Case
from .draw import Draw
from .sides import Side

Arrays = tuple[Array, ...]
# Elements judged at once: enough to outweigh NumPy's cost per call, yet within the cache.
BLOCK = 2**16


@dataclass(frozen=True)
class Claim:
    """What one output should be, as a two-dimensional table."""

    value: Number
    budget: Array
    terms: Number | None = None  # the size of the terms, if the value is a sum that can cancel
    under: Array | None = None  # where a value that rounds to a power of two lies below it
    shape: Callable[[Array], Array] | None = None  # signed errors -> share of a second budget


@dataclass(frozen=True)
class Specials:
    """The result required on rows with no finite maximum. None: libraries differ, so any."""

    nan: float | None = None
    infinite: float | None = None
    empty: float | None = None


def row_blocks(*arguments: Array) -> Iterator[Arrays]:
    rows, n = arguments[0].shape
    step = -(-rows // min(rows, max(1, round(rows * n / BLOCK))))
    for start in range(0, rows, step):
        yield tuple(argument[start : start + step] for argument in arguments)


def whole(*arguments: Array) -> Iterator[Arrays]:
    yield arguments


def _unchanged(*arrays: Array) -> Arrays:
    return arrays


@dataclass(frozen=True)
class Op:
    name: str
    claims: Callable[..., Sequence[Claim]]  # (Rows, Budget, *arguments), one for each output
    sides: tuple[Side, ...] = ()
    specials: Specials = Specials()
    logarithmic: bool = False  # a tiny probability still moves the result
    grades: tuple[str, ...] = GRADES

    # The domain: `fit` moves a case inside it, and `domain` states it.
    fit: Callable[[Format, Case], Case] = lambda format, case: case
    domain: str = ""
    finite: bool = False  # no masks and no special rows
    longest: int = LONGEST_ROW
    height: Callable[[int, int], int] = lambda rows, n: rows  # rows in a batch of a swept shape
    given_rows: int | None = None  # the most rows of a user's file that fit in one call

    # How rows of logits become arguments, and back.
    arguments: Callable[..., Arrays] = _unchanged
    parts: Callable[..., Arrays] = _unchanged
    recipe: Callable[[Case], str] | None = None  # Python that builds them from `scores`
    hidden: Callable[[Case], Array] = lambda case: np.zeros(case.x.shape, bool)  # masked logits
    logits: Callable[..., Number] = lambda tier, x, *sides: tier(x)
    pieces: Callable[..., Iterator[Arrays]] = row_blocks  # what the judge can take one by one
    causal: "Op | None" = None

    @property
    def signature(self) -> Signature:
        return SIGNATURES[self.name]

    @property
    def pooled(self) -> bool:
        """Whether every row goes into one result."""
        return self.pieces is whole

    @property
    def axes(self) -> tuple[tuple[str, ...], ...]:
        return (("rows", "n"), *(side.axes for side in self.sides))

    def drawn(self, draw: Draw, x: Array) -> Case:
        return Case((x, *(side.draw(draw, x) for side in self.sides)))

    def plain(self, format: Format, x: Array) -> Case:
        return Case((x, *(side.plain(format, x) for side in self.sides)))

    def length(self, case: Case, axis: str) -> int:
        return next(
            int(part.shape[axes.index(axis)])
            for part, axes in zip(case.parts, self.axes, strict=True)
            if axis in axes
        )

    def take(self, case: Case, axis: str, kept: Array) -> Case:
        """Select or repeat entries along a named axis, in every part that has it."""
        parts = []
        for part, axes in zip(case.parts, self.axes, strict=True):
            if axis in axes:
                part = part.take(kept, axes.index(axis))
            elif axis == "n" and part.dtype.kind == "i":
                order = np.argsort(kept, kind="stable")
                part = order[np.maximum(np.searchsorted(kept[order], part, "right") - 1, 0)]
            parts.append(part)
        before = case.before
        if before and self.length(before, axis) == self.length(case, axis):
            before = self.take(before, axis, kept)
        return replace(case, parts=tuple(parts), before=before)

    def resize(self, case: Case, axis: str, length: int) -> Case:
        """Grow or cut from the middle, so that both ends stay."""
        have = self.length(case, axis)
        if length == have:
            return case
        head = min(have, length) // 2
        tail = min(have, length) - head
        middle = np.full(length - head - tail, max(head - 1, 0))
        return self.take(case, axis, np.r_[0:head, middle, have - tail : have])
