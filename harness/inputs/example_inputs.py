"""Hard arguments in the shapes of the examples.

If every float were hard at once, the budget would let anything pass. So one argument is hard at a
time, while the others stay at the examples' scale, or are sparse.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..core.dtypes import Array, Format
from .draw import Draw
from .example_roles import ExampleLogits, ExampleRole, Factor, Held, Ones
from .regimes import REGIMES
from .source import Sampler, Sizes

Roles = Mapping[str, ExampleRole]
Arrays = dict[str, Array]

# The most by which an argument other than logits is scaled, and the largest logit that a product
# is made to give. Kernels may keep a product in the dtype, so float16's stay far inside its range.
LARGEST_FACTOR, LARGEST_FLOAT16_FACTOR = 512.0, 16.0
LARGEST_PRODUCT, LARGEST_FLOAT16_PRODUCT = 2000.0, 120.0
FACTORS = (LARGEST_FACTOR, 4.0, 32.0, 1 / 16)
OFFSETS = (32.0, -6.0, 256.0)  # times an argument's scale
# Values whose variance is as small as a norm's usual epsilon, and then smaller than any.
FAINT, FAINTEST = 2.0**-10, 2.0**-26
TURNS_OF_ZEROS = 4  # each has zeros from another position on
LABEL_GAPS = {"label-on-top": (3.0, 30.0), "label-far-below": (-200.0, -10.0)}


@dataclass(frozen=True)
class _Drawing:
    roles: Roles
    rng: np.random.Generator
    format: Format
    in_tiles: bool  # an argument that is not hard is then left out, as it stays the example

    def rows(self, name: str, make: Callable[[Draw], Array]) -> Array:
        """Half of the time they are all one row, since a mean shows only its largest terms."""
        role = self.roles[name]
        *leading, n = np.moveaxis(np.atleast_1d(role.example), role.axis, -1).shape
        count = math.prod(leading) if self.rng.random() < 0.5 else 1
        table = make(Draw(self.rng, role.format(self.format), count, n))
        rows = np.broadcast_to(table, (math.prod(leading), n)).reshape(*leading, n)
        return np.moveaxis(rows, -1, role.axis).reshape(role.example.shape)

    def ordinary(self, name: str) -> Array:
        role = self.roles[name]
        noise = self.rng.standard_normal(role.example.shape)
        if isinstance(role, Held):
            return role.example
        return (
            role.from_logits(2 * noise) if isinstance(role, ExampleLogits) else noise * role.scale
        )

    def beside(self, **hard: Array) -> Arrays:
        if self.in_tiles:
            return hard
        return {name: hard[name] if name in hard else self.ordinary(name) for name in self.roles}

    def sparse(self, name: str) -> Array:
        """One entry in each row, so that a product with it has no sum to hide an error in."""
        *leading, n = self.roles[name].example.shape
        chosen = self.rng.integers(n, size=(*leading, 1))
        return np.asarray(np.arange(n) == chosen, np.float64)

    def limit(self, usual: float, in_float16: float) -> float:
        return in_float16 if self.format.name == "float16" else usual


def _example(drawing: _Drawing) -> Arrays:
    return {name: role.example for name, role in drawing.roles.items() if not drawing.in_tiles}


def _logits(regime: str, names: tuple[str, ...], drawing: _Drawing) -> Arrays:
    """Several arguments get the same rows, or nearly: a divergence is hardest there."""
    x = drawing.rows(names[0], REGIMES[regime])
    arrays = {}
    for name in names:
        role = drawing.roles[name]
        assert isinstance(role, ExampleLogits)
        arrays[name] = role.from_logits(x)
        x = x + drawing.rng.choice((0, 0.01, 1)) * drawing.rng.standard_normal(x.shape)
    return drawing.beside(**arrays)


def _at_labels(gaps: tuple[float, float], name: str, labels: Array, drawing: _Drawing) -> Arrays:
    role = drawing.roles[name]
    assert isinstance(role, ExampleLogits)
    x = drawing.rng.standard_normal(role.example.shape)
    rows = np.moveaxis(x, role.axis, -1)
    rows += drawing.rng.uniform(*gaps) * (np.arange(rows.shape[-1]) == labels[..., None])
    return drawing.beside(**{name: role.from_logits(x)})


def _like_their_labels(name: str, table: str, labels: Array, drawing: _Drawing) -> Arrays:
    """As after training, the label's logit is far above the others."""
    weights = drawing.ordinary(table)
    rows = weights[labels.clip(0, len(weights) - 1)]
    gap = drawing.rng.uniform(*LABEL_GAPS["label-on-top"])
    return drawing.beside(
        **{table: weights, name: gap * rows / (rows * rows).sum(-1, keepdims=True)}
    )


def _through_a_product(regime: str, name: str, drawing: _Drawing) -> Arrays:
    """Sparse rows in the other factors pick these values out as the logits."""
    most = drawing.limit(LARGEST_PRODUCT, LARGEST_FLOAT16_PRODUCT)
    others = [other for other, role in drawing.roles.items() if isinstance(role, Factor)]
    arrays = {other: drawing.sparse(other) for other in others if drawing.roles[other].example.ndim}
    return drawing.beside(**arrays | {name: drawing.rows(name, REGIMES[regime]).clip(-most, most)})


