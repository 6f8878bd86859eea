"""An array of a reference: a record of the step that makes it, to be evaluated later.

Each step can say what it needs of its operands for any region of its result. So a formula on
arrays too large for memory is evaluated piece by piece.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np

from ..core.dtypes import Array, is_float
from ..core.errors import UsageError
from . import choices, functions, rearranging, special
from .bounded import EXACT, Arithmetic, Bounded, Shape

Region: TypeAlias = tuple[range, ...]
# The region of each operand, and the step that makes a region of the result from them.
Part: TypeAlias = tuple[Sequence[Region], Callable[..., Bounded]]
Kind: TypeAlias = Literal["leaf", "move", "pointwise", "reduction", "softmax", "product"]
Value: TypeAlias = "Traced | Array | float"

BRANCH = (
    "The reference branches on a tensor's values, or reads them into Python, where their errors "
    "cannot be followed. Choose with where() instead."
)
_serial = itertools.count()


class OtherLibraryError(UsageError, AttributeError):
    """The reference wants another library's arrays than it was given."""


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def shape_of(region: Region) -> Shape:
    return tuple(map(len, region))


def slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in region)


Operator: TypeAlias = "Callable[[Traced, Any], Traced]"


def _operator(step: Callable[[Bounded, Bounded], Bounded], reflected: bool = False) -> Operator:
    def method(self: Traced, other: Value) -> Traced:
        return pointwise(step, *((other, self) if reflected else (self, other)))

    return method


def _comparison(relation: Callable[[Array, float], Array]) -> Operator:
    return _operator(partial(choices.compared, relation))


