"""Draw, call and judge large arguments in the kernel's own process, and on its device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..budgets.precision import Precision
from ..core import cutting
from ..core.arrays import AnyArray, as_array, as_tensor, beside, is_on_host, is_tensor, namespace
from ..core.dtypes import Array
from ..core.errors import UsageError
from ..core.naming import dtype_name
from ..core.program import Opaque, Program, plain_arithmetic
from ..diagnosis.memory import cause_in_memory
from ..implementations.kernel import LocalKernel, Outcome
from ..inputs.case import Case
from ..judging.blaming import cause_of
from ..judging.closeness import blindness
from ..judging.comparison import Comparison
from ..judging.mismatch import Mismatch
from ..judging.noise_test import ONE_TEST, SCREENING
from ..judging.pairing import Output, check_kinds
from ..noise.pieces import Piece
from ..ops.op import Op
from ..recording.results import OpaqueError
from ..references.examples import tile_shape
from ..references.reference import Reference
from ..references.reference_ops import Recorded, shapes_of, work_of
from .job import Plan

# The values that the reference may compute for one input. Past that, some rows stand for all.
MOST_ON_A_CPU, MOST_ON_A_GPU = 2**25, 2**33
SMALL_SAMPLE = 2**18
FEWEST_POSITIONS = 3  # along an axis: the first, the last, and one between
SCHEDULE = replace(
    SCREENING, runs=ONE_TEST.runs, gives_up_from=ONE_TEST.gives_up_from, settles_at=1
)
Tiles = Mapping[str, Array]  # by name, arrays that are repeated in the place of the examples
_called: dict[LocalKernel, tuple[list[AnyArray], list[AnyArray]]] = {}  # arguments and results


@dataclass(frozen=True)
class Summary:
    """All that leaves the kernel's process."""

    judged: int = 0  # values
    used: float = 0.0  # the largest share of budget
    mismatch: Mismatch | None = None  # of the first output that failed
    cause: Mapping[str, Any] | None = None  # a finding's fields
    blindness: str = ""


def repeated(tile: AnyArray, shape: Sequence[int]) -> AnyArray:
    for axis, length in enumerate(shape):
        if tile.shape[axis] != length:
            positions = beside(tile, np.arange(length) % tile.shape[axis])
            tile = namespace(tile).take(tile, positions, axis=axis)
    return tile


def _arguments(kernel: LocalKernel, op: Op, tiles: Tiles, own_batch: bool) -> list[AnyArray]:
    """Fresh arrays, on the kernel's device."""
    forward, device = op.forward or op, kernel.spec.settings.device or "cpu"
    own = forward.inputs.own_batch if own_batch else None
    examples = [x for x in (own.draw() if own else forward.inputs.examples) if dtype_name(x)]
    arrays = []
    for (name, role), x in zip(forward.roles.items(), examples, strict=True):
        dtype = role.dtype or kernel.spec.dtype
        if name in tiles:
            x = repeated(
                as_tensor(tiles[name]).to(device) if is_tensor(x) else tiles[name], x.shape
            )
        elif is_tensor(x):
            x = x.detach().to(device, getattr(namespace(x), dtype), copy=not own)
        else:
            x = np.array(x, dtype)
        arrays.append(x)
    if op.signature.cotangents:
        shapes = shapes_of(record_of(forward, Precision.of(kernel.spec.format), arrays))
        floats = (
            x
            for x, name in zip(shapes, forward.returns, strict=True)
            if name not in forward.integer_outputs
        )
        for shape in floats:
            tile = np.random.default_rng(0).standard_normal(tile_shape(shape))
            arrays.append(repeated(beside(arrays[0], kernel.spec.format.round(tile)), shape))
    return arrays


def record_of(op: Op, precision: Precision, arrays: Sequence[AnyArray]) -> Program | Opaque:
    """At any batch, whatever the examples' is."""
    if isinstance(op.expect, Recorded):
        return op.expect.unshaped(op, Case(op.roles, dict(zip(op.roles, arrays, strict=True))))
    case = Case(op.roles, dict(zip(op.roles, map(as_array, arrays), strict=True)))
    return op.expect.record(op, precision, case)


def comparison_of(
    plan: Plan, arrays: Sequence[AnyArray], results: Sequence[AnyArray]
) -> Comparison:
    """Raises AssertionError if the results are not of the reference's shapes and kinds."""
    op, settings = plan.op, plan.spec.settings
    precision = Precision.of(plan.spec.format, settings.grade, settings.inside, settings.accuracy)
    record, outputs = record_of(op, precision, arrays), {}
    for at, (name, y, shape) in enumerate(zip(op.returns, results, shapes_of(record), strict=True)):
        kept_an_axis = tuple(y.shape) == (*shape, 1)
        outputs[at] = Output(name, y.reshape(shape) if kept_an_axis else y)
    check_kinds(outputs, record)
    return Comparison(record, outputs, precision, op.signature.call, SCHEDULE)


