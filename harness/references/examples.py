"""The op that a reference and its example arguments define."""

import inspect
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.arrays import as_array
from ..core.dtypes import FORMATS, Array, Format, is_float, wide
from ..core.errors import UsageError
from ..core.layouts import CONTIGUOUS, layout_with
from ..core.naming import Outline, dtype_name, literal
from ..core.program import Kind, Program
from ..inputs import example_inputs
from ..inputs.case import Case
from ..inputs.example_roles import ExampleLogits, ExampleRole, Factor, Uses, role_of
from ..inputs.source import Source, within_roles
from ..ops.op import Op
from ..recording.results import keys_of
from .reference import Reference, libraries
from .reference_ops import Calling, Recorded, expectation, integers_among, shapes_of, work_of
from .unused import unused_slots

# Values in one step of the reference. The search makes hundreds of calls, and judges each whole.
LARGEST_STEP = 2**22
# Values, over all steps, that one turn of the samplers may cost; but there are never fewer of them.
WORK, FEWEST_SAMPLERS = 2**25, 24
# A task's sizes are not the user's to choose, so it may be larger, and then gets fewer inputs.
LARGEST_TASK_STEP = 40_000_000
# A snippet and the code that calls a kernel have these names already.
TAKEN = {
    "f",
    "g",
    "np",
    "torch",
    "jax",
    "kernel",
    "native",
    "out",
    "moved",
    "backward",
    "sys",
    "cast",
    "floats",
    "listed",
}
# A cotangent as large as those of the ops would overflow the gradient of a dense product.
LARGEST_COTANGENT = 16.0


def holds_floats(argument: Any) -> bool:
    """Raises UsageError for an array of any other kind than floats, integers or booleans."""
    name = dtype_name(argument)
    if name not in FORMATS and not re.fullmatch(r"|bool|u?int(8|16|32|64)", name):
        raise UsageError(
            f"An array holds {name}; softfuzz takes {', '.join(FORMATS)} and integers."
        )
    return name in FORMATS


def tested_dtype(examples: Sequence[Any]) -> str:
    """The narrowest, since a wider argument beside it is kept wide on purpose."""
    floats = [dtype_name(each) for each in examples if holds_floats(each)]
    if not floats:
        raise UsageError("--like needs at least one example array of floats.")
    return min(floats, key=lambda name: FORMATS[name].precision)


def array_of(example: Any, largest: int = LARGEST_STEP) -> Array:
    name = dtype_name(example)
    check_size(tuple(example.shape), largest)
    if isinstance(example, Outline):
        return np.zeros(example.shape, FORMATS[name].dtype if name in FORMATS else name)
    array = np.array(as_array(example), order="C")
    return np.where(np.isnan(array), 0, array).astype(array.dtype) if is_float(array) else array


