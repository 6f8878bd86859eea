"""Hypothesis strategies of hard logits and of whole calls, in any of the four dtypes.

    @given(softfuzz.strategies.logits("bfloat16"))
    def test_my_softmax(x):
        assert softfuzz.judge("softmax", my_softmax(x), x).passed

Every row has a finite entry, and none has NaN or +inf.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from .core.dtypes import Array, Format, format_of, wide
from .core.errors import UsageError, choose
from .inputs.case import Case
from .inputs.draw import Draw
from .inputs.regimes import REGIMES, regime_names
from .ops import op_named
from .ops.op import Op

__all__ = ["Recipe", "arguments", "logits", "recipes", "short_rows", "values"]

LENGTHS = (*(2**k + step for k in range(1, 18) for step in (-1, 0, 1)), 32000, 50257, 128256)
RECIPE_SIZE = 2**16  # the most elements in a recipe of more than one row
LONGEST_DRAWN, TALLEST_DRAWN = 40000, 600  # in a shape that is drawn freely
BY_VALUE = 8  # an argument of up to this many values may have each drawn by Hypothesis
# Where exp overflows, goes subnormal and underflows in each dtype; and common stand-ins for −inf.
_EDGES = (11.09, 9.7, 17.33, 88.72, 87.34, 103.97, 709.78, 708.4, 745.13, 1e4, 1e9, 1e30)


@dataclass(frozen=True)
class Recipe:
    """A batch too large for Hypothesis to draw value by value."""

    regime: str
    rows: int
    length: int
    scale: float
    offset: float
    seed: int
    dtype: str

    def expand(self) -> Array:
        """The (rows, length) array."""
        format = format_of(self.dtype)
        draw = Draw(np.random.default_rng(self.seed), format, self.rows, self.length)
        plain = REGIMES[choose("regime", self.regime, REGIMES)](draw)
        with np.errstate(over="ignore"):
            moved = (plain * self.scale + self.offset).clip(-format.largest, format.largest)
        return format.round(np.where(plain == -np.inf, plain, moved))


def values(dtype: DTypeLike = "float32") -> st.SearchStrategy[float]:
    """Finite values of the dtype, often near an edge of exp's range or of its own."""
    format = format_of(dtype)
    exponents = st.integers(math.frexp(format.smallest)[1] - 1, math.frexp(format.largest)[1] - 1)
    sizes = st.one_of(
        st.integers(0, 20),
        st.integers(0, 2**30 - 1).map(lambda steps: steps / 2**25),
        st.builds(
            lambda edge, step: edge + step / 32, st.sampled_from(_EDGES), st.integers(-32, 31)
        ),
        st.builds(
            lambda steps, power: math.ldexp(1 + steps / 2**52, power),
            st.integers(0, 2**52 - 1),
            exponents,
        ),
    )
    return st.builds(
        lambda size, sign: sign * float(format.round(min(float(size), format.largest))),
        sizes,
        st.sampled_from((1, -1)),
    )


def short_rows(
    dtype: DTypeLike = "float32", *, max_n: int = 8, masks: bool = True
) -> st.SearchStrategy[Array]:
    """One row, of shape (1, n), whose values Hypothesis draws and shrinks one by one."""
    format, finite = format_of(dtype), values(dtype)
    entries = st.one_of(finite, finite, finite, st.just(-math.inf)) if masks else finite

    def build(offset: float, row: list[float]) -> Array:
        row = row if max(row) > -math.inf else [0.0, *row[1:]]
        moved = [min(max(x + offset, -format.largest), format.largest) for x in row]
        return format.round(np.where(np.isinf(row), row, moved))[None]

    return st.builds(build, st.just(0.0) | finite, st.lists(entries, min_size=1, max_size=max_n))


def recipes(
    dtype: DTypeLike = "float32",
    *,
    max_n: int | None = None,
    masks: bool = True,
    shapes: Sequence[tuple[int, int]] | None = None,
) -> st.SearchStrategy[Recipe]:
    """Recipes of every regime, at edge lengths from 1 to 131073 or at the given shapes."""
    if shapes is None:
        lengths = sorted({n for n in (*LENGTHS, max_n or 1) if max_n is None or n <= max_n})
        shapes = [
            (rows, n)
            for n in lengths
            for rows in (1, 2, 17)
            if rows == 1 or rows * n <= RECIPE_SIZE
        ]
    if not shapes:
        raise UsageError("There is no shape to draw: max_n must be 1 or more.")
    name = format_of(dtype).name
    return st.builds(
        lambda regime, shape, *rest: Recipe(regime, *shape, *rest, name),  # type: ignore[call-arg]
        st.sampled_from(regime_names(masks)),
        st.sampled_from(shapes),
        st.just(1.0) | st.integers(-32, 31).map(lambda step: 2 ** (step / 8)),
        st.just(0.0) | values(dtype),
        st.integers(0, 2**32 - 1),
    )


