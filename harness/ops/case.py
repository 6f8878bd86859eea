"""An input as search and shrinking see it: rows of logits, and the arguments that go with them."""

from dataclasses import dataclass

from ..core.dtypes import Array


@dataclass(frozen=True)
class Case:
    parts: tuple[Array, ...]  # the logits (rows, n), then one array for each of the op's sides
    layouts: tuple[str, ...] = ()  # one for each argument; empty if all are contiguous
    before: "Case | None" = None  # a call to make first

    @property
    def x(self) -> Array:
        return self.parts[0]

    @property
    def rows(self) -> int:
        return len(self.x)

    @property
    def n(self) -> int:
        return int(self.x.shape[1])

    def with_part(self, position: int, part: Array) -> "Case":
        parts = (*self.parts[:position], part, *self.parts[position + 1 :])
        return Case(parts, self.layouts, self.before)
