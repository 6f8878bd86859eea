"""Rewrite a program so that its large arrays exist only a few rows at a time.

A row runs along an array's last axis. Consecutive steps that work row by row form a chain. The
chain is repeated for each span of rows, and only what later steps need is joined up again.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..core.dtypes import Array
from ..core.program import Kind, Program, Step

LARGE = 2**21  # values; smaller arrays stay whole
PIECE = 2**19  # values of a chain's widest array in one span, which then stays in the cache
FEWEST_ROWS = 64  # in a span of a matrix product, whose other operand is read again for each


def in_pieces(program: Program) -> Iterator[tuple[range | None, Program]]:
    """Programs that together give the outputs: one for the whole, or one for each span of rows."""
    # A backward pass needs nearly every array whole, so nothing would be saved.
    differentiates = any(step.origin and step.origin.backward for step in program.steps)
    stages = {} if differentiates else _stages(program)
    chains: dict[tuple[int, int], list[Step]] = {}
    for step, stage in stages.items():
        chains.setdefault((stage, _rows(step)), []).append(step)
    if not chains:
        yield None, program
        return
    first, *others = chains.values()
    if not others and set(program.outputs) <= set(first) and _size(program.outputs) > LARGE:
        for span in _spans(first):
            cut = _cut(first, span, {})
            yield span, Program([cut[each] for each in program.outputs])
    else:
        yield None, _joined(program, [chains[key] for key in sorted(chains)])


def rows_of(array: Array, span: range) -> Array:
    """A span of its rows, as a table. Only that much is copied."""
    if array.ndim == 2 or array.flags.c_contiguous:
        return array.reshape(-1, array.shape[-1])[span.start : span.stop]
    return np.asarray(array[np.unravel_index(span, array.shape[:-1])])


def _rows(step: Step) -> int:
    return math.prod(step.shape[:-1])


def _size(steps: Sequence[Step]) -> int:
    return max((each.size for each in steps), default=0)


def _feeds_rows(operand: Step, step: Step) -> bool:
    """Whether each row of the step reads the same row of this operand, and no other."""
    whole = step.kind is Kind.PRODUCT and operand is step.operands[1]
    return step.by_rows and not whole and _rows(operand) == _rows(step)


def _stages(program: Program) -> dict[Step, int]:
    """The steps that run in spans, each with the number of chains that must end before it."""
    stages: dict[Step, int] = {}
    chained: set[Step] = set()
    for step in program.steps:
        feeding = [each for each in step.operands if _feeds_rows(each, step)]
        large = _size([step, *feeding]) > LARGE or not chained.isdisjoint(feeding)
        if step.by_rows and large and _rows(step) > 1:
            chained.add(step)
        waits = (stages[each] + (each in chained and each not in feeding) for each in step.operands)
        stages[step] = max(waits, default=0)
    return {step: stage for step, stage in stages.items() if step in chained}


def _spans(chain: Sequence[Step]) -> Iterator[range]:
    """A span holds whole matrices of a stack, or lies within one."""
    rows, products = _rows(chain[0]), [step for step in chain if step.kind is Kind.PRODUCT]
    widest = max(max(step.shape[-1], step.terms) for step in chain)
    height = max(PIECE // widest, FEWEST_ROWS if products else 1)
    matrices = [step.shape[-2] for step in products] or [rows]
    if (period := math.lcm(*matrices)) <= height:
        starts = [*range(0, rows, height // period * period)]
    else:
        period = math.gcd(*matrices)
        starts = [top + at for top in range(0, rows, period) for at in range(0, period, height)]
    return itertools.starmap(range, itertools.pairwise([*starts, rows]))


def _cut(chain: Sequence[Step], span: range, rebuilt: dict[Step, Step]) -> dict[Step, Step]:
    """The chain's steps on one span. What it reads from outside is taken as `rebuilt` has it."""
    cut: dict[Step, Step] = {}

    def rows(operand: Step, step: Step) -> Step:
        if operand in cut:
            return cut[operand]
        x = rebuilt.get(operand, operand)
        if len(x.shape) < 2:
            return x
        shape = x.shape if _rows(x) == _rows(step) else (*step.shape[:-1], x.shape[-1])
        table = (len(span), shape[-1])
        return Step(
            "rows",
            Kind.VIEW,
            lambda a: rows_of(np.broadcast_to(a, shape), span),
            [x],
            table,
            x.dtype,
        )

    for step in chain:
        first, shape = rows(step.operands[0], step), (len(span), step.shape[-1])
        if step.kind is Kind.VIEW:  # a reshape, which leaves the table as it is
            cut[step] = first
        elif step.kind is Kind.PRODUCT:
            other = rebuilt.get(step.operands[1], step.operands[1])
            cut[step] = _cut_product(step, first, other, span)
        else:
            others = [rows(each, step) for each in step.operands[1:]]
            cut[step] = replace(step, operands=[first, *others], shape=shape)
    return cut


def _cut_product(step: Step, rows: Step, other: Step, span: range) -> Step:
    shape = (len(span), step.shape[-1])
    if len(other.shape) == 2:
        return replace(step, operands=[rows, other], shape=shape)
    stack, height = step.shape[:-2], step.shape[-2]
    chosen = np.unravel_index(range(span.start // height, -(-span.stop // height)), stack)
    matrix = other.shape[-2:]

    def matrices(b: Array) -> Array:
        return np.asarray(np.broadcast_to(b, (*stack, *matrix))[chosen])

    def product(a: Array, b: Array) -> Array:
        return np.reshape(step.function(a.reshape(len(b), -1, a.shape[-1]), b), shape)

    some = Step("matrices", Kind.VIEW, matrices, [other], (len(chosen[0]), *matrix), other.dtype)
    return replace(step, function=product, operands=[rows, some], shape=shape)


def _joined(program: Program, chains: Sequence[Sequence[Step]]) -> Program:
    """The whole program, with each chain unrolled over its spans."""
    rebuilt: dict[Step, Step] = {}
    whole = [step for step in program.steps if not any(step in chain for chain in chains)]

    def rebuild_those_that_are_ready() -> None:
        for step in whole:
            if step not in rebuilt and all(each in rebuilt for each in step.operands):
                rebuilt[step] = replace(step, operands=[rebuilt[each] for each in step.operands])

    for chain in chains:
        rebuild_those_that_are_ready()
        cuts = [_kept(_cut(chain, span, rebuilt)) for span in _spans(chain)]
        for step in chain:  # a join that nothing reads is never run
            rebuilt[step] = _join(step, [cut[step] for cut in cuts])
    rebuild_those_that_are_ready()
    return Program([rebuilt[each] for each in program.outputs])


def _kept(cut: dict[Step, Step]) -> dict[Step, Step]:
    """Copies, as a framework's small aligned blocks would keep the heap from reusing large ones."""
    return {
        step: Step("keep", Kind.VIEW, np.copy, [x], x.shape, x.dtype) for step, x in cut.items()
    }


def _join(step: Step, parts: Sequence[Step]) -> Step:
    def joined(*tables: Array) -> Array:
        return np.concatenate(tables).reshape(step.shape)

    return Step("join", Kind.MOVE, joined, parts, step.shape, step.dtype)