def logits(
    dtype: DTypeLike = "float32", *, max_n: int | None = None, masks: bool = True
) -> st.SearchStrategy[Array]:
    """Arrays of shape (rows, n): short rows, and expanded recipes.

    >>> import hypothesis, softfuzz
    >>> hypothesis.find(softfuzz.strategies.logits("float16"), lambda x: True).dtype
    dtype('float16')
    """
    return short_rows(dtype, max_n=min(8, max_n or 8), masks=masks) | recipes(
        dtype, max_n=max_n, masks=masks
    ).map(Recipe.expand)


@st.composite
def shapes(draw: st.DrawFn, max_n: int | None = None) -> tuple[int, int]:
    """Any rows and length: short, a multiple of 64 as in a model, or long."""
    longest = min(max_n or LONGEST_DRAWN, LONGEST_DRAWN)
    lengths = [st.integers(1, min(longest, 300)), st.integers(1, longest)]
    if longest >= 64:
        lengths.append(st.integers(1, min(longest // 64, 128)).map(lambda blocks: 64 * blocks))
    n = draw(st.one_of(lengths))
    return draw(st.integers(1, max(1, min(TALLEST_DRAWN, RECIPE_SIZE // n)))), n


@st.composite
def cases(draw: st.DrawFn, op: Op, format: Format, rows: st.SearchStrategy[Array]) -> Case:
    """Calls of the op around the logits that `rows` gives, or from its samplers at their shape."""
    x, rng = draw(rows), np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    sampler = draw(
        st.sampled_from([None, *op.inputs.samplers] if op.logits else [*op.inputs.samplers])
    )
    with np.errstate(all="ignore"):
        if sampler is None:
            case = op.drawn(Draw(rng, format, *x.shape), x)
        else:
            shape = {"rows": len(x), "n": x.shape[1]} if op.logits else {}
            case = op.sampled(
                Draw(rng, format, *x.shape), sampler, {**op.inputs.swept_sizes[0], **shape}
            )
        for name, role in list(op.roles.items())[1:]:
            size = case[name].size
            if not role.dtype and role.free and size <= BY_VALUE and draw(st.booleans()):
                drawn = draw(st.lists(values(format.name), min_size=size, max_size=size))
                case = case.with_arrays(**{name: format.round(np.reshape(drawn, case[name].shape))})
        return op.inputs.fit(format, case, None)


def arguments(
    op: str,
    dtype: DTypeLike = "float32",
    *,
    max_n: int | None = None,
    masks: bool = True,
    causal: bool = False,
    params: Mapping[str, Any] | None = None,
) -> st.SearchStrategy[tuple[Array, ...]]:
    """Whole tuples of an op's arguments, inside its domain.

    >>> import hypothesis, softfuzz
    >>> x, labels = hypothesis.find(softfuzz.strategies.arguments("cross_entropy"), len)
    >>> len(x) == len(labels)
    True
    """
    definition, format = op_named(op, params, causal), format_of(dtype)
    longest = min(max_n or definition.inputs.longest, definition.inputs.longest)
    masks = masks and definition.inputs.masks

    def at(shape: tuple[int, int]) -> st.SearchStrategy[Array]:
        fair = (definition.inputs.batch_rows(*shape), shape[1])
        return recipes(dtype, masks=masks, shapes=[fair]).map(Recipe.expand)

    def unmasked(case: Case) -> tuple[Array, ...]:
        limited = (name for name, role in case.roles.items() if role.limited and not masks)
        finite = {name: format.round(wide(case[name]).clip(-format.largest)) for name in limited}
        return case.with_arrays(**finite).arguments

    rows = short_rows(dtype, max_n=min(8, longest), masks=masks) | shapes(longest).flatmap(at)
    return cases(definition, format, rows).map(unmasked)
