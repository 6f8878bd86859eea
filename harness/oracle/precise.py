"""The mpmath tier. It is slow, so it works on each distinct value once."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import mpmath
import numpy as np

from ..core.dtypes import Array
from .number import Index, Number, Tier

# Two float64 values can lie this many bits apart, and exp needs their difference exactly.
FLOAT_SPAN = 2200
GUARD_BITS = 32  # room for the roundings of a formula over the longest row


def precise(precision: int) -> Tier:
    """A tier with its own context, so that the user's `mp.prec` is neither read nor changed."""
    context = mpmath.MPContext()
    context.prec = precision
    return Precise(context, [], np.zeros(0, int)).like


class Precise(Number):
    def __init__(self, context: Any, values: list[Any], codes: Array) -> None:
        """Entry i of the array is values[codes[i]]."""
        self.context, self.values, self.codes = context, values, np.asarray(codes)
        self.epsilon = 0.0  # too small for a float; `settled` makes the comparison in mpmath

    @functools.cached_property
    def rough(self) -> Array:
        return self._each(to_float)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def nonzero(self) -> Array:
        return self._each(bool)

    def objects(self) -> Array:
        """The values as ordinary mpmath numbers, with every bit kept."""
        return self._each(lambda value: mpmath.mp.make_mpf(value._mpf_))

    def unsettled(self, terms: "Precise", bits: int) -> Array:
        """Where cancellation among terms of this size has left fewer than `bits` bits."""
        lost = self.context.prec - GUARD_BITS - bits
        doubt = self._zip(terms, lambda value, size: abs(value) < self.context.ldexp(size, -lost))
        return doubt.nonzero

    def miss(self, got: Array) -> Array:
        return (self.like(got) - self).rough

    def fine_miss(self, got: Array, lift: float) -> Array:
        return ((self.like(got) - self) * lift).rough

    def view(self, select: Callable[[Array], Array]) -> "Precise":
        return Precise(self.context, self.values, select(self.codes))

    def joined(self, others: Sequence["Precise"], axis: int) -> "Precise":
        values: list[Any] = []
        codes = []
        for each in (self, *others):
            codes.append(each.codes + len(values))
            values += each.values
        return Precise(self.context, values, np.concatenate(codes, axis))

    def where(self, mask: Array, other: "Precise | Array | float") -> "Precise":
        other = self.like(other)
        codes = np.where(mask, other.codes + len(self.values), self.codes)
        return Precise(self.context, self.values + other.values, codes)

    def put(self, index: Index, other: "Precise | float") -> "Precise":
        mask = np.zeros(self.codes.shape, bool)
        index.set(mask, True)
        return self.where(mask, other)

    def __neg__(self) -> "Precise":
        return self._map(lambda value: self.context.fneg(value, exact=True))

    def __add__(self, other: "Precise | Array | float") -> "Precise":
        return self._zip(other, operator.add)

    def __sub__(self, other: "Precise | Array | float") -> "Precise":
        precision = self.context.prec + FLOAT_SPAN
        return self._zip(other, functools.partial(self.context.fsub, prec=precision))

    def __mul__(self, other: "Precise | Array | float") -> "Precise":
        return self._zip(other, operator.mul)

    def like(self, values: "Precise | Array | float") -> "Precise":
        if isinstance(values, Precise):
            return values
        distinct, codes = _distinct(np.asarray(values, np.float64))
        return Precise(self.context, [self.context.mpf(value) for value in distinct], codes)

    def reciprocal(self) -> "Precise":
        return self._map(lambda value: 1 / value)

    def sqrt(self) -> "Precise":
        return self._map(self.context.sqrt)

    def log1p(self) -> "Precise":
        return self._map(self.context.log1p)

    def log(self) -> "Precise":
        return self._map(self.context.log)

    def exp(self) -> "Precise":
        return self._map(self.context.exp)

    def tanh(self) -> "Precise":
        return self._map(self.context.tanh)

    def decay(self) -> "Precise":
        return (-self).exp()

    def total(self) -> "Precise":
        seen: dict[bytes, int] = {}
        totals: list[Any] = []
        codes = []
        for row in self.codes.reshape(-1, self.codes.shape[-1]):
            code = seen.setdefault(row.tobytes(), len(seen))
            if code == len(totals):
                terms = zip(*np.unique(row, return_counts=True), strict=True)
                totals.append(sum(self.values[term] * int(count) for term, count in terms))
            codes.append(code)
        return Precise(self.context, totals, np.reshape(codes, (*self.codes.shape[:-1], 1)))

    def size(self) -> "Precise":
        return self._map(abs)

    def _each(self, convert: Callable[[Any], Any]) -> Array:
        used, codes = _distinct(self.codes)
        converted = np.array([convert(self.values[code]) for code in used])
        return np.asarray(converted.take(codes), converted.dtype)

    def _map(self, function: Callable[[Any], Any]) -> "Precise":
        used, codes = _distinct(self.codes)
        return Precise(self.context, [function(self.values[code]) for code in used], codes)

    def _zip(self, other: "Precise | Array | float", combine: Callable[..., Any]) -> "Precise":
        other = self.like(other)
        count = len(other.values)
        pairs, codes = _distinct(self.codes * count + other.codes)
        values = [combine(self.values[pair // count], other.values[pair % count]) for pair in pairs]
        return Precise(self.context, values, codes)


def _distinct(array: Array) -> tuple[list[Any], Array]:
    distinct = np.unique(array)
    return distinct.tolist(), np.asarray(np.searchsorted(distinct, array))


def to_float(value: Any) -> float:
    """Round once, from mantissa and exponent; `float` rounds a subnormal result twice."""
    sign, mantissa, exponent, length = value._mpf_
    if not mantissa:
        return float(value)
    magnitude = 0.0
    try:
        if exponent + length > -1080:
            shift = min(exponent, 1024)
            magnitude = int(mantissa << max(shift, 0)) / (1 << max(-shift, 0))
    except OverflowError:
        magnitude = math.inf
    return -magnitude if sign else magnitude
