"""The q, k and v that a search gives attention, and their shapes."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..core.dtypes import Array, format_of
from .draw import Draw

# Batch, key heads, queries and keys. The lengths lie on both sides of the usual tiles.
SHAPES = (
    *((1, 1, 1, 1), (1, 1, 2, 2), (2, 3, 3, 5), (1, 2, 5, 3), (1, 1, 16, 16), (2, 2, 17, 17)),
    *((1, 1, 1, 33), (1, 2, 33, 31), (1, 1, 64, 64), (3, 1, 65, 65), (1, 1, 131, 8)),
    *((1, 1, 4, 127), (1, 2, 128, 128), (1, 1, 129, 129), (1, 1, 257, 63), (1, 1, 67, 192)),
    *((2, 2, 1, 257), (1, 1, 257, 257), (1, 1, 8, 513), (1, 1, 513, 513), (1, 2, 1, 1024)),
    *((1, 1, 33, 1025), (1, 1, 3, 2049), (1, 1, 1, 4097), (1, 1, 2, 8193)),
)
LARGEST_GROUPED = 2**18  # scores in a batch, before its queries are cut to make room for a group

# From a Draw of the queries and one of the keys, each (rows, d), to q, k and v.
Dense = Callable[[Draw, Draw], tuple[Array, Array, Array]]
DENSE: dict[str, Dense] = {}


def swept_sizes(params: Mapping[str, Any]) -> Iterator[dict[str, int]]:
    shapes = [*SHAPES]
    if window := params["window"]:  # whose far edge shows only past that many keys
        shapes += [(1, 1, window + 2, window + 2), (1, 1, 2, window + 3)]
    for batch, heads, queries, keys in shapes:
        room = LARGEST_GROUPED // (params["group"] * keys)
        if params["group"] > 1:
            queries = min(queries, max(2, room))
        yield {"batch": batch, "heads": heads, "rows": queries, "n": keys}


def one_hot(
    scores: Array, heads: int, d: int, scale: float, dtype: np.dtype[Any]
) -> tuple[Array, Array, Array]:
    """Arguments with these scores, whose output is a sum of probabilities.

    Each query is a multiple of a unit vector, so its scores are one channel of k; past d queries
    to a key head, neighbours share one. v is one-hot by key.
    """
    format = format_of(dtype)
    batch, query_heads, queries, keys = scores.shape
    by_head = scores.reshape(batch, heads, -1, keys)
    readers = by_head.shape[2]
    channels = np.arange(readers) * min(readers, d) // readers
    length = min(2.0 ** round(-math.log2(scale)), format.largest)
    q = np.zeros((batch, heads, readers, d), dtype)
    q[..., np.arange(readers), channels] = length
    k, v = np.zeros((2, batch, heads, keys, d), dtype)
    with np.errstate(over="ignore"):
        held = (by_head / (length * scale)).clip(-format.largest, format.largest)
    k[..., channels] = format.round(held.swapaxes(-1, -2))
    # Each head turns its values a step further, so that it cannot borrow another's.
    for turn, head in enumerate(v.reshape(-1, keys, d)):
        head[np.arange(keys), (np.arange(keys) + turn) % d] = 1
    return q.reshape(batch, query_heads, queries, d), k, v


def _dense(make: Dense) -> Dense:
    DENSE[make.__name__.replace("_", "-")] = make
    return make


def _few_channels(draw: Draw) -> Array:
    """A budget is tightest where a score has few terms. The last channel is always among them."""
    sparse = draw.put(0.0, draw.position(), draw.sign())
    return draw.put(sparse, -1, draw.sign() * draw.uniform(0.5, 1.5)) * math.sqrt(draw.n)


@_dense
def sparse(queries: Draw, keys: Draw) -> tuple[Array, Array, Array]:
    """two channels in each query, of either sign"""
    return _few_channels(queries), keys.noise(), keys.noise()


@_dense
def large_values(queries: Draw, keys: Draw) -> tuple[Array, Array, Array]:
    """flat scores and large v, whose sum overflows before it is divided"""
    sizes = keys.rng.choice((-1, 1), keys.n) * np.geomspace(100, 60000, keys.n)
    return queries.noise() / 64, keys.noise(), sizes * (1 + keys.noise() / 64)


@_dense
def dense(queries: Draw, keys: Draw) -> tuple[Array, Array, Array]:
    """normal values, as a model makes them"""
    return queries.noise(), keys.noise(), keys.noise()


@_dense
def flat(queries: Draw, keys: Draw) -> tuple[Array, Array, Array]:
    """scores close to 0, and v with a mean"""
    return queries.noise() / 16, keys.noise(), keys.noise() + 2


@_dense
def peaked(queries: Draw, keys: Draw) -> tuple[Array, Array, Array]:
    """scores far apart, so that few keys share the mass"""
    return queries.noise() * queries.between(3, 100), keys.noise(), keys.noise()


@_dense
def sink(queries: Draw, keys: Draw) -> tuple[Array, Array, Array]:
    """the first key has most of the mass, and the others share the rest"""
    gap = math.log(keys.rows) + queries.uniform(0.1, 0.9)
    first = np.arange(keys.rows)[:, None] == 0
    q, k = queries.put(0.0, 0, gap * math.sqrt(keys.n)), keys.put(0.0, 0, first)
    return q, k, keys.put(0.0, np.where(first, 0, -1), 1.0)


@_dense
def outliers(queries: Draw, keys: Draw) -> tuple[Array, Array, Array]:
    """a few channels far larger than the rest"""
    gains = np.ones(keys.n)
    gains[keys.rng.integers(keys.n, size=2)] = keys.rng.uniform(10, 300)
    return queries.noise() * gains, keys.noise() * gains, keys.noise() * gains


@_dense
def aligned(queries: Draw, keys: Draw) -> tuple[Array, Array, Array]:
    """q and k nearly parallel, so that their product passes float16's range before its scaling"""
    direction = keys.rng.choice((-1, 1), keys.n) * math.sqrt(1e5 / keys.n)
    q = direction * queries.sign() + queries.noise() / 4
    return q, direction + keys.noise() / 4, keys.noise()


@_dense
def extreme_values(queries: Draw, keys: Draw) -> tuple[Array, Array, Array]:
    """v at any scale, up to the dtype's largest values of both signs"""
    format = keys.format
    sizes = np.geomspace(format.smallest, format.largest / 2, keys.n)
    sizes[::4] = format.largest / 2
    return _few_channels(queries), keys.noise(), np.rint(keys.noise()).clip(-2, 2) * sizes


@_dense
def extreme_queries(queries: Draw, keys: Draw) -> tuple[Array, Array, Array]:
    """q at the dtype's largest values, against tiny k"""
    largest = min(keys.format.largest, keys.format.accumulator.largest / 16 / keys.n)
    q = queries.put(0.0, queries.position(), queries.sign() * largest)
    return q, keys.noise() * (8 / largest), keys.noise()