class Traced:
    def __init__(
        self,
        kind: Kind,
        shape: Sequence[int],
        operands: Sequence[Traced],
        part: Callable[[Region], Part],
    ) -> None:
        self.kind, self.shape, self.operands, self.part = kind, tuple(shape), operands, part
        self.varies: bool = any(each.varies for each in operands)  # with the float arguments
        self.serial = next(_serial)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)  # type: ignore[assignment]
    __and__ = __rand__ = _operator(choices.minimum)
    __or__ = __ror__ = _operator(choices.maximum)

    def __neg__(self) -> Traced:
        return pointwise(operator.neg, self)

    def __abs__(self) -> Traced:
        return pointwise(choices.absolute, self)

    def __invert__(self) -> Traced:
        return pointwise(choices.negated, self)

    def __pow__(self, exponent: Value) -> Traced:
        if isinstance(exponent, Real):
            return pointwise(partial(special.power, exponent=float(exponent)), self)
        return pointwise(lambda a, b: functions.exp(b * functions.log(a)), self, exponent)

    def __rpow__(self, base: float) -> Traced:
        return lift(base) ** self

    def __matmul__(self, other: Value) -> Traced:
        return matmul(self, lift(other))

    def __rmatmul__(self, other: Value) -> Traced:
        return matmul(lift(other), self)

    def __getitem__(self, index: Any) -> Traced:
        return rearranging.indexed(self, index)

    def reshape(self, *shape: Any) -> Traced:
        return rearranging.reshaped(self, np.ravel(shape).astype(int).tolist())

    def swapaxes(self, first: int, second: int) -> Traced:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return rearranging.permuted(self, order)

    @property
    def mT(self) -> Traced:
        return self.swapaxes(-1, -2)

    @property
    def T(self) -> Traced:
        return rearranging.permuted(self, range(self.ndim)[::-1])

    # What would lose track of the errors.

    def __bool__(self) -> NoReturn:
        raise UsageError(BRANCH)

    __float__ = __int__ = __bool__

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise _no_rule("np.asarray")

    def __array_function__(self, function: Any, *rest: Any) -> NoReturn:
        raise _no_rule(f"np.{function.__name__}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """An operator with a NumPy array on its left arrives here."""
        if ufunc not in _OPERATORS or method != "__call__" or options:
            raise _no_rule(f"np.{ufunc.__name__}")
        return _OPERATORS[ufunc](*map(lift, operands))

    @classmethod
    def __torch_function__(cls, function: Any, *rest: Any, **options: Any) -> NoReturn:
        raise OtherLibraryError(f"A formula cannot call PyTorch's {function.__name__}.")

    def __getattr__(self, name: str) -> NoReturn:
        raise OtherLibraryError(
            f"An array of a formula has no .{name}; its steps are functions of softfuzz.formula."
        )


_OPERATORS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.power: operator.pow,
    np.matmul: operator.matmul,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
}


def _no_rule(name: str) -> UsageError:
    return UsageError(
        f"The reference calls {name}, whose error softfuzz cannot bound. Write it with the "
        "functions of softfuzz.formula, or in PyTorch."
    )


class Leaf(Traced):
    def __init__(self, shape: Shape) -> None:
        super().__init__("leaf", shape, (), lambda region: ((), NotImplemented))


class Argument(Leaf):
    def __init__(self, position: int, shape: Shape) -> None:
        super().__init__(shape)
        self.position, self.varies = position, True


class Constant(Leaf):
    def __init__(self, values: Array, rounding: float | None = 0.0) -> None:
        """`rounding` is the relative error that they have already; None for column numbers."""
        super().__init__(values.shape)
        self.values, self.rounding = values, rounding

    def read(self, arithmetic: Arithmetic, region: Region) -> Bounded:
        values = np.asarray(self.values[slices(region)])
        if self.rounding is None:
            return arithmetic.exact(values)
        read = stored(arithmetic, values) if values.ndim else arithmetic.lift(values)
        return read.allowing(2 * self.rounding * read.size) if self.rounding else read


def stored(arithmetic: Arithmetic, array: Array) -> Bounded:
    """Given values, which a kernel rounds if its dtype does not hold them."""
    precision, read = arithmetic.precision, arithmetic.exact(array)
    if array.dtype in (precision.inputs.dtype, bool):
        return read
    values = read.value.rough
    rounded = precision.steps.round(values) != values
    error = np.where(rounded, 2 * precision.work_unit * read.size + precision.floor, 0.0)
    return arithmetic.bounded(read.value, error if rounded.any() else EXACT)


def lift(value: Value) -> Traced:
    if isinstance(value, Traced):
        return value
    if hasattr(value, "__torch_function__"):
        raise OtherLibraryError("A step of softfuzz.formula cannot take a PyTorch tensor.")
    array = np.asarray(value)
    if not is_float(array) and array.dtype.kind not in "iub":
        raise UsageError(f"A step of a formula takes arrays and numbers, not {value!r}.")
    return Constant(array)


def broadcast_region(region: Region, shape: Shape) -> Region:
    """What a region needs of an operand of this shape."""
    spans = zip(region[len(region) - len(shape) :], shape, strict=True)
    return tuple(range(1) if length == 1 else span for span, length in spans)


def pointwise(step: Callable[..., Bounded], *values: Value) -> Traced:
    operands = [lift(value) for value in values]
    shapes = [each.shape for each in operands]

    def part(region: Region) -> Part:
        return [broadcast_region(region, shape) for shape in shapes], step

    return Traced("pointwise", np.broadcast_shapes(*shapes), operands, part)


def along(kind: Kind, step: Callable[[Bounded], Bounded], x: Traced, axis: int) -> Traced:
    """A step on whole rows, which keeps their length."""
    if not x.ndim:
        return along(kind, step, x.reshape(1), 0).reshape()
    rows = x.swapaxes(axis, -1)
    row = range(rows.shape[-1])

    def part(region: Region) -> Part:
        if region[-1] == row:
            return [region], step
        return [(*region[:-1], row)], lambda x: step(x)[..., slices(region)[-1]]

    return Traced(kind, rows.shape, [rows], part).swapaxes(axis, -1)


def reduction(
    kind: Kind, step: Callable[[Bounded], Bounded], x: Traced, axes: Sequence[int], keepdims: bool
) -> Traced:
    """A step that makes one value of each row, where a row runs over all of these axes."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape, row = [x.shape[axis] for axis in kept], range(math.prod(x.shape[axis] for axis in axes))
    if not row:
        raise UsageError("The reference reduces an axis of length 0.")
    rows = rearranging.permuted(x, [*kept, *axes]).reshape(*shape, len(row))
    result = Traced(kind, shape, [rows], lambda region: ([(*region, row)], step))
    return result.reshape(kept_shape(x.shape, axes)) if keepdims else result


def kept_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def matmul(a: Traced, b: Traced) -> Traced:
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise UsageError(f"@ takes matrices that fit together, not {a.shape} and {b.shape}.")
    inner = range(a.shape[-1])

    def part(region: Region) -> Part:
        left, right = (broadcast_region(region[:-2], each.shape[:-2]) for each in (a, b))
        return [(*left, region[-2], inner), (*right, inner, region[-1])], operator.matmul

    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return Traced("product", (*stack, a.shape[-2], b.shape[-1]), [a, b], part)
