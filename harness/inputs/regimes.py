"""Named families of rows. Each docstring is shown by `softfuzz list`.

They stand in order of priority, as the longest rows get only the first few.
"""

import math
from collections.abc import Callable

import numpy as np

from ..core.dtypes import Floats
from .draw import Draw

Regime = Callable[[Draw], Floats]
REGIMES: dict[str, Regime] = {}
MASKED: set[str] = set()  # the regimes that hold −inf


def _regime(make: Regime) -> Regime:
    REGIMES[make.__name__.replace("_", "-")] = make
    return make


def _masked(make: Regime) -> Regime:
    MASKED.add(make.__name__.replace("_", "-"))
    return _regime(make)


def _far(draw: Draw) -> Floats:
    """A size: past exp's range, near the end of the dtype's digits, or anywhere in its range."""
    largest = draw.format.largest / 2
    top = draw.among((1e3, min(largest, 64 / draw.format.unit), min(largest, 1e38), largest))
    return np.asarray(10 * (top / 10) ** draw.uniform(0, 1))


def _gap(draw: Draw) -> Floats:
    return draw.between(4, 1000)


def _survivors(draw: Draw) -> Floats:
    """Ordinary logits, far below zero in a third of the rows."""
    return np.asarray(2 * draw.noise() - _far(draw) * draw.among((0, 0, 1)))


@_regime
def zeros(draw: Draw) -> Floats:
    """every logit 0: the largest sum"""
    return draw.full(0.0)


@_regime
def ordinary(draw: Draw) -> Floats:
    """normal values, as a model makes them"""
    return draw.noise() * draw.uniform(0.5, 3)


@_regime
def heavy_ends(draw: Draw) -> Floats:
    """the mass in the first and last columns, the last higher"""
    row = draw.put(draw.noise() - 25, 0, 0.0)
    row[:, -1:] = draw.uniform(2, 4)
    return row


@_regime
def negative(draw: Draw) -> Floats:
    """wholly below zero, where padding with 0 shows"""
    return draw.noise() - (math.log(draw.n) + draw.uniform(3, 12))


@_regime
def spike_last(draw: Draw) -> Floats:
    """the last column far above the rest"""
    return draw.put(draw.noise(), -1, draw.uniform(750, 2000))


@_masked
def mask_start(draw: Draw) -> Floats:
    """-inf in the first 2^k columns"""
    longest = 2 ** (draw.n - 1).bit_length() // 2
    length = np.where(draw.among((0, 1)) | (draw.rows == 1), longest, draw.block())
    return np.where(draw.columns < length, -np.inf, _survivors(draw))


@_regime
def ascending(draw: Draw) -> Floats:
    """a rising ramp: each block has a new maximum"""
    return draw.columns * (draw.between(1, 100) / draw.n) - draw.uniform(0, 5)


@_regime
def descending(draw: Draw) -> Floats:
    """a falling ramp"""
    return draw.uniform(0, 5) - draw.columns * (draw.between(1, 100) / draw.n)


@_regime
def very_negative(draw: Draw) -> Floats:
    """wholly far below zero"""
    return 2 * draw.noise() - (_far(draw) + 100)


@_regime
def offset(draw: Draw) -> Floats:
    """ordinary values on a large positive offset"""
    return 2 * draw.noise() + _far(draw)


@_regime
def flat_tail(draw: Draw) -> Floats:
    """one maximum over many equal, smaller terms"""
    absorbed = -math.log(draw.format.accumulator.unit)
    return draw.put(-draw.uniform(0.1, absorbed + 1), draw.among((0, -1)), 0.0)


@_regime
def spike(draw: Draw) -> Floats:
    """one high logit, at a block's edge or anywhere"""
    position = np.where(draw.among((0, 1)), draw.position(), draw.block() - draw.among((0, 1)))
    return draw.put(draw.noise(), position, _gap(draw))


