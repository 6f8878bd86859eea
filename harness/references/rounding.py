"""One imagined sound kernel: a run of a program in which each step is rounded at random.

docs/noise.md gives the reason for each kind of step's noise.
"""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..budgets.precision import Precision
from ..budgets.softmax_steps import SoftmaxSteps, peak
from ..core.dtypes import FORMATS, Array, Format, is_float
from ..core.program import EXACT_KINDS, Kind, Program, Step, row_sums
from ..core.records import REALISTIC
from .scatter import Scatter, is_short

# Bits that are lost beyond a float32 or float64 rounding: by one operation, which a kernel may
# do in another way; and by a fast exp, log or division, which may be off by two last places.
ARITHMETIC_LOSS, FUNCTION_LOSS = 1, 2
# Fast versions of these are off by a few units of 1, however small their result is.
ABSOLUTE = {"log", "log2", "log10", "tanh", "erf", "sin", "cos"}
# Bits that a loud run loses. In every run a choice sees its operands' noise as loud as that, since
# a near tie seldom turns by itself.
LOUD_BITS = 2
TIE_BREAK = 2.0**-45  # far below any rounding but float64's own
# The error of a running float32 total shows beside a 16-bit rounding only past this many terms.
LONG_FOR_16_BITS = 2**13
QUICK_RUNS = 4  # most results pass within these, which spare what is slow and seldom matters
# The share of operands that a run does not cut to float8. Beside one that underflows, another's
# rounding would never show.
LEFT_UNCUT = 0.25
SMALLEST_SCALE = 1 / 16  # that a kernel folds into an operand: attention's, at a head size of 256
SHORT_PRODUCT = 32  # terms; up to here, a running total has no error worth finding


@dataclass(frozen=True)
class Lineage:
    """What a program's steps come from, which decides how each is rounded."""

    computed: set[Step]  # some step before it has rounded
    multiplied: set[Step]  # a matrix product comes before it
    masks: set[Step]  # it comes from constants, integers and arrays of zeros and ones alone

    @classmethod
    def of(cls, program: Program) -> "Lineage":
        lineage = cls(set(), set(), set())
        for step in program.steps:
            if step.kind not in EXACT_KINDS or not lineage.computed.isdisjoint(step.operands):
                lineage.computed.add(step)
            if step.kind is Kind.PRODUCT or not lineage.multiplied.isdisjoint(step.operands):
                lineage.multiplied.add(step)
            if step.kind is Kind.GIVEN:
                if not step.varies or zeros_and_ones(step.function()):
                    lineage.masks.add(step)
            elif (
                step.kind in (Kind.CHOICE, Kind.RANKING)
                or not step.holds_floats
                or lineage.masks.issuperset(step.operands)
            ):
                lineage.masks.add(step)
        return lineage


def is_loud(seed: int) -> bool:
    """Whether this run's roundings are four times too large.

    Through an exp or a choice, four times the noise does far more than four times the harm.
    """
    return seed // QUICK_RUNS % 2 == 1


def zeros_and_ones(array: Array) -> bool:
    first_then_all = (array.flat[:1], array)
    return all(((each == 0) | (each == 1)).all() for each in first_then_all)


def is_recomputed_total(step: Step, lineage: Lineage) -> bool:
    """A fused backward pass takes such a sum from saved results, and not from its own terms."""
    adds = step.name in ("sum", "softmax_backward")
    return adds and bool(step.origin and step.origin.backward) and step in lineage.multiplied


