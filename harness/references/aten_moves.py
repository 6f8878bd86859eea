"""PyTorch's operators that only move data."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .. import formula as f
from ..core.dtypes import Array
from ..core.errors import UsageError
from ..formula import Traced, moves, rearranging
from ..formula.evaluation import LARGEST_UNCUT, constant_values
from ..formula.traced import Constant, lift, slices, whole
from .aten import Rule


def known(x: Traced, what: str) -> Array:
    """The values of an index, a mask or labels."""
    if not isinstance(x, Constant):
        raise UsageError(
            f"The reference computes {what} from floats, where a rounding could change it, and "
            "softfuzz has no rule for that."
        )
    return x.values


def _at(x: Traced, dim: int, item: Any) -> Traced:
    return x[(*[slice(None)] * (dim % x.ndim), item)]


def _slice(x: Traced, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Traced:
    return _at(x, dim, slice(start, end, step))


def _squeeze(x: Traced, dims: int | Sequence[int] | None = None) -> Traced:
    named = range(x.ndim) if dims is None else np.ravel(dims) % max(x.ndim, 1)
    return x.reshape([n for axis, n in enumerate(x.shape) if n != 1 or axis not in named])


def _expand(x: Traced, size: Sequence[int], implicit: bool = False) -> Traced:
    own = (1,) * (len(size) - x.ndim) + x.shape
    return rearranging.broadcast_to(x, tuple(np.where(np.less(size, 0), own, size).tolist()))


def _split(x: Traced, sizes: int | Sequence[int], dim: int = 0) -> list[Traced]:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-x.shape[dim] // sizes)
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_slice(x, dim, start, end) for start, end in ends]


def _columns(x: Traced, dim: int) -> Traced:
    """The position of each entry along an axis, ready to broadcast."""
    shape = (-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return Constant(np.arange(x.shape[dim]).reshape(shape), rounding=None)


def _gather(x: Traced, dim: int, index: Traced, sparse_grad: bool = False) -> Traced:
    dim %= x.ndim
    x = x[tuple(slice(None if axis == dim else n) for axis, n in enumerate(index.shape))]
    if isinstance(index, Constant):
        return rearranging.gathered(x, dim, index.values)
    # Where the index is unsure, so are these conditions, and the sum allows for any entry.
    chosen = (f.where(_columns(x, dim) == each, x, 0.0) for each in _split(index, 1, dim))
    return f.stack([f.sum(each, dim) for each in chosen], dim)


def _scatter(x: Traced, dim: int, index: Traced, source: Any, reduce: Any = None) -> Traced:
    if reduce:
        raise UsageError("The reference calls scatter with reduce=, which has no rule.")
    fits = np.array_equal(np.delete(x.shape, dim), np.delete(index.shape, dim))
    if not fits or (isinstance(index, Constant) and index.shape[dim] > 1):
        scatter = torch.ops.aten.scatter.src
        source = source if isinstance(source, Traced) else _expand(lift(source), index.shape)
        return by_position(scatter, (0, 3), x, dim, index, source)
    if isinstance(index, Constant):
        index = Constant(index.values, rounding=None)
    if isinstance(source, Traced):
        source = source[slices(whole(index.shape))]
    for at, each in enumerate(_split(index, 1, dim)):
        value = _slice(source, dim, at, at + 1) if isinstance(source, Traced) else source
        x = f.where(_columns(x, dim) == each, value, x)
    return x


def _index(indices: Sequence[Traced | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else known(each, "an index") for each in indices)


def _index_put(x: Traced, indices: Sequence[Any], values: Traced, accumulate: bool = False) -> Any:
    (first, *rest) = indices
    by_mask = not rest and (not isinstance(first, Constant) or first.values.dtype == bool)
    if by_mask and not accumulate and not values.ndim:
        return f.where(first.reshape(*first.shape, *[1] * (x.ndim - first.ndim)), values, x)
    positions = _positions(x)[_index(indices)]
    values = rearranging.broadcast_to(values, positions.shape)
    return _added(x, positions, values) if accumulate else overwritten(x, positions, values)


def _positions(x: Traced, start: int = 0) -> Array:
    size = math.prod(x.shape)
    if size > LARGEST_UNCUT:
        raise UsageError(
            f"The reference rearranges an array of {x.shape} in a way that cannot be followed in "
            f"pieces, and the limit is {LARGEST_UNCUT} values. Use smaller arguments."
        )
    return np.arange(start, start + size).reshape(x.shape)


def _taken(sources: Sequence[Traced], positions: Array) -> Traced:
    return f.concatenate([each.reshape(-1) for each in sources])[positions]


def overwritten(x: Traced, positions: Array, values: Traced) -> Traced:
    table = _positions(x)
    table.flat[positions] = _positions(values, table.size)
    return _taken([x, values], table)


def _added(x: Traced, positions: Array, values: Traced) -> Traced:
    def part(region: Any) -> Any:
        def step(values: Any) -> Any:
            return moves.added_at(values, positions.ravel(), x.shape)[slices(region)]

        return [whole(values.shape)], step

    return x + Traced("reduction", x.shape, [values], part) if positions.size else x


def _scatter_add(x: Traced, dim: int, index: Traced, source: Traced) -> Traced:
    taken = torch.from_numpy(_positions(x)).gather(dim, torch.tensor(known(index, "an index")))
    return _added(x, taken.numpy(), source[slices(whole(index.shape))])


def _index_add(x: Traced, dim: int, index: Traced, source: Traced, alpha: float = 1) -> Traced:
    positions = _positions(x).take(known(index, "an index"), dim)
    return _added(x, positions, source if alpha == 1 else source * alpha)


def by_position(operator: Callable[..., Any], data: Sequence[int], *arguments: Any) -> Traced:
    """Run an operator on the positions of the values in those of its arguments that hold data."""
    sources: list[Traced] = []

    def stand_in(at: int, argument: Any) -> Any:
        if at not in data:
            traced = isinstance(argument, Traced)
            return torch.tensor(known(argument, "an index")) if traced else argument
        start = sum(math.prod(each.shape) for each in sources)
        sources.append(lift(argument))
        if isinstance(argument, Traced):
            return torch.from_numpy(_positions(argument, start)).double()
        return start

    result = operator(*itertools.starmap(stand_in, enumerate(arguments)))
    return _taken(sources, result.long().numpy())


def _generic(name: str, *data: int) -> Rule:
    return lambda *arguments: by_position(getattr(torch.ops.aten, name), data, *arguments)


def pad(x: Traced, widths: Sequence[int], value: float = 0) -> Traced:
    """Widths come in pairs, from the last axis back. A negative one cuts."""
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        dim = x.ndim - 1 - back
        x = _slice(x, dim, max(-before, 0), x.shape[dim] + min(after, 0))
        start, end = (
            _expand(lift(value), (*x.shape[:dim], max(width, 0), *x.shape[dim + 1 :]))
            for width in (before, after)
        )
        x = f.concatenate([start, x, end], dim) if max(before, after) > 0 else x
    return x


def _cat(parts: Sequence[Traced], dim: int = 0) -> Traced:
    return f.concatenate([each for each in parts if each.shape != (0,)] or parts, dim)


def _masked_select(x: Traced, mask: Traced) -> Traced:
    return x[np.broadcast_to(known(mask, "a mask that sets a shape"), x.shape)]


def _triangle(x: Traced, diagonal: int) -> Array:
    return np.tri(x.shape[-2], x.shape[-1], diagonal, dtype=bool)


RESHAPES: dict[str, Rule] = {
    "view": lambda x, size: x.reshape(size),
    "_unsafe_view": lambda x, size: x.reshape(size),
    "_reshape_alias": lambda x, size, strides: x.reshape(size),
    "squeeze": _squeeze,
    "unsqueeze": lambda x, dim: x.reshape(np.insert(x.shape, dim % (x.ndim + 1), 1)),
    "alias": lambda x: x,
    "detach": f.detach,
}
MOVES: dict[str, Rule] = {
    **RESHAPES,
    "t": lambda x: x.T,
    "transpose": lambda x, first, second: x.swapaxes(first, second) if x.ndim else x,
    "permute": rearranging.permuted,
    "expand": _expand,
    "slice": _slice,
    "select": _at,
    **dict.fromkeys(("split", "unsafe_split", "split_with_sizes"), _split),
    "unbind": lambda x, dim=0: [_at(x, dim, at) for at in range(x.shape[dim])],
    "clone": lambda x: x,
    "copy": lambda x, source, non_blocking=False: _expand(source, x.shape),
    "fill": lambda x, value: _expand(lift(value), x.shape),
    "zero": lambda x: _expand(lift(0.0), x.shape),
    "cat": _cat,
    "stack": lambda parts, dim=0: f.stack(parts, dim),
    "constant_pad_nd": pad,
    "index": lambda x, indices: x[_index(indices)],
    "index_select": lambda x, dim, index: _at(x, dim, known(index, "an index").reshape(-1)),
    "embedding": lambda table, index, *rest: table[known(index, "an index")],
    "masked_select": _masked_select,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "index_add": _index_add,
    "index_put": _index_put,
    "tril": lambda x, diagonal=0: f.where(_triangle(x, diagonal), x, 0.0),
    "triu": lambda x, diagonal=0: f.where(_triangle(x, diagonal - 1), 0.0, x),
    **{name: _generic(name, 0) for name in ("flip", "roll", "repeat", "diagonal", "unfold")},
    **{name: _generic(name, 0, 3) for name in ("index_fill", "index_copy")},
    "masked_scatter": _generic("masked_scatter", 0, 2),
}


def written_through(
    name: str, view: Callable[[Traced], Traced], options: Sequence[Any], base: Traced, new: Traced
) -> Traced:
    """What an array becomes when a view of it is overwritten."""
    if name in RESHAPES:
        return new.reshape(base.shape)
    if name in ("t", "transpose"):
        return view(new)
    if name == "select":
        dim, at = options[0] % base.ndim, options[1] % base.shape[options[0]]
        name, options, new = "slice", (dim, at, at + 1), RESHAPES["unsqueeze"](new, dim)
    if name == "slice" and len(options) == 3:
        dim, start, end = options
        return f.concatenate([_slice(base, dim, 0, start), new, _slice(base, dim, end)], dim)
    positions = constant_values(view(Constant(_positions(base), rounding=None)))
    return overwritten(base, np.asarray(positions, int), new)
