"""How one result differs from its reference: the worst value, and the pattern of the rest."""

import math
from dataclasses import dataclass

import numpy as np

from ..budgets.precision import Precision
from ..core.dtypes import Array
from ..core.signatures import Shape
from .noise_test import Choices, Values

# A row that is off by this share of its size, and passes, shows that its noise hides anything.
BLIND_SHARE = 0.25
# A true value this far under its noise is a zero that float64 has rounded.
ZERO_SHARE = 1e-6
FEW_WRONG = 2  # values, which make no pattern
MOST_LISTED = 4  # positions along an axis


@dataclass(frozen=True)
class _Value:
    used: float = -1.0
    index: tuple[int, ...] = ()
    got: float = math.nan
    true: float = math.nan
    allowed: float = math.nan


class Mismatch:
    """One result, as its pieces come in."""

    def __init__(self, name: str, shape: Shape, precision: Precision) -> None:
        self.name, self.shape = name, shape
        self.dtype = (precision.operands or precision.steps).name
        self.size = math.prod(shape)
        self.explains = "and the accuracy explain" if precision.accuracy else "explains"
        self.wrong = self.free = self.hidden = 0  # counts of values
        self.worst = _Value()
        self.integers = False
        self.is_zero = self.size > 0  # so far, no true value stands out from its noise
        self.positions = [np.zeros(length, bool) for length in shape]  # that hold a wrong value
        self.factors: list[tuple[float, float] | None] = []  # of each piece, with its limit

    @property
    def failed(self) -> bool:
        return self.wrong > 0 or any(self.factors)

    @property
    def barely_failed(self) -> bool:
        """No value is wrong, and their common factor is within twice its limit."""
        factors = [each for each in self.factors if each]
        return not self.wrong and all(abs(factor) < 2 * limit for factor, limit in factors)

    @property
    def untested(self) -> int:
        return self.free + self.hidden

    @property
    def is_blind(self) -> bool:
        return self.is_zero or 2 * self.untested > self.size

    def add(self, values: Values, span: range | None) -> None:
        """`span` is the rows that this piece holds, if it is not the whole."""
        if not values.true.size:
            return
        self.integers, used = isinstance(values, Choices), values.used
        self.free += int(np.count_nonzero(values.free))
        self.hidden += int(
            np.count_nonzero(values.unbounded & (np.abs(values.error) > values.floor))
        )
        self.is_zero &= (
            not self.integers
            and not self.free
            and not (values.size > ZERO_SHARE * values.budget).any()
        )
        wrong = np.asarray(used > 1)
        if not wrong.any() and values.factor_used <= 1:
            self.factors.append(None)
            self.hidden += _hidden(values) if values.runs and not self.integers else 0
            return
        start = span.start * self.shape[-1] if span else 0
        places = np.flatnonzero(wrong)
        self.wrong += len(places)
        for marks, along in zip(
            self.positions, np.unravel_index(places + start, self.shape or (1,)), strict=False
        ):
            marks[along] = True
        at = int(used.argmax())
        if used.flat[at] > self.worst.used:
            index = tuple(map(int, np.unravel_index(at + start, self.shape)))
            tables = (values.got, values.true, np.asarray(values.budget + values.promised))
            self.worst = _Value(
                float(used.flat[at]), index, *(float(each.flat[at]) for each in tables)
            )
        self.factors.append(_explaining_factor(values))

    def failure(self) -> str:
        worst = self.worst
        place = f"{self.name}[{', '.join(map(str, worst.index))}]".removesuffix("[]")
        lines = [
            f"{place} is {worst.got:.9g}, and should be {worst.true:.9g}".replace("nan", "NaN")
        ]
        if self.integers:
            lines[0] += f"; no {self.dtype} rounding turns that choice."
        elif self.wrong:
            lines[0] += f"; {self.dtype} rounding {self.explains} {worst.allowed:.2g}."
        return "\n  ".join([*lines, *self._pattern()])

    def _pattern(self) -> list[str]:
        factors = [each for each in self.factors if each]
        factor, limit = np.median(factors or [(0, 0)], axis=0)
        if len(factors) == len(self.factors) and abs(1 + factor) > limit:  # zeros are no multiple
            digits = max(3, 2 - math.floor(math.log10(abs(factor))))
            every = "It is" if self.size == 1 else f"All {self.size} values are"
            return [
                f"{every} {1 + factor:.{digits}g} times the true value; "
                f"{self.dtype} rounding explains a factor of 1 ± {limit:.2g}."
            ]
        if self.size == 1 or not self.wrong:
            return []
        places = [
            f"{_described(marks)} along axis {axis}"
            for axis, marks in enumerate(self.positions)
            if _described(marks)
        ]
        places = places if self.wrong > FEW_WRONG else []
        where = f", all in {' and '.join(places)}" if places else ", spread over the whole result"
        verb = "is" if self.wrong == 1 else "are"
        return [
            f"{self.wrong} of {self.size} values {verb} wrong"
            f"{where if self.wrong > FEW_WRONG else ''}."
        ]

    def left_untested(self) -> str:
        reasons = ["the reference is NaN, or a wide tie can go any way"] * bool(self.free)
        reasons += [f"{self.dtype} rounding can change them wholly"] * bool(self.hidden)
        return (
            f"{self.untested} of the {self.size} values of {self.name} were not tested: there "
            f"{', or '.join(reasons)}."
        )

    def cannot_tell(self) -> str:
        start = f"These inputs can't tell whether {self.name} is right."
        if self.is_zero:
            return f"{start} Every true value is 0. Use inputs for which the result is not."
        if not self.hidden:
            return f"{start} {self.left_untested()} Use finite inputs of a moderate size."
        return (
            f"{start} {self.left_untested()} What would tell: inputs that cancel less, a wider "
            'dtype, inside="float32" if the kernel works in it, or softfuzz.check(kernel, '
            "reference=..., like=arguments), which looks for such inputs."
        )


