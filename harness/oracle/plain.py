"""The float64 tier, which has 29 bits to spare over float32."""

from collections.abc import Callable, Sequence

import numpy as np

from ..core.dtypes import Array
from .number import Index, Number

# exp(−400) is nothing to any narrow dtype, even times its largest value, and products of it stay
# clear of float64's subnormals, which are slow.
WIDEST_GAP = 400.0


class Plain(Number):
    epsilon = 2.0**-45
    summing = 2.0**-2

    def __init__(self, values: Array) -> None:
        self.values: Array = np.asarray(values)

    @property
    def rough(self) -> Array:
        return self.values

    def miss(self, got: Array) -> Array:
        return np.asarray(got - self.values)

    def view(self, select: Callable[[Array], Array]) -> "Plain":
        return Plain(select(self.values))

    def joined(self, others: Sequence["Plain"], axis: int) -> "Plain":
        return Plain(np.concatenate([each.values for each in (self, *others)], axis))

    def where(self, mask: Array, other: "Plain | Array | float") -> "Plain":
        return Plain(np.where(mask, _bare(other), self.values))

    def put(self, index: Index, other: "Plain | float") -> "Plain":
        values = self.values.copy("K")
        index.set(values, _bare(other))
        return Plain(values)

    def __neg__(self) -> "Plain":
        return Plain(-self.values)

    def __add__(self, other: "Plain | Array | float") -> "Plain":
        return Plain(self.values + _bare(other))

    def __sub__(self, other: "Plain | Array | float") -> "Plain":
        return Plain(self.values - _bare(other))

    def __mul__(self, other: "Plain | Array | float") -> "Plain":
        return Plain(self.values * _bare(other))

    def __matmul__(self, other: "Plain") -> "Plain":
        return Plain(self.values @ other.values)

    def like(self, values: "Plain | Array | float") -> "Plain":
        return Plain(np.asarray(_bare(values), np.float64))

    def reciprocal(self) -> "Plain":
        return Plain(1 / self.values)

    def sqrt(self) -> "Plain":
        return Plain(np.sqrt(self.values))

    def log1p(self) -> "Plain":
        return Plain(np.log1p(self.values))

    def log(self) -> "Plain":
        return Plain(np.log(self.values))

    def exp(self) -> "Plain":
        return Plain(np.exp(self.values))

    def tanh(self) -> "Plain":
        return Plain(np.tanh(self.values))

    def decay(self) -> "Plain":
        exponent = np.negative(self.values)
        exponent.clip(-WIDEST_GAP, 0, out=exponent)
        return Plain(np.exp(exponent, out=exponent))

    def total(self) -> "Plain":
        return Plain(self.values.sum(axis=-1, keepdims=True))

    def size(self) -> "Plain":
        return Plain(np.abs(self.values))


def _bare(operand: Plain | Array | float) -> Array | float:
    return operand.values if isinstance(operand, Plain) else operand
