"""What an argument is for. Its role owns how it is drawn, validated, cut and simplified.

Roles draw tables of (rows, n), to go with a table of logits; the op gives them their shape.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from ..core.dtypes import FORMATS, Array, Format, is_float, wide
from ..core.errors import UsageError
from ..core.layouts import CONTIGUOUS
from ..core.signatures import Axes
from .draw import Draw

Style = Callable[[Draw], Array]


@dataclass(frozen=True)
class Role:
    names: str  # of its axes, with spaces between
    group: int = 1  # entries along `query_heads` for each one along `heads`
    layout: str = field(default=CONTIGUOUS, kw_only=True)  # unless a case has another
    dtype: ClassVar[str | None] = None  # None: the dtype under test
    limited: ClassVar[bool] = False  # --max-abs, --no-masks and --no-nan apply to it
    free: ClassVar[bool] = True  # whether its values may be changed one by one

    @property
    def axes(self) -> Axes:
        return tuple(self.names.split())

    @property
    def holds_floats(self) -> bool:
        return self.dtype is None or self.dtype in FORMATS

    def given(self, params: Mapping[str, Any]) -> Self:
        """This role under the op's parameters."""
        return self

    def draw(self, draw: Draw, x: Array) -> Array:
        """Random values, to go with these logits."""
        return draw.format.saturate(mix(draw, _VALUES))

    def plain(self, format: Format, x: Array) -> Array:
        """Fixed and revealing values, for probes."""
        return np.ones(x.shape, format.dtype)

    def hidden(self, array: Array) -> Array | None:
        """The logits that this argument takes out of the softmax."""
        return None

    def fit(self, format: Format, array: Array) -> Array:
        """The nearest values in the domain."""
        return array

    def cut(self, array: Array, axis: str, kept: Array) -> Array:
        if axis == "heads" and "query_heads" in self.axes:
            axis, kept = "query_heads", np.ravel(kept[:, None] * self.group + np.arange(self.group))
        for position in (at for at, name in enumerate(self.axes) if name == axis):
            array = array.take(kept, position)
        return array

    def simpler(self, array: Array) -> Iterator[Array]:
        """Candidates for the shrinker, beyond the rounding that it gives any float."""
        return iter(())

    def checked(self, name: str, array: Array, n: int) -> Array:
        """A user's array as this argument, in rows of n logits."""
        if array.dtype.kind in "iub":
            return array.astype(np.float64)
        if not is_float(array):
            raise UsageError(f"{name} cannot be values of {array.dtype}.")
        return array


def loser(x: Array) -> Array:
    """The last position of each row's lowest finite logit."""
    values = wide(x[:, ::-1])
    values[values == -np.inf] = np.inf
    return np.asarray(x.shape[1] - 1 - values.argmin(axis=1))


def winner(x: Array) -> Array:
    return np.asarray(wide(x).argmax(axis=1))


def _choices(draw: Draw, count: int) -> Array:
    """One for each row, at random; but the first row of several gets the first."""
    chosen = draw.rng.integers(count, size=draw.rows)
    if draw.rows > 1:
        chosen[0] = 0
    return chosen


def mix(draw: Draw, styles: Sequence[Style]) -> Array:
    """Each row in one of the styles."""
    chosen, mixed = _choices(draw, len(styles)), np.empty((draw.rows, draw.n))
    for style in np.unique(chosen):
        rows = np.flatnonzero(chosen == style)
        mixed[rows] = styles[style](replace(draw, rows=len(rows)))
    return mixed


def _any_scale(draw: Draw) -> Array:
    return draw.noise() * draw.between(draw.format.smallest, draw.format.largest / 8)


def _extremes(draw: Draw) -> Array:
    return np.asarray(np.rint(draw.noise()).clip(-1, 1) * draw.format.largest)


_VALUES: tuple[Style, ...] = (
    Draw.noise,
    Draw.noise,
    lambda draw: draw.full(1.0),
    lambda draw: draw.noise() * draw.between(1, 1000),
    _any_scale,
    _extremes,
)


class DenseValues(Role):
    """Dense values of either sign."""

    def checked(self, name: str, array: Array, n: int) -> Array:
        array = super().checked(name, array, n)
        if not np.isfinite(array).all():
            raise UsageError(f"{name} holds NaN or an infinity, but must be finite.")
        return array


