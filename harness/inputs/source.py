"""Where an op's inputs come from, and which of them are fair."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.dtypes import Array, Format, wide
from ..core.readers import Bounds
from ..core.settings import LONGEST_ROW
from .case import Case
from .draw import Draw

COSTLY = 2**18

Sizes = Mapping[str, int]  # by the names of axes
Arrays = Mapping[str, Array]  # some of a call's arguments, by name; the op adds the rest
Sampler = Callable[[Draw, Sizes], Arrays]
# The nearest case in the domain. The float is the largest logit that the user allows.
Fit = Callable[[Format, Case, float | None], Case]


def within_roles(format: Format, case: Case, max_abs: float | None = None) -> Case:
    """Each argument brought into the domain of its own role."""
    return case.with_arrays(
        **{name: role.fit(format, case[name]) for name, role in case.roles.items()}
    )


def then(joint_fit: Callable[[Format, Case], Case]) -> Fit:
    """A fit for arguments that must also go together."""
    return lambda format, case, max_abs: joint_fit(format, within_roles(format, case))


def bounded(fit: Fit, ranges: Sequence[Bounds]) -> Fit:
    """A fit that also keeps these arguments within their bounds."""

    def within_bounds(format: Format, case: Case, max_abs: float | None) -> Case:
        case = fit(format, case, max_abs)
        arrays = {x: _mirrored(case[x], low, high) for x, low, high in ranges if x in case.roles}
        return case.with_arrays(**arrays)

    return within_bounds


def _mirrored(array: Array, low: float, high: float) -> Array:
    """Values outside are mirrored at the bound, since clipping would make them all equal."""
    values, bounds = wide(array), np.array([low, high])
    with np.errstate(all="ignore"):
        values = np.where(values < low, 2 * low - values, values)
        values = np.where(values > high, 2 * high - values, values)
        ends = bounds.astype(array.dtype)
        inward = np.nextafter(ends, np.array([np.inf, -np.inf], array.dtype))
    ends = np.where([ends[0] < bounds[0], ends[1] > bounds[1]], inward, ends)
    return np.asarray(values.clip(*wide(ends)).astype(array.dtype))


@dataclass(frozen=True)
class OwnBatch:
    """A task's arguments at its own batch, which is taller than the search's."""

    draw: Callable[[], Sequence[Any]]
    items: int
    bytes: int  # that a call is likely to need


@dataclass(frozen=True)
class Source:
    fit: Fit = within_roles
    domain: str = ""  # what lies outside it, in words
    note: str = ""  # how its shapes differ from those that the user gave
    cost: int = 0  # values that judging one call computes, where the user has no say in its size
    examples: Sequence[Any] = field(default=(), compare=False)  # as the user gave them
    # They are too large for the host. Its roles and samplers then have tiles, to be repeated.
    is_large: bool = False
    own_batch: OwnBatch | None = None
    masks: bool = True  # whether −inf is in the domain
    nan: bool = True  # whether NaN and +inf are
    longest: int = LONGEST_ROW  # of the rows in a sweep
    batch_rows: Callable[[int, int], int] = lambda rows, n: rows  # at a swept shape
    fixed_axes: tuple[str, ...] = ()  # those that the shrinker may not cut
    # Draws the arguments that hold these logits, if there is more than one way to.
    around_logits: Callable[[Draw, Array], Arrays] | None = None
    # By name, ways to draw arguments that rows of logits would not reach; and their shapes.
    samplers: Mapping[str, Sampler] = field(default_factory=dict)
    swept_sizes: Sequence[Sizes] = ()
    # Raises UsageError if a user's arrays, each fine in its role, do not go together.
    validation: Callable[[Case], None] = lambda case: None

    @property
    def costly(self) -> bool:
        """Each sampler then has one turn, and the search ends there."""
        return self.cost > COSTLY
