"""`softfuzz.exact` and `softfuzz.judge`, for users' own tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mpmath
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..budgets.precision import Precision
from ..core.arrays import as_array
from ..core.dtypes import FORMATS, LEVELS, Array, format_of, is_float
from ..core.errors import UsageError
from ..core.naming import dtype_name
from ..core.settings import LONGEST_ROW, parse_settings
from ..core.signatures import LEADING, Shape
from ..implementations.outputs import WrongOutputError, dequantised, read_outputs
from ..inputs.case import Case
from ..ops import check_grade, op_named
from ..ops.op import Op
from ..ops.quantised import quantised
from ..oracle.precise import Precise
from .expectation import Measure, cancelled, expect_exactly
from .judge import Judge
from .mismatch import BLIND_SHARE


@dataclass(frozen=True)
class Judgement:
    """The arrays have the output's shape. Several outputs are laid flat, one after another."""

    ulps: Array
    budget_used: Array
    # False if most of the result is far off, and is inside its budget only as 16-bit steps may be.
    tested: bool = True

    @property
    def passed(self) -> bool:
        return self.tested and bool(self.budget_used.max() <= 1)

    def __bool__(self) -> bool:
        return self.passed


def judge(
    op: str,
    got: Any,
    *arguments: ArrayLike,
    grade: str = "stable",
    dtype: DTypeLike | None = None,
    causal: bool = False,
    params: Mapping[str, Any] | None = None,
    inside: DTypeLike | None = None,
    accuracy: float | None = None,
) -> Judgement:
    """Judge `got` as the result of `op` on `arguments`, at their dtype unless one is given.

    >>> import numpy as np, softfuzz
    >>> x = np.float32([[3, 3]])
    >>> [softfuzz.judge("softmax", np.float32([[p, 0.5]]), x).passed for p in (0.5, 0.50001)]
    [True, False]
    """
    settings = parse_settings({"grade": grade, "inside": inside, "accuracy": accuracy})
    levels = (
        LEVELS.get(dtype_name(arguments[0])) if arguments and "scale" in (params or ()) else None
    )
    definition = quantised(op, levels, params or {}) if levels else op_named(op, params, causal)
    check_grade(definition, settings.grade)
    if levels:
        got, dtype = dequantised(got, definition.params), levels.name
    case, given = _case(definition, arguments)
    format = format_of(case.arguments[0].dtype if dtype is None else dtype)
    if dtype is not None:
        floats = {name: array for name, array in case.arrays.items() if is_float(array)}
        case = case.with_arrays(**{name: format.round(array) for name, array in floats.items()})
    try:
        values = read_outputs(definition.signature, got, given)
    except WrongOutputError as error:
        raise UsageError(f"The kernel {error}.") from None
    referee = Judge.of(definition, format, settings)
    size = sum(value.size for value in values)
    ulps, used, start = np.empty(size), np.empty(size), 0
    far = 0
    for (measure,) in referee.pieces(case, [values], "settle", vets=True):
        span = slice(start, start + measure.used.size)
        ulps[span].reshape(measure.used.shape)[...] = measure.ulps
        used[span].reshape(measure.used.shape)[...] = measure.used
        start = span.stop
        far += _far_off(measure) if format.dtype.itemsize == 2 else 0
    shape = values[0].shape if len(values) == 1 else (size,)
    # What float32 steps would also pass is as right as the dtype can show.
    tested = (
        2 * far <= size
        or replace(referee, inside="float32").measure(case, values, "screen").used.max() <= 1
    )
    return Judgement(ulps.reshape(shape), used.reshape(shape), bool(tested or used.max() > 1))


def _far_off(measure: Measure) -> int:
    """The values in rows that are off by a large share of their size."""
    sizes = np.where(np.isfinite(measure.true), np.abs(measure.true), 0).max(axis=1)
    far = measure.error.max(axis=1) > BLIND_SHARE * sizes
    return int(measure.true[far].size)


def exact(
    op: str, *arguments: ArrayLike, causal: bool = False, params: Mapping[str, Any] | None = None
) -> Any:
    """The true result, as an object array of mpmath values; a tuple of them for several outputs.

    It is NaN where the op leaves a special row undefined.

    >>> import softfuzz
    >>> float(softfuzz.exact("logsumexp", [[0.0, -200.0]])[0])  # log1p(exp(-200))
    1.3838965267367376e-87
    """
    definition = op_named(op, params, causal)
    case, given = _case(definition, arguments)
    with np.errstate(all="ignore"):
        precision = Precision.of(FORMATS["float64"])
        expectations = expect_exactly(definition, precision, case, derived_too=True)
    outputs = []
    for expectation, shape in zip(expectations, definition.signature.shapes(given), strict=True):
        assert isinstance(expectation.claim.value, Precise)
        table = expectation.claim.value.objects()
        if not expectation.claim.derived:  # what still cancels at the highest precision is zero
            table[cancelled(expectation)] = mpmath.mpf(0)
        outputs.append(table.reshape(shape))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _case(op: Op, arguments: Sequence[ArrayLike]) -> tuple[Case, list[Shape]]:
    """The arguments, checked and with their leading axes joined; and the shapes that they had."""
    if len(arguments) != len(op.roles):
        names = ", ".join(op.roles)
        raise UsageError(f"{op.name} takes ({names}), but got {len(arguments)} arrays.")
    arrays = {}
    for name, argument in zip(op.roles, arguments, strict=True):
        try:
            arrays[name] = as_array(argument)
        except ValueError as error:
            raise UsageError(f"{name} of {op.name} is not an array: {error}") from None
        if not arrays[name].size:
            raise UsageError(f"{name} of {op.name} cannot be 0 values.")
    given = [array.shape for array in arrays.values()]
    try:
        (n,) = op.signature.sizes(given)["n"]
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise UsageError(f"{op.name} is {op.signature}, but got {shapes}.") from None
    if n > LONGEST_ROW:
        raise UsageError(f"Rows of {n} logits are longer than the limit, {LONGEST_ROW}.")
    for name, role in op.roles.items():
        array = role.checked(name, arrays[name], n)
        if role.axes and role.axes[0] in LEADING:
            array = array.reshape(-1, *array.shape[array.ndim - len(role.axes) + 1 :])
        arrays[name] = array
    case = Case(op.roles, arrays)
    op.inputs.validation(case)
    return case, given
