"""Cut a program down to some positions of its results, so that it computes only what they need."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from . import program
from .arrays import AnyArray, copy_of
from .dtypes import Array
from .program import Kind, Program, Step
from .signatures import Shape

Positions: TypeAlias = range | tuple[int, ...]  # along one axis, in rising order
Selection: TypeAlias = tuple[Positions | None, ...]  # for each axis; None keeps all of it
PART = "part"  # the name of a step that takes some positions of what had to be computed whole


def along(shape: Shape, axis: int, positions: Positions) -> Selection:
    whole = len(positions) == shape[axis]
    return tuple(
        None if whole or at != axis % len(shape) else positions for at in range(len(shape))
    )


def selected(x: AnyArray, selection: Selection) -> AnyArray:
    for axis, positions in enumerate(selection):
        if isinstance(positions, range):
            x = x[(slice(None),) * axis + (slice(positions.start, positions.stop, positions.step),)]
        elif positions:
            x = x[(slice(None),) * axis + (list(positions),)]
    return x


def shape_of(shape: Shape, selection: Selection) -> Shape:
    return tuple(
        len(some) if some else length for length, some in zip(shape, selection, strict=True)
    )


def sliced(x: Step, selection: Selection) -> Step:
    """A view that later cuts can pass through."""
    if not any(selection):
        return x
    function = functools.partial(selected, selection=selection)
    shape = shape_of(x.shape, selection)
    return Step("slice", Kind.VIEW, function, [x], shape, x.dtype, detail=selection)


@dataclass(frozen=True)
class Excerpt:
    """The function of a given step that was cut."""

    whole: Any
    selection: Selection

    def __call__(self) -> AnyArray:
        return selected(self.whole(), self.selection)


def cut(steps: Sequence[Step], selections: Sequence[Selection]) -> list[Step]:
    """For each step, one that gives just the selected positions. What they share stays shared."""
    order = Program(steps).steps
    wanted: dict[Step, dict[Selection, None]] = {step: {} for step in order}
    for step, selection in zip(steps, selections, strict=True):
        wanted[step][selection] = None
    plans = {}
    for step in reversed(order):
        for selection in filter(any, wanted[step]):
            plans[step, selection] = _, of_operands = _plan(step, selection)
            for operand, needed in zip(step.operands, of_operands, strict=True):
                wanted[operand][needed] = None

    made: dict[tuple[Step, Selection], Step] = {}
    for step in order:
        made[step, (None,) * len(step.shape)] = step
        for selection in filter(any, wanted[step]):
            kept, of_operands = plans[step, selection]
            if (step, kept) not in made:
                operands = [made[pair] for pair in zip(step.operands, of_operands, strict=True)]
                made[step, kept] = _smaller(step, kept, operands)
            made[step, selection] = _part(made[step, kept], kept, selection)
    return [made[pair] for pair in zip(steps, selections, strict=True)]


def _plan(step: Step, selection: Selection) -> tuple[Selection, list[Selection]]:
    """The positions that the step has to compute for these, and those that it needs of operands."""
    if step.kind is Kind.VIEW and step.name == "reshape":
        return _through_a_reshape(step.operands[0].shape, step.shape, selection)
    if step.kind is Kind.VIEW and step.name == "slice":
        return selection, [combined(step.detail, selection)]
    if step.name == "join":
        return _through_a_join(step, selection)
    kept = list(selection)
    needed: list[list[Positions | None]] = [[None] * len(each.shape) for each in step.operands]
    for axis in range(-len(step.shape), 0):
        if selection[axis] and step.kind is not Kind.GIVEN:
            sources = _source_axes(step, axis)
            kept[axis] = selection[axis] if sources else None
            for of_operand, source in zip(needed, sources, strict=False):
                if source is not None:
                    of_operand[source] = selection[axis]
    return tuple(kept), list(map(tuple, needed))


def _source_axes(step: Step, axis: int) -> list[int | None]:
    """The axis of each operand that this one runs along. Empty if the step reads across it.

    Axes count from the end, as they do in broadcasting.
    """
    if step.name == "permute":
        return [step.detail[axis]]
    if step.name == "matmul" and axis >= -2:
        return [-2, None] if axis == -2 else [None, -1]
    if step.across is None or axis in step.across:
        return []
    if step.name == "convolution":  # its weights have no batch
        return [axis]
    return [axis if -axis <= len(x.shape) and x.shape[axis] > 1 else None for x in step.operands]


def combined(first: Selection, then: Selection) -> Selection:
    return tuple(
        _positions(np.asarray(outer)[list(inner)]) if outer and inner else outer or inner
        for outer, inner in zip(first, then, strict=True)
    )


def _positions(indices: Array) -> Positions:
    first, last = int(indices[0]), int(indices[-1])
    return range(first, last + 1) if last - first + 1 == len(indices) else tuple(indices.tolist())


def marked(marks: Sequence[Array]) -> Selection:
    """From an array of booleans for each axis."""
    return tuple(None if each.all() else _positions(np.flatnonzero(each)) for each in marks)


def _through_a_join(step: Step, selection: Selection) -> tuple[Selection, list[Selection]]:
    axis, marks = step.detail, np.zeros(step.shape[step.detail], bool)
    marks[list(selection[axis] or range(len(marks)))] = True
    parts = np.split(marks, np.cumsum([each.shape[axis] for each in step.operands])[:-1])
    for part in parts:
        part[0] |= not part.any()  # no operand can be cut to nothing
    kept, *needed = (
        (*selection[:axis], *marked([each]), *selection[axis + 1 :]) for each in (marks, *parts)
    )
    return kept, needed


@functools.lru_cache(1024)
def _through_a_reshape(
    before: Shape, after: Shape, selection: Selection
) -> tuple[Selection, list[Selection]]:
    """Each selected axis of the result lies within some of the operand's, or spreads over some."""
    kept, needed = ([np.ones(length, bool) for length in shape] for shape in (after, before))
    strides = [math.prod(before[axis + 1 :]) for axis in range(len(before))]
    for axis, positions in enumerate(selection):
        if not positions:
            continue
        stride = math.prod(after[axis + 1 :])
        period = stride * after[axis]
        sources = [
            at for at, each in enumerate(strides) if each < period and each * before[at] > stride
        ]
        # The stretch of the flat array within which both sides repeat, and its finest division.
        stretch = max(period, strides[sources[0]] * before[sources[0]])
        grain = min(stride, strides[sources[-1]])
        lengths = [before[at] for at in sources]
        if stretch % period or stride % grain or stretch // grain != math.prod(lengths):
            continue
        marks = np.zeros((stretch // period, after[axis], stride // grain), bool)
        marks[:, list(positions)] = True
        grid = marks.reshape(lengths)
        lines = [
            np.moveaxis(grid, at, 0).reshape(n, -1).any(axis=1) for at, n in enumerate(lengths)
        ]
        # The operand can only be cut axis by axis, which may keep more than was asked for.
        covered = np.reshape(functools.reduce(np.logical_and.outer, lines), marks.shape)
        if (covered == covered[:1, :, :1]).all():
            kept[axis] = covered[0, :, 0]
            for at, line in zip(sources, lines, strict=True):
                needed[at] &= line
    return marked(kept), [marked(needed)]


def _smaller(step: Step, kept: Selection, operands: Sequence[Step]) -> Step:
    shape = shape_of(step.shape, kept)
    if step.kind is Kind.GIVEN:
        return replace(step, function=Excerpt(step.function, kept), shape=shape)
    if step.name == "slice":
        return operands[0]
    if step.name in ("reshape", "expand"):
        view = program.reshaped if step.name == "reshape" else program.broadcast
        return view(operands[0], shape)
    return replace(step, operands=operands, shape=shape)


def _part(x: Step, kept: Selection, wanted: Selection) -> Step:
    """A copy, so that the whole can be freed."""
    if kept == wanted:
        return x
    rest = tuple(
        None if own == some else _positions(np.searchsorted(own, some)) if own and some else some
        for own, some in zip(kept, wanted, strict=True)
    )
    across = tuple(axis for axis in range(-len(rest), 0) if rest[axis])
    shape = shape_of(x.shape, rest)
    return Step(
        PART, Kind.VIEW, lambda a: copy_of(selected(a, rest)), [x], shape, x.dtype, across=across
    )
