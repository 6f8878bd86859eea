"""A reference in the place of an op's formula."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ..budgets.bounded import Bounded
from ..budgets.precision import Precision
from ..core import program
from ..core.arrays import as_array
from ..core.dtypes import FORMATS, Array, Format, floats_as, is_float, row_sizes
from ..core.errors import RefusedError, UsageError, describe
from ..core.program import Opaque, Program
from ..core.records import REALISTIC_COTANGENT
from ..core.signatures import Shape
from ..inputs.case import Case
from ..inputs.roles import Cotangent, scaled_down
from ..inputs.source import Fit
from ..ops import OPS
from ..ops.derived import Formula
from ..ops.op import Expect, Op
from ..recording.results import flattened, keys_of
from .reference import FORMULA, Reference, libraries

# With more steps for each logit than this, the sweep's longest row would take a fifth of the time.
HEAVY, LONGEST_IF_HEAVY = 8, 131073


@dataclass(frozen=True)
class Calling:
    """How a case's arrays become a reference's arguments."""

    transposed: bool = False  # under --axis 0 it is called as the kernel is, with rows as columns
    constants: Mapping[int, Any] = field(default_factory=dict)  # by their places in the call

    def arguments(self, arrays: Sequence[Any]) -> list[Any]:
        given = [each.T if self.transposed else each for each in arrays]
        for place, value in sorted(self.constants.items()):
            given.insert(place, value)
        return given

    def places(self, op: Op) -> dict[str, int]:
        """Of the op's arrays, in the call."""
        count = len(op.roles) + len(self.constants)
        free = (place for place in range(count) if place not in self.constants)
        return dict(zip(op.roles, free, strict=True))


@dataclass(frozen=True)
class Recorded:
    """What an op should return, according to a reference that is recorded, or only called."""

    reference: Reference
    calling: Calling
    # By op: its last record, and all that decided the steps in that.
    _last: dict[str, tuple[object, Program]] = field(default_factory=dict, compare=False)

    def record(self, op: Op, precision: Precision, case: Case) -> Program | Opaque:
        record = self.unshaped(op, case)
        shapes = op.signature.shapes([each.shape for each in case.arguments])
        _check_shapes(op, record.shapes, shapes)
        return _reshaped(record, shapes, self.calling.transposed)

    def unshaped(self, op: Op, case: Case) -> Program | Opaque:
        """With its outputs as the reference returns them."""
        forward, reference = op.forward or op, self.reference
        arguments = self.calling.arguments([case[name] for name in forward.roles])
        if op.forward:
            places = self.calling.places(forward)
            weights = [reference.module.get_parameter(name) for name in op.weights]
            reference = reference.differentiated(
                len(arguments), [places[name] for name in op.gradient_inputs], weights
            )
            arguments += self._cotangents(op, case)
        # Recording takes as long as judging, and a search sends one shape many times.
        is_small = all(isinstance(x, np.ndarray) for x in case.arguments)
        key = is_small and [(x.shape, x.dtype, is_float(x) or x.tobytes()) for x in case.arguments]
        if key and op.name in self._last and self._last[op.name][0] == key:
            return self._last[op.name][1].with_floats(arguments)
        record = reference.record(arguments)[1]
        if key and isinstance(record, Program) and not record.is_for_these_values:
            self._last[op.name] = key, record
        return record

    def _cotangents(self, op: Op, case: Case) -> list[Array | None]:
        """One for each of the forward op's outputs. With none among its arguments, they are 1."""
        assert op.forward
        given: Iterable[Array] = (case[name] for name in op.signature.cotangents)
        if not op.signature.cotangents:
            shapes = op.forward.signature.shapes([case[name].shape for name in op.forward.roles])
            given = map(np.ones, shapes)
        turned = iter(Calling(self.calling.transposed).arguments(list(given)))
        integers = op.forward.integer_outputs
        return [None if name in integers else next(turned) for name in op.forward.returns]


def expectation(reference: Reference, calling: Calling) -> Expect:
    if reference.library != FORMULA:
        return Recorded(reference, calling)

    def outputs(op: Op, arguments: Mapping[str, Any]) -> list[Bounded]:
        arrays = [
            each.copy() if isinstance(each, np.ndarray) else each for each in arguments.values()
        ]
        try:
            _, results = flattened(reference.call(*calling.arguments(arrays)))
        except (ValueError, IndexError) as error:
            raise RefusedError(f"The reference raised {describe(error)}") from error
        shapes = op.signature.shapes([each.shape for each in arrays])
        _check_shapes(op, [each.shape for each in results], shapes)
        by_rows = (each.T if calling.transposed else each for each in results)
        return [each.reshape(shape) for each, shape in zip(by_rows, shapes, strict=True)]

    return Formula(outputs, ieee=True)


