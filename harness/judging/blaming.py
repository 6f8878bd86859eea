"""The cause of a failure of `assert_close`, from the results at hand."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..blame.matching import blamed_on_one_input
from ..blame.observation import Observation, Suspect
from ..budgets.precision import Precision
from ..core.dtypes import FORMATS, Array
from ..core.errors import UsageError
from ..core.naming import dtype_name
from ..core.program import Program
from ..references.noise import noise_of
from ..references.reference import Reference
from ..references.reference_ops import work_of
from .approximate import for_outputs
from .mismatch import Mismatch
from .noise_test import SCREENING, judged

# Values that the reference computes. A larger call is cut down, and one that can't be has no cause.
SMALL, LARGEST = 2**14, 2**21


def blamed(
    reference: Reference,
    arguments: Sequence[Any],
    names: Sequence[str],
    program: Program,
    got: Mapping[int, Array],
    mismatches: Mapping[int, Mismatch],
    precision: Precision,
) -> Suspect | None:
    """The kernel's results and their mismatches go by their places among the reference's."""
    at, mismatch = next((at, each) for at, each in mismatches.items() if each.failed)
    index = list(mismatch.worst.index)
    for axis in range(len(index) - 1):
        length = mismatch.shape[axis]
        count = max(1, length * SMALL // work_of(program))
        if count >= length:
            continue
        span = slice(start := min(index[axis], length - count), start + count)
        fewer = [_cut(each, axis, length, span) for each in arguments]
        results = {place: _cut(each, axis, length, span) for place, each in got.items()}
        moved = [*index[:axis], index[axis] - start, *index[axis + 1 :]]
        if part := _same_there(reference, fewer, at, results[at], moved, mismatch.worst.true):
            arguments, program, index = fewer, part, moved
            got = {
                p: each
                for p, each in results.items()
                if each.shape == part.outputs[p].shape != got[p].shape
            }
    if work_of(program) > LARGEST or any(map(np.iscomplexobj, got.values())):
        return None
    program = Program([program.outputs[place] for place in got])
    formats = [FORMATS.get(each.dtype.name) for each in got.values()]
    precisions = [
        own.returning(each or precision.inputs)
        for own, each in zip(for_outputs(precision, program), formats, strict=True)
    ]
    outputs = judged(noise_of(program, precision), [*got.values()], precisions, SCREENING).values()
    tables = (
        (each.got, each.true, np.where(each.free, np.inf, each.budget + each.promised))
        for each in outputs
    )
    values, true, budget = [
        np.concatenate([*map(np.ravel, each)], dtype=float) for each in zip(*tables, strict=True)
    ]
    return blamed_on_one_input(
        Observation(program, formats, values, true, budget, math.inf), precision.inputs, names
    )


def _cut(x: Any, axis: int, length: int, span: slice) -> Any:
    has_the_axis = dtype_name(x) and x.shape[axis : axis + 1] == (length,)
    return x[(slice(None),) * axis + (span,)] if has_the_axis else x


def _same_there(
    reference: Reference,
    arguments: Sequence[Any],
    at: int,
    got: Array,
    index: list[int],
    true: float,
) -> Program | None:
    """The program for these fewer rows, if they have the true value that they had in the whole."""
    try:
        _, program = reference.record(arguments)
    except UsageError:
        return None
    if not isinstance(program, Program) or program.outputs[at].shape != got.shape:
        return None
    small = work_of(program) <= 16 * LARGEST
    return program if not small or np.isclose(program.run()[at][*index], true, 1e-9, 0) else None
