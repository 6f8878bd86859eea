"""The op that a reference and its example arguments define."""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..core.dtypes import FORMATS, Array, Format, is_float, wide
from ..core.errors import UsageError
from ..core.naming import Outline, dtype_name, literal
from ..core.signatures import Signature
from ..implementations.outputs import as_array
from ..ops.case import Case
from ..ops.draw import Draw
from ..ops.op import Sampler, Sizes
from . import example_inputs
from .example_roles import ExampleLogits, ExampleRole, Uses, role_of
from .reference import Reference, holds_floats
from .standing_in import Referenced

# Values in one step of the reference. The search makes hundreds of calls, and judges each whole.
LARGEST_STEP = 2**22
# Values, over all steps, that one turn of the samplers may cost; but there are never fewer of them.
WORK, FEWEST_SAMPLERS = 2**25, 24
# A snippet and the code that calls a kernel have these names already.
TAKEN = {"f", "g", "np", "torch", "jax", "kernel", "native", "out", "moved", "backward", "sys"}
# A cotangent as large as those of the ops would overflow the gradient of a dense product.
LARGEST_COTANGENT = 16.0


@dataclass(frozen=True)
class ExampleOp(Referenced):
    lengths: Mapping[str, int] = field(default_factory=dict)  # of every axis
    work: int = 0  # values in all the steps of one call

    @cached_property
    def signature(self) -> Signature:
        own = {axis for axes in self.returns.values() for axis in axes.split()}
        return replace(
            super().signature,
            others={},
            lengths={axis: self.lengths[axis] for axis in own},
            literals={place: literal(value) for place, value in self.constants.items()},
        )

    @cached_property
    def examples(self) -> dict[str, ExampleRole]:
        return {name: role for name, role in self.roles.items() if isinstance(role, ExampleRole)}

    @property
    def holds_logits(self) -> bool:
        return False

    @property
    def fixed_axes(self) -> tuple[str, ...]:
        return (*self.lengths, "n")

    @property
    def swept_sizes(self) -> Sequence[Sizes]:
        return [self.lengths]

    @cached_property
    def samplers(self) -> Mapping[str, Sampler]:
        ways = example_inputs.samplers(self.examples).items()
        count = max(FEWEST_SAMPLERS, WORK // (self.work * (3 if self.forward else 1)))
        return {name: partial(self._sampled, way) for name, way in itertools.islice(ways, count)}

    def _sampled(self, way: Callable[[Draw], dict[str, Array]], draw: Draw, sizes: Sizes) -> Case:
        arrays = way(draw)
        for name in self.signature.cotangents:
            shape = self._shape(name)
            table = replace(draw, rows=math.prod(shape[:-1]), n=shape[-1] if shape else 1)
            values = wide(self.roles[name].draw(table, np.empty((table.rows, table.n))))
            values /= np.maximum(np.abs(values).max(-1, keepdims=True) / LARGEST_COTANGENT, 1)
            arrays[name] = draw.format.round(values.reshape(shape))
        return Case(self.roles, arrays)

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.lengths[axis] for axis in self.roles[name].axes)

    def example(self, format: Format) -> Case:
        arrays = {name: role.rounded(format, role.example) for name, role in self.examples.items()}
        ones = {
            name: np.ones(self._shape(name), format.dtype) for name in self.signature.cotangents
        }
        return Case(self.roles, arrays | ones)

    def plain(self, format: Format, x: Array) -> Case:
        """It has no rows of logits to put these in."""
        return self.example(format)

    def logits(self, case: Case) -> Array:
        """All that the search draws, as one row: enough to tell how hard a case is."""
        drawn = [wide(case[name]).ravel() for name, role in self.examples.items() if role.free]
        return np.concatenate(drawn)[None]

    def fit(self, format: Format, case: Case, max_abs: float | None) -> Case:
        if any(case[name].shape != self._shape(name) for name in self.roles):
            return self.example(format)  # a baseline's reproducer, from other examples
        if max_abs:
            free = {name: role for name, role in self.examples.items() if role.free}
            case = case.with_arrays(
                **{
                    name: np.asarray(role.format(format).saturate(wide(case[name]), max_abs))
                    for name, role in free.items()
                }
            )
        return super().fit(format, case, max_abs)


def tested_dtype(examples: Sequence[Any]) -> str:
    """The narrowest, since a wider argument beside it is kept wide on purpose."""
    floats = [dtype_name(each) for each in examples if holds_floats(each)]
    if not floats:
        raise UsageError("--like needs at least one example array of floats.")
    return min(floats, key=lambda name: FORMATS[name].precision)


def array_of(example: Any) -> Array:
    name = dtype_name(example)
    check_size(tuple(example.shape))
    if isinstance(example, Outline):
        return np.zeros(example.shape, FORMATS[name].dtype if name in FORMATS else name)
    array = np.array(as_array(example), order="C")
    return np.where(np.isnan(array), 0, array).astype(array.dtype) if is_float(array) else array


def check_size(shape: tuple[int, ...]) -> None:
    if not 0 < math.prod(shape) <= LARGEST_STEP:
        raise UsageError(
            f"These examples lead to an array of {shape}. The search takes 1 to {LARGEST_STEP} "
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
    name: str, reference: Reference, examples: Sequence[Any], names: Sequence[str]
) -> ExampleOp:
    dtype = tested_dtype(examples)
    arrays = {at: array_of(each) for at, each in enumerate(examples) if dtype_name(each)}
    constants = {at: each for at, each in enumerate(examples) if at not in arrays}
    trace = reference.traced([arrays.get(at, each) for at, each in enumerate(examples)])
    for shape in (trace.widest, *trace.shapes):
        check_size(shape)

    lengths: dict[str, int] = {}

    def axes(owner: str, shape: Sequence[int], row_axis: int | None = None) -> str:
        own = [f"{owner}.{axis}" for axis in range(len(shape))]
        if row_axis is not None and own and "n" not in lengths:  # reports give its length
            own[row_axis] = "n"
        lengths.update(zip(own, shape, strict=True))
        return " ".join(own)

    uses = Uses.of(trace.tasks)
    most = max(array.size for array in arrays.values() if is_float(array))
    last = max(at for at, array in arrays.items() if is_float(array) and array.size == most)
    roles: dict[str, ExampleRole] = {}
    for at, array in arrays.items():
        with np.errstate(all="ignore"):
            kind, axis = role_of(array, at, uses, largest=array.size == most)
        roles[names[at]] = kind(
            axes(names[at], array.shape, axis if kind.free and (axis >= 0 or at == last) else None),
            example=array,
            dtype=None if array.dtype.name == dtype else array.dtype.name,
            axis=axis,
        )
    outputs = [f"out{at}" for at in range(len(trace.shapes))] if trace.shapes[1:] else ["out"]
    wanted = [names[at] for at in arrays if getattr(examples[at], "requires_grad", False)]
    floats = [names[at] for at, array in arrays.items() if is_float(array) and array.size > 1]
    return ExampleOp(
        name,
        reference.call,
        roles,
        {output: axes(output, shape) for output, shape in zip(outputs, trace.shapes, strict=True)},
        by=tuple(wanted or floats),
        masks=any(isinstance(role, ExampleLogits) for role in roles.values()),
        nan=False,
        domain="other shapes, integers and masks than the examples'",
        reference=reference,
        constants=constants,
        lengths=lengths,
        work=trace.work + sum(array.size for array in arrays.values()),
    )
