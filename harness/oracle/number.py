"""What the formulas need from an array of numbers, whatever its precision."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, Self, TypeAlias

import numpy as np

from ..core.dtypes import Array

Tier: TypeAlias = "Callable[[Array], Number]"  # takes float64 values exactly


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

    def transposed(self) -> Self:
        return self.view(np.transpose)

    def __matmul__(self, matrix: Array) -> Self:
        """Multiply by the nonzero entries alone, since attention's matrices are one-hot."""
        depth = max(1, int(np.count_nonzero(matrix, axis=0).max()))
        used = np.argsort(matrix.T == 0, axis=1, kind="stable")[:, :depth]
        terms = self.view(lambda array: array[:, used]) * np.take_along_axis(matrix.T, used, 1)
        return terms.total().view(lambda array: array[..., 0])
