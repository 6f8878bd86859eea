"""A computation as a list of steps, which can be run again in any arithmetic.

A program of PyTorch code holds tensors, on their own device. One of JAX or formula code holds
NumPy's arrays. No step changes its operands.
"""

import contextlib
import enum
import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from . import arrays
from .arrays import AnyArray, as_array, as_float64, as_tensor, floats_in, namespace
from .dtypes import FORMATS, USUAL_DTYPES, Array, Format
from .graphs import descendants, reached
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


# What to do to each array that a product, or a ranking, is about to take.
OperandChanges = Mapping[Kind, Callable[[Any], Any]]
EXACT_KINDS = (Kind.GIVEN, Kind.VIEW, Kind.MOVE)
HIDDEN_STEPS = 8  # a guess at those that code which can only be called takes for each value
MASKING = -1e4  # a score that is as low stands for a mask
_serials = itertools.count()
_operands = operator.attrgetter("operands")


@dataclass(eq=False, repr=False)
class Step:
    name: str
    kind: Kind
    function: Callable[..., Any]  # from its operands' arrays to its own
    operands: Sequence["Step"]
    shape: Shape
    dtype: str  # as the code was written
    terms: int = 1  # that it adds up for each value
    # The axes, from the end, along which a value depends on other positions. None if unknown.
    across: tuple[int, ...] | None = None
    detail: Any = None  # a permutation's order, a slice's selection or a join's axis
    operator: str = ""  # of PyTorch, if its function takes only tensors
    in_tf32: bool = False  # the library that ran it was allowed to cut its operands to that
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

    @property
    def format(self) -> Format | None:
        """None unless it holds real floats."""
        return FORMATS.get(self.dtype)

    @property
    def is_backward(self) -> bool:
        return bool(self.origin and self.origin.backward)

    @cached_property
    def holds_zeros_and_ones(self) -> bool:
        """Of a step that is given."""
        return zeros_and_ones(self.function())


def zeros_and_ones(x: AnyArray) -> bool:
    first = x[(slice(1),) * x.ndim]  # which as a rule settles it
    return all(bool(((each == 0) | (each == 1)).all()) for each in (first, x))


def given(x: AnyArray, varies: bool = False, argument: int | None = None) -> Step:
    dtype = x.dtype.type.__name__ if namespace(x) is np else str(x.dtype).removeprefix("torch.")
    step = Step("given", Kind.GIVEN, lambda: x, (), tuple(x.shape), dtype, argument=argument)
    step.varies = varies and step.holds_floats
    return step


def viewed(step: Step) -> Step:
    """The step whose values this one only rearranges; or else itself."""
    while step.kind is Kind.VIEW:
        step = step.operands[0]
    return step


def same(x: AnyArray) -> AnyArray:
    return x


def pointwise(
    name: str, kind: Kind, function: Callable[..., Any], operands: Sequence[Step], dtype: str
) -> Step:
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    return Step(name, kind, function, operands, shape, dtype, across=())


def reshaped(x: Step, shape: Sequence[int]) -> Step:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    return Step("reshape", Kind.VIEW, lambda a: a.reshape(shape), [x], shape, x.dtype)


def broadcast(x: Step, shape: Shape) -> Step:
    if x.shape == shape:
        return x

    def expand(a: AnyArray) -> AnyArray:
        return namespace(a).broadcast_to(a, shape)

    return Step("expand", Kind.VIEW, expand, [x], shape, x.dtype, across=())


def cast(x: Step, dtype: str, convert: Callable[[AnyArray], AnyArray]) -> Step:
    """A wider float changes nothing, and a narrower one rounds.

    A cast to integers or to float8 is meant, so `convert` carries it out.
    """
    if dtype == x.dtype:
        return x
    if dtype in USUAL_DTYPES and x.dtype in FORMATS:
        widens = FORMATS[dtype].precision > max(
            FORMATS[x.dtype].precision, FORMATS["float16"].precision
        )
        return x if widens else pointwise("cast", Kind.ARITHMETIC, same, [x], dtype)
    if dtype in USUAL_DTYPES:
        kind = Kind.MOVE if x.holds_floats else Kind.ARITHMETIC
        return pointwise("cast", kind, lambda a: as_float64(a.real), [x], dtype)
    jumps = x.holds_floats and dtype != "bool" and "complex" not in dtype
    function = (lambda a: a + 0j) if "complex" in dtype else convert
    return pointwise(f"to {dtype}", Kind.CHOICE if jumps else Kind.MOVE, function, [x], dtype)


def permuted(x: Step, order: Sequence[int]) -> Step:
    if list(order) == sorted(order):
        return x
    shape = tuple(x.shape[axis] for axis in order)
    function = functools.partial(arrays.permuted, order=order)
    return Step("permute", Kind.VIEW, function, [x], shape, x.dtype, detail=tuple(order))


def transposed(x: Step, first: int = -2, second: int = -1) -> Step:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return permuted(x, order)


def joined(parts: Sequence[Step], axis: int, dtype: str) -> Step:
    shape = list(parts[0].shape)
    shape[axis] = sum(each.shape[axis] for each in parts)

    def join(*given: AnyArray) -> AnyArray:
        return namespace(given[0]).concat(given, axis=axis)

    return Step("join", Kind.MOVE, join, parts, tuple(shape), dtype, detail=axis % len(shape))


