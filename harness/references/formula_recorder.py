"""Run a reference that is written with `softfuzz.formula`, for its budgets or for its program."""

from collections.abc import Callable, Sequence
from typing import Any

from ..budgets.bounded import Arithmetic, Bounded
from ..budgets.precision import Precision
from ..core.arrays import as_array
from ..core.dtypes import FORMATS
from ..core.naming import dtype_name
from ..core.program import Program
from ..ops.derived import gradients
from ..oracle.plain import Plain
from ..recording.results import Tree, flattened


def evaluated(
    call: Callable[..., Any], arguments: Sequence[Any], arithmetic: Arithmetic
) -> tuple[Tree, list[Bounded]]:
    def given(place: int, x: Any) -> Any:
        if dtype_name(x) in FORMATS:
            return arithmetic.argument(
                as_array(x), place, dtype_name(x) != arithmetic.precision.inputs.name
            )
        return as_array(x).copy() if dtype_name(x) else x

    tree, results = flattened(call(*map(given, range(len(arguments)), arguments)))
    if not results or not all(isinstance(each, Bounded) for each in results):
        raise TypeError("A formula returns its own arrays.")
    return tree, results


def record(
    call: Callable[..., Any], arguments: Sequence[Any], device: str | None = None
) -> tuple[Tree, Program]:
    arithmetic = Arithmetic(Plain, Precision.of(FORMATS["float64"]), ieee=True, recording=True)
    tree, results = evaluated(call, arguments, arithmetic)
    return tree, Program([each.step for each in results])


def differentiated(
    call: Callable[..., Any], count: int, by: Sequence[int], weights: Sequence[Any] = ()
) -> Callable[..., Any]:
    """Takes `count` arguments and then a cotangent for each result, and returns the gradients."""

    def found(*given: Any) -> list[Bounded]:
        arguments = [x.tracking() if at in by else x for at, x in enumerate(given[:count])]
        pairs = zip(flattened(call(*arguments))[1], given[count:], strict=True)
        outputs, cotangents = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        return gradients(outputs, cotangents, [arguments[at] for at in by], by_rows=False)

    return found
