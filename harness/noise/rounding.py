"""One imagined sound kernel: a run of a program in which each step is rounded at random.

Each step's result is rounded to the kernel's dtype. `rules.py` has all that kernels do besides.
"""

import functools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..budgets.precision import Precision
from ..core.arrays import AnyArray, namespace, possibly, row_sums
from ..core.dtypes import FORMATS, Format
from ..core.program import Kind, Step, viewed
from ..core.softmax_steps import SoftmaxSteps, exp, log, peak
from .ancestry import Ancestry
from .scatter import RandomRounding, is_short

# Bits that are lost beyond a float32 or float64 rounding: by one operation, which a kernel may
# do in another way; and by a fast exp, log or division, which may be off by two last places.
ARITHMETIC_LOSS, FUNCTION_LOSS = 1, 2
LOUD_BITS = 2  # that a loud run loses
QUICK_RUNS = 4  # most results pass within these, which spare what is slow and seldom matters
Arrays = Sequence[AnyArray]


@dataclass(frozen=True)
class Rule:
    """One more way in which sound kernels err, at the steps of these kinds or names."""

    steps: tuple[Kind | str, ...]
    # From the run, the step and its operands, to the operands as the kernel takes them.
    before: Callable[["Rounding", Step, Arrays], Arrays] | None = None
    # From those and the step's result, to its result before it is rounded.
    after: Callable[["Rounding", Step, Arrays, AnyArray], AnyArray] | None = None


def is_loud(seed: int) -> bool:
    """Whether this run's roundings are four times too large.

    Through an exp or a choice, four times the noise does far more than four times the harm.
    """
    return seed // QUICK_RUNS % 2 == 1


class Rounding:
    """Evaluates the steps of one run. If `gentle`, it neither flushes nor moves any operand."""

    def __init__(
        self,
        rules: Callable[[str, Kind | None], Sequence[Rule]],
        precision: Precision,
        ancestry: Ancestry,
        true: Mapping[Step, Arrays],
        seed: int,
        gentle: bool = False,
    ) -> None:
        """`true` has the exact totals that a backward pass may work out again."""
        self.rules, self.precision, self.ancestry = rules, precision, ancestry
        self.true, self.gentle, self.random = true, gentle, random.Random(seed)
        self.thorough, self.loud = seed >= QUICK_RUNS, is_loud(seed)
        self.scatter = RandomRounding(self.random, seed % 2 == 1, not gentle, self.thorough)
        self.backwards = seed % 4 >= 2  # the order of its sums
        # For each step of a softmax, written out or not: its logits, and their rows' maxima.
        self.peaks: dict[Step, tuple[Step, AnyArray]] = {}

    def __call__(self, step: Step, operands: Arrays) -> Any:
        self._follow_peaks(step)
        if step.kind is Kind.MOVE:
            result = step.function(*operands)
            if step.name == "amax":
                self.peaks[step] = step.operands[0], result
            return result
        if step.name == "cast" and self._is_rounded_already(step):
            return operands[0]
        rules, given = self.rules(step.name, step.kind), operands
        for before in filter(None, (rule.before for rule in rules)):
            operands = before(self, step, operands)
        if step.kind is Kind.SOFTMAX:
            return self._after(rules, step, operands, self._softmax(step, operands))
        result = step.function(*operands)
        if not step.holds_floats:
            return result
        if step.kind in (Kind.CHOICE, Kind.RANKING):
            return self.unless_short(result, self.format(step))
        rounded = self.rounded(
            self._after(rules, step, operands, result), self.format(step), _loss(step)
        )
        if step not in self.ancestry.masks:
            return rounded
        exact = step.function(*given)  # 1 − keep is exact, and must stay so
        return namespace(exact).where(is_short(exact, self.format(step)), exact, rounded)

    def _after(self, rules: Sequence[Rule], step: Step, operands: Arrays, result: Any) -> Any:
        for after in filter(None, (rule.after for rule in rules)):
            result = after(self, step, operands, result)
        return result

    def _softmax(self, step: Step, operands: Arrays) -> AnyArray:
        peaks = peak(operands[0])
        self.peaks[step] = step.operands[0], peaks
        return self.softmax_steps(step, peaks).evaluate(step, operands)

    def softmax_steps(self, step: Step, peaks: AnyArray) -> SoftmaxSteps:
        """The family's stable form. Each step within it has the rules of its name."""
        format = self.format(step)

        def fast(x: AnyArray) -> AnyArray:
            """A fast function's own error, which a 16-bit rounding would hide."""
            return self.rounded(x, format, FUNCTION_LOSS) if format == self.precision.sums else x

        def inner(name: str, x: AnyArray, result: AnyArray) -> AnyArray:
            return self._after(self.rules(name, None), step, [x], result)

        return SoftmaxSteps(
            work=lambda x: self.rounded(x, format),
            shift=lambda logits: peaks,
            exp=lambda x: inner("exp", x, fast(exp(x))),
            log=lambda x: inner("log", x, log(x)),
            total=lambda x: inner("sum of exponentials", x, row_sums(x)),
            other_sums=lambda x: inner("sum in a gradient", terms := fast(x), row_sums(terms)),
        )

    def format(self, step: Step) -> Format:
        """The kernel's own, whatever the reference casts to; but a narrower type in it is meant."""
        precision = self.precision
        dtype = step.dtype if step.holds_floats or not step.operands else step.operands[0].dtype
        written = FORMATS.get(dtype, precision.steps)
        if not step.varies:
            return min(written, precision.sums, key=lambda format: format.precision)
        narrower = written.precision < min(precision.inputs.precision, FORMATS["float32"].precision)
        return written if narrower else precision.steps

    def bits(self, format: Format, loss: int) -> int:
        return min(format.precision, self.precision.sums.precision - loss) - LOUD_BITS * self.loud

    def rounded(self, x: AnyArray, format: Format, loss: int = ARITHMETIC_LOSS) -> AnyArray:
        return self.scatter(x, self.bits(format, loss), format)

    def unless_short(self, x: AnyArray, format: Format) -> AnyArray:
        long = ~is_short(x, format)
        return namespace(x).where(long, self.rounded(x, format), x) if possibly(long) else x

    def moved(self, step: Step, operands: Arrays, format: Format, loss: int) -> Arrays:
        """The operands, each rounded once more. Constants and integers stay."""
        return [
            self.rounded(x, format, loss)
            if each.holds_floats and each.varies and not self.gentle
            else x
            for each, x in zip(step.operands, operands, strict=True)
        ]

    def _is_rounded_already(self, cast: Step) -> bool:
        (source,) = cast.operands
        is_rounded = source.varies and source.holds_floats and source in self.ancestry.computed
        return is_rounded and self.format(source) == self.format(cast)

    def _follow_peaks(self, step: Step) -> None:
        """From a row's maximum, through x − max and exp, to their sum."""
        if self.peaks and step.name in ("sub", "exp", "sum", "maximum", "cast"):
            for operand in map(viewed, step.operands):
                if operand in self.peaks and operand.kind is not Kind.SOFTMAX:
                    self.peaks[step] = self.peaks[operand]


def _loss(step: Step) -> int:
    if step.kind in (Kind.PRODUCT, Kind.COMPOSITE):
        return loss_of_a_sum(step.terms)
    return FUNCTION_LOSS if step.kind is Kind.FUNCTION or step.name == "cumsum" else ARITHMETIC_LOSS


@functools.cache
def loss_of_a_sum(terms: int) -> int:
    """In bits. Rounding errors that fall either way grow as the root of their number."""
    return max(FUNCTION_LOSS, math.ceil(math.log2(max(terms, 1)) / 2) - 1)
