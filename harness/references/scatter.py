"""Errors like those of rounding, at random."""

import functools
import math
from random import Random

import numpy as np

from ..core.dtypes import Array, Format
from ..core.signatures import Shape

# Values that are worked on at once, within the cache. It is prime, so that no row length repeats
# the pattern of errors.
BLOCK = 65521
# Errors that are even within this many units have the same mean square as roundings to nearest.
WIDTH = 0.74
MASKING = 1e30  # a value this large stands for an infinity, and is not meant to be rounded
SHORT_BITS = 16  # a value of so few bits is exact in every type that has them


@functools.cache
def _pattern() -> Array:
    return np.random.default_rng(0).uniform(-WIDTH, WIDTH, 2 * BLOCK)


@functools.cache
def _factors(bits: int, dtype: np.dtype[np.floating]) -> Array:
    return np.asarray(1 + np.ldexp(_pattern(), -bits), dtype)


def is_short(array: Array, format: Format) -> Array:
    """The values that no kernel has any reason to round."""
    sizes = np.abs(array)
    digits = np.ldexp(np.frexp(sizes)[0], min(format.precision, SHORT_BITS))
    return np.asarray((digits == np.rint(digits)) | (sizes > MASKING))


class Scatter:
    """If `coherent`, it rounds to a grid that is stretched at random, so that equal values err
    alike, as they really do. On a grid, close values seldom part; otherwise each moves by itself.
    """

    def __init__(self, random: Random, coherent: bool, flushes: bool) -> None:
        self.random, self.coherent, self.flushes = random, coherent, flushes

    def __call__(self, array: Array, bits: int, format: Format) -> Array:
        """As if rounded to so many bits, within the format's range. It overwrites the array."""
        flat = array.ravel("K")
        if not np.may_share_memory(flat, array) or not array.flags.writeable:
            array = array.copy()
            flat = array.ravel()
        if flat.dtype.kind == "c":
            flat = flat.view(flat.real.dtype)
        info, stretch = np.finfo(flat.dtype), self._stretch()
        dropped = info.nmant + 1 - bits
        # Adding and subtracting this rounds to float16's subnormal values, or flushes any others.
        spacing = format.smallest if format.name == "float16" else 2 * format.tiny
        magic = math.ldexp(1.5 * spacing, info.nmant)
        underflows = self.flushes and (self.coherent or format.name == "float16")
        for start in range(0, flat.size, BLOCK):
            block = flat[start : start + BLOCK]
            if self.coherent:
                block *= stretch
                patterns = block.view(f"i{block.itemsize}")
                # Ties go to either side, or a grid of few dropped bits would have a bias.
                patterns += (1 << dropped - 1) - (patterns >> dropped & 1 if dropped < 6 else 0)
                patterns &= -1 << dropped
            else:
                block *= _factors(bits, flat.dtype)[self.random.randrange(BLOCK) :][: block.size]
            if underflows:
                block += magic
                block -= magic
            if self.coherent:
                block /= stretch
        return array

    def errors(self, shape: Shape, bits: int) -> Array:
        """Relative errors of rounding to so many bits."""
        start = self.random.randrange(BLOCK)
        count = 1 if self.coherent else min(BLOCK, math.prod(shape))
        return np.asarray(np.resize(_pattern()[start : start + count], shape) * 2.0**-bits)

    def running_totals(self, terms: Array) -> Array:
        """Along the last axis, in the terms' own dtype, on a stretched grid."""
        stretch = self._stretch()
        totals = terms * stretch
        np.cumsum(totals, axis=-1, out=totals)
        return np.asarray(np.divide(totals, stretch, out=totals))

    def _stretch(self) -> float:
        """Under 1, so that nothing overflows; and a float32, so that it cancels again."""
        return float(np.float32(2 ** -self.random.random()))
