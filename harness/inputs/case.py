"""One input to a kernel: its arguments by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..core.dtypes import Array, bits
from ..core.layouts import CONTIGUOUS
from .roles import Role

Arrays = tuple[Array, ...]


@dataclass(frozen=True)
class Case:
    roles: Mapping[str, Role]  # in the order of the call
    arrays: Mapping[str, Array]
    # The layouts other than the roles' own.
    strides: Mapping[str, str] = field(default_factory=dict)
    before: "Case | None" = None  # a call to make first

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    @property
    def arguments(self) -> Arrays:
        return tuple(self.arrays[name] for name in self.roles)

    @property
    def layouts(self) -> tuple[str, ...]:
        """One for each argument. One whose values have come to differ is no longer repeated."""
        return tuple(
            _layout(self[name], self.strides.get(name, role.layout))
            for name, role in self.roles.items()
        )

    @cached_property
    def sizes(self) -> Mapping[str, int]:
        return {
            axis: size
            for name, array in self.arrays.items()
            for axis, size in zip(self.roles[name].axes, array.shape, strict=True)
        }

    @property
    def rows(self) -> int:
        return self.sizes.get("rows", 1)

    @property
    def n(self) -> int:
        return self.sizes.get("n", 1)

    @property
    def size(self) -> int:
        """The elements in all its arguments."""
        return sum(array.size for array in self.arrays.values())

    def with_arrays(self, **arrays: Array) -> "Case":
        return Case(self.roles, {**self.arrays, **arrays}, self.strides, self.before)

    def take(self, axis: str, kept: Array) -> "Case":
        """Select or repeat entries along a named axis, in every argument that has it."""
        arrays = {name: self.roles[name].cut(self[name], axis, kept) for name in self.arrays}
        before = self.before
        if before and before.sizes[axis] == self.sizes[axis]:
            before = before.take(axis, kept)
        return replace(self, arrays=arrays, before=before)

    def resize(self, axis: str, length: int) -> "Case":
        """Grow or cut from the middle, so that both ends stay."""
        have = self.sizes.get(axis, length)
        if length == have:
            return self
        head = min(have, length) // 2
        tail = min(have, length) - head
        middle = np.full(length - head - tail, max(head - 1, 0))
        return self.take(axis, np.r_[0:head, middle, have - tail : have])

    def same_as(self, other: "Case") -> bool:
        pairs = zip(self.arguments, other.arguments, strict=True)
        equal = (np.array_equal(bits(mine), bits(theirs)) for mine, theirs in pairs)
        return self.layouts == other.layouts and all(equal)


def _layout(array: Array, wanted: str) -> str:
    if wanted == "broadcast" and (bits(array) != bits(array[:1])).any():
        return CONTIGUOUS
    if wanted == "expanded" and (bits(array) != bits(array).flat[0]).any():
        return CONTIGUOUS
    return wanted
