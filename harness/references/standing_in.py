"""An op whose formula is a reference. Its arguments, inputs and domain stay the op's own."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..core.dtypes import FORMATS, Array, Format
from ..core.errors import UsageError
from ..core.naming import Outline
from ..core.settings import Settings
from ..core.signatures import Shape
from ..formula import Bounded
from ..formula.bounded import Arithmetic
from ..formula.evaluation import plan
from ..formula.precision import Precision
from ..formula.traced import Argument, stored, whole
from ..ops import OPS
from ..ops.case import Case
from ..ops.draw import Draw
from ..ops.op import Op
from ..oracle.plain import Plain
from .reference import Reference, RefusedError, Trace

# The first call's sizes differ, so that an output's shape shows which axes it has.
SAMPLE_ROWS, SAMPLE_N, SAMPLE_BATCH, SAMPLE_HEADS = 11, 13, 3, 2

# With more steps for each logit than this, the sweep's longest row would take a fifth of the time.
HEAVY, LONGEST_IF_HEAVY = 8, 131073


@dataclass(frozen=True)
class Referenced(Op):
    reference: Reference = field(kw_only=True)
    # Whether each row's result is known to depend on that row alone.
    independent_rows: bool = False
    transposed: bool = False  # under --axis 0 it is called as the kernel is, with rows as columns
    constants: Mapping[int, Any] = field(default_factory=dict)  # by their places in the call

    @cached_property
    def pooled(self) -> bool:
        return not self.independent_rows or super().pooled

    def second_check(self, case: Case) -> Callable[[Array], Array] | None:
        return None

    @cached_property
    def places(self) -> dict[str, int]:
        """Of the forward op's arrays, in the call."""
        names = (self.forward or self).roles
        free = (at for at in range(len(names) + len(self.constants)) if at not in self.constants)
        return dict(zip(names, free, strict=True))

    def called_with(self, arrays: Mapping[str, Array]) -> list[Any]:
        given = {
            at: arrays[name].T if self.transposed else arrays[name]
            for name, at in self.places.items()
        }
        return [value for _, value in sorted({**given, **self.constants}.items())]

    def trace(self, format: Format, arrays: Mapping[str, Array]) -> Trace:
        arguments = self.called_with(arrays)
        for name, at in self.places.items():
            if (dtype := self.roles[name].dtype or format.name) in FORMATS:
                arguments[at] = Outline(dtype, arguments[at].shape)
        return self.reference.traced(arguments)

    def defined(self, format: Format, case: Case) -> bool:
        try:
            self.trace(format, case.arrays)
        except RefusedError:  # as topk(2) does on rows of one
            return False
        return True

    def evaluate(self, arithmetic: Arithmetic, arrays: Mapping[str, Array]) -> Sequence[Bounded]:
        arithmetic = replace(arithmetic, backward=bool(self.forward), ieee=True)
        try:
            trace, given = self.trace(arithmetic.precision.inputs, arrays), self.called_with(arrays)
        except RefusedError:
            shapes = self.signature.shapes([arrays[name].shape for name in self.roles])
            return [arithmetic.exact(np.zeros(each)).allowing(np.array(np.inf)) for each in shapes]
        shapes = (self.forward or self).signature.shapes(
            [arrays[name].shape for name in self.places]
        )
        if list(map(math.prod, shapes)) != list(map(math.prod, trace.shapes)):
            raise UsageError(
                f"The reference returns {trace.shapes} where {list(shapes)} would follow from its "
                "first call. Fix the arguments' shapes with --like."
            )
        floats = {
            at: stored(arithmetic, given[at]) if dtype else arithmetic.exact(given[at])
            for name, at in self.places.items()
            if (dtype := self.roles[name].dtype) in (None, *FORMATS)
        }
        if not self.forward:
            outputs = map(self._by_rows, trace.evaluate(arithmetic, floats))
            return [output.reshape(shape) for output, shape in zip(outputs, shapes, strict=True)]
        weights = [arrays[name] for name in self.signature.cotangents] or map(np.ones, shapes)
        cotangents = [self._by_rows(arithmetic.exact(each)) for each in weights]
        by = [self.places[name] for name in self.by]
        return list(map(self._by_rows, trace.gradients(arithmetic, floats, by, cotangents)))

    def _by_rows(self, x: Bounded) -> Bounded:
        return x.mT if self.transposed and x.ndim == 2 else x

    def verify(self, case: Case) -> None:
        by = [self.places[name] for name in self.by] if self.forward else []
        self.reference.verify(self.called_with(case.arrays), by)


