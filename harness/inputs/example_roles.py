"""What each example argument is for, as far as its values and the reference's use of it show.

The search keeps whatever a kernel may rely on: a distribution stays one, and a weight positive.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ..core.dtypes import FORMATS, Array, Format, is_float, wide
from ..core.graphs import reached
from ..core.program import MASKING, Kind, Program, Step
from .roles import Role

_MIXING = (Kind.SUM, Kind.PRODUCT, Kind.SOFTMAX)
_ROOTS = ("sqrt", "rsqrt", "pow")


@dataclass(frozen=True)
class ExampleRole(Role):
    """Floats of either sign."""

    example: Array = field(kw_only=True, compare=False)
    dtype: str | None = None  # type: ignore[misc]
    axis: int = -1  # along which it holds rows, or feeds those of a softmax
    # The slots that an integer argument leaves out of use, as in a cache. They may hold NaN.
    unused: Array | None = field(default=None, compare=False)
    averaged: bool = False  # it may meet a mean or a variance
    normalised: bool = False  # and then an epsilon

    def format(self, tested: Format) -> Format:
        return FORMATS[self.dtype] if self.dtype else tested

    def rounded(self, tested: Format, values: Array) -> Array:
        return np.asarray(self.format(tested).saturate(wide(np.asarray(values))))

    @property
    def scale(self) -> float:
        """A power of two, so that other random examples of one kind give the same search."""
        values = wide(self.example)
        size = np.abs(values[np.isfinite(values) & (values != 0)])
        return 2.0 ** round(math.log2(np.median(size))) if size.size else 1.0

    def plain(self, format: Format, x: Array) -> Array:
        return self.rounded(format, self.example)

    def checked(self, name: str, array: Array, n: int) -> Array:
        return array

    def fit(self, format: Format, array: Array) -> Array:
        """An example's own infinities are masks, which stay."""
        example = wide(self._example_for(array))
        within = self.within(self.format(format), wide(array))
        if self.unused is not None:
            unused = self.unused if self.unused.shape == array.shape else True
            within = np.where(unused & np.isnan(array), np.nan, within)
        return self.rounded(format, np.where(np.isinf(example), example, within))

    def within(self, format: Format, values: Array) -> Array:
        return np.nan_to_num(values)

    def _example_for(self, array: Array) -> Array:
        """An array that the shrinker has cut is its own example."""
        return self.example if array.shape == self.example.shape else array


class Held(ExampleRole):
    """Integers, masks and single numbers, which stay as they are."""

    free = False

    def rounded(self, tested: Format, values: Array) -> Array:
        return super().rounded(tested, values) if is_float(self.example) else values

    def fit(self, format: Format, array: Array) -> Array:
        if array.shape == self.example.shape and is_float(array):
            return self.rounded(format, self.example)
        return array


class Ones(Held):
    """A mask that keeps everything, or weights that start at 1. Both may end in zeros."""

    def fit(self, format: Format, array: Array) -> Array:
        kept = np.logical_and.accumulate(array != 0, axis=-1)
        kept[..., 0] = True
        return self.rounded(format, kept)


class Factor(ExampleRole):
    """An operand of a matrix product."""


class OfOneSign(ExampleRole):
    """Such as weights. If none of the example's is 0, or over 1 in size, none is here."""

    def within(self, format: Format, values: Array) -> Array:
        sizes = np.abs(wide(self.example))
        least = min(sizes.min(), self.scale / 1024)
        most = 1.0 if sizes.max() <= 1 else format.largest
        sign = -1 if self.example.min() < 0 else 1
        return np.asarray(sign * np.nan_to_num(np.abs(values)).clip(least, most))


class Exponent(OfOneSign):
    """Such as the log of a decay, which chunked kernels take from a running total.

    Beside a large value that total loses a small one, so beyond the example's size all are large.
    """

    def within(self, format: Format, values: Array) -> Array:
        values = super().within(format, values)
        largest = np.abs(values).max()
        if largest <= 2 * np.abs(wide(self.example)).max():
            return values
        return np.asarray(np.copysign(np.abs(values).clip(min=largest / 4), values))


class ExampleLogits(ExampleRole):
    limited = True

    def fit(self, format: Format, array: Array) -> Array:
        return array

    def from_logits(self, x: Array) -> Array:
        return x


def _log_total(x: Array, axis: int) -> Array:
    return np.asarray(np.logaddexp.reduce(x, axis, keepdims=True))


def _rounding_of_total(format: Format, n: int) -> float:
    """How far from 0 rounding can move the log of a distribution's total."""
    return 2 * format.unit * (1 + math.log(n)) + n * (format.smallest + FORMATS["float64"].unit)


class LogDistribution(ExampleLogits):
    def from_logits(self, x: Array) -> Array:
        shifted = np.nan_to_num(x - x.max(self.axis, keepdims=True), neginf=-np.inf)
        return np.asarray(shifted - _log_total(shifted, self.axis))

    def fit(self, format: Format, array: Array) -> Array:
        x = wide(array)
        allowed = _rounding_of_total(self.format(format), x.shape[self.axis])
        whole = np.abs(_log_total(x, self.axis)) <= allowed
        return self.rounded(format, np.where(whole, np.minimum(x, 0), self.from_logits(x)))


