"""What the formulas need from an array of numbers, whatever its precision."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Literal, Self, TypeAlias

import numpy as np

from ..core.dtypes import Array

Tier: TypeAlias = "Callable[[Array], Number]"  # takes float64 values exactly
TERMS_AT_ONCE = 2**16  # of a matrix product, so that they stay in the cache


class Index:
    """One position in each row. Flat positions are several times quicker than NumPy's pairs."""

    def __init__(self, columns: Array, n: int) -> None:
        self.columns = columns[:, None]
        rows = np.arange(len(columns))[:, None]
        self._flat = {"C": rows * n + self.columns, "F": self.columns * len(columns) + rows}

    def of(self, table: Array) -> Array:
        """The entries, as a column."""
        order: Literal["C", "F"] = "F" if table.flags.f_contiguous else "C"
        return np.asarray(table.ravel(order)[self._flat[order]])

    def set(self, table: Array, values: Array | float) -> None:
        """The table must be contiguous in one order or the other."""
        order: Literal["C", "F"] = "F" if table.flags.f_contiguous else "C"
        table.ravel(order)[self._flat[order]] = values


class Number(ABC):
    """An array that broadcasts like NumPy's. A float64 operand is taken exactly."""

    epsilon: float  # bounds the error of a formula, relative to the size of its terms
    summing = 1.0  # the error of `total`, as a share of that bound
    __array_ufunc__ = None

    @property
    @abstractmethod
    def rough(self) -> Array:
        """The nearest float64 values. Not a copy."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rough.shape

    @abstractmethod
    def miss(self, got: Array) -> Array:
        """got − self, rounded only after the subtraction."""

    def fine_miss(self, got: Array, lift: float) -> Array:
        """The miss times a power of two, for one that is below float64's own range."""
        return self.miss(got) * lift

    def underflow_risk(self, gap: Array) -> Array | None:
        """Where float64's range, and not its precision, may have cost this result accuracy."""
        return None

    @abstractmethod
    def view(self, select: Callable[[Array], Array]) -> Self:
        """Index, reshape or transpose."""

    @abstractmethod
    def joined(self, others: Sequence[Self], axis: int) -> Self:
        """This array and the others, end to end."""

    @abstractmethod
    def where(self, mask: Array, other: "Self | Array | float") -> Self:
        """Take `other` where the mask is true."""

    @abstractmethod
    def put(self, index: Index, other: "Self | float") -> Self:
        """A copy with one entry of each row replaced."""

    @abstractmethod
    def __neg__(self) -> Self: ...

    @abstractmethod
    def __add__(self, other: "Self | Array | float") -> Self: ...

    @abstractmethod
    def __sub__(self, other: "Self | Array | float") -> Self: ...

    @abstractmethod
    def __mul__(self, other: "Self | Array | float") -> Self: ...

    @abstractmethod
    def like(self, values: "Self | Array | float") -> Self:
        """These values in the same arithmetic."""

    @abstractmethod
    def reciprocal(self) -> Self: ...

    @abstractmethod
    def sqrt(self) -> Self: ...

    @abstractmethod
    def log1p(self) -> Self: ...

    @abstractmethod
    def log(self) -> Self: ...

    @abstractmethod
    def exp(self) -> Self: ...

    @abstractmethod
    def tanh(self) -> Self: ...

    @abstractmethod
    def decay(self) -> Self:
        """exp(−self), lifted clear of underflow by a factor that `lowered` removes."""

    def lowered(self) -> Self:
        return self

    @abstractmethod
    def total(self) -> Self:
        """The sum of each row, as a column."""

    @abstractmethod
    def size(self) -> "Number":
        """Absolute values, perhaps in a cheaper arithmetic."""

    def at(self, index: Index) -> Self:
        return self.view(index.of)

    def reshape(self, shape: tuple[int, ...]) -> Self:
        return self if shape == self.shape else self.view(lambda array: array.reshape(shape))

    def broadcast_to(self, shape: tuple[int, ...]) -> Self:
        return self.view(lambda array: np.broadcast_to(array, shape))

    def transposed(self) -> Self:
        return self.view(np.transpose)

    @property
    def nonzero(self) -> Array:
        return np.asarray(self.rough != 0)

    def __matmul__(self, other: Self) -> Self:
        """A product of matrices, or of stacks of them that broadcast."""
        stack = np.broadcast_shapes(self.shape[:-2], other.shape[:-2])
        left, right = (each.broadcast_to((*stack, *each.shape[-2:])) for each in (self, other))
        first, *rest = (
            left.view(itemgetter(at)).product(right.view(itemgetter(at)))
            for at in np.ndindex(stack)
        )
        return first.joined(rest, 0).reshape((*stack, self.shape[-2], other.shape[-1]))

    def product(self, other: Self) -> Self:
        """Of two matrices, by the nonzero entries of the sparser one alone."""
        by_row, by_column = depths(self, other)
        if by_row < by_column:
            return other.transposed().product(self.transposed()).transposed()
        used = np.argsort(~other.nonzero.T, axis=1, kind="stable")[:, :by_column]
        factors = other.view(lambda array: np.take_along_axis(array.T, used, 1))
        step = max(1, TERMS_AT_ONCE // used.size)
        first, *rest = (
            (self.view(itemgetter((slice(start, start + step), used))) * factors).total()
            for start in range(0, self.shape[0], step)
        )
        return first.joined(rest, 0).view(itemgetter((..., 0)))


def depths(left: Number, right: Number) -> tuple[int, int]:
    """The most nonzero entries in a row of one matrix, and in a column of the other."""
    return max(1, left.nonzero.sum(axis=1).max()), max(1, right.nonzero.sum(axis=0).max())