def _hidden(values: Values) -> int:
    """The values in rows that are far off, and that pass only since rounding can do as much."""
    width = values.true.shape[-1] if values.true.ndim > 1 else 1
    error, size = (
        np.abs(each).reshape(-1, width).max(axis=1) for each in (values.error, values.size)
    )
    # In a result that is right as a whole, a row near 0 is off only by its own measure.
    typical = np.median(size) if len(size) > 1 else 0
    return width * int(
        np.count_nonzero(error > BLIND_SHARE * np.maximum(size, typical) + values.floor.min())
    )


def _explaining_factor(values: Values) -> tuple[float, float] | None:
    """The common factor less 1, and its limit, if the values would pass without it."""
    if values.factor_used <= 1:
        return None
    rest = np.abs(values.error - values.factor * np.copysign(values.size, values.true))
    explained = (rest <= values.budget * max(1, abs(1 + values.factor))).all()
    return (values.factor, values.factor_limit) if explained or values.used.max() <= 1 else None


def _described(marks: Array) -> str:
    """Which positions along an axis hold wrong values; nothing if they lie all over it."""
    found, length = np.flatnonzero(marks), len(marks)
    first, last = int(found[0]), int(found[-1])
    if len(found) == length:
        return ""
    # Some wrong values are near enough by chance, so a stretch need not be whole.
    if len(found) > 1 and 2 * len(found) > last - first + 1 and (first or last < length - 1):
        if last == length - 1:
            few = 4 * (length - first) <= length
            return (
                f"the last {length - first} of {length}"
                if few
                else f"every position from {first} on"
            )
        return f"the first {last + 1} of {length}" if first == 0 else f"positions {first} to {last}"
    if len(found) <= MOST_LISTED:
        return f"position{'s' * (len(found) > 1)} {', '.join(map(str, found))}"
    period = int(np.gcd.reduce(np.diff(found)))
    return f"one position in {period}, from {first} on," if period > 1 else ""
