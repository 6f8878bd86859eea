"""The noise of code that can only be called, as far as it can be told from outside."""

import random

import numpy as np

from ..budgets.precision import Precision
from ..core.arrays import AnyArray, as_float64
from ..core.dtypes import FORMATS, Array, is_float, wide
from ..core.naming import dtype_name
from ..core.program import Kind, Opaque, OperandChanges, zeros_and_ones
from ..core.records import REALISTIC
from ..core.softmax_steps import peak
from .rounding import FUNCTION_LOSS, LOUD_BITS, is_loud
from .runs import lost
from .scatter import INFINITE, RandomRounding

FLOAT32 = FORMATS["float32"]
PRODUCT_HEADROOM = 16  # times its largest operand, that a product's running total may reach
FLUSHED_TERMS = 64  # a guess at how many subnormal terms a kernel drops on the way to one value
FEW_UNITS = 20  # bits of float32 that its arguments keep, so that each call rounds anew


class OpaqueNoise:
    """The code's own float32 errors, scaled to the dtype, and those of rounding what it reads."""

    def __init__(self, opaque: Opaque, precision: Precision) -> None:
        self.opaque, self.precision, self.true = opaque, precision, opaque.true
        self.has_choices = True  # for all that is known
        self._floats = {
            at: wide(each) for at, each in enumerate(opaque.arguments) if is_float(each)
        }
        pairs = zip(self._call(self._floats, "float32"), self.true, strict=True)
        # If it works in float64 whatever it is given, its own errors tell nothing.
        self._rounds = any(
            (own.astype(np.float32) != true.astype(np.float32))[np.isfinite(true)].any()
            for own, true in pairs
        )

    def is_loud(self, seed: int) -> bool:
        return is_loud(seed)

    def _call(
        self, floats: dict[int, Array], dtype: str, changes: OperandChanges | None = None
    ) -> list[Array]:
        """A call in which an output has another shape tells nothing of its errors."""
        arguments = [floats.get(at, x) for at, x in enumerate(self.opaque.arguments)]
        pairs = zip(self.opaque.call(arguments, dtype, changes), self.true, strict=True)
        return [each if each.shape == true.shape else true for each, true in pairs]

    def stray(self, seed: int) -> list[Array]:
        scatter = RandomRounding(random.Random(seed), coherent=seed % 2 == 1, flushes=False)
        steps, sums = self.precision.steps, self.precision.sums
        lost_bits = LOUD_BITS * is_loud(seed)
        outputs = self._on_rounded_inputs(scatter, lost_bits)
        gain = (steps.unit + sums.unit * self._units_of_a_plain_sum(scatter, seed)) / FLOAT32.unit
        bits = min(steps.precision, sums.precision - FUNCTION_LOSS) - lost_bits
        for at, (narrow, exact) in enumerate(self._in_both_dtypes(scatter)):
            if is_float(exact):
                error = np.nan_to_num(narrow - exact, posinf=0, neginf=0) * gain * 2**lost_bits
                flushed = scatter.errors(exact) * np.sign(exact) * (FLUSHED_TERMS * sums.tiny)
                outputs[at] = scatter(np.asarray(outputs[at] + error + flushed), bits, steps)
        return outputs

    def _on_rounded_inputs(self, scatter: RandomRounding, lost_bits: int) -> list[Array]:
        """Only this call is far enough off to turn a near tie, as in a router."""
        steps = self.precision.steps

        def rounded(x: AnyArray) -> AnyArray:
            return scatter(as_float64(x), steps.precision - lost_bits, steps)

        def weight(x: AnyArray) -> AnyArray:
            """The arguments have been widened. What is still in their dtype is the code's own."""
            return rounded(x) if dtype_name(x) == self.precision.inputs.name else x

        def untied(scores: AnyArray) -> AnyArray:
            return scatter.untied(rounded(scores), self.precision.sums)

        moved = {
            at: x if zeros_and_ones(x) else x + self._rounding_of(x, scatter) * 2**lost_bits
            for at, x in self._floats.items()
        }
        return self._call(moved, "float64", {Kind.PRODUCT: weight, Kind.RANKING: untied})

    def _in_both_dtypes(self, scatter: RandomRounding) -> list[tuple[Array, Array]]:
        """Each output in float32 and float64, a little apart from the given inputs."""
        near = {
            at: x if zeros_and_ones(x) else wide(np.asarray(scatter(x, FEW_UNITS, FLOAT32), "f4"))
            for at, x in self._floats.items()
        }
        nudge = 1 + scatter.random.random() * 2.0**-FEW_UNITS  # for code that takes only tokens
        nudged = {Kind.PRODUCT: lambda x: as_float64(x) * nudge}
        narrow, exact = (self._call(near, dtype, nudged) for dtype in ("float32", "float64"))
        return list(zip(narrow, exact, strict=True))

    def _rounding_of(self, x: Array, scatter: RandomRounding) -> Array:
        """As of x − max: a stable kernel's error does not grow with an offset of the whole row."""
        sizes = np.where(np.abs(x) < INFINITE, np.abs(x), 0)
        spread = sizes
        if self._rounds and x.ndim:
            spread = np.minimum(sizes, np.nan_to_num(peak(x) + peak(-np.where(sizes, x, peak(x)))))
        if self.precision.grade != "fused":
            sizes = np.minimum(sizes, REALISTIC)
        steps, sums = self.precision.steps, self.precision.sums
        return np.asarray(scatter.own_errors(x) * (spread * steps.unit + sizes * 2 * sums.unit))

    def _units_of_a_plain_sum(self, scatter: RandomRounding, seed: int) -> float:
        """Its sums are hidden, and may be pairwise. A kernel's may be a loop over exp(x − max)."""
        x = np.atleast_1d(max(self._floats.values(), key=np.size, default=np.zeros(1)))
        terms = np.exp(x - peak(x)).astype(self.precision.sums.dtype)
        totals = scatter.total_of_a_loop(terms, backwards=seed % 4 >= 2)
        shares = totals[..., 0] / terms.sum(-1, np.longdouble) - 1
        return float(np.abs(np.nan_to_num(shares)).max(initial=0)) / self.precision.sums.unit / 2

    def overflowing(self) -> list[Array]:
        """A product near the end of the range may overflow, and what that spoils is not known."""
        largest, near_the_end = self.precision.largest_step / PRODUCT_HEADROOM, []

        def noted(x: AnyArray) -> AnyArray:
            near_the_end.append(bool((abs(as_float64(x)) > largest).any()))
            return x

        natives = self._call(self._floats, "float32", {Kind.PRODUCT: noted})
        pairs = zip(natives, self.true, strict=True)
        return [lost(native, true) | any(near_the_end) for native, true in pairs]
