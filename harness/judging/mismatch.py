"""How one result differs from its reference: the worst value, and the pattern of the rest."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ..budgets.precision import Precision
from ..core.arrays import AnyArray, as_array, namespace, numbers, possibly, row_maxima
from ..core.cutting import Selection
from ..core.dtypes import Array
from ..core.signatures import Shape
from .errors import Errors
from .noise_test import LARGEST, FloatTest, IntegerTest

# A row that is off by this share of its size, and passes, shows that its noise hides anything.
BLIND_SHARE = 0.25
# A true value this far under its noise is a zero that float64 has rounded.
ZERO_SHARE = 1e-6
FEW_WRONG = 2  # values, which make no pattern
MOST_LISTED = 4  # positions along an axis


@dataclass(frozen=True)
class WorstValue:
    used: float = -1.0
    index: tuple[int, ...] = ()
    got: float = math.nan
    true: float = math.nan
    allowed: float = math.nan


class Mismatch:
    """One result, as its pieces come in. Of each, only a few numbers leave its device."""

    def __init__(self, name: str, shape: Shape, precision: Precision, dtype: str) -> None:
        """`dtype` is that whose rounding may explain an error."""
        self.name, self.shape, self.dtype, self.accuracy = name, shape, dtype, precision.accuracy
        self.size = self.wrong = self.free = self.hidden = 0  # counts of values
        self.worst = WorstValue()
        self.used = 0.0  # the largest share of a budget, that of the common factor included
        self.integers = False
        self.is_zero = True  # so far, no true value stands out from its noise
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

    def add(self, errors: Errors, selection: Selection, test: FloatTest | None = None) -> None:
        """Of the selected positions. With no `test`, the budgets were derived."""
        sizes = test.size if test else np.abs(np.nan_to_num(errors.true, posinf=0, neginf=0))
        self.integers = isinstance(test, IntegerTest)
        self.size += math.prod(sizes.shape)
        used = max(test.share, test.factor_share) if test else float(errors.used.max())
        self.used, fits = max(self.used, used), used <= 1
        # Each mark takes a pass over the values, so only those that can be set are worked out.
        marks = {}
        if not fits:
            marks["wrong"] = errors.used > 1
        if test is None or test.free is not None:
            marks["free"] = errors.budget == math.inf
        if fits and not self.integers and (test is None or test.runs):
            marks["hidden"] = _hidden(errors, sizes, (test.floor if test else errors.budget).min())
        if self.is_zero:
            marks["telling"] = sizes > ZERO_SHARE * errors.budget
        totals = numbers(*map(namespace(sizes).count_nonzero, marks.values()))
        counts = Counter(dict(zip(marks, map(int, totals), strict=True)))
        self.wrong += counts["wrong"]
        self.free += counts["free"]
        self.hidden += counts["hidden"]
        self.is_zero &= not (self.integers or counts["free"] or counts["telling"])
        if not fits:
            self._locate(errors, marks["wrong"], selection)
        self.factors.append(self._factor(errors, test) if test and not fits else None)

    def _locate(self, errors: Errors, wrong: AnyArray, selection: Selection) -> None:
        xp, shape = namespace(wrong), tuple(wrong.shape)
        own = [some or range(n) for n, some in zip(shape, (*selection, None), strict=False)]
        for axis, marks in enumerate(self.positions):
            along = xp.moveaxis(wrong, axis, 0).reshape(shape[axis], -1).any(1)
            marks[list(own[axis])] |= as_array(along)
        at = tuple(map(int, np.unravel_index(int(errors.used.argmax()), shape)))
        used, *values = numbers(
            *(x[at] for x in (errors.used, errors.got, errors.true, errors.budget))
        )
        if used > self.worst.used:
            index = tuple(positions[each] for positions, each in zip(own, at, strict=True))
            self.worst = WorstValue(used, index[: len(self.shape)], *values)

    def _factor(self, errors: Errors, test: FloatTest) -> tuple[float, float] | None:
        """The common factor less 1, and its limit, if the values would pass without it."""
        xp = namespace(errors.true)
        true, off = (
            xp.nan_to_num(x / errors.budget) for x in (test.finite, errors.got - test.finite)
        )
        factor = (off * true).sum() / (true * true).sum()
        rest = abs(off - factor * true) / abs(1 + factor).clip(min=1)
        factor, most = numbers(factor, rest.max())
        if test.share > 1 and not (most <= 1 and abs(factor) > test.factor_limit):
            return None
        return factor, test.factor_limit + self.accuracy

    def failure(self) -> str:
        worst = self.worst
        place = f"{self.name}[{', '.join(map(str, worst.index))}]".removesuffix("[]")
        first = f"{place} is {worst.got:.9g}, and should be {worst.true:.9g}".replace("nan", "NaN")
        if self.integers:
            first += f"; no {self.dtype} rounding turns that choice."
        elif self.wrong:
            first += f"; {self._rounding} {worst.allowed:.2g}."
        return "\n  ".join([first, *self._pattern()])

    @property
    def _rounding(self) -> str:
        return (
            f"{self.dtype} rounding {'and the accuracy explain' if self.accuracy else 'explains'}"
        )

    def _pattern(self) -> list[str]:
        factors = [each for each in self.factors if each]
        factor, limit = np.median(factors or [(0, 0)], axis=0)
        if len(factors) == len(self.factors) and abs(1 + factor) > limit:  # zeros are no multiple
            digits = max(3, 2 - math.floor(math.log10(abs(factor))))
            every = "It is" if self.size == 1 else f"All {self.size} values are"
            return [
                f"{every} {1 + factor:.{digits}g} times the true value; "
                f"{self._rounding} a factor of 1 ± {limit:.2g}."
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
        reasons = ["the reference is NaN, or a wide tie can go any way"] if self.free else []
        if self.hidden:
            reasons.append(f"{self.dtype} rounding can change them wholly")
        return (
            f"{self.untested} of the {self.size} values of {self.name} were not tested: there "
            f"{', or '.join(reasons)}."
        )

    def cannot_tell(self) -> str:
        start = f"These inputs can't tell whether {self.name} is right."
        if not self.size:
            return f"{start} It is empty."
        if self.is_zero:
            return f"{start} Every true value is 0. Use inputs for which the result is not."
        if not self.hidden:
            return f"{start} {self.left_untested()} Use finite inputs of a moderate size."
        return (
            f"{start} {self.left_untested()} What would tell: inputs that cancel less, a wider "
            'dtype, inside="float32" if the kernel works in it, or softfuzz.check(kernel, '
            "reference=..., like=arguments), which looks for such inputs."
        )


def _hidden(errors: Errors, sizes: AnyArray, floor: AnyArray) -> AnyArray:
    """The values that are far off, and that pass only since rounding can do as much."""
    xp, shape = namespace(sizes), (-1, sizes.shape[-1] if sizes.ndim > 1 else 1)
    error, budget, sizes = (x.reshape(shape) for x in (errors.error, errors.budget, sizes))
    largest, lost = row_maxima(sizes), False
    if possibly(row_maxima(budget) >= LARGEST):
        error = xp.where(budget == math.inf, 0.0, error)
        lost = (budget == LARGEST) & (error > BLIND_SHARE * sizes)
    # In a result that is right as a whole, a row near 0 is off only by its own measure.
    typical = xp.sort(largest[:, 0])[len(largest) // 2]
    far = row_maxima(error) > BLIND_SHARE * xp.maximum(largest, typical) + floor
    return xp.broadcast_to(far | lost, error.shape)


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
