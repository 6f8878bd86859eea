"""The dtypes in which a sound kernel may work, and what one operation may lose in them."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..core.arrays import AnyArray, namespace
from ..core.dtypes import OPERANDS, Floats, Format, Levels
from ..core.settings import Settings

# Hopper's matrix units add up float8 products 32 at a time, and cut the total to about 14 bits.
FLOAT8_CHUNK, FLOAT8_SUM_UNIT = 32, 2.0**-14


def underflow_allowance(format: Format) -> float:
    """Flush-to-zero passes, except in float16 and float8, whose subnormals carry real mass."""
    if format.is_a_byte:
        return format.smallest
    return 2 * (format.smallest if format.name == "float16" else format.tiny)


@dataclass(frozen=True)
class Precision:
    inputs: Format
    steps: Format  # any step's result may be rounded to this
    sums: Format
    output: Format
    grade: str
    operands: Format | None = None  # that those of a matrix product may be cut to
    accuracy: float = 0.0  # by which the kernel is approximate on purpose
    logarithm: bool | None = False  # whether the output is one, if that is known
    cancels: bool = False  # an output may be far smaller than what its softmax brings to it
    float8_inputs: bool = False  # they count as float32, but a matrix unit may take them whole

    @classmethod
    def of(
        cls,
        inputs: Format,
        grade: str = "stable",
        inside: str | None = None,
        accuracy: float | None = None,
    ) -> Self:
        output = inputs.accumulator if isinstance(inputs, Levels) else inputs
        inputs = inputs.accumulator if inputs.is_a_byte else output
        steps = inputs.accumulator if inside else inputs
        operands = OPERANDS.get(inside or "")
        precision = cls(inputs, steps, inputs.accumulator, output, grade, operands, accuracy or 0.0)
        return replace(precision, float8_inputs=output.is_a_byte)

    @classmethod
    def under(cls, settings: Settings, inputs: Format) -> Self:
        return cls.of(inputs, settings.grade, settings.inside, settings.accuracy)

    def returning(self, returned: Format) -> Self:
        """A result that comes back as wide as the steps are is held to their width."""
        if returned.precision >= self.steps.precision:
            return replace(self, output=self.steps)
        return (
            replace(self, output=returned) if returned.is_a_byte or self.output.is_a_byte else self
        )

    def with_overflows(self, got: AnyArray, true: AnyArray) -> AnyArray:
        """Past its range, a cast to float8 gives NaN or the largest value, in place of inf."""
        if not self.output.is_a_byte:
            return got
        xp, largest = namespace(true), self.output.largest
        beyond = (abs(true) > largest) & (xp.isnan(got) | (abs(got) == largest))
        return xp.where(beyond & ~(got * true < 0), true * math.inf, got)

    @property
    def cuts_to_float8(self) -> bool:
        return bool(self.operands and self.operands.is_a_byte)

    def promised(self, true: AnyArray) -> AnyArray:
        """What --accuracy allows each result, beyond rounding."""
        xp = namespace(true)
        sizes = abs(xp.nan_to_num(true, posinf=0, neginf=0))
        if self.logarithm is None and not ((true >= 0) & (true <= 1)).all():  # no probabilities
            sizes = sizes.clip(min=1)
        return self.accuracy * (xp.ones_like(sizes) if self.logarithm else sizes)

    def operand_floor(self, sizes: Floats) -> float:
        """What float8 loses of an operand that is scaled, by a power of two, to fill its range."""
        if not self.operands or not self.operands.is_a_byte:
            return 0.0
        largest = float(sizes.max(where=np.isfinite(sizes), initial=0))
        return 2 * largest / self.operands.largest * self.operands.smallest

    @property
    def work_unit(self) -> float:
        """uw: the rounding of one operation."""
        return self.sums.unit if self.grade == "accurate" else self.steps.unit

    @property
    def call(self) -> float:
        """ε: one exp or log, which may be off by two units in float32's last place."""
        return 2 * self.work_unit + 4 * self.sums.unit + self.accuracy / 2 * self.cancels

    @property
    def slip(self) -> float:
        """The error of an exponent, for each unit of its size.

        It is rounded, and again if it is scaled for exp2. CUDA's __expf adds 1.173 ULP for each.
        """
        fast_exp = self.grade != "accurate" and self.sums.name == "float32"
        return 4 * self.work_unit + (3 * self.sums.unit if fast_exp else 0)

    @property
    def fast_log(self) -> float:
        """λ: the absolute error of a GPU's fast log near 1."""
        return 0.0 if self.grade == "accurate" else 6 * self.sums.unit

    @property
    def floor(self) -> float:
        """F: what one step may lose to underflow."""
        return underflow_allowance(self.steps)

    @property
    def sum_floor(self) -> float:
        """Fa: an operand below this may be read as zero."""
        return underflow_allowance(self.sums)

    @property
    def largest_step(self) -> float:
        """Past this a sound kernel may overflow, say when it scales by log2(e)."""
        return self.sums.largest / 2

    @property
    def largest_sum(self) -> float:
        """Of the sizes of a sum's terms. A gradient subtracts two such sums."""
        return self.sums.largest / 4

    def summing(self, terms: Floats, total: Floats) -> Floats:
        """E: an addition loses no more than one rounding of the total, nor than its addend."""
        lost = np.minimum(terms, self.sums.unit * total).sum(axis=-1, keepdims=True)
        return self.pairwise(2 * lost, total, terms.shape[-1])

    def pairwise(self, error: Floats, total: Floats, n: int) -> Floats:
        """The accurate grade asks for a pairwise sum, which may start from blocks of 16."""
        if self.grade != "accurate":
            return error
        return error.clip(0, (16 + math.log2(n)) * self.sums.unit * total)
