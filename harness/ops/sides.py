"""The arguments beside the logits, and how each is fuzzed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.dtypes import Array, Format, wide
from .draw import Draw


@dataclass(frozen=True)
class Side:
    """An integer side holds column numbers, which follow their columns when rows are cut."""

    axes: tuple[str, ...]
    draw: Callable[[Draw, Array], Array]  # random, to go with these logits
    plain: Callable[[Format, Array], Array]  # fixed and revealing, for probes


def loser(x: Array) -> Array:
    """The last position of each row's lowest finite logit."""
    values = wide(x[:, ::-1])
    values[values == -np.inf] = np.inf
    return np.asarray(x.shape[1] - 1 - values.argmin(axis=1))


def winner(x: Array) -> Array:
    return np.asarray(wide(x).argmax(axis=1))


def _mix(draw: Draw, styles: Sequence[Callable[[Draw], Array]]) -> Array:
    """Each row in a random style, but the first row in the first style."""
    chosen = draw.rng.integers(len(styles), size=draw.rows)
    if draw.rows > 1:
        chosen[0] = 0
    mixed = np.empty((draw.rows, draw.n))
    for style in np.unique(chosen):
        rows = np.flatnonzero(chosen == style)
        mixed[rows] = styles[style](Draw(draw.rng, draw.format, len(rows), draw.n))
    return mixed


def _draw_labels(draw: Draw, x: Array) -> Array:
    last, lowest = np.full(draw.rows, draw.n - 1), loser(x)
    choices = np.stack([last, winner(x), lowest, lowest, draw.position()[:, 0], 0 * last])
    chosen = draw.rng.integers(len(choices), size=draw.rows)
    if draw.rows > 1:
        chosen[0] = 0
    return np.asarray(choices[chosen, np.arange(draw.rows)], np.int64)


_COTANGENTS: tuple[Callable[[Draw], Array], ...] = (
    lambda draw: draw.full(1.0),
    lambda draw: draw.noise(),
    lambda draw: draw.put(0.0, -1, 1.0),
    lambda draw: draw.put(0.0, draw.position(), -1.0),
    lambda draw: np.abs(draw.noise()),
    lambda draw: 1 + 0.01 * draw.noise(),
    lambda draw: draw.noise() ** 5,
    # Loss scaling, which float16 training depends on.
    lambda draw: np.abs(draw.noise()) * draw.among((1024.0, 40000.0)),
    lambda draw: draw.noise() * draw.between(draw.format.smallest, draw.format.largest / 8),
)


def _draw_cotangent(draw: Draw, x: Array) -> Array:
    return draw.format.saturate(_mix(draw, _COTANGENTS))


def _plain_cotangent(format: Format, x: Array) -> Array:
    # Not ones, whose sum a narrow accumulator would get as wrong as the sum of exponentials.
    cotangent = np.full(x.shape, 3, format.dtype)
    cotangent[:, -1] = 5
    return cotangent


_MASKS: tuple[Callable[[Draw], Array], ...] = (
    lambda draw: draw.full(1.0),
    lambda draw: draw.noise() > 0,
    lambda draw: draw.noise() > -1.5,
    lambda draw: draw.columns >= draw.block(),
    lambda draw: draw.columns <= draw.position(),
    lambda draw: draw.full(0.0),
)


def _draw_keep(draw: Draw, x: Array) -> Array:
    keep = _mix(draw, _MASKS).astype(bool)
    rows, highest = np.arange(draw.rows), winner(x)
    # Hide the maximum in half of the rows. Each row keeps its lowest logit, if it has one.
    keep[rows, highest] &= draw.among((0, 1))[:, 0] == 1
    keep[rows, loser(x)] = wide(x[rows, highest]) != -np.inf
    return keep


_TARGETS: tuple[Callable[[Draw], Array], ...] = (
    lambda draw: draw.put(0.0, -1, 1.0),
    lambda draw: draw.put(0.0, draw.position(), 1.0),
    lambda draw: draw.put(0.1 / draw.n, draw.position(), 0.9 + 0.1 / draw.n),
    lambda draw: draw.full(1.0),
    lambda draw: draw.noise() ** 2,
    lambda draw: np.maximum(draw.noise(), 0) ** 9,
)


def _draw_targets(draw: Draw, x: Array) -> Array:
    targets = _mix(draw, _TARGETS)
    # Most masked logits get no weight; the rest make the loss infinite.
    targets[(wide(x) == -np.inf) & (draw.uniform(0, 1) < 0.9)] = 0
    targets /= np.maximum(targets.sum(axis=1, keepdims=True), 1e-300)
    return draw.format.round(targets)


def _plain_targets(format: Format, x: Array) -> Array:
    return np.asarray(np.arange(x.shape[1]) == loser(x)[:, None], format.dtype)


LABELS = Side(("rows",), _draw_labels, lambda format, x: loser(x))
COTANGENT = Side(("rows", "n"), _draw_cotangent, _plain_cotangent)
KEEP = Side(("rows", "n"), _draw_keep, lambda format, x: np.ones(x.shape, bool))
TARGETS = Side(("rows", "n"), _draw_targets, _plain_targets)
