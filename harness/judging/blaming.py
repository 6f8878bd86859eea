"""The cause of a failure of `assert_close`, from the rows around its worst value."""

import contextlib
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..blame.matching import blamed_on_one_input
from ..blame.observation import Observation, Suspect
from ..core import cutting
from ..core.arrays import as_array
from ..core.dtypes import TF32
from ..core.program import Kind, Program, plain_arithmetic
from ..noise.pieces import Piece
from .comparison import Comparison
from .mismatch import Mismatch
from .noise_test import SCREENING, judged, noise_of

# Values that the reference computes. A larger call is cut down, and one that can't be has no cause.
SMALL, LARGEST = 2**14, 2**21


def cause_of(comparison: Comparison, mismatches: Mapping[int, Mismatch]) -> dict[str, Any]:
    """The fields of a finding that say why it failed, and the options that its worst rows need."""
    fields: dict[str, Any] = {}
    if not isinstance(comparison.record, Program):
        return fields
    # Whatever becomes of the diagnosis, the failure stands.
    with (
        plain_arithmetic(),
        warnings.catch_warnings(action="ignore"),
        contextlib.suppress(Exception),
    ):
        piece = _around_the_worst(comparison, mismatches)
        if max(piece.program.work, *(step.size for step in piece.program.steps)) <= LARGEST:
            fields["hints"] = _accepting(comparison, piece)
            fields |= suspect.in_words() if (suspect := _blamed(comparison, piece)) else {}
    return fields


def _around_the_worst(comparison: Comparison, mismatches: Mapping[int, Mismatch]) -> Piece:
    """As few rows as it takes to be small. Other results are kept if they have the same rows."""
    at, mismatch = next((at, each) for at, each in mismatches.items() if each.failed)
    piece = comparison.whole()
    for axis, length in enumerate(piece.steps[at].shape[:-1]):
        count = max(1, length * SMALL // piece.program.work)
        if count >= length:
            continue
        start = min(mismatch.worst.index[axis], length - count)
        steps = {p: x for p, x in piece.steps.items() if x.shape[axis : axis + 1] == (length,)}
        rows = [cutting.along(x.shape, axis, range(start, start + count)) for x in steps.values()]
        piece = Piece(steps, {place: piece.selections[place] for place in steps}).cut(rows)
    return piece


def _accepting(comparison: Comparison, piece: Piece) -> tuple[str, ...]:
    precision = comparison.precision
    looser = {}
    if piece.program.has(Kind.PRODUCT) and precision.steps.name == "float32":
        looser["--inside tf32"] = replace(precision, operands=TF32)
    if piece.program.has(Kind.SOFTMAX):
        looser["--grade fused"] = replace(precision, grade="fused")
    for option, other in looser.items():
        schedule = replace(comparison.schedule, runs=SCREENING.runs, gives_up_from=2)
        again = replace(comparison, precision=other, schedule=schedule)
        if other != precision and not any(x.failed for x in again.mismatches(piece).values()):
            return (option,)
    return ()


def _blamed(comparison: Comparison, piece: Piece) -> Suspect | None:
    program = piece.program.in_numpy()
    got = [as_array(comparison.values_of(at, piece)) for at in piece.steps]
    if any(map(np.iscomplexobj, got)):
        return None
    precisions = list(map(comparison.precision_of, piece.steps))
    tests = judged(noise_of(program, comparison.precision), got, precisions, SCREENING)
    errors = [test.errors() for test in tests]
    values, true, budget = (
        np.concatenate([getattr(each, name).ravel() for each in errors])
        for name in ("got", "true", "budget")
    )
    formats = [comparison.outputs[at].format for at in piece.steps]
    seen = Observation(program, formats, values, true, budget, math.inf)
    return blamed_on_one_input(seen, comparison.precision.inputs, comparison.names)
