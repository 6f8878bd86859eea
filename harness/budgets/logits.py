"""An array of a formula, seen as rows of logits: what the steps of the softmax family share."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..core.dtypes import Array, Floats
from ..oracle.number import Number
from ..oracle.rows import Rows
from .bounded import EXACT, Bounded, Claim, Shape
from .budget import Budget


class Logits:
    def __init__(self, x: Bounded) -> None:
        self.arithmetic, self.shape = x.arithmetic, x.shape
        self.table = (int(np.prod(x.shape[:-1])), x.shape[-1])
        self.given = x.step if x.arithmetic.recording else None  # for the gradient's step
        self.rows = Rows(x.value.reshape(self.table))
        self.computed = x.error is not EXACT
        # The rows outside the domain, or None if there is none.
        self.outside: Array | None = None
        moves = None
        if self.computed:
            self.slack = x.slack.reshape(self.table)
            moves = x.error.reshape(self.table)
            # A logit that overflows downward is only a mask, so the maximum's range decides.
            lost = ~np.isfinite(moves)
            outside = lost.any(axis=-1, keepdims=True) | np.isinf(self.rows.top.of(self.slack))
            if outside.any():
                self.outside, moves = outside, np.where(lost, 0.0, moves)
        self.budget = Budget(self.rows, x.precision, moves)
        # Held only for a gradient: with `shared` it makes a cycle, which delays freeing both.
        self._tracked = x if x.tracked else None

    @classmethod
    def of(cls, x: Bounded) -> "Logits":
        if cls not in x.shared:
            x.shared[cls] = cls(x)
        logits: Logits = x.shared[cls]
        return logits

    @cached_property
    def masked(self) -> Array | None:
        masked: Array = self.rows.gap.rough == np.inf
        if not masked.any():
            return None
        return np.asarray(masked & (self.rows.given == -np.inf))

    def step(
        self,
        shape: Shape,
        result: Callable[[], Claim],
        gradient: Callable[[Bounded], Bounded] | None = None,
        inner: Callable[[], tuple[Number, Floats]] | None = None,
        at_special: Array | float = np.nan,
    ) -> Bounded:
        """A step's array, from tables. `inner` is for later steps, if `result` is not.

        On a row with no finite maximum, the value is `at_special`.
        """

        def settled(value: Number, error: Floats) -> tuple[Number, Floats]:
            if self.rows.special.any():
                value = value.where(self.rows.special, at_special)
                error = np.where(
                    self.rows.special, np.where(np.isnan(at_special), np.inf, 0), error
                )
            if self.outside is not None:
                error = np.where(self.outside, np.inf, error)
            return value, error

        def claim() -> Claim:
            plain = result()
            value, budget = settled(plain.value, plain.budget)
            if self.computed:  # the logits' own errors then outweigh any cancellation
                return Claim(value, budget, derived=True)
            return replace(plain, value=value, budget=budget, gap=self.rows.gap.rough)

        def evaluate() -> tuple[Number, Floats]:
            if inner:
                value, error = settled(*inner())
            else:
                found = claim()
                value, error = found.value, found.budget
            return value.reshape(shape), error.reshape(shape)

        tracked = self._tracked
        sources = [(tracked, gradient)] if tracked is not None and gradient else []
        return Bounded(self.arithmetic, shape, evaluate, sources, claim)
