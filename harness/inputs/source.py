"""Where an op's inputs come from, and which of them are fair."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..core.dtypes import Array, Format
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


@dataclass(frozen=True)
class Source:
    fit: Fit = within_roles
    domain: str = ""  # what lies outside it, in words
    note: str = ""  # how its shapes differ from those that the user gave
    cost: int = 0  # values that judging one call computes, where the user has no say in its size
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
