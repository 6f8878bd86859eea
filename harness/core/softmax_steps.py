"""The softmax family, with a place for a rounding or a mistake at each step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import AnyArray as Array
from .arrays import namespace, row_maxima, row_sums
from .program import Kind, Step, same

Change = Callable[[Array], Array]


def peak(x: Array) -> Array:
    """Each row's maximum, or 0 if that is infinite."""
    top, xp = row_maxima(x), namespace(x)
    return xp.where(xp.isinf(top), 0.0, top)


def exp(x: Array) -> Array:
    return namespace(x).exp(x)


def log(x: Array) -> Array:
    return namespace(x).log(x)


@dataclass(frozen=True)
class SoftmaxSteps:
    """With its defaults it is sound. Its methods have the names of a program's steps."""

    work: Change = same  # rounds the result of each step
    load: Change = same
    summed: Change = same  # from the logits to those that reach the maximum and the sum
    shift: Change = peak
    term_shift: Change | None = None  # of the terms of the sum, if not the same
    exp: Change = exp
    log: Change = log
    total: Change = row_sums  # of the exponentials
    other_sums: Change = row_sums
    probability: Change = same
    log_probability: Change = same
    before_log: Change | None = None  # if given, log p is the log of what this makes of p
    skips_zeros: bool = True  # a weight or cotangent of 0 silences that log's infinity
    absorbed: Change | None = None  # if given, log p is x less what this makes of the logsumexp
    squared_total: Change | None = None  # if given, the gradient divides by what this makes of it
    stores_output: bool = False  # Σ p·g comes from the forward pass, as in flash kernels
    recomputes: bool = False  # the gradient of log p divides again, and does not take exp(log p)

    def evaluate(self, step: Step, operands: Sequence[Array]) -> Any:
        """Any step of a program, with the family and the sums done in this core's way."""
        if step.kind is Kind.SOFTMAX:
            return getattr(self, step.name)(*operands)
        return self.other_sums(*operands) if step.name == "sum" else step.function(*operands)

    def _parts(self, x: Array) -> tuple[Array, Array, Array, Array]:
        """The shift, the shifted logits, their exponentials, and the sum of exponentials."""
        logits = self.load(x)
        summed = self.summed(logits)
        shift = self.shift(summed)
        shifted = self.work(logits - shift)
        terms = exponentials = self.work(self.exp(shifted))
        if summed is not logits or self.term_shift:
            exponents = summed - (self.term_shift(summed) if self.term_shift else shift)
            terms = self.work(self.exp(self.work(exponents)))
        return shift, shifted, exponentials, self.work(self.total(terms))

    def _log_p(self, x: Array) -> Array:
        shift, shifted, _, total = self._parts(x)
        log_total = self.work(self.log(total))
        if self.absorbed:
            return self.work(self.load(x) - self.absorbed(shift + log_total))
        return self.work(shifted - log_total)

    def softmax(self, x: Array) -> Array:
        if self.absorbed:
            return self.work(exp(self._log_p(x)))
        _, _, exponentials, total = self._parts(x)
        return self.probability(self.work(exponentials / total))

    def log_softmax(self, x: Array) -> Array:
        if self.before_log:
            return np.asarray(np.log(self.before_log(self.softmax(x))))
        return self.log_probability(self._log_p(x))

    def logsumexp(self, x: Array) -> Array:
        shift, _, _, total = self._parts(x)
        return self.work(shift + self.work(self.log(total)))[..., -1:]

    def softmax_backward(self, x: Array, g: Array) -> Array:
        p = self.softmax(x)
        mean = self.work(
            self.other_sums(self.work((SOUND.softmax(x) if self.stores_output else p) * g))
        )
        if self.squared_total:
            square = self._parts(x)[-1] ** 2
            mean = mean * square / self.squared_total(square)
        return self.work(p * self.work(g - mean))

    def log_softmax_backward(self, x: Array, g: Array) -> Array:
        if self.before_log is None:
            # As a rule, a backward pass has only the rounded log p to work from.
            p = (
                self.softmax(x)
                if self.recomputes
                else self.probability(self.work(self.exp(self._log_p(x))))
            )
            return self.work(g - self.work(p * self.work(self.other_sums(g))))
        logged = self.before_log(self.softmax(x))
        slope = np.where(logged == self.before_log(np.zeros(())), 0, 1) / logged
        skipped = (g == 0) & self.skips_zeros
        return self.softmax_backward(x, np.where(skipped, 0, self.work(g * slope)))


SOUND = SoftmaxSteps()