@_masked
def mask_middle(draw: Draw) -> Floats:
    """-inf in a run of 2^k columns after the first 2^k"""
    length = draw.block()
    hidden = (draw.columns >= length) & (draw.columns < np.minimum(2 * length, draw.n - 1))
    return np.where(hidden, -np.inf, _survivors(draw))


@_masked
def mask_end(draw: Draw) -> Floats:
    """-inf in the last columns, as padding leaves"""
    return np.where(draw.columns >= np.maximum(draw.block(), 1), -np.inf, _survivors(draw))


@_regime
def wide(draw: Draw) -> Floats:
    """normal values, times 10 to 300"""
    return draw.noise() * draw.between(10, 300)


@_regime
def ties(draw: Draw) -> Floats:
    """every logit equal, and large in either sign"""
    return draw.full(draw.sign() * _far(draw))


@_regime
def near_ties(draw: Draw) -> Floats:
    """large logits a few ULP apart"""
    steps = np.rint(2 * draw.noise()) * (2 * draw.format.unit)
    return np.asarray(draw.sign() * _far(draw) * (1 + steps))


@_regime
def spike_first(draw: Draw) -> Floats:
    """the first column above the rest"""
    return draw.put(draw.noise() - _gap(draw), 0, 0.0)


@_regime
def pit(draw: Draw) -> Floats:
    """one logit far below the rest"""
    position = np.where(draw.among((0, 1)), draw.position(), draw.among((0, -1)))
    return draw.put(draw.noise(), position, -np.where(draw.among((0, 1)), _gap(draw), _far(draw)))


@_regime
def two_spikes(draw: Draw) -> Floats:
    """two logits, anywhere, share the mass"""
    row = draw.put(draw.noise() - draw.uniform(12, 40), draw.position(), 0.0)
    return draw.put(row, draw.position(), draw.uniform(-3, 3))


@_regime
def underflow_edge(draw: Draw) -> Floats:
    """probabilities around the smallest normal value"""
    row = math.log(draw.format.tiny) + 8 * draw.noise()
    return draw.put(np.minimum(row, 0), draw.position(), draw.uniform(0, 1))


@_regime
def overflow_edge(draw: Draw) -> Floats:
    """logits around the ends of exp's range, in any dtype"""
    edge = draw.among((11.09, 88.72, 709.78, -9.7, -17.33, -87.34, -103.97, -708.4, -745.13))
    return edge + draw.noise() * draw.between(0.1, 4)


@_regime
def narrow(draw: Draw) -> Floats:
    """values close to 0"""
    return draw.noise() * draw.between(1e-6, 0.3)


@_regime
def log_probabilities(draw: Draw) -> Floats:
    """rows whose logsumexp cancels to about 0"""
    return draw.noise() * draw.between(1e-4, 0.1) - math.log(draw.n)


@_regime
def any_scale(draw: Draw) -> Floats:
    """normal values at any scale, subnormal to huge"""
    return draw.noise() * draw.between(draw.format.smallest, draw.format.largest / 8)


@_regime
def extremes(draw: Draw) -> Floats:
    """the dtype's largest values, of both signs, and 0"""
    return np.asarray(np.rint(draw.noise()).clip(-1, draw.among((-1, 0, 1))) * draw.format.largest)


@_regime
def finite_mask(draw: Draw) -> Floats:
    """-1e4, -1e9 or the lowest value, used as a mask"""
    stand_in = draw.among((-1e4, -1e9, -draw.format.largest))
    return np.where(draw.noise() > 0, stand_in, 2 * draw.noise())


@_masked
def mask_random(draw: Draw) -> Floats:
    """-inf in about half of the columns"""
    hidden = (draw.noise() > 0) & (draw.columns != draw.position())
    return np.where(hidden, -np.inf, _survivors(draw))


@_masked
def one_survivor(draw: Draw) -> Floats:
    """-inf in all columns but one"""
    return np.where(draw.columns == draw.position(), _survivors(draw), -np.inf)


def regime_names(masks: bool) -> list[str]:
    return [name for name in REGIMES if masks or name not in MASKED]
