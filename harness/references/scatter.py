"""Errors like those of rounding, at random."""

import functools
import math
from random import Random

import numpy as np
from numpy.typing import DTypeLike

from ..core.dtypes import Array, Format
from ..core.signatures import Shape

# Values that are worked on at once, within the cache. It is prime, so that no row length repeats
# the pattern of errors.
BLOCK = 65521
# Errors that are even within this many units have the same mean square as roundings to nearest.
WIDTH = 0.74
MASKING = 1e30  # a value this large stands for an infinity, and is not meant to be rounded
FEW_BITS = 6
SHORT_BITS = 16  # a value of so few bits is exact in every type that has them


@functools.cache
def _errors(dtype: DTypeLike = np.float64) -> Array:
    return np.random.default_rng(0).uniform(-WIDTH, WIDTH, 2 * BLOCK).astype(dtype)


@functools.cache
def _factors(bits: int, dtype: np.dtype[np.floating]) -> Array:
    return np.asarray(1 + np.ldexp(_errors(), -bits), dtype)


def _to_grid(block: Array, bits: int, spacing: float) -> None:
    """Round in place to so many bits, and to multiples of `spacing` near 0."""
    fraction_bits = np.finfo(block.dtype).nmant
    dropped, patterns = fraction_bits + 1 - bits, block.view(f"i{block.itemsize}")
    if dropped < FEW_BITS:  # ties are then common, and must go to either side
        patterns -= patterns >> dropped & 1
    patterns += 1 << dropped - 1
    patterns &= -1 << dropped
    if spacing:
        large = math.ldexp(1.5 * spacing, fraction_bits)  # its last place is that spacing
        block += large
        block -= large


def is_short(array: Array, format: Format) -> Array:
    """The values that no kernel has any reason to round."""
    sizes = np.abs(array)
    digits = np.ldexp(np.frexp(sizes)[0], min(format.precision, SHORT_BITS))
    return np.asarray((digits == np.rint(digits)) | (sizes > MASKING))


class Scatter:
    """If `coherent`, it rounds to a grid that is stretched at random, so that equal values err
    alike, as they really do. On a grid, close values seldom part; otherwise each moves by itself.
    """

    def __init__(
        self, random: Random, coherent: bool, flushes: bool, thorough: bool = False
    ) -> None:
        """Only if `thorough` do values near 0 also err upwards in the types that may flush."""
        self.random, self.coherent = random, coherent
        self.flushes, self.thorough = flushes, thorough

    def __call__(self, array: Array, bits: int, format: Format) -> Array:
        """As if rounded to so many bits, within the format's range. It overwrites the array."""
        flat = array.ravel("K")
        if not np.may_share_memory(flat, array) or not array.flags.writeable:
            array = array.copy()
            flat = array.ravel()
        if flat.dtype.kind == "c":
            flat = flat.view(flat.real.dtype)
        stretch = self._stretch()
        # float16's subnormal values carry real mass. Any others may be flushed.
        spacing = format.smallest if format.name == "float16" else 2 * format.tiny
        for start in range(0, flat.size, BLOCK):
            block = flat[start : start + BLOCK]
            if self.coherent:
                block *= stretch
                _to_grid(block, bits, spacing if self.flushes else 0)
                block /= stretch
                continue
            at = self.random.randrange(BLOCK)
            block *= _factors(bits, flat.dtype)[at : at + block.size]
            if self.flushes and (self.thorough or format.name == "float16"):
                block += block.clip(-spacing, spacing) * _errors(flat.dtype)[at : at + block.size]
        return array

    def errors(self, shape: Shape, bits: int) -> Array:
        """Relative errors of rounding to so many bits."""
        start = self.random.randrange(BLOCK)
        count = 1 if self.coherent else min(BLOCK, math.prod(shape))
        return np.asarray(np.resize(_errors()[start : start + count], shape) * 2.0**-bits)

    def running_totals(self, terms: Array) -> Array:
        """Along the last axis, in the terms' own dtype, on a stretched grid."""
        stretch = self._stretch()
        totals = terms * stretch
        np.cumsum(totals, axis=-1, out=totals)
        return np.asarray(np.divide(totals, stretch, out=totals))

    def _stretch(self) -> float:
        """Under 1, so that nothing overflows; and a float32, so that it cancels again."""
        return float(np.float32(2 ** -self.random.random()))
