"""Draw, call and judge large arguments in the kernel's own process, and on its device."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..budgets.precision import Precision
from ..core.arrays import AnyArray, as_array, as_tensor, beside, is_tensor, namespace
from ..core.dtypes import Array
from ..core.errors import UsageError, describe
from ..core.naming import dtype_name
from ..core.program import Opaque, Program
from ..diagnosis.memory import cause_in_memory
from ..implementations.kernel import LocalKernel, Outcome
from ..inputs.case import Case
from ..judging.blaming import cause_of
from ..judging.closeness import blindness
from ..judging.comparison import Comparison
from ..judging.mismatch import Mismatch
from ..judging.noise_test import ONE_TEST, SCREENING
from ..judging.pairing import Output, check_kinds
from ..judging.sampling import sample
from ..ops.op import Op
from ..recording.results import OpaqueError
from ..references.examples import tile_shape
from ..references.reference import Reference
from ..references.reference_ops import Recorded
from .job import Plan

SMALL_SAMPLE = 2**18
SCHEDULE = replace(SCREENING, runs=ONE_TEST.runs, gives_up_from=ONE_TEST.gives_up_from)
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

    def as_a_finding(self) -> dict[str, Any]:
        assert self.mismatch
        worst, failure = self.mismatch.worst, " ".join(self.mismatch.failure().split())
        return {
            "kind": "inaccurate" if math.isfinite(worst.got) else "nonfinite",
            "symptom": f"at its own shape, {failure.rstrip('.')}",
            **{"got": worst.got, "expected": worst.true, "allowed": worst.allowed},
            **dict.fromkeys(("budget_used", "worst_budget_used"), self.mismatch.used),
            **(self.cause or {}),
        }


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
        record = record_of(forward, Precision.of(kernel.spec.format), arrays)
        floats = (not is_integer for is_integer in record.are_integers)
        for shape in itertools.compress(record.shapes, floats):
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
    op, precision = plan.op, Precision.under(plan.spec.settings, plan.spec.format)
    record, outputs = record_of(op, precision, arrays), {}
    for at, (name, y, shape) in enumerate(zip(op.returns, results, record.shapes, strict=True)):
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
        return Outcome(failure="exception", message=describe(error))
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
    part = sample(comparison, seed) if isinstance(comparison.record, Program) else None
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
