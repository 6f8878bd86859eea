"""Random ingredients for a block of rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.dtypes import Array, Floats, Format

# Slicing a pool of normal values costs nothing; drawing them would cost as much as judging them.
POOL_SIZE = 2**18


@functools.cache
def _pool() -> Array:
    pool = np.random.default_rng(0).standard_normal(POOL_SIZE)
    pool.flags.writeable = False
    return pool


@dataclass(frozen=True)
class Draw:
    """Methods that give one value for each row return a column."""

    rng: np.random.Generator
    format: Format
    rows: int
    n: int

    @property
    def columns(self) -> Array:
        return np.arange(self.n)

    def noise(self) -> Floats:
        """Standard normal values, read-only."""
        size = self.rows * self.n
        if size > POOL_SIZE * 3 // 4:
            return self.rng.standard_normal((self.rows, self.n))
        start = self.rng.integers(POOL_SIZE - size)
        return _pool()[start : start + size].reshape(self.rows, self.n)

    def uniform(self, low: float, high: float) -> Floats:
        return self.rng.uniform(low, high, (self.rows, 1))

    def between(self, low: float, high: float) -> Floats:
        """Log-uniform."""
        return np.exp(self.uniform(np.log(low), np.log(high)))

    def among(self, values: Sequence[float] | Array) -> Array:
        return np.asarray(values)[self.rng.integers(len(values), size=(self.rows, 1))]

    def sign(self) -> Floats:
        return self.among((-1.0, 1.0))

    def position(self) -> Array:
        return self.rng.integers(self.n, size=(self.rows, 1))

    def block(self) -> Array:
        """A power of two below n, or 0 if there is none. Longer blocks are likelier."""
        powers = (self.n - 1).bit_length()
        if not powers:
            return np.zeros((self.rows, 1), int)
        return np.asarray(2 ** self.rng.integers(powers, size=(self.rows, 2)).max(1, keepdims=True))

    def full(self, values: Array | float) -> Array:
        return np.full((self.rows, self.n), values, np.float64)

    def put(self, x: Array | float, position: Array | int, value: Array | float) -> Array:
        """A copy of x with one entry of each row replaced."""
        copy = self.full(x)
        copy[np.arange(self.rows)[:, None], position] = value
        return copy