def call(kernel: LocalKernel, tiles: Tiles, own_batch: bool) -> Outcome:
    """It has no values, which stay here for `judge`."""
    _called.clear()
    op = Plan("", kernel.spec).op
    try:
        arrays = _arguments(kernel, op, tiles, own_batch)
    except (RuntimeError, MemoryError) as error:
        return Outcome(failure="exception", message=f"{type(error).__name__}: {error}")
    sums = list(map(_checksum, arrays))
    results, outcome = kernel.on_its_own_arrays(arrays)
    mutated = tuple(x for x, a, s in zip(op.roles, arrays, sums, strict=True) if _checksum(a) != s)
    if mutated:
        arrays = _arguments(kernel, op, tiles, own_batch)
    if not outcome.failure:
        _called[kernel] = arrays, results
    return replace(outcome, mutated=mutated)


def _checksum(x: AnyArray) -> bytes:
    """Of values from all over it."""
    return as_array(x[tuple(slice(0, n, 1 + n // 16) for n in x.shape)]).tobytes()


def judge(kernel: LocalKernel, seed: int) -> Summary | Outcome:
    """The last call. An outcome says that its results have the wrong shapes."""
    arrays, results = _called.pop(kernel)
    try:
        comparison = comparison_of(Plan("", kernel.spec), arrays, results)
    except AssertionError as error:
        return Outcome(failure="wrong-output", message=str(error), misshapen=True)
    most = MOST_ON_A_CPU if all(map(is_on_host, results)) else MOST_ON_A_GPU
    part = sample(comparison, seed, most) if isinstance(comparison.record, Program) else None
    mismatches = comparison.mismatches(part)
    failed = next((each for each in mismatches.values() if each.failed), None)

    def outcome() -> object:
        again, _ = kernel.on_its_own_arrays(arrays)
        return [as_array(as_tensor(y).sum(-1)).tobytes() for y in again]

    cause = None
    if failed and kernel.binding.runner and not kernel.spec.settings.in_place:
        cause = cause_in_memory(kernel.binding.runner, outcome)
    return Summary(
        sum(each.size for each in mismatches.values()),
        max(each.used for each in mismatches.values()),
        failed,
        (cause or cause_of(comparison, mismatches)) if failed else None,
        blindness(list(mismatches.values())),
    )


def sample(comparison: Comparison, seed: int, most: int) -> Piece:
    """Rows from each leading axis in turn, the first and the last among them, and one with NaN."""
    piece, rng = comparison.whole(), np.random.default_rng(seed)
    values = [comparison.outputs[at].value for at in piece.steps]
    shapes = [step.shape for step in piece.steps.values()]
    for axis in range(max(1, min(map(len, shapes)) - 1) if all(shapes) else 0):
        length, work = shapes[0][axis], work_of(piece.program)
        count = max(FEWEST_POSITIONS, length * most // max(work, 1))
        if count >= length or any(shape[axis] != length for shape in shapes):
            continue
        chosen = {0, length - 1, *rng.choice(length, count - 2, replace=False).tolist()}
        positions = tuple(sorted(chosen | set(_spoilt(values[0], axis))))
        smaller = piece.cut([cutting.along(x.shape, axis, positions) for x in piece.steps.values()])
        piece = smaller if work_of(smaller.program) < 0.9 * work else piece
    return piece


def _spoilt(x: AnyArray, axis: int) -> list[int]:
    """The first position along the axis that has NaN."""
    others = tuple(at for at in range(x.ndim) if at != axis)
    with plain_arithmetic():
        largest = as_array(namespace(x).max(x, axis=others) if others else x)
    return [int(at) for at in np.flatnonzero(largest != largest)[:1]]


def results_for(kernel: LocalKernel, arrays: Sequence[Array]) -> list[Array] | Outcome:
    """Whatever their shapes are."""
    results, outcome = kernel.on_its_own_arrays([x.copy() for x in arrays])
    return outcome if outcome.failure else [as_array(y).copy() for y in results]


def is_plain_pytorch(kernel: LocalKernel) -> bool:
    """Whether PyTorch's own operators, as recorded, give its results: no kernel of its own does."""
    op, runner = Plan("", kernel.spec).op, kernel.binding.runner
    arrays = _arguments(kernel, op, {}, own_batch=False)
    results, _ = kernel.on_its_own_arrays(_arguments(kernel, op, {}, own_batch=False))
    try:
        _, record = Reference(runner.native, "torch").record(arrays, may_be_opaque=False)
    except (UsageError, OpaqueError):
        return False
    assert isinstance(record, Program)
    if any("::" in step.operator for step in record.steps):
        return False
    outputs = {at: Output("", y) for at, y in enumerate(results)}
    comparison = Comparison(record, outputs, Precision.of(kernel.spec.format), (), SCREENING)
    mismatches = list(comparison.mismatches(sample(comparison, 0, SMALL_SAMPLE)).values())
    return not any(each.failed for each in mismatches) and not blindness(mismatches)