class Rounding:
    """Evaluates the steps of one run. If `gentle`, it neither flushes nor moves any operand."""

    def __init__(
        self,
        precision: Precision,
        lineage: Lineage,
        true: dict[Step, Sequence[Array]],
        seed: int,
        gentle: bool = False,
    ) -> None:
        """`true` has the exact operands of each choice, and the exact recomputed totals."""
        self.precision, self.lineage, self.true, self.gentle = precision, lineage, true, gentle
        self.random = random.Random(seed)
        self.scatter = Scatter(
            self.random, seed % 2 == 1, flushes=not gentle, thorough=seed >= QUICK_RUNS
        )
        self.loud = is_loud(seed)
        self.backwards = seed % 4 >= 2  # the order of its sums
        self._peaks: dict[Step, tuple[Step, Array]] = {}  # of softmaxes that are written out
        # The last product's later operands, as rounded. Its next span of rows meets the same.
        self._weights: tuple[Sequence[Step], list[Array]] = (), []

    def __call__(self, step: Step, operands: Sequence[Array]) -> Any:
        self._follow_peaks(step)
        if step.kind is Kind.MOVE:
            result = step.function(*operands)
            if step.name == "amax":
                self._peaks[step] = step.operands[0], result
            return result
        format = self._format(step)
        pairs = zip(step.operands, operands, strict=True)
        operands = [self._loaded(operand, array, step, format) for operand, array in pairs]
        result = RULES[step.kind](self, step, operands, format)
        if (
            step in self.lineage.masks
            and step.holds_floats
            and step.kind not in (Kind.SOFTMAX, Kind.CHOICE)
        ):
            exact = np.asarray(step.function(*operands))  # 1 − keep is exact, and must stay so
            return np.where(is_short(exact, format), exact, result)
        return result

    def _format(self, step: Step) -> Format:
        """The kernel's own, whatever the reference casts to; but a narrower type in it is meant."""
        precision = self.precision
        dtype = step.dtype if step.holds_floats or not step.operands else step.operands[0].dtype
        written = FORMATS.get(dtype, precision.steps)
        if not step.varies:
            return min(written, precision.sums, key=lambda format: format.precision)
        narrower = written.precision < min(precision.inputs.precision, FORMATS["float32"].precision)
        return written if narrower else precision.steps

    def _loaded(self, operand: Step, array: Array, step: Step, format: Format) -> Array:
        """A kernel rounds a constant, or a wider argument, as it takes it in."""
        if not operand.holds_floats or step.name == "cast":
            return array
        if operand.varies:
            wider = FORMATS.get(operand.dtype, format).precision > format.precision
            if not wider or operand in self.lineage.computed:
                return array
        return self._unless_short(array, format)

    def _unless_short(self, array: Array, format: Format) -> Array:
        short = is_short(array, format)
        return array if short.all() else np.where(short, array, self._rounded(array.copy(), format))

    def _bits(self, format: Format, loss: int) -> int:
        return min(format.precision, self.precision.sums.precision - loss) - LOUD_BITS * self.loud

    def _rounded(self, array: Array, format: Format, loss: int = ARITHMETIC_LOSS) -> Array:
        """It overwrites the array."""
        return self.scatter(np.asarray(array), self._bits(format, loss), format)

    def _moved(self, operand: Step, array: Array, format: Format, loss: int) -> Array:
        if self.gentle or not operand.holds_floats or not operand.varies:
            return array
        return self._rounded(array.copy("K"), format, loss)

    def _result(self, step: Step, operands: Sequence[Array], format: Format, loss: int) -> Array:
        result = np.asarray(step.function(*operands))
        if not step.holds_floats:
            return result
        if any(np.may_share_memory(result, each) for each in operands):
            result = result.copy("K")
        if step.name in ABSOLUTE:
            result = self._off_near_zero(result)
        return self._rounded(result, format, loss)

    def _fast(self, array: Array, format: Format) -> Array:
        """A fast function's own error, which a 16-bit rounding would hide."""
        return (
            self._rounded(array, format, FUNCTION_LOSS) if format == self.precision.sums else array
        )

    def _off_near_zero(self, array: Array) -> Array:
        return self._rounded(array + 1, self.precision.sums, FUNCTION_LOSS) - 1

    # One rule for each kind of step.

    def arithmetic(self, step: Step, operands: Sequence[Array], format: Format) -> Array:
        if step.name == "cast":
            (source,) = step.operands
            if (
                source.varies
                and source.holds_floats
                and source in self.lineage.computed
                and self._format(source) == format
            ):
                return operands[0]  # it has been rounded as far already
        return self._result(step, operands, format, ARITHMETIC_LOSS)

    def function(self, step: Step, operands: Sequence[Array], format: Format) -> Array:
        """A fast exp rounds its exponent once more, in float32, as it scales it for exp2."""
        if format == self.precision.sums:
            pairs = zip(step.operands, operands, strict=True)
            operands = [self._moved(*pair, format, ARITHMETIC_LOSS) for pair in pairs]
        if self.gentle and step.name in ("pow", "sqrt", "rsqrt", "log"):
            # Noise can take 1 − p below 0, where no rounding does.
            undefined = np.isnan(step.function(*operands))
            operands = (
                [np.where(undefined, np.abs(operands[0]), operands[0]), *operands[1:]]
                if undefined.any()
                else operands
            )
        result = self._result(step, operands, format, FUNCTION_LOSS)
        return self._approximate(result) if step.name in ("exp", "exp2") else result

    def _approximate(self, exponentials: Array) -> Array:
        """A quarter of what --accuracy allows, as the limit is four times the noise."""
        if not self.precision.cancels or not self.precision.accuracy:
            return exponentials
        errors = self.scatter.errors(exponentials.shape, 0) * (self.precision.accuracy / 4)
        return np.asarray(exponentials * (1 + errors), exponentials.dtype)

    def composite(self, step: Step, operands: Sequence[Array], format: Format) -> Array:
        loss, pairs = _loss_of_sum(step.terms), zip(step.operands, operands, strict=True)
        return self._result(
            step, [self._moved(*pair, format, loss) for pair in pairs], format, loss
        )

    def sum(self, step: Step, operands: Sequence[Array], format: Format) -> Array:
        (source,), (terms,) = step.operands, operands
        if source not in self.lineage.computed:
            terms = self._moved(source, terms, self.precision.sums, ARITHMETIC_LOSS)
        if step.name == "cumsum":
            return self._rounded(self.scatter.running_totals(terms), format, FUNCTION_LOSS)
        total = self._recomputed(step, self._total(terms, format))
        if (found := self._peaks.pop(step, None)) and found[1].size == total.size:
            logits, peaks = found
            total = total * self._through_a_logsumexp(logits, peaks.reshape(total.shape))
        return self._rounded(total, format)

    def product(self, step: Step, operands: Sequence[Array], format: Format) -> Array:
        """A matrix unit takes its operands in the inputs' dtype, perhaps with a scale folded in."""
        inputs, loss = self.precision.inputs, _loss_of_sum(step.terms)
        taken = min(format, inputs, key=lambda each: each.precision) if step.varies else format
        first, *others = zip(step.operands, operands, strict=True)
        if self._weights[0] != step.operands[1:]:
            moved = [self._moved(*pair, taken, loss) for pair in others]
            self._weights = step.operands[1:], moved
        moved = [self._moved(*first, taken, loss), *self._weights[1]]
        if (
            step.name == "matmul"
            and step.terms > SHORT_PRODUCT
            and self._sums_show(step.terms, format)
        ):
            moved[0] = moved[0] * self._kept_by_a_running_total(moved[0])
        result = self._result(step, list(map(self._cut, moved)), format, loss)
        if self.scatter.thorough and step.holds_floats and not self.gentle:
            result = result + self._underflow_in_a_product(step, moved, result, taken)
        return result

    def _underflow_in_a_product(
        self, step: Step, operands: Sequence[Array], result: Array, format: Format
    ) -> Array:
        """Each term may be flushed. A float16 gradient may be scaled down before it is stored."""
        if format.name == "float16" and step.origin and step.origin.backward:
            pairs = zip(step.operands, operands, strict=True)
            computed = self.lineage.multiplied
            stored = [self._underflowed(x, format) if each in computed else x for each, x in pairs]
            return np.asarray(np.nan_to_num(step.function(*stored) - step.function(*operands)))
        flushed = self.scatter.errors(result.shape, 0) * (step.terms * self.precision.sums.tiny)
        return np.where(result == 0, 0, flushed).astype(result.dtype)

    def _underflowed(self, x: Array, format: Format) -> Array:
        """A value that is lost at that scale may also be a subnormal step off."""
        grid = format.smallest / SMALLEST_SCALE
        stored, steps = np.rint(x / grid) * grid, self.scatter.errors(x.shape, 0) * format.smallest
        return np.where((stored == 0) & (x != 0), steps.astype(x.dtype), stored)

    def _cut(self, x: Array) -> Array:
        """To TF32, or to float8 under some scale that nearly fills its range."""
        format = self.precision.operands
        if not format or not is_float(x):
            return x
        if not format.is_a_byte:
            bits = format.precision - LOUD_BITS * self.loud
            # Hardware may cut the last bits off, which takes a unit off each value on average.
            bias = self.random.choice((0, 1, 2)) * 2.0**-bits
            return self.scatter(x * x.dtype.type(1 - bias), bits, format)
        if self.loud:
            return self.scatter(x.copy("K"), format.precision - LOUD_BITS, self.precision.sums)
        if self.random.random() < LEFT_UNCUT:
            return x
        scale = format.largest * self.random.uniform(0.5, 1) / (np.abs(x).max() or 1)
        return np.asarray(format.nearest(x * scale) / scale, x.dtype)

    def softmax(self, step: Step, operands: Sequence[Array], format: Format) -> Array:
        peaks = peak(operands[0])
        slip = self._through_a_logsumexp(step.operands[0], peaks)
        core = SoftmaxSteps(
            work=lambda array: self._rounded(array, format),
            exp=lambda exponents: self._approximate(self._fast(np.exp(exponents), format)),
            shift=lambda logits: peaks,
            log=lambda total: self._off_near_zero(np.log(total)),
            total=lambda terms: self._total(terms, format) * slip,
            other_sums=lambda terms: self._recomputed(
                step, self._total(self._fast(terms.copy(), format), format)
            ),
        )
        result = np.asarray(core.evaluate(step, operands))
        in_float32 = format == self.precision.sums
        if step.name == "softmax_backward" and in_float32 and self.scatter.thorough:
            # The gradient of exp(log p) is g·p − p·Σ g·p, with each p rounded by itself.
            x, g = operands
            other = core.softmax(x) * self._through_a_logsumexp(step.operands[0], peaks)
            return np.asarray(result + g * (other - core.softmax(x)))
        return result

    def choice(self, step: Step, operands: Sequence[Array], format: Format) -> Array:
        louder = list(operands)
        for at, (noisy, true) in enumerate(zip(operands, self.true[step], strict=True)):
            if step.operands[at].holds_floats:
                moved = noisy if self.loud else true + 2**LOUD_BITS * (noisy - true)
                # Values that have underflowed are tied, whatever they were.
                louder[at] = np.where(noisy == 0, 0, np.where(np.isfinite(moved), moved, true))
                if step.kind is Kind.RANKING:
                    louder[at] = self._untied(louder[at])
        result = np.asarray(step.function(*louder))
        return self._unless_short(result, format) if step.holds_floats else result

    # What the rules share.

    def _untied(self, x: Array) -> Array:
        x = x.clip(-1e300, 1e300)
        steps = np.random.default_rng(self.random.getrandbits(32)).uniform(-1, 1, x.shape)
        return np.asarray(x + steps * (np.abs(x) * TIE_BREAK + 1e-290))

    def _sums_show(self, terms: int, format: Format) -> bool:
        return format == self.precision.sums or terms > LONG_FOR_16_BITS

    def _total(self, terms: Array, format: Format) -> Array:
        """Of all orders, a plain loop loses most: tiny terms whole, and equal ones alike."""
        if terms.shape[-1] < 3 or not self._sums_show(terms.shape[-1], format):
            return row_sums(terms)
        ordered = terms[..., ::-1] if self.backwards else terms
        return self.scatter.running_totals(ordered)[..., -1:].copy()

    def _kept_by_a_running_total(self, x: Array) -> Array:
        """For each row, the factor by which a plain loop over its sizes is off."""
        sizes = np.abs(x)
        factor = self._total(sizes, self.precision.sums) / sizes.sum(-1, np.float64, keepdims=True)
        return np.where(np.isfinite(factor), factor, 1).astype(x.dtype)

    def _recomputed(self, step: Step, total: Array) -> Array:
        """Such a total's error is as large as this one's, but need not cancel with its terms'."""
        if step not in self.true or self.random.random() < 0.5:
            return total
        return np.asarray(2 * self.true[step][0] - total, total.dtype)

    def _through_a_logsumexp(self, logits: Step, peaks: Array) -> Array:
        """The factor by which a row is off if its kernel rounds max + log(sum) to float32.

        Under the stable grade, that is allowed on realistic logits, and on computed ones, which
        have lost as much already.
        """
        sizes = np.abs(peaks)
        if self.precision.grade != "fused" and logits not in self.lineage.computed:
            sizes = np.minimum(sizes, REALISTIC)
        most = 1 + math.log(max(logits.shape[-1:], default=1))  # it may lose all of log(sum)
        loss = FUNCTION_LOSS if logits in self.lineage.computed else 0
        slip = self.scatter.errors(sizes.shape, self._bits(self.precision.sums, loss)) * sizes
        return np.asarray(np.exp(np.nan_to_num(slip).clip(-most, most)), peaks.dtype)

    def _follow_peaks(self, step: Step) -> None:
        """From a row's maximum, through x − max and exp, to their sum."""
        if self._peaks and step.name in ("sub", "exp", "sum", "maximum", "cast"):
            for operand in step.operands:
                while operand.kind is Kind.VIEW:
                    (operand,) = operand.operands
                if operand in self._peaks:
                    self._peaks[step] = self._peaks[operand]


@functools.cache
def _loss_of_sum(terms: int) -> int:
    """In bits. Rounding errors that fall either way grow as the root of their number."""
    return max(FUNCTION_LOSS, math.ceil(math.log2(max(terms, 1)) / 2) - 1)


RULES = {
    Kind.ARITHMETIC: Rounding.arithmetic,
    Kind.FUNCTION: Rounding.function,
    Kind.COMPOSITE: Rounding.composite,
    Kind.SUM: Rounding.sum,
    Kind.PRODUCT: Rounding.product,
    Kind.SOFTMAX: Rounding.softmax,
    Kind.CHOICE: Rounding.choice,
    Kind.RANKING: Rounding.choice,
}
