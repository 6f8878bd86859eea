"""A computation as a list of steps on NumPy arrays, which can be run again in any arithmetic.

Recorders make programs of PyTorch, JAX and formula code. A program knows nothing of where it came
from, and no step changes its operands.
"""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .dtypes import FORMATS, USUAL_DTYPES, Array, floats_as
from .origins import Origin
from .signatures import Shape


class Kind(enum.Enum):
    """What a step does to rounding errors."""

    GIVEN = enum.auto()  # an argument, a parameter or a constant
    VIEW = enum.auto()  # rearranges one operand, in whatever dtype that has
    MOVE = enum.auto()  # selects or combines values without rounding them
    ARITHMETIC = enum.auto()  # rounds its result once
    FUNCTION = enum.auto()  # such as exp, which hardware may approximate
    SUM = enum.auto()  # along the last axis, which it keeps
    PRODUCT = enum.auto()  # of matrices, or a convolution
    SOFTMAX = enum.auto()  # one of the family, or its gradient, along the last axis
    CHOICE = enum.auto()  # its result jumps, as a comparison's does
    RANKING = enum.auto()  # a choice in which ties may go either way
    COMPOSITE = enum.auto()  # anything else, whose inner steps are not known


EXACT_KINDS = (Kind.GIVEN, Kind.VIEW, Kind.MOVE)
_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Step:
    name: str
    kind: Kind
    function: Callable[..., Any]  # from its operands' arrays to its own
    operands: Sequence["Step"]
    shape: Shape
    dtype: str  # as the code was written
    terms: int = 1  # that it adds up for each value
    by_rows: bool = False  # `function` also takes any rows of its operands, as tables
    origin: Origin | None = None
    argument: int | None = None  # its place in the call
    varies: bool = False  # it depends on floats that a kernel holds in its own dtype
    serial: int = field(init=False, default_factory=_serials.__next__)

    def __post_init__(self) -> None:
        self.varies = self.varies or any(each.varies for each in self.operands)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def holds_floats(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype


def given(array: Array, varies: bool = False, argument: int | None = None) -> Step:
    dtype, varies = array.dtype.type.__name__, varies and array.dtype.kind not in "iub"
    return Step(
        "given", Kind.GIVEN, lambda: array, (), array.shape, dtype, argument=argument, varies=varies
    )


def pointwise(
    name: str, kind: Kind, function: Callable[..., Any], operands: Sequence[Step], dtype: str
) -> Step:
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    return Step(name, kind, function, operands, shape, dtype, by_rows=True)


def reshaped(x: Step, shape: Sequence[int]) -> Step:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    same_rows = shape[-1:] == x.shape[-1:]
    return Step("reshape", Kind.VIEW, lambda a: a.reshape(shape), [x], shape, x.dtype, 1, same_rows)


def broadcast(x: Step, shape: Shape) -> Step:
    if x.shape == shape:
        return x
    return Step("expand", Kind.VIEW, lambda a: np.broadcast_to(a, shape), [x], shape, x.dtype)


def cast(x: Step, dtype: str, convert: Callable[[Array], Array]) -> Step:
    """A wider float changes nothing, and a narrower one rounds.

    A cast to integers or to float8 is meant, so `convert` carries it out.
    """
    if dtype == x.dtype:
        return x
    if dtype in USUAL_DTYPES and x.dtype in FORMATS:
        widens = FORMATS[dtype].precision > max(
            FORMATS[x.dtype].precision, FORMATS["float16"].precision
        )
        return x if widens else pointwise("cast", Kind.ARITHMETIC, np.copy, [x], dtype)
    if dtype in USUAL_DTYPES:
        kind = Kind.MOVE if x.holds_floats else Kind.ARITHMETIC
        return pointwise("cast", kind, lambda a: a.real.astype(np.float64), [x], dtype)
    jumps = x.holds_floats and dtype != "bool" and "complex" not in dtype
    function = (
        (lambda a: a + 0j) if "complex" in dtype else lambda a: floats_as(convert(a), np.float64)
    )
    return pointwise(f"to {dtype}", Kind.CHOICE if jumps else Kind.MOVE, function, [x], dtype)


def permuted(x: Step, order: Sequence[int]) -> Step:
    if list(order) == sorted(order):
        return x
    shape = tuple(x.shape[axis] for axis in order)
    return Step("permute", Kind.VIEW, lambda a: a.transpose(order), [x], shape, x.dtype)


def matrix_product(function: Callable[..., Any], a: Step, b: Step, dtype: str) -> Step:
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    by_rows = shape[:-1] == a.shape[:-1]
    return Step("matmul", Kind.PRODUCT, function, [a, b], shape, dtype, a.shape[-1], by_rows)


def along(
    name: str,
    kind: Kind,
    function: Callable[..., Any],
    operands: Sequence[Step],
    axes: Sequence[int],
    dtype: str,
    reduces: bool = False,
) -> Step:
    """Run a function of the last axis over any axes. If it `reduces`, they are kept at length 1."""
    full = operands[0].shape
    axes = sorted({axis % len(full) for axis in axes}) if full else []
    kept = [axis for axis in range(len(full)) if axis not in axes]
    order, leading = [*kept, *axes], [full[axis] for axis in kept]
    tables = [
        reshaped(permuted(each, order), [*leading, math.prod(each.shape[axis] for axis in axes)])
        for each in operands
    ]
    terms = tables[0].shape[-1]
    step = Step(
        name, kind, function, tables, (*leading, 1 if reduces else terms), dtype, terms, True
    )
    unfolded = reshaped(step, [*leading, *(1 if reduces else full[axis] for axis in axes)])
    return permuted(unfolded, sorted(range(len(order)), key=order.__getitem__))


def row_sums(x: Array) -> Array:
    return np.asarray(x.sum(axis=-1, keepdims=True))


def stamp(step: Step, origin: Origin) -> None:
    """Give an origin to this step, and to those before it that have none yet."""
    if step.origin is None:
        step.origin = origin
        for operand in step.operands:
            stamp(operand, origin)


# Makes a step's array from its operands'. This is where an arithmetic has its say.
Evaluate = Callable[[Step, Sequence[Array]], Any]


def exactly(step: Step, operands: Sequence[Array]) -> Any:
    return step.function(*operands)


@dataclass(frozen=True, eq=False)
class Program:
    outputs: Sequence[Step]

    @cached_property
    def steps(self) -> list[Step]:
        """Those that the outputs need, in the order in which they were made."""
        found, waiting = set(), list(self.outputs)
        while waiting:
            if (step := waiting.pop()) not in found:
                found.add(step)
                waiting += step.operands
        return sorted(found, key=lambda step: step.serial)

    @cached_property
    def _last_reader(self) -> dict[Step, Step | None]:
        readers = {operand: step for step in self.steps for operand in step.operands}
        return {**readers, **dict.fromkeys(self.outputs)}

    def has(self, *kinds: Kind) -> bool:
        return any(step.kind in kinds for step in self.steps)

    def run(self, evaluate: Evaluate = exactly, dtype: Any = np.float64) -> list[Array]:
        """The outputs, with every float in this dtype. Use under `np.errstate(all="ignore")`."""
        arrays: dict[Step, Array] = {}
        for step in self.steps:
            if step.kind in (Kind.GIVEN, Kind.VIEW):
                result = step.function(*(arrays[each] for each in step.operands))
            else:
                for each in step.operands:
                    arrays[each] = floats_as(arrays[each], dtype)
                result = evaluate(step, [arrays[each] for each in step.operands])
            arrays[step] = np.asarray(result)
            for each in step.operands:
                if self._last_reader[each] is step:
                    arrays.pop(each, None)
        return [floats_as(arrays[each], dtype) for each in self.outputs]


@dataclass(frozen=True)
class Opaque:
    """Code that can only be called. It takes these arguments with floats of any one dtype."""

    call: Callable[[Sequence[Any], str], list[Array]]  # from arguments and a dtype
    arguments: Sequence[Any]
    true: list[Array]  # what it gives for them in float64
