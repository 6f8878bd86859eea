"""An array inside a formula: its true values, and the error that a sound kernel may have there."""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partialmethod
from numbers import Real
from operator import itemgetter
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ..core import program
from ..core.dtypes import FORMATS, Array, Floats
from ..oracle.number import Number, Tier
from .precision import Precision, underflow_allowance

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Bounded | Array | float"
# An operand, and how the gradient of the result becomes a part of that operand's.
Source: TypeAlias = "tuple[Bounded, Callable[[Bounded], Bounded]]"

EXACT: Floats = np.zeros(())  # the error of inputs, and of whatever only moves them
_serial = itertools.count()


@dataclass(frozen=True)
class Claim:
    """What one output should be, as a two-dimensional table."""

    value: Number
    budget: Array
    terms: Number | None = None  # the size of the terms, if the value is a sum that can cancel
    under: Array | None = None  # where a value that rounds to a power of two lies below it
    shape: Callable[[Array], Array] | None = None  # signed errors -> share of a second budget
    gap: Array | None = None  # of each logit below its row's maximum
    derived: bool = False  # step by step, so that the budget also bounds the oracle's own error


@dataclass(frozen=True)
class Arithmetic:
    """How one evaluation of a formula is carried out."""

    tier: Tier
    precision: Precision
    backward: bool = False  # it is evaluated for its gradient
    ieee: bool = False  # 0 × inf is NaN, as in a user's code, and not a zero weight's 0
    recording: bool = False  # each array also has its step of a program

    def exact(self, array: Array) -> Bounded:
        return self.bounded(self.tier(np.asarray(array, np.float64)), EXACT)

    def argument(self, array: Array, place: int, wide: bool = False) -> Bounded:
        """A `wide` one is of another dtype than the kernel's, which may round it to that."""

        def evaluate() -> tuple[Number, Floats]:
            values = np.asarray(array, np.float64)
            if not wide:
                return self.tier(values), EXACT
            rounding = 2 * self.precision.work_unit * np.abs(values) + self.precision.floor
            return self.tier(values), np.where(
                self.precision.steps.round(values) != values, rounding, 0.0
            )

        result = Bounded(self, array.shape, evaluate)
        if self.recording:
            result.step = program.given(array, varies=True, argument=place)
        return result

    def bounded(self, value: Number, error: Floats, *sources: Source) -> Bounded:
        parts = value, error if error is EXACT else np.broadcast_to(error, value.shape)
        return Bounded(self, value.shape, lambda: parts, sources)

    def constant(self, value: Number) -> Bounded:
        """A number in a kernel's source, which is rounded unless it is short."""
        number, precision = value.rough, self.precision
        formats = (precision.steps, FORMATS["float32"])
        if not np.isfinite(number) or all(format.round(number) == number for format in formats):
            return self.bounded(value, EXACT)
        return self.bounded(value, 2 * precision.work_unit * np.abs(number) + precision.floor)

    def lift(self, operand: Operand) -> Bounded:
        if isinstance(operand, Bounded):
            return operand
        if not isinstance(operand, np.ndarray | np.generic | Real | list | tuple):
            raise TypeError(
                f"A formula takes NumPy arrays and numbers, not {type(operand).__name__}."
            )
        if np.ndim(operand):
            return self.exact(np.asarray(operand))
        return self.constant(self.tier(np.asarray(operand, np.float64)))