def _scaled(factor: float, name: str, drawing: _Drawing) -> Arrays:
    factor = min(factor, drawing.limit(LARGEST_FACTOR, LARGEST_FLOAT16_FACTOR))
    return drawing.beside(**{name: drawing.ordinary(name) * factor})


def _with_an_offset(offset: float, name: str, drawing: _Drawing) -> Arrays:
    offset = min(offset, drawing.limit(LARGEST_FACTOR, 2 * LARGEST_FLOAT16_FACTOR))
    return drawing.beside(**{name: drawing.ordinary(name) + offset * drawing.roles[name].scale})


def _faint(size: float, names: list[str], drawing: _Drawing) -> Arrays:
    """All of them at once, as a norm may take the sum of two."""
    size, roles = drawing.limit(size, FAINT), drawing.roles
    return drawing.beside(**{x: drawing.ordinary(x) * size / roles[x].scale for x in names})


def _sparse_beside_dense(name: str, drawing: _Drawing) -> Arrays:
    role = drawing.roles[name]
    size = drawing.rng.choice((-1, 1)) * role.scale * drawing.rng.choice((1, 8))
    return drawing.beside(**{name: size * drawing.sparse(name)})


def _equal(first: str, second: str, drawing: _Drawing) -> Arrays:
    """As a model and its frozen copy are at the first step of tuning."""
    values = drawing.roles[first].rounded(drawing.format, drawing.ordinary(first))
    return drawing.beside(**{first: values, second: values})


def _ending_in_zeros(name: str, drawing: _Drawing) -> Arrays:
    *leading, n = drawing.roles[name].example.shape
    lengths = np.rint(n ** drawing.rng.random((*leading, 1)))
    return drawing.beside(**{name: np.arange(n) < lengths})


def _unwritten(name: str, drawing: _Drawing) -> Arrays:
    unused = np.asarray(drawing.roles[name].unused)
    return drawing.beside(**{name: np.where(unused, np.nan, drawing.ordinary(name))})


def _ways(roles: Roles) -> Iterator[tuple[str, Callable[[_Drawing], Arrays]]]:
    """The likeliest to show a fault come first."""
    logits = [name for name, role in roles.items() if isinstance(role, ExampleLogits)]
    factors = [name for name, role in roles.items() if isinstance(role, Factor)]
    others = [name for name, role in roles.items() if role.free and name not in logits]
    yield "ordinary", _Drawing.beside
    yield "example", _example
    for name, role in roles.items():
        if isinstance(role, Ones):
            for turn in range(1, TURNS_OF_ZEROS + 1):
                yield f"zeros in {name} ({turn})", partial(_ending_in_zeros, name)
        if role.unused is not None:
            yield f"NaN in unused {name}", partial(_unwritten, name)
    averaged = [name for name, role in roles.items() if role.free and role.averaged]
    for offset, name in itertools.product(OFFSETS, averaged):
        yield f"{name} {offset:+g}", partial(_with_an_offset, offset, name)
    if normalised := [name for name in averaged if roles[name].normalised]:
        yield "faint", partial(_faint, FAINT, normalised)
        yield "faintest", partial(_faint, FAINTEST, normalised)
    for first, second in itertools.combinations((name for name in roles if roles[name].free), 2):
        if roles[first].example.shape == roles[second].example.shape:
            yield f"{first} equal to {second}", partial(_equal, first, second)
    for name in (name for name in others if roles[name].example.ndim):
        yield f"sparse {name}", partial(_sparse_beside_dense, name)
    every_labels = [role.example for role in roles.values() if role.example.dtype.kind in "iu"]
    for (name, table), labels in itertools.product(
        itertools.permutations(factors, 2), every_labels
    ):
        x, weights = roles[name].example, roles[table].example
        if (
            weights.ndim == 2
            and x.shape == (*labels.shape, weights.shape[1])
            and labels.max() < len(weights)
        ):
            yield f"label-on-top through {name}", partial(_like_their_labels, name, table, labels)
    for name in logits:
        shape = tuple(np.delete(roles[name].example.shape, roles[name].axis))
        for found in (each for each in every_labels if each.shape == shape):
            for way, gaps in LABEL_GAPS.items():
                yield f"{way} in {name}", partial(_at_labels, gaps, name, found)
    for factor in FACTORS:
        for name in others:
            yield f"{name} × {factor:g}", partial(_scaled, factor, name)
    alike = tuple(
        name for name in logits if roles[name].example.shape == roles[logits[0]].example.shape
    )
    # Those with an axis as long as a softmax's rows can hold them; failing that, any may.
    holders = [name for name in factors if roles[name].axis >= 0] or factors
    for regime in REGIMES:
        for name in logits:
            yield f"{regime} in {name}", partial(_logits, regime, (name,))
        if alike[1:]:
            yield f"{regime} in {' and '.join(alike)}", partial(_logits, regime, alike)
        for name in holders:
            yield f"{regime} in {name}", partial(_through_a_product, regime, name)


def samplers(roles: Roles, in_tiles: bool) -> dict[str, Sampler]:
    def sample(way: Callable[[_Drawing], Arrays], draw: Draw, sizes: Sizes) -> Arrays:
        with np.errstate(all="ignore"):
            arrays = way(_Drawing(roles, draw.rng, draw.format, in_tiles))
        return {name: roles[name].rounded(draw.format, array) for name, array in arrays.items()}

    return {name: partial(sample, way) for name, way in _ways(roles)}
