"""The op that a reference and its example arguments define."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.arrays import as_array
from ..core.dtypes import FORMATS, Array, Format, is_float, row_sizes, wide
from ..core.errors import UsageError
from ..core.layouts import CONTIGUOUS, layout_with
from ..core.naming import Outline, dtype_name, literal, parameters_of
from ..core.program import Kind, Program
from ..core.signatures import Shape
from ..inputs import example_inputs
from ..inputs.case import Case
from ..inputs.example_roles import ExampleLogits, ExampleRole, Factor, Uses, role_of
from ..inputs.source import COSTLY, Source, within_roles
from ..ops.op import Op
from ..recording.results import keys_of
from .reference import Reference, libraries
from .reference_ops import Calling, Recorded, expectation
from .unused import unused_slots

# Values in one step of the reference. Larger examples are searched in the kernel's own process.
LARGEST_ON_THE_HOST = 2**22
LARGEST_TILE = 2**16
TILE_LENGTHS = (509, 61, 7, 3, 1)  # primes, so that no block of a kernel repeats as a tile does
# Values, over all steps, that one turn of the samplers may cost; but there are never fewer of them.
WORK, FEWEST_SAMPLERS = 2**25, 24
# Each step past so many, as in a loop over tokens, takes as long as this many values do.
MANY_STEPS, STEP_WORK = 200, 2**10
# A snippet and the code that calls a kernel have these names already.
TAKEN = {
    *("np", "torch", "jax", "sys"),
    *("f", "g", "out", "kernel", "native", "to", "backward", "floats", "listed"),
}
# A cotangent as large as those of the ops would overflow the gradient of a dense product.
LARGEST_COTANGENT = 16.0
# Times a norm's faintest values, a smaller one would underflow in one order of steps or another.
LEAST_BESIDE_A_NORM = 2.0**-50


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
        raise UsageError("--like needs an example array of floats, or a module as the reference.")
    return min(floats, key=lambda name: FORMATS[name].precision)


def is_large(shapes: Iterable[Shape]) -> bool:
    return any(math.prod(shape) > LARGEST_ON_THE_HOST for shape in shapes)


def tile_shape(shape: Shape) -> Shape:
    """Its rows stay whole, unless there would then be only one or two."""
    tile = list(shape)
    for length in TILE_LENGTHS:
        for axis in range(len(shape) - (len(shape) > 1)):
            if math.prod(tile) > LARGEST_TILE and (length > 1 or tile[-1] < LARGEST_TILE // 4):
                tile[axis] = min(tile[axis], length)
    return tuple(tile)


def _with_values(example: Any) -> Any:
    """An example from a saved run has none."""
    if not isinstance(example, Outline):
        return example
    name = example.dtype
    return np.zeros(example.shape, FORMATS[name].dtype if name in FORMATS else name)


def array_of(example: Any, in_tiles: bool) -> Array:
    if in_tiles:
        example = example[tuple(map(slice, tile_shape(tuple(example.shape))))]
    array = np.array(as_array(example), order="C")
    return np.where(np.isnan(array), 0, array).astype(array.dtype) if is_float(array) else array


def layout_of(example: Any) -> str:
    """An example's own strides, unless its values overlap or lie in reverse."""
    if not hasattr(example, "stride") and not isinstance(example, np.ndarray):
        return CONTIGUOUS
    if isinstance(example, np.ndarray):
        return layout_with(example.shape, [each // example.itemsize for each in example.strides])
    return layout_with(tuple(example.shape), example.stride())


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """The reference's own, where they can be used."""
    function = getattr(function, "func", function)
    declared = parameters_of(getattr(function, "forward", function)) or []
    names = [each.name for each in declared if each.kind < each.VAR_POSITIONAL]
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
    given = {at: _with_values(each) for at, each in enumerate(examples) if dtype_name(each)}
    if empty := [tuple(each.shape) for each in given.values() if 0 in each.shape]:
        raise UsageError(f"An example has the shape {empty[0]}, which holds no values.")
    calling = Calling(constants={at: each for at, each in enumerate(examples) if at not in given})
    large = is_large(each.shape for each in given.values())
    arrays = {at: each if large else array_of(each, False) for at, each in given.items()}
    arguments = calling.arguments(list(arrays.values()))
    reference, tree, record = Reference.find(
        call, arguments, [library] if library else libraries(call, examples), device
    )
    reference.check_repeatable(arguments, record)
    steps = record.steps if isinstance(record, Program) else []
    computed = (x.shape for x in steps if x.varies and x.kind not in (Kind.GIVEN, Kind.VIEW))
    if large := large or is_large([*computed, *record.shapes]):
        arrays = {at: array_of(each, in_tiles=True) for at, each in given.items()}
    dtype = tested_dtype([*examples, *weights_of(call, examples)])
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
    sizes = {at: math.prod(each.shape) for at, each in given.items()}
    most = max((sizes[at] for at in floats), default=0)
    last = max((at for at in floats if sizes[at] == most), default=None)
    with np.errstate(all="ignore"):
        kinds = {at: role_of(each, at, uses, sizes[at] == most) for at, each in arrays.items()}
    rows = (
        given[at].shape[axis]
        for at, (kind, axis) in kinds.items()
        if kind.free and arrays[at].ndim and (axis >= 0 or at == last)
    )
    n = next(rows, None)  # reports give this as the length of a row
    roles: dict[str, ExampleRole] = {}
    for at, array in arrays.items():
        kind, axis = kinds[at]
        roles[names[at]] = kind(
            axes(names[at], given[at].shape),
            example=array,
            dtype=None if array.dtype.name == dtype else array.dtype.name,
            axis=axis,
            averaged=at in uses.averaged,
            normalised=at in uses.averaged and uses.has_norms,
            layout=CONTIGUOUS if large else layout_of(examples[at]),
            unused=unused_slots(reference, arguments, at) if kind is Factor and not large else None,
        )
    shapes = record.shapes
    outputs = [f"out{at}" for at in range(len(shapes))] if shapes[1:] else ["out"]
    returns = {output: axes(output, shape) for output, shape in zip(outputs, shapes, strict=True)}
    wanted = [names[at] for at in arrays if getattr(examples[at], "requires_grad", False)]
    work = record.work + sum(sizes.values()) + STEP_WORK * max(0, len(steps) - MANY_STEPS)
    turns = max(FEWEST_SAMPLERS, WORK // work)
    if is_task or (large and device in (None, "cpu")) or not floats:
        work += sum(step.size for step in steps if step.kind is Kind.GIVEN) // 4  # its weights
        # Enough for ordinary values, the examples, and each argument once sparse and once huge.
        turns = max(2 + 2 * len(floats), WORK // work)
    return Op(
        name,
        roles,
        returns,
        expectation(reference, calling),
        replace(
            _source(roles, lengths, turns, large),
            cost=work if floats else max(work, COSTLY + 1),
            examples=tuple(given.values()),
        ),
        logits=None,
        gradient_inputs=tuple(
            wanted or (names[at] for at, array in floats.items() if array.size > 1)
        ),
        lengths=lengths,
        literals={place: literal(value) for place, value in calling.constants.items()},
        integer_outputs=tuple(itertools.compress(outputs, record.are_integers)),
        result_keys=keys_of(tree),
    )


def weights_of(reference: Any, examples: Sequence[Any]) -> list[Any]:
    """A module's first parameter, which tells its dtype where the examples are only tokens."""
    module = getattr(reference, "func", reference)
    if any(map(holds_floats, examples)) or not hasattr(module, "named_parameters"):
        return []
    return list(itertools.islice(module.parameters(), 1))


def _source(
    roles: Mapping[str, ExampleRole], lengths: Mapping[str, int], turns: int, large: bool
) -> Source:
    ways = example_inputs.samplers(roles, in_tiles=large).items()
    few = f"the reference takes so much work that only {turns} of {len(ways)} inputs were tried"
    return Source(
        note=few if turns < len(ways) else "",
        is_large=large,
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
    has_norms = any(isinstance(x, ExampleRole) and x.normalised for x in case.roles.values())
    least = LEAST_BESIDE_A_NORM if has_norms else math.ulp(0)
    for name, role in case.roles.items():
        if not isinstance(role, ExampleRole):  # a cotangent
            sizes = row_sizes(arrays[name])
            excess = np.where(sizes > 0, sizes / sizes.clip(least, LARGEST_COTANGENT), 1)
            arrays[name] = format.round(wide(arrays[name]) / excess)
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
    returns, lengths = dict[str, str](), dict(op.lengths)
    for name, weight in weights.items():
        output = "d_" + re.sub(r"\W", "_", name)
        while output in returns:  # as a.b and a_b are
            output += "_"
        axes = {f"{output}.{axis}": length for axis, length in enumerate(weight.shape)}
        returns[output], lengths = " ".join(axes), lengths | axes
    gradient = replace(
        op, gradient_inputs=(), gradient_name=f"{op.name}_parameter_grad"
    ).differentiated()
    return replace(gradient, returns=returns, lengths=lengths, weights=tuple(weights))