class Bounded:
    """An infinite error marks a value outside the domain, where a kernel is free."""

    __array_ufunc__ = None

    def __init__(
        self,
        arithmetic: Arithmetic,
        shape: Shape,
        evaluate: Callable[[], tuple[Number, Floats]],
        sources: Sequence[Source] = (),
        claim: Callable[[], Claim] | None = None,
    ) -> None:
        """`claim` is a sharper budget for when this is the result, with its rounding included."""
        self.arithmetic, self.shape, self.claim = arithmetic, shape, claim
        self._evaluate = evaluate
        # Operands are kept for a gradient only, so that a value alone needs little memory.
        self.sources = [source for source in sources if source[0].tracked]
        self.tracked: bool = bool(self.sources)
        self.serial = next(_serial)
        self.shared: dict[object, Any] = {}  # work that several steps on this array have in common

    @cached_property
    def parts(self) -> tuple[Number, Floats]:
        return self._evaluate()

    @cached_property
    def step(self) -> program.Step:
        """In a program. An array that no recorded step has made is a constant."""
        return program.given(np.asarray(self.value.rough))

    @property
    def value(self) -> Number:
        return self.parts[0]

    @property
    def error(self) -> Floats:
        return self.parts[1]

    @property
    def precision(self) -> Precision:
        return self.arithmetic.precision

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def _absolute(self) -> tuple[Floats, float]:
        sizes = np.asarray(np.abs(self.value.rough))
        return sizes, float(sizes.max())

    @property
    def finite(self) -> bool:
        return self._absolute[1] < math.inf

    @cached_property
    def size(self) -> Floats:
        """Absolute values. A true infinity, such as a mask, is carried exactly, and counts as 0."""
        size = self._absolute[0]
        return size if self.finite else np.where(np.isinf(size), 0.0, size)

    @cached_property
    def slack(self) -> Floats:
        """The error that the next step meets: infinite where this one may have overflowed."""
        error, largest = self.error, self.precision.largest_step
        if error is EXACT and self.finite:
            return error
        if (self._absolute[1] if self.finite else self.size.max()) + error.max() <= largest:
            return error
        inside = (self.size + error <= largest) | ((error == 0) & (self.size >= 0))
        return np.where(inside, error, np.inf)

    def tracking(self) -> Bounded:
        """The same array, as one that a gradient will be taken by."""
        leaf = self.detached()
        leaf.tracked = True
        return leaf

    def detached(self) -> Bounded:
        return self._alike(self.arithmetic.bounded(self.value, self.error))

    def allowing(self, extra: Floats, *sources: Source) -> Bounded:
        """The same values, where sound kernels differ in a way that the formula does not show."""
        sources = ((self, lambda g: g), *sources)
        return self._alike(self.arithmetic.bounded(self.value, self.error + extra, *sources))

    def allowing_in_the_gradient(self, x: Bounded, extra: Callable[[Bounded], Floats]) -> Bounded:
        """Likewise, in the gradient by x. `extra` takes this array's cotangent."""

        def term(g: Bounded) -> Bounded:
            return self.arithmetic.exact(np.zeros(x.shape)).allowing(extra(g))

        return self.allowing(np.zeros(()), (x, term))

    def _alike(self, other: Bounded) -> Bounded:
        if self.arithmetic.recording:
            other.step = self.step
        return other

    def as_result(self, precision: Precision | None = None) -> Claim:
        """The table that a kernel's output is held to, once it is rounded to the output's dtype."""
        output = (precision or self.precision).output
        if self.claim:
            claim = self.claim()
            if output == self.precision.steps:
                return claim
        else:
            # One value for each row makes a column.
            table = (math.prod(self.shape[:-1]), self.shape[-1]) if self.ndim > 1 else (-1, 1)
            slack = np.broadcast_to(self.slack, self.shape).reshape(table)
            claim = Claim(self.value.reshape(table), slack, derived=True)
        size = np.abs(claim.value.rough).clip(0, sys.float_info.max)
        rounding = 2 * output.unit * size + underflow_allowance(output)
        return replace(claim, budget=claim.budget + rounding)

    # The operators. Their rules are in modules that build on this one.

    def __neg__(self) -> Bounded:
        return steps.negative(self)

    def __add__(self, other: Operand) -> Bounded:
        return steps.add(self, self.arithmetic.lift(other))

    def __sub__(self, other: Operand) -> Bounded:
        return self + -self.arithmetic.lift(other)

    def __rsub__(self, other: Any) -> Bounded:
        return -self + self.arithmetic.lift(other)

    def __mul__(self, other: Operand) -> Bounded:
        return steps.multiply(self, self.arithmetic.lift(other))

    def __truediv__(self, other: Operand) -> Bounded:
        # The looser of the two ways in which kernels divide.
        return self * elementary.reciprocal(self.arithmetic.lift(other))

    def __rtruediv__(self, other: Any) -> Bounded:
        return elementary.reciprocal(self) * self.arithmetic.lift(other)

    def __matmul__(self, other: Operand) -> Bounded:
        return steps.matmul(self, self.arithmetic.lift(other))

    def __rmatmul__(self, other: Operand) -> Bounded:
        return steps.matmul(self.arithmetic.lift(other), self)

    __radd__, __rmul__ = __add__, __mul__

    def __getitem__(self, index: Any) -> Bounded:
        return moves.moved(self, itemgetter(index))

    def reshape(self, *sizes: Any) -> Bounded:
        shape = np.empty(self.shape, []).reshape(*sizes).shape
        if shape == self.shape:
            return self
        return moves.reshaped(self, shape)

    def swapaxes(self, first: int, second: int) -> Bounded:
        if first % self.ndim == second % self.ndim:
            return self
        return moves.moved(
            self, lambda a: a.swapaxes(first, second), lambda g: g.swapaxes(first, second)
        )

    @property
    def mT(self) -> Bounded:
        return self.swapaxes(-1, -2)

    @property
    def T(self) -> Bounded:
        return moves.moved(self, np.transpose, lambda g: g.T)

    def __len__(self) -> int:
        return self.shape[0]

    def __abs__(self) -> Bounded:
        return choices.absolute(self)

    def __pow__(self, exponent: Operand) -> Bounded:
        if isinstance(exponent, Real):
            return special.power(self, float(exponent))
        return elementary.exp(elementary.log(self) * exponent)

    def __rpow__(self, base: Any) -> Bounded:
        return self.arithmetic.lift(base) ** self

    # A condition is an array of ones and zeros.

    def _compared(self, relation: Callable[[Any, Any], Any], other: Operand) -> Bounded:
        return choices.compared(relation, self, self.arithmetic.lift(other))

    __lt__, __le__ = partialmethod(_compared, operator.lt), partialmethod(_compared, operator.le)
    __gt__, __ge__ = partialmethod(_compared, operator.gt), partialmethod(_compared, operator.ge)
    __eq__ = partialmethod(_compared, operator.eq)
    __ne__ = partialmethod(_compared, operator.ne)

    def __and__(self, other: Operand) -> Bounded:
        return choices.minimum(self, self.arithmetic.lift(other))

    def __or__(self, other: Operand) -> Bounded:
        return choices.maximum(self, self.arithmetic.lift(other))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Bounded:
        return choices.negated(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("A formula cannot branch on its values. Choose with where() instead.")

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("An array of a formula takes the steps of softfuzz.formula, not NumPy's.")


from . import choices, elementary, moves, special, steps  # noqa: E402