def sample(op: Op, settings: Settings) -> Case:
    """Ordinary arguments, within the declared limits."""
    n = max(settings.n, default=min(SAMPLE_N, settings.max_n or SAMPLE_N))
    rows = n if settings.square else min(SAMPLE_ROWS, settings.max_rows or SAMPLE_ROWS)
    draw = Draw(np.random.default_rng(0), FORMATS["float64"], rows, n)
    with np.errstate(all="ignore"):
        sizes = {"batch": SAMPLE_BATCH, "heads": SAMPLE_HEADS}
        return op.fit(draw.format, op.drawn(draw, 2 * draw.noise(), sizes), None)


def standing_in(op: Op, reference: Reference, case: Case, transposed: bool) -> Referenced:
    """The forward op, with whatever outputs the reference has for this case."""
    kind: type[Referenced] = Referenced
    if type(op) is not Op:  # it keeps its own ways to hold and to draw logits
        kind = type(type(op).__name__, (Referenced, type(op)), {})
    own = {each.name: getattr(op, each.name) for each in fields(op)}
    found = replace(kind(**own, reference=reference, transposed=transposed), accurate=False)
    try:
        trace = found.trace(FORMATS["float64"], case.arrays)
    except RefusedError as error:
        raise UsageError(
            f"{error}\nThey come from --op {op.name}. Choose another op, declare the row lengths "
            "that it takes with --n, or give examples with --like."
        ) from error.__cause__
    shapes = [shape[::-1] if transposed else shape for shape in trace.shapes]
    found = replace(
        found,
        returns=_returns(op, case, shapes),
        effort=max(op.effort, trace.work // op.logits(case).size),
    )
    if found.effort > HEAVY:
        found = replace(found, longest=min(op.longest, LONGEST_IF_HEAVY))
    if op.signature.by_rows and not all(found.returns.values()):  # it sums over the batch
        found = replace(found, height=OPS["mean_cross_entropy"].height)
    found.verify(case)
    return replace(found, independent_rows=_rows_are_independent(found, case, trace))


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


def _rows_are_independent(op: Referenced, case: Case, trace: Trace) -> bool:
    """No float crosses between rows in the trace, and rows alone give what they gave together.

    The second catches what the trace has built in: labels, positions and counts.
    """
    if replace(op, independent_rows=True).pooled or not op.signature.by_rows or case.rows < 3:
        return False
    (output,) = trace.outputs
    axis, row = (-1 if op.transposed else 0), range(1, 2)
    region = list(whole(output.shape))
    region[axis] = row
    reads = (task for task in plan([(output, tuple(region))]) if isinstance(task.array, Argument))
    if any(task.region[axis] != row for task in reads):
        return False
    arithmetic = Arithmetic(Plain, Precision.of(FORMATS["float32"]))
    with np.errstate(all="ignore"):
        (together,) = op.evaluate(arithmetic, case.arrays)
        for rows in np.split(np.arange(case.rows), [1, 2]):
            try:
                (alone,) = op.evaluate(arithmetic, case.take("rows", rows).arrays)
            except UsageError:  # its output changes shape
                return False
            if not np.allclose(alone.value.rough, together.value.rough[rows], 1e-9, 0, True):
                return False
    return True
