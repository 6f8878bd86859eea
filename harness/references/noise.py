"""True values, and how far sound kernels stray from them: for a program, or for opaque code."""

import random
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..budgets.precision import Precision
from ..budgets.softmax_steps import SoftmaxSteps, peak
from ..core.dtypes import FORMATS, Array, is_float, wide
from ..core.program import EXACT_KINDS, Kind, Opaque, Program, Step, row_sums
from ..core.records import REALISTIC
from .rounding import FUNCTION_LOSS, Lineage, Rounding, is_loud, is_recomputed_total, zeros_and_ones
from .scatter import MASKING, Scatter

FLOAT32 = FORMATS["float32"]
FEW_UNITS = 20  # bits of float32 that opaque code's arguments keep, so that each call rounds anew


class Noise(Protocol):
    """Use under `np.errstate(all="ignore")`."""

    true: list[Array]  # floats are float64
    has_choices: bool  # a result may jump, which few runs can miss

    def is_loud(self, seed: int) -> bool:
        """Whether that kernel's roundings are four times too large."""

    def stray(self, seed: int) -> list[Array]:
        """The outputs of one imagined sound kernel."""

    def overflowing(self) -> list[Array]:
        """For each output, the values on whose way any kernel would overflow."""


def noise_of(record: Program | Opaque, precision: Precision) -> Noise:
    kind: Any = ProgramNoise if isinstance(record, Program) else OpaqueNoise
    noise: Noise = kind(record, precision)
    return noise


class ProgramNoise:
    def __init__(self, program: Program, precision: Precision) -> None:
        self.program, self.precision, self.lineage = program, precision, Lineage.of(program)
        self._kept: dict[Step, Sequence[Array]] = {}
        self.true = program.run(self._keeping)
        self.has_choices = program.has(Kind.CHOICE, Kind.RANKING)

    def is_loud(self, seed: int) -> bool:
        return is_loud(seed)

    def _keeping(self, step: Step, operands: Sequence[Array]) -> Any:
        """Evaluate exactly, and keep what the noisy runs measure their own values against."""

        def kept_sums(terms: Array) -> Array:
            self._kept[step] = [row_sums(terms)]
            return self._kept[step][0]

        if is_recomputed_total(step, self.lineage):
            return SoftmaxSteps(other_sums=kept_sums).evaluate(step, operands)
        if step.kind in (Kind.CHOICE, Kind.RANKING):
            self._kept[step] = operands
        return step.function(*operands)

    def stray(self, seed: int) -> list[Array]:
        """Where a run loses a finite value, a gentler one in float64 stands in.

        An unstable reference so excuses nothing, though it overflows in the kernel's dtype.
        """
        model = self.precision, self.lineage, self._kept, seed
        outputs = self.program.run(Rounding(*model), self.precision.sums.dtype)
        lost = [_lost(*pair) for pair in zip(outputs, self.true, strict=True)]
        if any(each.any() for each in lost):
            gentle = self.program.run(Rounding(*model, gentle=True))
            outputs = [np.where(*each) for each in zip(lost, gentle, outputs, strict=True)]
        return outputs

    def overflowing(self) -> list[Array]:
        largest, avoidable = self.precision.largest_step, _sums_of_exponentials(self.program)

        def within_range(step: Step, operands: Sequence[Array]) -> Any:
            result = step.function(*operands)
            if step.kind in EXACT_KINDS or not step.holds_floats or step in avoidable:
                return result
            sizes = np.abs(result)
            if step.name == "sum":  # in some order, it passes the range on its way
                sizes = row_sums(np.where(np.isinf(operands[0]), 0, np.abs(operands[0])))
            # A backward pass stores its products in the dtype; loss scaling keeps them in range.
            stored = (
                step.origin and step.origin.backward and step.kind in (Kind.PRODUCT, Kind.SOFTMAX)
            )
            bound = self.precision.steps.largest / 2 if stored else largest
            # Overflow downward makes a mask. Upward, it spoils whatever it meets.
            return np.where(sizes > bound, np.where(result < 0, -np.inf, np.nan), result)

        pairs = zip(self.program.run(within_range), self.true, strict=True)
        return [np.asarray((limited != true) & np.isfinite(true)) for limited, true in pairs]


