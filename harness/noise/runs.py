"""True values, and how far sound kernels stray from them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

from ..budgets.precision import Precision
from ..core.arrays import AnyArray, holds_floats, namespace, numbers, row_sums
from ..core.program import EXACT_KINDS, Kind, Program, Step
from ..core.softmax_steps import SoftmaxSteps
from .ancestry import Ancestry
from .rounding import Rounding, is_loud
from .rules import rules_for


class Noise(Protocol):
    """Use under `plain_arithmetic`."""

    true: list[AnyArray]  # floats are float64
    has_choices: bool  # a result may jump, which few runs can miss

    def is_loud(self, seed: int) -> bool:
        """Whether that kernel's roundings are four times too large."""

    def stray(self, seed: int) -> list[AnyArray]:
        """The outputs of one imagined sound kernel."""

    def overflowing(self) -> list[AnyArray]:
        """For each output, the values on whose way any kernel would overflow."""


def lost(values: AnyArray, true: AnyArray) -> AnyArray:
    xp = namespace(true)
    return ~xp.isfinite(values) & xp.isfinite(true)


class ProgramNoise:
    def __init__(self, program: Program, precision: Precision) -> None:
        self.program, self.precision = program, precision
        self._kept: dict[Step, Sequence[AnyArray]] = {}
        self._rules = functools.cache(rules_for)
        self.true = program.run(self._keeping)
        self.has_choices = program.has(Kind.CHOICE, Kind.RANKING)

    @functools.cached_property
    def ancestry(self) -> Ancestry:
        return Ancestry.of(self.program)

    def is_loud(self, seed: int) -> bool:
        return is_loud(seed)

    def _keeping(self, step: Step, operands: Sequence[AnyArray]) -> Any:
        """Evaluate exactly, and keep what the noisy runs measure their own values against."""

        def kept_sums(terms: AnyArray) -> AnyArray:
            self._kept[step] = [row_sums(terms)]
            return self._kept[step][0]

        if step.is_backward and self.ancestry.is_a_recomputed_total(step):
            return SoftmaxSteps(other_sums=kept_sums).evaluate(step, operands)
        return step.function(*operands)

    def stray(self, seed: int) -> list[AnyArray]:
        """Where a run loses a finite value, a gentler one in float64 stands in.

        An unstable reference so excuses nothing, though it overflows in the kernel's dtype.
        """
        model = self._rules, self.precision, self.ancestry, self._kept, seed
        outputs = self.program.run(Rounding(*model), self.precision.sums.name)
        if all(map(math.isfinite, numbers(*(y.sum() for y in outputs if holds_floats(y))))):
            return outputs
        losses = list(map(lost, outputs, self.true))
        if not any(numbers(*(each.any() for each in losses))):
            return outputs
        gentle = self.program.run(Rounding(*model, gentle=True))
        return [
            namespace(each[0]).where(*each) for each in zip(losses, gentle, outputs, strict=True)
        ]

    def overflowing(self) -> list[AnyArray]:
        largest, avoidable = self.precision.largest_step, _sums_of_exponentials(self.program)

        def within_range(step: Step, operands: Sequence[AnyArray]) -> Any:
            result = step.function(*operands)
            if step.kind in EXACT_KINDS or not step.format or step in avoidable:
                return result
            xp, sizes = namespace(result), abs(result)
            if step.name == "sum":  # in some order, it passes the range on its way
                sizes = row_sums(xp.where(xp.isinf(operands[0]), 0.0, abs(operands[0])))
            # A backward pass stores its products in the dtype; loss scaling keeps them in range.
            stored = step.is_backward and step.kind in (Kind.PRODUCT, Kind.SOFTMAX)
            beyond = sizes > (self.precision.steps.largest / 2 if stored else largest)
            # Overflow downward makes a mask. Upward, it spoils whatever it meets.
            return xp.where(beyond & (result < 0), -math.inf, xp.where(beyond, math.nan, result))

        pairs = zip(self.program.run(within_range), self.true, strict=True)
        return [(limited != true) & namespace(true).isfinite(true) for limited, true in pairs]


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
