"""The double-double tier: each number is an unevaluated sum of two floats, good to about 72 bits.

The exact sum and product are Knuth's and Dekker's, and exp follows Tang's table-driven method.
"""

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Context, Decimal
from operator import itemgetter

import numpy as np

from ..core.dtypes import Array
from .number import TERMS_AT_ONCE, Index, Number, depths
from .plain import Plain

# Exponentials are carried 2**300 too large, so that both halves of a subnormal result are normal.
LIFT_BITS = 300
WIDEST_GAP = 850.0  # exp(−850) is 2**-152 of the smallest subnormal
TABLE_BITS = 10
SERIES_BELOW = 2.0**-8  # log1p: below this the series is the more accurate, above it Newton's step
# A matrix product is quicker term by term if it has this few, or one in this many is not zero.
FEW_TERMS, SPARSE = 4, 16
# A product's terms that were split inexactly may weigh this much, or it is redone term by term.
INEXACT_SHARE = 2.0**-10
_ZERO = np.zeros(())


class Pair(Number):
    epsilon = 2.0**-73
    summing = 2.0**-10

    def __init__(self, high: Array, low: Array = _ZERO, lifted: "Pair | None" = None) -> None:
        self.high: Array = np.asarray(high)
        self.low, self.lifted = low, lifted

    @property
    def rough(self) -> Array:
        return self.high

    def miss(self, got: Array) -> Array:
        difference: Array = got - self.high
        difference -= self.low
        return difference

    def fine_miss(self, got: Array, lift: float) -> Array:
        if self.lifted is None:
            return super().fine_miss(got, lift)
        return self.lifted.miss(np.ldexp(got, LIFT_BITS)) * math.ldexp(lift, -LIFT_BITS)

    def underflow_risk(self, gap: Array) -> Array | None:
        if self.lifted is not None:
            return None
        # Past a gap of 1500, no float64 cotangent lifts a probability back into range.
        faint = np.asarray(((gap > 680) & (gap < 1500)).any(axis=-1, keepdims=True))
        risk: Array = (np.abs(self.high) < 2.0**-1000) & (self.high != 0)
        return risk | (faint if len(faint) == len(risk) else faint.any())

    def view(self, select: Callable[[Array], Array]) -> "Pair":
        return Pair(select(self.high), _ZERO if self.low is _ZERO else select(self.low))

    def joined(self, others: Sequence["Pair"], axis: int) -> "Pair":
        pairs = (self, *others)
        lows = [np.broadcast_to(each.low, each.shape) for each in pairs]
        return Pair(np.concatenate([each.high for each in pairs], axis), np.concatenate(lows, axis))

    def where(self, mask: Array, other: "Pair | Array | float") -> "Pair":
        other = self.like(other)
        high = np.where(mask, other.high, self.high)
        if self.low is _ZERO and other.low is _ZERO:
            return Pair(high)
        return Pair(high, np.where(mask, other.low, self.low + np.zeros_like(high)))

    def put(self, index: Index, other: "Pair | float") -> "Pair":
        other = self.like(other)
        high, low = self.high.copy("K"), self.low + np.zeros_like(self.high)
        index.set(high, other.high)
        index.set(low, other.low)
        return Pair(high, low)

    def __neg__(self) -> "Pair":
        return self.view(np.negative)

    def __add__(self, other: "Pair | Array | float") -> "Pair":
        other = self.like(other)
        plain, low = _exact_sum(self.high, other.high)
        if self.low is _ZERO and other.low is _ZERO:
            return _guarded(plain, low, plain)
        low += self.low + other.low
        return _guarded(*_ordered_sum(plain, low), plain)

    def __sub__(self, other: "Pair | Array | float") -> "Pair":
        return self + -self.like(other)

    def __mul__(self, other: "Pair | Array | float") -> "Pair":
        other = self.like(other)
        # The heads have 26 bits each, so their product is exact, and the rest is small.
        head, other_head = _head(self.high), _head(other.high)
        tail, other_tail = self.high - head, other.high - other_head
        tail += self.low
        other_tail += other.low
        small = head * other_tail
        small += tail * other.high
        high, low = _ordered_sum(head * other_head, small)
        if np.isfinite(low).all():
            return Pair(high, low)
        return _guarded(high, low, self.high * other.high)

    def like(self, values: "Pair | Array | float") -> "Pair":
        return values if isinstance(values, Pair) else Pair(np.asarray(values, np.float64))

    def reciprocal(self) -> "Pair":
        guess = 1 / self.high
        return Pair(*_ordered_sum(guess, (self * guess).miss(np.ones(())) * guess))

    def sqrt(self) -> "Pair":
        guess = Pair(np.sqrt(self.high))
        return guess + Pair((self - guess * guess).high / (2 * guess.high))

    def log1p(self) -> "Pair":
        newton = (self + 1.0).log()
        small = np.abs(self.high) < SERIES_BELOW
        if not small.any():
            return newton
        cubic = self.high**3 * np.polyval(
            [(-1) ** (k + 1) / k for k in range(10, 2, -1)], self.high
        )
        return newton.where(small, self - self * self * 0.5 + cubic)

    def log(self) -> "Pair":
        """One step of Newton's method on the significand, and the exponent times ln 2."""
        exponent = np.frexp(self.high)[1] - 1
        significand = Pair(np.ldexp(self.high, -exponent), np.ldexp(self.low, -exponent))
        guess = Pair(np.log(significand.high))
        newton = guess - (guess.decay().lowered() * significand).miss(np.ones(()))
        _, _, (step_head, step_tail) = _tables()
        steps = exponent * 2.0**TABLE_BITS
        return newton + Pair(*_exact_sum(steps * step_head, steps * step_tail))

    def exp(self) -> "Pair":
        positive = self.high > 0
        lifted = (-self).where(positive, self).decay()
        if not positive.any():
            return lifted.lowered()
        return lifted.lowered().where(positive, lifted.reciprocal() * 2.0**LIFT_BITS)

    def tanh(self) -> "Pair":
        sign: Array = np.sign(self.high)
        decayed = (self * (2 * sign)).decay().lowered()
        return (-decayed + 1.0) * (decayed + 1.0).reciprocal() * sign

    def product(self, other: "Pair") -> "Pair":
        """Split off leading parts so short that they multiply and add exactly, after Ozaki."""
        if min(depths(self, other)) <= max(FEW_TERMS, self.shape[1] // SPARSE):
            return super().product(other)
        bits = (52 - self.shape[1].bit_length()) // 2
        left, right = _on_grid(self.high, bits, 1), _on_grid(other.high, bits, 0)
        left_rest, right_rest = self.high - left + self.low, other.high - right + other.low
        high, low = _exact_sum(left @ right, left @ right_rest + left_rest @ other.high)
        inexact = np.abs(left) @ np.abs(right_rest) + np.abs(left_rest) @ np.abs(other.high)
        poor = np.argwhere(inexact > INEXACT_SHARE * (np.abs(self.high) @ np.abs(other.high)))
        step = max(1, TERMS_AT_ONCE // self.shape[1])
        for start in range(0, len(poor), step):
            rows, columns = poor[start : start + step].T
            terms = self.view(itemgetter(rows)) * other.transposed().view(itemgetter(columns))
            total = terms.total()
            high[rows, columns], low[rows, columns] = total.high[:, 0], total.low[:, 0]
        return _guarded(high, low, high)

    def decay(self) -> "Pair":
        """Split the exponent into a multiple of ln 2 / 1024, to look up, and a remainder."""
        heads, tails, (step_head, step_tail) = _tables()
        gap = self.high.clip(-1.0, WIDEST_GAP)
        steps = np.rint(gap * (-1 / (step_head + step_tail)))
        whole = steps.astype(np.int64)
        coarse = steps * -step_head  # exact, and so is the next line
        coarse -= gap
        fine = steps * -step_tail
        fine -= np.where(gap == self.high, self.low, 0.0)
        remainder = coarse + fine
        # Rounded to a multiple of 2**-37, the remainder times a head is exact.
        leading = remainder + 1.5 * 2.0**15
        leading -= 1.5 * 2.0**15
        coarse -= leading
        coarse += fine
        rest = remainder * (1 / 120)
        for coefficient in (1 / 24, 1 / 6, 1 / 2):
            rest += coefficient
            rest *= remainder
        rest *= remainder
        rest += coarse  # exp(remainder) = 1 + leading + rest
        entry = whole & (2**TABLE_BITS - 1)
        head, tail = heads[entry], tails[entry]
        high, low = _ordered_sum(head, head * leading)
        leading += rest
        leading += 1
        leading *= tail
        rest *= head
        rest += leading
        low += rest
        high, low = _ordered_sum(high, low)
        whole >>= TABLE_BITS
        whole += 1023 + LIFT_BITS
        whole <<= 52
        high *= whole.view(np.float64)
        low *= whole.view(np.float64)
        return Pair(high, low)

    def lowered(self) -> "Pair":
        return Pair(self.high * 2.0**-LIFT_BITS, self.low * 2.0**-LIFT_BITS, self)

    def total(self) -> "Pair":
        """Round the terms to a grid so coarse that they add exactly, then add what is left."""
        grid = 3 * np.abs(self.high).sum(axis=-1, keepdims=True)
        coarse = self.high + grid
        coarse -= grid
        rest = self.high - coarse
        rest += self.low
        high, low = _exact_sum(coarse.sum(-1, keepdims=True), rest.sum(-1, keepdims=True))
        if np.isfinite(low).all():
            return Pair(high, low)
        return _guarded(high, low, self.high.sum(axis=-1, keepdims=True))

    def size(self) -> Plain:
        return Plain(np.abs(self.high))


def _guarded(high: Array, low: Array, plain: Array) -> Pair:
    """Next to an infinity the low half is NaN, and the plain float64 result stands."""
    finite = np.isfinite(low)
    if finite.all():
        return Pair(high, low)
    return Pair(np.where(finite, high, plain), np.where(finite, low, 0.0))


def _exact_sum(first: Array, second: Array) -> tuple[Array, Array]:
    total = first + second
    from_second = np.asarray(total - first)
    error = np.asarray(total - from_second)
    np.subtract(first, error, out=error)
    np.subtract(second, from_second, out=from_second)
    error += from_second
    return total, error


def _ordered_sum(larger: Array, smaller: Array) -> tuple[Array, Array]:
    total = larger + smaller
    error = larger - total
    error += smaller
    return total, error


def _on_grid(matrix: Array, bits: int, axis: int) -> Array:
    """Rounded to this many bits of the largest entry along the axis."""
    step = np.frexp(np.abs(matrix).max(axis=axis, keepdims=True))[1] - bits
    return np.asarray(np.ldexp(np.trunc(np.ldexp(matrix, -step)), step))


def _head(values: Array) -> Array:
    """The leading 26 bits. Masking them cannot overflow, as Dekker's multiplication can."""
    return (values.view(np.int64) & -(2**27)).view(np.float64)


@functools.cache
def _tables() -> tuple[Array, Array, tuple[float, float]]:
    """2**(j / 1024) as 26-bit heads and their tails; ln 2 / 1024 as a 32-bit head and its tail."""
    context = Context(prec=40)
    step = context.divide(context.ln(Decimal(2)), 2**TABLE_BITS)
    factor, powers = context.exp(step), [Decimal(1)]
    while len(powers) < 2**TABLE_BITS:
        powers.append(context.multiply(powers[-1], factor))

    def tail(value: Decimal, head: float) -> float:
        return float(context.subtract(value, Decimal.from_float(head)))

    heads = _head(np.array([float(power) for power in powers]))
    step_head = round(float(step) * 2**42) / 2**42
    return heads, np.array(list(map(tail, powers, heads))), (step_head, tail(step, step_head))