def _check_shapes(op: Op, found: Sequence[Shape], shapes: Sequence[Shape]) -> None:
    if list(map(math.prod, shapes)) != list(map(math.prod, found)):
        # Under --like, only the shrinker tries other shapes.
        raise (RefusedError if op.lengths else UsageError)(
            f"The reference returns {list(found)} where {list(shapes)} would follow from its "
            "first call. Fix the arguments' shapes with --like."
        )


def _reshaped(
    record: Program | Opaque, shapes: Sequence[Shape], transposed: bool
) -> Program | Opaque:
    """With its outputs by rows, as the op has them."""

    def by_rows(outputs: Sequence[Array]) -> list[Array]:
        pairs = zip(outputs, shapes, strict=True)
        return [(each.T if transposed else each).reshape(shape) for each, shape in pairs]

    if isinstance(record, Opaque):
        return Opaque(
            lambda *given: by_rows(record.call(*given)), record.arguments, by_rows(record.true)
        )
    outputs = record.outputs
    if transposed:
        outputs = [program.permuted(each, range(len(each.shape))[::-1]) for each in outputs]
    return Program(list(map(program.reshaped, outputs, shapes)))


def with_reference(op: Op, call: Any, case: Case, transposed: bool, device: str | None) -> Op:
    """The forward op, with whatever outputs the reference has for this case."""
    calling = Calling(transposed)
    try:
        reference, tree, record = Reference.find(
            call, calling.arguments(case.arguments), libraries(call, ()), device
        )
    except RefusedError as error:
        raise UsageError(
            f"{error}\nThey come from --op {op.name}. Choose another op, declare the row lengths "
            "that it takes with --n, or give examples with --like."
        ) from error.__cause__
    reference.check_repeatable(calling.arguments(case.arguments), record)
    returns = _returns(op, case, [shape[::-1] if transposed else shape for shape in record.shapes])
    effort = max(op.effort, record.work // op.view.table(case).size)
    inputs = replace(op.inputs, fit=partial(_with_realistic_cotangents, op.inputs.fit))
    if effort > HEAVY:
        inputs = replace(inputs, longest=min(inputs.longest, LONGEST_IF_HEAVY))
    if op.signature.by_rows and not all(returns.values()):  # it sums over the batch
        inputs = replace(inputs, batch_rows=OPS["mean_cross_entropy"].inputs.batch_rows)
    found = replace(
        op,
        expect=expectation(reference, calling),
        returns=returns,
        integer_outputs=tuple(itertools.compress(returns, record.are_integers)),
        result_keys=keys_of(tree),
        inputs=inputs,
        effort=effort,
        accurate=False,
    )
    return replace(found, rows_interact=found.pooled or not _rows_are_independent(found, case))


def _with_realistic_cotangents(fit: Fit, format: Format, case: Case, max_abs: float | None) -> Case:
    """An op's formula knows where larger ones overflow. A reference's noise does not."""
    for name in (name for name, role in case.roles.items() if isinstance(role, Cotangent)):
        excess = row_sizes(case[name]) / REALISTIC_COTANGENT
        case = case.with_arrays(**{name: scaled_down(format, case[name], excess)})
    return fit(format, case, max_abs)


def _returns(op: Op, case: Case, shapes: Sequence[Shape]) -> Mapping[str, str]:
    if tuple(shapes) == op.signature.shapes([each.shape for each in case.arguments]):
        return op.returns
    sizes, returns = case.sizes, {}
    for at, shape in enumerate(shapes):
        axes: list[str] = []
        for length in (length for length in shape if length > 1):
            fitting = [axis for axis in sizes if sizes[axis] == length and axis not in axes]
            if not fitting:
                raise UsageError(
                    f"The reference returns shape {shape} for {op.name}'s arguments of "
                    f"{[each.shape for each in case.arguments]}, which is made of other axes than "
                    "theirs. Fix the arguments' shapes with --like."
                )
            axes.append(fitting[0])
        returns[f"out{at}" if shapes[1:] else "out" if "y" in op.roles else "y"] = " ".join(axes)
    return returns


def _rows_are_independent(op: Op, case: Case) -> bool:
    """Whether rows alone give what they gave together, even beside a row that is far larger."""
    if not op.signature.by_rows or case.rows < 3:
        return False

    def true(rows: Case) -> Array:
        return as_array(op.expect.record(op, Precision.of(FORMATS["float64"]), rows).true[0])

    x = floats_as(case["x"], np.float64).copy()
    x[-1] += 1e12  # which a maximum over the whole batch would shift the others by
    with np.errstate(all="ignore"):
        for batch in (case, case.with_arrays(x=x)):
            together = true(batch)
            for rows in np.split(np.arange(case.rows), [1, 2]):
                try:
                    alone = true(batch.take("rows", rows))
                except UsageError:  # its output changes shape
                    return False
                if not np.allclose(alone, together[rows], 1e-9, 0, equal_nan=True):
                    return False
    return True