def layout_of(example: Any) -> str:
    """An example's own strides, unless its values overlap or lie in reverse."""
    if not hasattr(example, "stride") and not isinstance(example, np.ndarray):
        return CONTIGUOUS
    array = as_array(example) if isinstance(example, np.ndarray) else None
    strides = (
        [each // array.itemsize for each in array.strides]
        if array is not None
        else example.stride()
    )
    return layout_with(tuple(example.shape), strides)


def check_size(shape: tuple[int, ...], largest: int = LARGEST_STEP) -> None:
    if not 0 < math.prod(shape) <= largest:
        raise UsageError(
            f"These examples lead to an array of {shape}. The search takes 1 to {largest} "
            "values in each, so use smaller ones; assert_close takes any size."
        )


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """The reference's own, where they can be used."""
    function = getattr(function, "func", function)
    try:
        declared = inspect.signature(getattr(function, "forward", function)).parameters.values()
        names = [each.name for each in declared if each.kind < each.VAR_POSITIONAL]
    except (TypeError, ValueError):
        names = []
    names += [f"arg{at}" for at in range(len(names), count)]
    return [f"{name}_" if name in TAKEN else name for name in names[:count]]


def example_op(
    name: str,
    call: Callable[..., Any],
    examples: Sequence[Any],
    names: Sequence[str],
    library: str | None = None,
    is_task: bool = False,
    device: str | None = None,
) -> Op:
    dtype, largest = tested_dtype(examples), LARGEST_TASK_STEP if is_task else LARGEST_STEP
    arrays = {at: array_of(each, largest) for at, each in enumerate(examples) if dtype_name(each)}
    calling = Calling(constants={at: each for at, each in enumerate(examples) if at not in arrays})
    arguments = calling.arguments(list(arrays.values()))
    reference, tree, record = Reference.find(
        call, arguments, [library] if library else libraries(call, examples), device
    )
    reference.check_repeatable(arguments, record)
    steps = record.steps if isinstance(record, Program) else []
    computed = [step for step in steps if step.varies and step.kind not in (Kind.GIVEN, Kind.VIEW)]
    for shape in (*(step.shape for step in computed if step.size), *shapes_of(record)):
        check_size(shape, largest)
    lengths: dict[str, int] = {}

    def axes(owner: str, shape: Sequence[int]) -> str:
        """Axes of one length share a name, so that the shrinker cuts them together."""
        own = [
            "n" if length == n else f"{owner}.{axis}" if length == 1 else f"of_{length}"
            for axis, length in enumerate(shape)
        ]
        lengths.update(zip(own, shape, strict=True))
        return " ".join(own)

    floats = {at: array for at, array in arrays.items() if is_float(array)}
    uses = Uses.of(record) if isinstance(record, Program) else Uses.guessed(floats)
    most = max(array.size for array in floats.values())
    last = max(at for at, array in floats.items() if array.size == most)
    with np.errstate(all="ignore"):
        kinds = {at: role_of(each, at, uses, each.size == most) for at, each in arrays.items()}
    rows = (
        arrays[at].shape[axis]
        for at, (kind, axis) in kinds.items()
        if kind.free and arrays[at].ndim and (axis >= 0 or at == last)
    )
    n = next(rows, None)  # reports give this as the length of a row
    roles: dict[str, ExampleRole] = {}
    for at, array in arrays.items():
        kind, axis = kinds[at]
        roles[names[at]] = kind(
            axes(names[at], array.shape),
            example=array,
            dtype=None if array.dtype.name == dtype else array.dtype.name,
            axis=axis,
            layout=layout_of(examples[at]),
            unused=unused_slots(reference, arguments, at) if kind is Factor else None,
        )
    shapes = shapes_of(record)
    outputs = [f"out{at}" for at in range(len(shapes))] if shapes[1:] else ["out"]
    returns = {output: axes(output, shape) for output, shape in zip(outputs, shapes, strict=True)}
    wanted = [names[at] for at in arrays if getattr(examples[at], "requires_grad", False)]
    work = work_of(record) + sum(array.size for array in arrays.values())
    turns = max(FEWEST_SAMPLERS, WORK // work)
    if is_task:
        work += sum(step.size for step in steps if step.kind is Kind.GIVEN) // 4  # its weights
        # Enough for ordinary values, the examples, and each argument once sparse and once huge.
        turns = max(2 + 2 * len(floats), WORK // work)
    return Op(
        name,
        roles,
        returns,
        expectation(reference, calling),
        replace(_source(roles, lengths, turns), cost=work * is_task),
        logits=None,
        gradient_inputs=tuple(
            wanted or (names[at] for at, array in floats.items() if array.size > 1)
        ),
        lengths=lengths,
        literals={place: literal(value) for place, value in calling.constants.items()},
        integer_outputs=tuple(itertools.compress(outputs, integers_among(record))),
        result_keys=keys_of(tree),
    )


def _source(roles: Mapping[str, ExampleRole], lengths: Mapping[str, int], turns: int) -> Source:
    ways = example_inputs.samplers(roles).items()
    return Source(
        fit=_fitted,
        domain="other shapes, integers and masks than the examples'",
        masks=any(isinstance(role, ExampleLogits) for role in roles.values()),
        nan=False,
        fixed_axes=(*lengths, "n"),
        samplers=dict(itertools.islice(ways, turns)),
        swept_sizes=[lengths],
    )


def _fitted(format: Format, case: Case, max_abs: float | None) -> Case:
    arrays = dict(case.arrays)
    for name, role in case.roles.items():
        if not isinstance(role, ExampleRole):  # a cotangent
            values = wide(arrays[name])
            largest = np.abs(values).max(-1, keepdims=True) if values.ndim > 1 else np.abs(values)
            arrays[name] = format.round(values / np.maximum(largest / LARGEST_COTANGENT, 1))
        elif max_abs and role.free:
            arrays[name] = np.asarray(role.format(format).saturate(wide(arrays[name]), max_abs))
    return within_roles(format, case.with_arrays(**arrays))


def by_weights(op: Op) -> Op | None:
    """The gradient by a module's parameters, if the op's reference is one that has any."""
    module = op.expect.reference.module if isinstance(op.expect, Recorded) else None
    weights = (
        {name: each for name, each in module.named_parameters() if each.requires_grad}
        if module
        else {}
    )
    if not weights:
        return None
    returns, lengths = {}, dict(op.lengths)
    for name, weight in weights.items():
        output = "d_" + re.sub(r"\W", "_", name)
        output += "_" * sum(each.startswith(output) for each in returns) * (output in returns)
        axes = {f"{output}.{axis}": length for axis, length in enumerate(weight.shape)}
        returns[output], lengths = " ".join(axes), lengths | axes
    gradient = replace(
        op, gradient_inputs=(), gradient_name=f"{op.name}_parameter_grad"
    ).differentiated()
    return replace(gradient, returns=returns, lengths=lengths, weights=tuple(weights))
