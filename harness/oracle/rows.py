"""The quantities of a batch of rows that every op is built from, in forms that do not cancel."""

from functools import cached_property

import numpy as np

from ..core.dtypes import Array
from .number import Index, Number


def _argmax(values: Array, peak: Array) -> Array:
    """The first position of each peak. NumPy's own is slow on rows laid out by columns."""
    n = values.shape[1]
    if values.flags.c_contiguous or n > 255:
        return np.asarray(values.argmax(axis=-1))
    from_end = ((values == peak) * np.arange(n, 0, -1, dtype=np.uint8)).max(axis=-1)
    return np.asarray(n - np.maximum(from_end, 1), np.intp)


class Rows:
    """Rows with no finite maximum are marked and replaced by zeros; the judge settles them."""

    def __init__(self, logits: Number) -> None:
        self.given = logits.rough
        self.given_peak: Array = self.given.max(axis=-1, keepdims=True)  # NaN outranks +inf
        self.top = self.column(_argmax(self.given, self.given_peak))
        self.special = ~np.isfinite(self.given_peak)
        if self.special.any():
            logits = logits.where(self.special, 0.0)
        self.peak = logits.at(self.top)
        self.gap = self.peak - logits
        self._weights = self.gap.decay()
        # The maximum's own weight is 1, and would absorb the rest.
        self.others = self._weights.put(self.top, 0.0).total().lowered()

    def column(self, positions: Array) -> Index:
        return Index(positions, self.given.shape[1])

    @cached_property
    def top_p(self) -> Number:
        return (self.others + 1.0).reciprocal()

    @cached_property
    def p(self) -> Number:
        return (self._weights * self.top_p).lowered()

    @cached_property
    def q(self) -> Number:
        """1 − p of the maximum."""
        return self.others * self.top_p

    @cached_property
    def log_total(self) -> Number:
        return self.others.log1p()

    @cached_property
    def surprisal(self) -> Number:
        """−log p."""
        return self.gap + self.log_total

    def surprisal_at(self, index: Index) -> Number:
        return self.gap.at(index) + self.log_total

    def uneven(self) -> Array:
        """The rows whose largest p rounds up to a power of two, from ties and a negligible rest."""
        found: Array = np.frexp(self.top_p.rough)[0] == 0.5
        if found.any():
            gap = self.gap.rough[found[:, 0]]
            found[found] = ((gap > 0) & (gap < np.inf)).any(axis=-1)
        return found
