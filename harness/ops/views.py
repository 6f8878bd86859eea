"""How an op's arguments hold rows of logits, so that the search can read and replace those."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..core.dtypes import Array, Format
from ..inputs.case import Case
from ..inputs.source import Arrays, Sizes


class LogitView(Protocol):
    @property
    def hides_later_keys(self) -> bool:
        """Whether the first row of a case sees only its first logit."""
        return False

    def table(self, case: Case) -> Array:
        """In float64, before any mask or parameter. It may be the argument itself."""

    def holding(self, x: Array, sizes: Sizes) -> Arrays:
        """Those arguments that make these the logits. `sizes` may ask for other axes' lengths."""

    def plainly_holding(self, x: Array) -> Arrays:
        """The same, with revealing values in any argument whose role has none."""
        return self.holding(x, {})

    def replaced(self, format: Format, case: Case, x: Array) -> Case:
        """The same case with another table of logits, of the same shape."""
        return case.with_arrays(**self.holding(format.saturate(x), case.sizes))

    def hidden(self, case: Case) -> Array | None:
        """The logits that a mask takes out, if there is one."""
        return masked_by_roles(case)


def masked_by_roles(case: Case) -> Array | None:
    for name, role in case.roles.items():
        if (hidden := role.hidden(case[name])) is not None:
            return hidden.reshape(-1, case.n)
    return None


@dataclass(frozen=True)
class Argument(LogitView):
    """One argument is the table of logits."""

    name: str = "x"

    def table(self, case: Case) -> Array:
        return case[self.name].astype(np.float64, copy=False)

    def holding(self, x: Array, sizes: Sizes) -> Arrays:
        return {self.name: x}