class Distribution(ExampleLogits):
    limited = False

    def from_logits(self, x: Array) -> Array:
        weights = np.exp(np.nan_to_num(x - x.max(self.axis, keepdims=True)))
        return np.asarray(weights / weights.sum(self.axis, keepdims=True))

    def fit(self, format: Format, array: Array) -> Array:
        p, own = np.abs(wide(array)), self.format(format)
        allowed = 2 * own.unit + p.shape[self.axis] * (own.smallest + FORMATS["float64"].unit)
        whole = np.abs(p.sum(self.axis, keepdims=True) - 1) <= allowed
        return self.rounded(format, np.where(whole, p.clip(0, 1), self.from_logits(np.log(p))))


@dataclass(frozen=True)
class Uses:
    """What a reference's steps show of each argument, by its place in the call."""

    logits: frozenset[int]  # it reaches a softmax with no sum or matrix product on the way
    factors: frozenset[int]  # it reaches a matrix product so
    averaged: frozenset[int]  # it reaches a sum so, or an operator such as a norm
    exponents: frozenset[int]  # it reaches an exp that no maximum protects
    row_lengths: frozenset[int]  # of the softmaxes
    has_norms: bool = True  # or may have: the root of a sum, or an operator such as a norm

    @classmethod
    def of(cls, program: Program) -> "Uses":
        def into(steps: Iterable[Step]) -> frozenset[int]:
            return _arguments_behind(steps, lambda x: x.kind not in _MIXING and x.terms == 1)

        def of_kind(*kinds: Kind) -> list[Step]:
            return [step for step in program.steps if step.kind in kinds]

        # A softmax that is written out shows only as a reduction.
        reducing = of_kind(Kind.SOFTMAX) or of_kind(Kind.SUM)
        factors = into(of_kind(Kind.PRODUCT))
        after_sums = program.downstream(of_kind(Kind.SUM))
        return cls(
            into(reducing) - factors,
            factors,
            into(of_kind(Kind.SUM, Kind.COMPOSITE)),
            _exponents(program),
            frozenset(step.terms for step in reducing),
            program.has(Kind.COMPOSITE) or any(step.name in _ROOTS for step in after_sums),
        )

    @classmethod
    def guessed(cls, floats: Mapping[int, Array]) -> "Uses":
        """For code that can only be called. Several matrices may well be multiplied."""
        matrices = frozenset(at for at, array in floats.items() if array.ndim > 1)
        lengths = frozenset(array.shape[-1] for array in floats.values() if array.ndim)
        if len(matrices) > 1:
            return cls(frozenset(), matrices, frozenset(floats), frozenset(), lengths)
        return cls(frozenset(floats), frozenset(), frozenset(floats), frozenset(), lengths)


def _arguments_behind(steps: Iterable[Step], passes: Callable[[Step], bool]) -> frozenset[int]:
    """The places of those that reach one of the steps, by way of such steps alone."""
    operands = [each for step in steps for each in step.operands]
    behind = reached(operands, lambda step: step.operands if passes(step) else ())
    return frozenset(step.argument for step in behind if step.argument is not None)


def _exponents(program: Program) -> frozenset[int]:
    shifted = program.downstream(x for x in program.steps if x.name in ("amax", "max", "logsumexp"))
    powers = (x for x in program.steps if x.name in ("exp", "exp2", "expm1") and x not in shifted)
    return _arguments_behind(powers, lambda x: x.kind not in (Kind.PRODUCT, Kind.SOFTMAX))


def role_of(example: Array, place: int, uses: Uses, largest: bool) -> tuple[type[ExampleRole], int]:
    """Its kind of role, and its axis. `largest` says that no float argument has more values."""
    if not is_float(example) or (example.size == 1 and not largest):
        return Held, -1
    values, format = wide(example), FORMATS[example.dtype.name]
    axes = [axis for axis in reversed(range(example.ndim)) if example.shape[axis] > 1]
    for axis in axes:
        # The example was normalised by a kernel, perhaps in float32.
        rounded = 4 * _rounding_of_total(format, example.shape[axis]) + 1e-5
        if values.min() >= 0 and np.abs(values.sum(axis) - 1).max() <= rounded:
            return Distribution, axis
        if values.max() <= 0 and np.abs(_log_total(values, axis)).max() <= rounded:
            return LogDistribution, axis
    axis = next((axis for axis in axes if example.shape[axis] in uses.row_lengths), -1)
    distinct = np.unique(values).tolist()
    is_mask = len(distinct) == 2 and (distinct == [0, 1] or distinct[0] <= MASKING <= distinct[1])
    first = place == min(uses.logits | uses.factors, default=place)
    if not first and is_mask:
        return Held, -1
    if not first and distinct == [1] and not largest and place not in uses.factors:
        return Ones, -1
    one_sign = values.any() and (values.min() >= 0 or values.max() <= 0)
    if one_sign and place in uses.exponents:
        return Exponent, axis
    if place in uses.factors:
        return Factor, axis
    if place in uses.logits and example.ndim and ((largest and first) or not one_sign):
        return ExampleLogits, axis
    return OfOneSign if one_sign else ExampleRole, axis
