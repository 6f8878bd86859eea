"""A kernel's results against one record of its reference, piece by piece."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..budgets.bounded import Arithmetic
from ..budgets.precision import Precision
from ..core.arrays import as_array, as_table, is_tensor
from ..core.cutting import selected
from ..core.dtypes import wide
from ..core.naming import dtype_name
from ..core.program import Kind, Opaque, Program, plain_arithmetic
from ..noise import pieces
from ..noise.pieces import Piece
from ..noise.rounding import QUICK_RUNS
from ..references import formula_recorder
from ..references.reference import FORMULA, Reference
from ..reports.progress import Progress, progress_bar
from .approximate import for_outputs, for_steps
from .errors import Errors
from .expectation import Expectation, SpecialRows, fast_tier
from .mismatch import Mismatch
from .noise_measures import too_loose
from .noise_test import ONE_TEST, Schedule, judged, noise_of
from .pairing import Output

LARGEST_DERIVED = 2**21  # values in a step of a formula that gets derived budgets
PATIENCE = 5.0  # seconds, after which a terminal shows the progress


@dataclass(frozen=True)
class Comparison:
    record: Program | Opaque
    outputs: Mapping[int, Output]  # by their places among the reference's
    precision: Precision
    names: Sequence[str]  # of the arguments
    schedule: Schedule = ONE_TEST
    # What the record was made of, where that is a user's function.
    reference: Reference | None = None
    arguments: Sequence[Any] = ()
    watch: Callable[[Errors], None] = lambda errors: None  # is shown those of each piece

    def mismatches(self, part: Piece | None = None) -> dict[int, Mismatch]:
        """Of all its values, or of a part. Raises the device's own error if no piece fits on it."""
        record = self.record
        out_of_memory = getattr(sys.modules.get("torch"), "OutOfMemoryError", ())
        with plain_arithmetic():
            if isinstance(record, Opaque):
                return self._by_calls(record)
            if derived := self._derived(record):
                return derived
            part, limit = part or self.whole(), pieces.limit_for(record)
            while True:
                try:
                    with progress_bar("judging", after=PATIENCE) as progress:
                        return self._by_pieces(pieces.pieces(part, limit), progress)
                except out_of_memory:
                    if (limit := limit // 2) < pieces.ON_A_CPU:
                        raise

    def whole(self) -> Piece:
        assert isinstance(self.record, Program)
        steps = {at: self.record.outputs[at] for at in self.outputs}
        return Piece.of({at: step for at, step in steps.items() if step.size})

    def precision_of(self, at: int) -> Precision:
        own = for_outputs(self.precision, self.record)[at]
        return own.returning(self.outputs[at].format or own.inputs)

    def values_of(self, at: int, piece: Piece) -> Any:
        value = self.outputs[at].value
        return selected(value if is_tensor(value) else as_array(value), piece.selections[at])

    def _blanks(self) -> dict[int, Mismatch]:
        dtype = (self.precision.operands or self.precision.steps).name
        if dtype == "float32" and any(x.in_tf32 for x in getattr(self.record, "steps", ())):
            dtype = "float32 and the reference's own TF32"
        blanks = {}
        for at, output in self.outputs.items():
            parts = (2,) if "complex" in dtype_name(output.value) else ()
            blanks[at] = Mismatch(output.name, (*output.value.shape, *parts), self.precision, dtype)
        return blanks

    def _by_pieces(self, parts: Iterable[Piece], progress: Progress) -> dict[int, Mismatch]:
        mismatches, schedule = self._blanks(), self.schedule
        precisions = {at: self.precision_of(at) for at in self.outputs}
        for piece in (each for each in parts if each.steps):
            noise = noise_of(piece.program, for_steps(self.precision, self.record))
            got = [self.values_of(at, piece) for at in piece.steps]
            tests = judged(noise, got, [precisions[at] for at in piece.steps], schedule)
            for place, (at, test) in enumerate(zip(piece.steps, tests, strict=True)):
                mismatch, errors = mismatches[at], test.errors()
                mismatch.add(errors, piece.selections[at], test)
                self.watch(errors)
                # Zeros that no rounding moves, as of labels that are all ignored, are an answer.
                if mismatch.is_zero and not test.got.any() and not noise.stray(0)[place].any():
                    mismatch.is_zero = False
            if not all(test.fits for test in tests):  # the rest only has to show the pattern
                schedule = replace(schedule, runs=QUICK_RUNS // 2)
            shares = [x.size / max(math.prod(x.shape), 1) for x in mismatches.values()]
            progress(sum(shares) / len(shares))
        return mismatches

    def _by_calls(self, record: Opaque) -> dict[int, Mismatch]:
        places = [at for at in self.outputs if record.true[at].size]

        def call(*given: Any) -> list[Any]:
            results = record.call(*given)
            return [results[at] for at in places]

        judged_part = Opaque(call, record.arguments, [record.true[at] for at in places])
        got = [as_array(self.outputs[at].value) for at in places]
        noise, mismatches = noise_of(judged_part, self.precision), self._blanks()
        tests = judged(noise, got, list(map(self.precision_of, places)), self.schedule)
        for at, values, test in zip(places, got, tests, strict=True):
            mismatches[at].add(test.errors(), (None,) * values.ndim, test)
        return mismatches

    def _derived(self, record: Program) -> dict[int, Mismatch] | None:
        """By a formula's budgets. None if it has none, or they are too dear or too loose."""
        if not self.reference or self.reference.library != FORMULA:
            return None
        if max(step.size for step in record.steps) > LARGEST_DERIVED:
            return None
        precision, mismatches = for_steps(self.precision, record), self._blanks()
        arithmetic = Arithmetic(fast_tier(precision.inputs), precision, ieee=True)
        _, bounds = formula_recorder.evaluated(self.reference.call, self.arguments, arithmetic)
        for at, output in self.outputs.items():
            got, own = wide(as_array(output.value)), self.precision_of(at)
            expected = Expectation(bounds[at].as_result(own), SpecialRows(), own)
            tables = expected.measure(as_table(got), nan_is_wrong=True)
            if record.has(Kind.PRODUCT) and too_loose(precision, tables.true, tables.budget):
                return None
            fields = (getattr(tables, name) for name in Errors.__dataclass_fields__)
            errors = Errors(*(each.reshape(got.shape or 1) for each in fields))
            mismatches[at].add(errors, (None,) * got.ndim)
        return mismatches
