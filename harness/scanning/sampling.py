"""Cut a program down to some rows of its results, so that a long sequence costs little."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..core import program
from ..core.dtypes import Array
from ..core.program import Kind, Step
from ..core.signatures import Shape
from ..implementations.outputs import as_array
from .lineage import Input

SAMPLED_VALUES = 2**15  # of a site's scores; but there are at least these many rows, in each head
FEWEST_ROWS, FEWEST_IN_A_HEAD, MOST_HEADS = 8, 2, 64


class TooLargeError(Exception):
    """Some rows of a result need the whole of an array that is too large."""


def row_count(shape: Shape) -> int:
    return math.prod(shape[:-1])


def chosen_rows(shape: Shape, wanted: Array | None = None) -> Array:
    """Flat row numbers, as a table with a line for each matrix. `wanted` rows are among them."""
    *leading, height, width = (1, 1, *shape)
    heads, rng = np.arange(math.prod(leading)), np.random.default_rng(0)
    if len(heads) * height * width <= SAMPLED_VALUES:
        return np.arange(len(heads) * height).reshape(-1, height)
    heads = np.sort(rng.permutation(heads)[: max(MOST_HEADS, SAMPLED_VALUES // (height * width))])
    count = max(FEWEST_IN_A_HEAD, FEWEST_ROWS // len(heads), SAMPLED_VALUES // (len(heads) * width))
    count = min(count, height)
    # One from each stretch of the sequence, and then the last, where positions are largest.
    rows = ((np.arange(count) + rng.random((len(heads), count))) * (height / count)).astype(int)
    rows[:, -1] = height - 1
    if wanted is not None and len(wanted):
        head, row = divmod(int(wanted[0]), height)
        at = min(int(heads.searchsorted(head)), len(heads) - 1)
        heads[at], rows[at, 0] = head, row
    return np.asarray(heads[:, None] * height + rows)


def rows_of(x: Any, rows: Array) -> Any:
    """Of an array or a tensor, as a table."""
    x = x.reshape(1, -1) if x.ndim < 2 else x
    return x[np.unravel_index(rows.ravel(), tuple(x.shape[:-1]))]


class Sampler:
    """Makes the steps of the smaller program. Each keeps the name and origin of its original."""

    def __init__(self, shortcuts: Mapping[Step, torch.Tensor], most: int) -> None:
        """`most` is the size of the largest array that may be worked out whole."""
        self.shortcuts, self.most = shortcuts, most
        self.inputs: dict[Step, tuple[Input, Array | None]] = {}  # with the rows that are read
        self.samples: set[Step] = set()  # the steps at which whole arrays become tables
        self.originals: dict[Step, Step] = {}
        self._wholes: dict[Step, Step] = {}
        self._made: dict[tuple[Step, Shape, bytes], Step] = {}

    def rows(self, step: Step, rows: Array) -> Step:
        key = step, rows.shape, rows.tobytes()
        if key not in self._made:
            self._made[key] = made = self._rows(step, rows)
            self.originals.setdefault(made, step)
        return self._made[key]

    def _rows(self, step: Step, rows: Array) -> Step:
        source, shape = step, (rows.size, *(step.shape[-1:] or (1,)))
        while source.name == "reshape":
            source = source.operands[0]
            if source.shape[-1:] == step.shape[-1:]:
                return self.rows(source, rows)
        if step.name == "matmul":
            return self._product(step, rows, shape)
        if step.name == "expand" and step.operands[0].shape[-1:] == step.shape[-1:]:
            return self._beside(step.operands[0], step.shape, rows)
        if step.by_rows and step.kind is not Kind.VIEW and len(step.shape) > 1:
            operands = [self._beside(each, step.shape, rows) for each in step.operands]
            return replace(step, function=_on_tables(step), operands=operands, shape=shape)
        return self._sample(step, lambda a: rows_of(a, rows), shape, rows.ravel())

    def _beside(self, operand: Step, shape: Shape, rows: Array) -> Step:
        """The rows of an operand that is broadcast to these rows of a result."""
        if not operand.shape:
            return self.whole(operand)
        numbers = np.arange(row_count(operand.shape)).reshape(operand.shape[:-1])
        spread = np.broadcast_to(numbers, shape[:-1]).reshape(-1)
        return self.rows(operand, spread[rows])

    def _product(self, step: Step, rows: Array, shape: Shape) -> Step:
        a, b = step.operands
        batches = rows // step.shape[-2]
        batches = batches[:, 0] if (batches == batches[:, :1]).all() else batches.ravel()

        def matrices(x: Array) -> Array:
            leading = step.shape[:-2] or (1,)
            return np.broadcast_to(x, leading + x.shape[-2:])[np.unravel_index(batches, leading)]

        def multiply(left: Array, right: Array) -> Array:
            return np.asarray(
                step.function(left.reshape(len(right), -1, left.shape[1]), right)
            ).reshape(shape)

        if len(batches) * math.prod(b.shape[-2:]) > self.most:
            raise TooLargeError
        right = self._sample(b, matrices, (len(batches), *b.shape[-2:]), None)
        return replace(
            step,
            function=multiply,
            operands=[self._beside(a, step.shape, rows), right],
            shape=shape,
        )

    def _sample(
        self, step: Step, take: Callable[[Array], Array], shape: Shape, rows: Array | None
    ) -> Step:
        whole = self._input(step, rows) if step.kind is Kind.GIVEN else self.whole(step)
        sample = Step("sample", Kind.VIEW, take, [whole], shape, step.dtype)
        self.samples.add(sample)
        return sample

    def _input(self, step: Step, rows: Array | None) -> Step:
        copy = replace(step)
        if isinstance(step.function, Input):
            self.inputs[copy] = step.function, rows
        return copy

    def whole(self, step: Step) -> Step:
        """A running total makes a chain that is too long for recursion."""
        waiting = [step]
        while waiting:
            last = waiting[-1]
            needed = () if last in self.shortcuts else last.operands
            if last.size > self.most and last.kind is not Kind.VIEW:
                raise TooLargeError
            if missing := [each for each in needed if each not in self._wholes]:
                waiting += missing
            elif waiting.pop() not in self._wholes:
                self._wholes[last] = self._copy(last)
                self.originals[self._wholes[last]] = last
        return self._wholes[step]

    def _copy(self, step: Step) -> Step:
        if step in self.shortcuts:
            return program.given(as_array(self.shortcuts[step]), varies=True)
        if step.kind is Kind.GIVEN:
            return self._input(step, None)
        return replace(step, operands=[self._wholes[each] for each in step.operands])


def _on_tables(step: Step) -> Callable[..., Array]:
    """An operator may name its axis by number, so it gets the tables at its own rank."""

    def run(*tables: Array) -> Array:
        count = max(len(each) for each in tables if each.ndim)
        leading = ((1,) * len(step.shape) + (count,))[2:]
        arrays = [
            np.broadcast_to(each, (count, each.shape[1])).reshape(*leading, -1)
            if each.ndim
            else each
            for each in tables
        ]
        return np.asarray(step.function(*arrays)).reshape(count, -1)

    return run
