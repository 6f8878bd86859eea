"""Keep apart the kernels that would share a place in a baseline."""

from collections.abc import Iterator
from functools import partial
from types import FunctionType

from ..core.naming import target_of
from ..core.settings import CHECK_DTYPES, Settings
from ..implementations.kernel import Target
from .job import Job, Plan
from .resolving import ops_for


class Names:
    """Which kernel has each name, for each op, dtype and set of limits."""

    def __init__(self) -> None:
        self._owners: dict[object, tuple[Target, Target]] = {}

    def claim(self, name: str, target: Target, settings: Settings) -> bool:
        """False, and nothing is claimed, if another kernel has the name."""
        places = list(_places(name, target, settings))
        # A reference with no name of its own is told from another in the same way.
        owner = target, getattr(settings.reference, "value", settings.reference or "")
        if not all(all(map(_same, self._owners.get(place, owner), owner)) for place in places):
            return False
        self._owners.update(dict.fromkeys(places, owner))
        return True


def _places(name: str, target: Target, settings: Settings) -> Iterator[object]:
    settings = Job(name, target, settings).settled().settings
    for op in ops_for(settings):
        for dtype in settings.dtype or CHECK_DTYPES:
            entry = Plan.of(name, target, op, dtype, settings).blank_entry
            yield entry.cell, entry.limits


def _same(one: Target, other: Target) -> bool:
    """A lambda is made anew each time its line runs, but is one kernel if it holds the same."""
    if one == other or target_of(one) == target_of(other) is not None:
        return True
    parts, others = _parts(one), _parts(other)
    return len(parts) == len(others) and all(a is b for a, b in zip(parts, others, strict=True))


def _parts(target: Target) -> list[object]:
    if isinstance(target, partial):
        return [*_parts(target.func), *target.args, *target.keywords, *target.keywords.values()]
    if not isinstance(target, FunctionType):
        return [target]
    held = [cell.cell_contents for cell in target.__closure__ or ()]
    return [target.__code__, *held, *(target.__defaults__ or ())]
