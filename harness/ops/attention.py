"""Scaled dot-product attention, with q, k and v built to expose the softmax inside it.

Each query is 8 times a unit vector, so its true scores are one column of k, which holds a row of
logits. v is one-hot by key, so each output is a sum of probabilities.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..core.dtypes import Array, Format, wide
from ..oracle.number import Number, Tier
from ..oracle.rows import Rows
from .budget import Budget, row_sum
from .case import Case
from .op import Arrays, Claim, Op

HEAD_SIZE = 64
QUERY_LENGTH = 8.0  # the square root of the head size, which the default scale divides out
# However its scores move, a row of probabilities adds up to 1. This is far above any rounding.
MASS_ALLOWANCE = 0.25


def attention(rows: Rows, budget: Budget, q: Array, k: Array, v: Array) -> list[Claim]:
    # Sound kernels scale in different ways, and a dot product of several terms rounds once each.
    roundings = 6 + 2 * np.count_nonzero(q, axis=1)[:, None]
    reach = np.abs(q) @ np.abs(k).T / np.sqrt(q.shape[1])
    moves = np.where(np.isinf(rows.given), 0, roundings * budget.sum_unit * reach)
    slip = np.minimum(1, budget.grown(moves + budget.spread(moves)))
    slip += budget.probability() + budget.floor

    size = np.abs(v)
    terms = rows.p.size() @ size
    rounding = budget.last + 2 * np.count_nonzero(v, axis=0) * budget.sum_unit
    allowed = slip @ size + rounding * terms.rough + budget.floor

    def mass(error: Array) -> Array:
        worst = np.abs(error) == np.abs(error).max(axis=-1, keepdims=True)
        return np.where(worst, np.abs(row_sum(error)) / MASS_ALLOWANCE, 0)

    one_hot = v.min() >= 0 and (row_sum(v) == 1).all()
    # The oracle's own rounding of a dot product is amplified by its size.
    gain = 1 + (roundings > 8) * reach.max(axis=1, keepdims=True)
    return [Claim(rows.p @ v, allowed, terms * gain, shape=mass if one_hot else None)]


def _scores(tier: Tier, q: Array, k: Array, v: Array, causal: bool = False) -> Number:
    products = (tier(k) @ q.T).transposed()
    scores = products * products.like(float(q.shape[1])).sqrt().reciprocal()
    return scores.where(~np.tri(len(q), len(k), dtype=bool), -np.inf) if causal else scores


def _heads(*arguments: Array) -> Iterator[Arrays]:
    return zip(*(array.reshape(-1, *array.shape[-2:]) for array in arguments), strict=True)


def _by_head(x: Array) -> Array:
    """(batch, heads, queries, keys), with the batch and heads set by the number of rows."""
    batch, heads = next(
        shape for shape in ((2, 3), (1, 2), (3, 1), (1, 1)) if len(x) % (shape[0] * shape[1]) == 0
    )
    if len(x) <= 3:
        batch = heads = 1
    return x.reshape(batch, heads, -1, x.shape[1])


def _columns(queries: int) -> Array:
    """The column of k that each query reads. Past 64 queries, neighbours share one."""
    return np.asarray(np.arange(queries) * min(queries, HEAD_SIZE) // queries)


def _arguments(x: Array) -> Arrays:
    scores = _by_head(x)
    *leading, queries, keys = scores.shape
    q, k, v = (np.zeros((*leading, count, HEAD_SIZE), x.dtype) for count in (queries, keys, keys))
    q[..., np.arange(queries), _columns(queries)] = QUERY_LENGTH
    k[..., _columns(queries)] = scores.swapaxes(-1, -2)
    # Each head turns its values a step further, so that it cannot borrow another's.
    for turn, head in enumerate(v.reshape(-1, keys, HEAD_SIZE)):
        head[np.arange(keys), (np.arange(keys) + turn) % HEAD_SIZE] = 1
    return q, k, v


def _parts(q: Array, k: Array, v: Array) -> Arrays:
    return (k[..., _columns(q.shape[-2])].swapaxes(-1, -2).reshape(-1, k.shape[-2]),)


def _recipe(case: Case) -> str:
    batch, heads, queries, keys = _by_head(case.x).shape
    return f"""\
eye = np.eye(64, dtype=scores.dtype)
columns = np.arange({queries}) * {min(queries, 64)} // {queries}
q = np.tile(8 * eye[columns], ({batch}, {heads}, 1, 1))
k = np.zeros(({batch}, {heads}, {keys}, 64), scores.dtype)
k[..., columns] = scores.reshape({batch}, {heads}, {queries}, {keys}).swapaxes(2, 3)
v = eye[(np.arange({keys}) + np.arange({batch * heads}).reshape({batch}, {heads}, 1)) % 64]"""


def _future(case: Case) -> Array:
    queries = _by_head(case.x).shape[2]
    return np.asarray(np.arange(case.n) > np.arange(case.rows)[:, None] % queries)


def _fit(format: Format, case: Case) -> Case:
    scores = _by_head(format.saturate(wide(case.x), format.largest / 2 / QUERY_LENGTH))
    columns = _columns(scores.shape[2])
    repeated = scores[..., np.searchsorted(columns, columns, "right") - 1, :]
    return case.with_part(0, repeated.reshape(case.x.shape))


def _height(rows: int, n: int) -> int:
    """Square, tall and wide score matrices, in one head and in several."""
    if n > 513:
        return 7
    return (n, 6 * n, 2 * n + 2, 131, 3 * n)[n % 5] if n <= 65 else n


ATTENTION = Op(
    "attention",
    attention,
    grades=("stable",),
    fit=_fit,
    domain="q or k not finite, |q·k| over half of the dtype's largest value, a head size other "
    "than 64, and dense q or v",
    finite=True,
    longest=8193,
    height=_height,
    given_rows=HEAD_SIZE,
    arguments=_arguments,
    parts=_parts,
    recipe=_recipe,
    logits=_scores,
    pieces=_heads,
)
# A causal query sees no more keys than there are queries, so long rows cost their square.
CAUSAL = replace(
    ATTENTION,
    logits=functools.partial(_scores, causal=True),
    hidden=_future,
    longest=1025,
    height=lambda rows, n: min(n, 2**22 // n) if n > 513 else _height(rows, n),
)
OPS = (replace(ATTENTION, causal=CAUSAL),)
