"""Errors like those of rounding, at random."""

import functools
import math
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from ..core import arrays
from ..core.arrays import AnyArray, as_tensor, is_on_host, namespace, row_sums
from ..core.dtypes import Format

TABLE = 2**17  # random errors that an array's are taken from, unless its rows are longer
# Errors that are even within this many units have the same mean square as roundings to nearest.
WIDTH = 0.74
INFINITE = 1e30  # a value this large stands for an infinity, and is not meant to be rounded
TIE_BREAK = 2.0**-45  # far below any rounding but float64's own
FEW_BITS = 6
SHORT_BITS = 16  # a value of so few bits is exact in every type that has them


@functools.lru_cache(64)
def _table(size: int, offset: float, scale: float, dtype: Any, device: Any) -> AnyArray:
    """Of offset + scale × error. The errors are the same in every table of one size."""
    if offset or scale != 1:
        return offset + scale * _table(size, 0, 1, dtype, device)
    errors = np.random.default_rng(0).uniform(-WIDTH, WIDTH, size)
    return (
        errors.astype(dtype) if isinstance(dtype, np.dtype) else as_tensor(errors).to(device, dtype)
    )


def _patterns(x: AnyArray) -> tuple[AnyArray, int]:
    """The same memory as integers, and how many of each one's bits hold its fraction."""
    xp = namespace(x)
    return (x.view(xp.int32), 23) if x.dtype == xp.float32 else (x.view(xp.int64), 52)


def _round_to_grid(x: AnyArray, bits: int, spacing: float) -> None:
    """In place: to so many bits, and to multiples of `spacing` near 0."""
    patterns, fraction_bits = _patterns(x)
    dropped = fraction_bits + 1 - bits
    if dropped < FEW_BITS:  # ties are then common, and must go to either side
        patterns -= patterns >> dropped & 1
    patterns += 1 << dropped - 1
    patterns &= -1 << dropped
    if spacing:
        large = math.ldexp(1.5 * spacing, fraction_bits)  # its last place is that spacing
        x += large
        x -= large


def is_short(x: AnyArray, format: Format) -> AnyArray:
    """The values that no kernel has any reason to round."""
    if arrays.is_complex(x):
        return is_short(x.real, format) & is_short(x.imag, format)
    patterns, fraction_bits = _patterns(x)
    low_bits = (1 << fraction_bits + 1 - min(format.precision, SHORT_BITS)) - 1
    return (patterns & low_bits == 0) | (abs(x) > INFINITE)


class RandomRounding:
    """If `coherent`, it rounds to a grid that is stretched at random, so that equal values err
    alike, as they really do. On a grid, close values seldom part; otherwise each moves by itself.
    """

    def __init__(
        self, random: Random, coherent: bool, flushes: bool, thorough: bool = False
    ) -> None:
        """Only if `thorough` do values near 0 also err upwards in the types that may flush."""
        self.random, self.coherent = random, coherent
        self.flushes, self.thorough = flushes, thorough

    def __call__(self, x: AnyArray, bits: int, format: Format) -> AnyArray:
        """A new array, as if rounded to so many bits, within the format's range."""
        if arrays.is_complex(x):
            return self(x.real, bits, format) + 1j * self(x.imag, bits, format)
        # float16's subnormal values carry real mass. Any others may be flushed.
        spacing = format.smallest if format.name == "float16" else 2 * format.tiny
        if not self.coherent:
            moved = x * self._drawn(x, x.shape, 1, 2.0**-bits)
            if self.flushes and (self.thorough or format.name == "float16"):
                moved += moved.clip(-spacing, spacing) * self._drawn(x, x.shape, 0, 1)
            return moved
        stretch = self._stretch()
        rounded = x * stretch
        rounded = np.asarray(rounded) if isinstance(rounded, np.generic) else rounded
        _round_to_grid(rounded, bits, spacing if self.flushes else 0)
        rounded /= stretch
        if is_on_host(x):
            return rounded
        return namespace(x).where(x != x, x, rounded)  # a GPU's NaN is all ones, and rounds up to 0

    def errors(self, x: AnyArray, bits: int = 0) -> AnyArray:
        """Relative errors of rounding to so many bits, which broadcast against x."""
        return self._drawn(x, () if self.coherent else x.shape, 0, 1) * 2.0**-bits

    def own_errors(self, x: AnyArray) -> AnyArray:
        """One for each value, in a coherent run too."""
        return self._drawn(x, x.shape, 0, 1)

    def untied(self, x: AnyArray, format: Format) -> AnyArray:
        """In float64, with ties broken by less than the format's rounding.

        A coherent run breaks them all in one way, as a kernel does and chance never would: to the
        first, to the last, or in the library's own order.
        """
        xp, size = namespace(x), math.prod(x.shape)
        x = arrays.as_float64(x).clip(-1e300, 1e300)
        if self.coherent:
            places = xp.arange(size, dtype=x.dtype, device=x.device).reshape(x.shape)
            leaning = places * (self.random.choice((-1, 0, 1)) / max(size, 1))
        else:
            leaning = self.own_errors(x)
        return x + leaning * (abs(x) * max(TIE_BREAK, format.unit / 16) + 1e-290)

    def _drawn(self, x: AnyArray, shape: Sequence[int], offset: float, scale: float) -> AnyArray:
        """A view of a table, so that drawing takes no time."""
        needed = math.prod(shape[:-1]) + math.prod(shape[-1:])
        size = max(TABLE, 2 << needed.bit_length())
        table = _table(size, offset, scale, x.real.dtype, x.device)
        return arrays.windows(table[self.random.randrange(size // 2) :], shape)

    def kept_by_a_loop(self, terms: AnyArray) -> AnyArray:
        """What a running total along the last axis keeps of each term, in the terms' own dtype.

        No library's cumsum need be a plain loop, so each term is rounded to its total's last place.
        """
        stretch = self._stretch()
        kept = terms * stretch
        totals = kept.cumsum(-1)
        kept += totals
        kept -= totals
        kept /= stretch
        return kept

    def total_of_a_loop(self, terms: AnyArray, backwards: bool) -> AnyArray:
        xp = namespace(terms)
        total = row_sums(self.kept_by_a_loop(xp.flip(terms, axis=-1) if backwards else terms))
        return xp.where(xp.isnan(total), row_sums(terms), total)  # as after an infinite term

    def _stretch(self) -> float:
        """Under 1, so that nothing overflows; and a float32, so that it cancels again."""
        return float(np.float32(2 ** -self.random.random()))