class LogitRows(Role):
    """The first such argument takes the search's rows, and any other is drawn to go with them."""

    limited = True

    def draw(self, draw: Draw, x: Array) -> Array:
        """Another row of the batch, an ordinary row, or one that is equal or nearly so."""
        own = wide(x)
        near = draw.noise() * draw.between(draw.format.unit, 3)
        choices = (
            own + near,
            own + near * np.abs(own).clip(0, draw.format.largest) * draw.format.unit**0.5,
            own,
            np.where(np.isfinite(own.max(axis=1, keepdims=True)), own, 0)[::-1, ::-1],
            2 * draw.noise(),
            draw.noise() * draw.between(3, 300),
        )
        chosen = _choices(draw, len(choices))
        return draw.format.saturate(np.choose(chosen[:, None], choices))

    def plain(self, format: Format, x: Array) -> Array:
        return np.ascontiguousarray(x[:, ::-1])


class Statistic(Role):
    """A logsumexp that another kernel has worked out."""

    limited = True


def counted(labels: Array, ignore_index: int | None) -> Array:
    """Which rows are not ignored."""
    return np.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index


@dataclass(frozen=True)
class Labels(Role):
    """Column numbers, which follow their columns when rows are cut."""

    ignore_index: int | None = None
    dtype = "int64"

    def given(self, params: Mapping[str, Any]) -> Self:
        return replace(self, ignore_index=params.get("ignore_index"))

    def draw(self, draw: Draw, x: Array) -> Array:
        last, lowest = np.full(draw.rows, draw.n - 1), loser(x)
        choices = (last, winner(x), lowest, lowest, draw.position()[:, 0], np.zeros_like(last))
        labels = np.choose(_choices(draw, len(choices)), choices).astype(np.int64)
        if self.ignore_index is not None:
            # A few rows among the others, or nearly all; but never every one.
            ignored = draw.rng.random(draw.rows) < draw.rng.choice((0.1, 0.1, 0.3, 0.3, 0.5, 1))
            ignored[draw.rng.integers(draw.rows)] = False
            labels[ignored] = self.ignore_index
        return labels

    def plain(self, format: Format, x: Array) -> Array:
        return loser(x)

    def cut(self, array: Array, axis: str, kept: Array) -> Array:
        if axis != "n":
            return super().cut(array, axis, kept)
        order = np.argsort(kept, kind="stable")
        nearest = order[np.maximum(np.searchsorted(kept[order], array, "right") - 1, 0)]
        return np.where(counted(array, self.ignore_index), nearest, array)

    def simpler(self, array: Array) -> Iterator[Array]:
        yield np.zeros_like(array)
        yield np.where(counted(array, self.ignore_index), 0, array)

    def checked(self, name: str, array: Array, n: int) -> Array:
        if array.dtype.kind not in "iu":
            raise UsageError(f"{name} cannot be values of {array.dtype}; they are integers.")
        kept = array[counted(array, self.ignore_index)]
        if kept.size and not 0 <= kept.min() <= kept.max() < n:
            raise UsageError(
                f"{name} run from {kept.min()} to {kept.max()}, not 0 to {n - 1}. If one "
                "of them marks rows to skip, give it as the parameter ignore_index."
            )
        return array.astype(np.int64)


_COTANGENTS: tuple[Style, ...] = (
    lambda draw: draw.full(1.0),
    Draw.noise,
    lambda draw: draw.put(0.0, -1, 1.0),
    lambda draw: draw.put(0.0, draw.position(), -1.0),
    lambda draw: np.abs(draw.noise()),
    lambda draw: np.minimum(draw.noise(), 0),
    lambda draw: 1 + 0.01 * draw.noise(),
    lambda draw: draw.noise() ** 5,
    # Loss scaling, which float16 training depends on.
    lambda draw: np.abs(draw.noise()) * draw.among((1024.0, 40000.0)),
    _any_scale,
    _extremes,
)


class Cotangent(Role):
    def draw(self, draw: Draw, x: Array) -> Array:
        return draw.format.saturate(mix(draw, _COTANGENTS))

    def plain(self, format: Format, x: Array) -> Array:
        # Not ones, whose sum a narrow accumulator would get as wrong as the sum of exponentials.
        cotangent = np.full(x.shape, 3, format.dtype)
        cotangent[(slice(None), -1) if x.shape[1] > 1 else -1] = 5
        return cotangent

    def fit(self, format: Format, array: Array) -> Array:
        """Past a quarter of the accumulator's range, a sum of cotangents may overflow."""
        sizes = np.abs(wide(array)) * (4 / format.accumulator.largest)
        excess = sizes.sum(axis=-1, keepdims=True) if array.ndim > 1 else sizes
        return scaled_down(format, array, excess)


def scaled_down(format: Format, array: Array, excess: Array) -> Array:
    """Divided by a power of two where it is this many times too large."""
    if excess.max() <= 1:
        return array
    return format.round(np.asarray(np.ldexp(wide(array), -np.frexp(excess)[1].clip(0))))