def matrix_product(
    a: Step, b: Step, dtype: str, function: Callable[..., Any] = operator.matmul
) -> Step:
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return Step("matmul", Kind.PRODUCT, function, [a, b], shape, dtype, a.shape[-1], across=())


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
        name, kind, function, tables, (*leading, 1 if reduces else terms), dtype, terms, (-1,)
    )
    unfolded = reshaped(step, [*leading, *(1 if reduces else full[axis] for axis in axes)])
    return permuted(unfolded, sorted(range(len(order)), key=order.__getitem__))


def stamp(step: Step, origin: Origin) -> None:
    """Give an origin to this step, and to those before it that have none yet."""
    if step.origin is None:
        step.origin = origin
        for operand in step.operands:
            stamp(operand, origin)


# Makes a step's array from its operands'. This is where an arithmetic has its say.
Evaluate = Callable[[Step, Sequence[AnyArray]], Any]


def exactly(step: Step, operands: Sequence[AnyArray]) -> Any:
    return step.function(*operands)


@dataclass(frozen=True, eq=False)
class Program:
    outputs: Sequence[Step]
    # Whether the same code might give other steps for other floats in its arguments.
    is_for_these_values: bool = False

    @cached_property
    def steps(self) -> list[Step]:
        """Those that the outputs need, in the order in which they were made."""
        return sorted(reached(self.outputs, _operands), key=lambda step: step.serial)

    @property
    def shapes(self) -> list[Shape]:
        return [each.shape for each in self.outputs]

    @property
    def are_integers(self) -> list[bool]:
        return [not each.holds_floats for each in self.outputs]

    @property
    def true(self) -> list[AnyArray]:
        with plain_arithmetic():
            return self.run()

    @property
    def work(self) -> int:
        """The values that its steps compute."""
        return sum(step.size for step in self.steps if step.kind not in EXACT_KINDS)

    def downstream(self, starts: Iterable[Step]) -> set[Step]:
        """Those steps, and all of its own that depend on one."""
        return descendants(starts, self.steps, _operands)

    @cached_property
    def _last_reader(self) -> dict[Step, Step | None]:
        readers = {operand: step for step in self.steps for operand in step.operands}
        return {**readers, **dict.fromkeys(self.outputs)}

    def has(self, *kinds: Kind) -> bool:
        return any(step.kind in kinds for step in self.steps)

    def run(self, evaluate: Evaluate = exactly, dtype: str = "float64") -> list[AnyArray]:
        """The outputs, with every float in this dtype. Use under `plain_arithmetic`."""
        values: dict[Step, AnyArray] = {}
        for step in self.steps:
            if step.kind in (Kind.GIVEN, Kind.VIEW):
                values[step] = step.function(*(values[each] for each in step.operands))
            else:
                for each in step.operands:
                    values[each] = floats_in(values[each], dtype)
                values[step] = evaluate(step, [values[each] for each in step.operands])
            for each in step.operands:
                if self._last_reader[each] is step:
                    values.pop(each, None)
        return [floats_in(values[each], dtype) for each in self.outputs]

    def changed(self, change: Callable[[Step, Step], Step]) -> "Program":
        """A copy. `change` gets each step and its copy, and returns what is to stand there."""
        copies: dict[Step, Step] = {}
        for step in self.steps:
            copies[step] = change(step, replace(step, operands=[copies[x] for x in step.operands]))
        return Program([copies[each] for each in self.outputs])

    def with_floats(self, arguments: Sequence[Any]) -> "Program":
        """The same steps, from the floats in these arguments."""

        def renewed(original: Step, step: Step) -> Step:
            if step.argument is not None and step.varies:
                x = arrays.beside(step.function(), arguments[step.argument])
                step.function = lambda: x
            return step

        return self.changed(renewed)

    def in_numpy(self) -> "Program":
        """The same steps, on the host, for code that knows only NumPy."""

        def on_arrays(original: Step, step: Step) -> Step:
            function = step.function
            if step.kind is Kind.GIVEN:
                step.function = functools.cache(lambda: as_array(function()))
            elif step.operator:
                step.function = lambda *given: as_array(function(*map(as_tensor, given)))
            return step

        return self.changed(on_arrays)


@contextlib.contextmanager
def plain_arithmetic() -> Iterator[None]:
    """With no warnings, no autocast and no autograd, whatever the caller has turned on."""
    torch = sys.modules.get("torch")
    with np.errstate(all="ignore"):
        if torch is None:
            yield
            return
        with torch._C._DisableAutocast(), torch.no_grad():
            yield


@dataclass(frozen=True)
class Opaque:
    """Code that can only be called. It takes these arrays with floats of any one dtype."""

    # From the arrays, a dtype, and perhaps `OperandChanges`, which only PyTorch's code can take.
    call: Callable[..., list[Array]]
    arguments: Sequence[Array]
    true: list[Array]  # what it gives for them in float64

    @property
    def shapes(self) -> list[Shape]:
        return [each.shape for each in self.true]

    @property
    def are_integers(self) -> list[bool]:
        return [each.dtype.kind in "iub" for each in self.true]

    @property
    def work(self) -> int:
        return HIDDEN_STEPS * sum(np.size(each) for each in self.arguments)
