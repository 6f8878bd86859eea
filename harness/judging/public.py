"""`softfuzz.exact` and `softfuzz.judge`, for users' own tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mpmath
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..core.dtypes import FORMATS, Array, format_of, is_float
from ..core.errors import UsageError, choose
from ..core.settings import LONGEST_ROW
from ..implementations.outputs import WrongOutputError, as_array, read_outputs
from ..ops import op_named
from ..ops.op import Arrays, Op
from ..oracle.precise import Precise
from .expectation import cancelled, expect_exactly
from .judge import Judge


@dataclass(frozen=True)
class Judgement:
    """The arrays have the output's shape. For `linear_classifier` they are flat: loss, then dW."""

    ulps: Array
    budget_used: Array

    @property
    def passed(self) -> bool:
        return bool(self.budget_used.max() <= 1)

    def __bool__(self) -> bool:
        return self.passed


def judge(
    op: str,
    got: Any,
    *arguments: ArrayLike,
    grade: str = "stable",
    dtype: DTypeLike | None = None,
    causal: bool = False,
) -> Judgement:
    """Judge `got` as the result of `op` on `arguments`, at their dtype unless one is given."""
    definition = op_named(op, causal)
    given = _arrays(definition, arguments)
    format = format_of(given[0].dtype if dtype is None else dtype)
    if dtype is not None:
        given = tuple(format.round(array) if is_float(array) else array for array in given)
    shapes = definition.signature.shapes([array.shape for array in given])
    try:
        values = read_outputs(definition.signature, got, [array.shape for array in given])
    except WrongOutputError as error:
        raise UsageError(f"The kernel {error}.") from None
    referee = Judge(definition, format, choose("grade", grade, definition.grades))
    size = sum(value.size for value in values)
    ulps, used, start = np.empty(size), np.empty(size), 0
    for (measure,) in referee.pieces(_as_rows(definition, given), [values], "settle"):
        span = slice(start, start + measure.used.size)
        ulps[span].reshape(measure.used.shape)[...] = measure.ulps
        used[span].reshape(measure.used.shape)[...] = measure.used
        start = span.stop
    shape = shapes[0] if len(shapes) == 1 else (size,)
    return Judgement(ulps.reshape(shape), used.reshape(shape))


def exact(op: str, *arguments: ArrayLike, causal: bool = False) -> Any:
    """The true result, as an object array of mpmath values; a pair for `linear_classifier`.

    It is NaN where the op leaves a special row undefined.
    """
    definition = op_named(op, causal)
    given = _arrays(definition, arguments)
    format = FORMATS["float64"]
    with np.errstate(all="ignore"):
        pieces = [
            expect_exactly(definition, format, "stable", piece)
            for piece in definition.pieces(*_as_rows(definition, given))
        ]
    outputs = []
    for output, shape in enumerate(definition.signature.shapes([array.shape for array in given])):
        tables = []
        for expectation in (piece[output] for piece in pieces):
            assert isinstance(expectation.claim.value, Precise)
            table = expectation.claim.value.objects()
            # What still cancels at the highest precision is exactly zero.
            table[cancelled(expectation)] = mpmath.mpf(0)
            special = np.broadcast_to(expectation.special, table.shape)
            table[special] = [mpmath.mpf(value) for value in expectation.true[special].tolist()]
            tables.append(table)
        outputs.append(np.concatenate(tables).reshape(shape))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _arrays(op: Op, arguments: Sequence[ArrayLike]) -> Arrays:
    """The arguments as arrays, checked against the op's signature."""
    names = op.signature.arguments
    if len(arguments) != len(names):
        raise UsageError(f"{op.name} takes ({', '.join(names)}), but got {len(arguments)} arrays.")
    arrays = []
    for name, argument in zip(names, arguments, strict=True):
        try:
            array = as_array(argument)
        except ValueError as error:
            raise UsageError(f"{name} of {op.name} is not an array: {error}") from None
        kind = {"labels": "iu", "keep": "b"}.get(name)
        if kind is None and array.dtype.kind in "iub":
            array = array.astype(np.float64)
        if not array.size or not (array.dtype.kind in kind if kind else is_float(array)):
            raise UsageError(f"{name} of {op.name} cannot be {array.size} values of {array.dtype}.")
        if op.finite and not np.isfinite(array).all():
            raise UsageError(f"{name} holds NaN or an infinity, but {op.name} needs finite values.")
        arrays.append(array)
    _check_shapes(op, dict(zip(names, arrays, strict=True)))
    return tuple(arrays)


def _check_shapes(op: Op, arrays: dict[str, Array]) -> None:
    try:
        (n,) = op.signature.sizes([array.shape for array in arrays.values()])["n"]
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise UsageError(f"{op.name} is {op.signature}, but got {shapes}.") from None
    if n > LONGEST_ROW:
        raise UsageError(f"Rows of {n} logits are longer than the limit, {LONGEST_ROW}.")
    labels = arrays.get("labels")
    if labels is not None and not 0 <= labels.min() <= labels.max() < n:
        raise UsageError(f"labels run from {labels.min()} to {labels.max()}, not 0 to {n - 1}.")


def _as_rows(op: Op, arrays: Arrays) -> Arrays:
    if not op.signature.by_rows:
        return arrays
    return tuple(array.reshape(-1, *array.shape[arrays[0].ndim - 1 :]) for array in arrays)