_MASKS: tuple[Style, ...] = (
    lambda draw: draw.full(1.0),
    lambda draw: draw.noise() > 0,
    lambda draw: draw.noise() > -1.5,
    lambda draw: draw.columns >= draw.block(),
    lambda draw: draw.columns <= draw.position(),
    lambda draw: draw.full(0.0),
)


class Mask(Role):
    """True where a logit is kept."""

    dtype = "bool"

    def draw(self, draw: Draw, x: Array) -> Array:
        keep = mix(draw, _MASKS).astype(bool)
        rows, highest = np.arange(draw.rows), winner(x)
        # Hide the maximum in half of the rows. Each row keeps its lowest logit, if it has one.
        keep[rows, highest] &= draw.among((False, True))[:, 0]
        keep[rows, loser(x)] = wide(x[rows, highest]) != -np.inf
        return keep

    def plain(self, format: Format, x: Array) -> Array:
        return np.ones(x.shape, bool)

    def hidden(self, array: Array) -> Array:
        return ~array

    def simpler(self, array: Array) -> Iterator[Array]:
        yield np.ones_like(array)

    def checked(self, name: str, array: Array, n: int) -> Array:
        if array.dtype != bool:
            raise UsageError(f"{name} cannot be values of {array.dtype}; it holds booleans.")
        return array


def _masking(draw: Draw) -> Array:
    stand_in = draw.among((-np.inf, -np.inf, -1e4, -1e9, -draw.format.largest))
    kept = mix(draw, _MASKS[1:-1]).astype(bool) | (draw.columns == draw.position())
    return np.where(kept, 0, stand_in)


_BIASES: tuple[Style, ...] = (
    Draw.noise,
    lambda draw: draw.full(0.0),
    lambda draw: np.abs(draw.columns - draw.position()) * -draw.between(2**-8, 1),  # as in ALiBi
    lambda draw: draw.noise() * draw.between(3, 300),
    lambda draw: draw.noise() + draw.sign() * draw.between(10, 1e4),
    _masking,
    _masking,
    _extremes,
)


class Bias(Role):
    """Added to the logits; −inf masks one."""

    limited = True

    def draw(self, draw: Draw, x: Array) -> Array:
        return draw.format.saturate(mix(draw, _BIASES))

    def plain(self, format: Format, x: Array) -> Array:
        return np.zeros(x.shape, format.dtype)

    def hidden(self, array: Array) -> Array:
        return np.asarray(array == -np.inf)


_TARGETS: tuple[Style, ...] = (
    lambda draw: draw.put(0.0, -1, 1.0),
    lambda draw: draw.put(0.0, draw.position(), 1.0),
    lambda draw: draw.put(0.1 / draw.n, draw.position(), 0.9 + 0.1 / draw.n),
    lambda draw: draw.full(1.0),
    lambda draw: draw.noise() ** 2,
    lambda draw: np.maximum(draw.noise(), 0) ** 9,
)


class Targets(Role):
    """A distribution over each row's columns."""

    def draw(self, draw: Draw, x: Array) -> Array:
        targets = mix(draw, _TARGETS)
        # Most masked logits get no weight; the rest make the loss infinite.
        targets[(wide(x) == -np.inf) & (draw.uniform(0, 1) < 0.9)] = 0
        mass = targets.sum(axis=1, keepdims=True)
        return draw.format.round(targets / np.where(mass > 0, mass, 1))

    def plain(self, format: Format, x: Array) -> Array:
        return np.asarray(np.arange(x.shape[1]) == loser(x)[:, None], format.dtype)


_WEIGHTS: tuple[Style, ...] = (
    lambda draw: draw.noise() ** 2,
    lambda draw: draw.full(1.0),
    lambda draw: draw.full(1 / draw.n),
    Draw.noise,
    lambda draw: 1 + draw.noise(),
    lambda draw: np.maximum(draw.noise(), 0),
    lambda draw: np.abs(_any_scale(draw)),
    _extremes,
)


class Weights(Role):
    """Factors of the exponentials, of either sign; 0 masks a logit."""

    def draw(self, draw: Draw, x: Array) -> Array:
        weights = mix(draw, _WEIGHTS)
        # Take the maximum out of some rows, where a shift by it would lose the rest.
        weights[np.arange(draw.rows), winner(x)] *= draw.among((0, 1, 1, 1))[:, 0]
        return draw.format.saturate(weights)

    def hidden(self, array: Array) -> Array:
        return np.asarray(array == 0)