def _sums_of_exponentials(program: Program) -> set[Step]:
    """The steps from an exp to the sum that normalises it. A shift would keep them in range."""
    paths: dict[Step, set[Step]] = {}
    found: set[Step] = set()
    for step in program.steps:
        before = set[Step]().union(*(paths.get(each, ()) for each in step.operands))
        if step.name in ("exp", "exp2"):
            paths[step] = {step}
        elif step.name in ("log", "log2", "div", "reciprocal"):
            found |= paths.get(step.operands[-1], set())
        elif before and (step.kind in EXACT_KINDS or step.name in ("sum", "add", "mul", "cast")):
            paths[step] = {step, *before}
    return found


def _lost(values: Array, true: Array) -> Array:
    finite = np.isfinite(values)
    return np.zeros((), bool) if finite.all() else np.asarray(~finite & np.isfinite(true))


class OpaqueNoise:
    """The code's own float32 errors, scaled to the dtype, and those of rounding its arguments."""

    has_choices = True  # for all that is known

    def __init__(self, opaque: Opaque, precision: Precision) -> None:
        self.opaque, self.precision, self.true = opaque, precision, opaque.true
        self._floats = {
            at: wide(each)
            for at, each in enumerate(opaque.arguments)
            if isinstance(each, np.ndarray) and is_float(each)
        }
        self._native = self._call(self._floats, "float32")
        pairs = zip(self._native, self.true, strict=True)
        # If it works in float64 whatever it is given, its own errors tell nothing.
        self._rounds = any(
            (own.astype(np.float32) != true.astype(np.float32))[np.isfinite(true)].any()
            for own, true in pairs
        )

    def is_loud(self, seed: int) -> bool:
        return False

    def _call(self, floats: dict[int, Array], dtype: str) -> list[Array]:
        """A call in which an output has another shape tells nothing of its errors."""
        arguments = [floats.get(at, x) for at, x in enumerate(self.opaque.arguments)]
        pairs = zip(self.opaque.call(arguments, dtype), self.true, strict=True)
        return [each if each.shape == true.shape else true for each, true in pairs]

    def stray(self, seed: int) -> list[Array]:
        scatter = Scatter(random.Random(seed), coherent=seed % 2 == 1, flushes=False)
        near, moved = dict(self._floats), dict(self._floats)
        for at, x in self._floats.items():
            if not zeros_and_ones(x):
                near[at] = wide(scatter(x.copy(), FEW_UNITS, FLOAT32).astype(np.float32))
                moved[at] = x + self._rounding_of(x, scatter)
        outputs = self._call(moved, "float64")
        own = zip(self._call(near, "float32"), self._call(near, "float64"), strict=True)
        steps, sums = self.precision.steps, self.precision.sums
        gain = (steps.unit + sums.unit * self._units_of_a_plain_sum(scatter, seed)) / FLOAT32.unit
        bits = min(steps.precision, sums.precision - FUNCTION_LOSS)
        for at, (narrow, exact) in enumerate(own):
            if is_float(exact):
                error = np.nan_to_num(narrow - exact, posinf=0, neginf=0)
                outputs[at] = scatter(np.asarray(outputs[at] + gain * error), bits, steps)
        return outputs

    def _rounding_of(self, x: Array, scatter: Scatter) -> Array:
        """As of x − max: a stable kernel's error does not grow with an offset of the whole row."""
        sizes = np.where(np.abs(x) < MASKING, np.abs(x), 0)
        spread = sizes
        if self._rounds and x.ndim:
            spread = np.minimum(sizes, np.nan_to_num(peak(x) + peak(-np.where(sizes, x, peak(x)))))
        if self.precision.grade != "fused":
            sizes = np.minimum(sizes, REALISTIC)
        steps, sums = self.precision.steps, self.precision.sums
        own = Scatter(scatter.random, coherent=False, flushes=False)
        return np.asarray(own.errors(x.shape, 0) * (spread * steps.unit + sizes * 2 * sums.unit))

    def _units_of_a_plain_sum(self, scatter: Scatter, seed: int) -> float:
        """Its sums are hidden, and may be pairwise. A kernel's may be a loop over exp(x − max)."""
        x = np.atleast_1d(max(self._floats.values(), key=np.size, default=np.zeros(1)))
        terms = np.exp(x - peak(x)).astype(self.precision.sums.dtype)
        ordered = terms[..., ::-1] if seed % 4 >= 2 else terms
        shares = scatter.running_totals(ordered)[..., -1] / terms.sum(-1, np.longdouble) - 1
        return float(np.abs(np.nan_to_num(shares)).max(initial=0)) / self.precision.sums.unit / 2

    def overflowing(self) -> list[Array]:
        return [
            np.broadcast_to(_lost(*pair), pair[1].shape)
            for pair in zip(self._native, self.true, strict=True)
        ]
