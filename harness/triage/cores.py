"""The softmax family in plain NumPy, with a place for a mistake at each step.

Put through an op's formula, one such core predicts a faulty kernel of any op, gradients included.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..core.dtypes import Array, Format, wide
from ..formula import Bounded
from ..formula.bounded import EXACT
from ..oracle.plain import Plain

Step = Callable[[Array], Array]


def same(x: Array) -> Array:
    return x


def peak(x: Array) -> Array:
    """Each row's maximum, or 0 if that is infinite."""
    top = x.max(axis=-1, keepdims=True, initial=-np.inf)
    return np.where(np.isinf(top), 0, top)


def total(x: Array) -> Array:
    return np.asarray(x.sum(axis=-1, keepdims=True))


def rounded_to(format: Format) -> Step:
    """Narrower types are made from float32's bits, as their own module is slow to import."""
    if format.max_exponent == 127 and (dropped := 24 - format.precision):
        half, kept = 2 ** (dropped - 1), 2**32 - 2**dropped
        # To nearest, and ties to even.
        return lambda x: _from_bits((_bits(x) + (half - 1) + (_bits(x) >> dropped & 1)) & kept)
    return lambda x: wide(format.round(x))


def truncated_to_tf32(x: Array) -> Array:
    return _from_bits(_bits(x) & 0xFFFFE000)


def _bits(x: Array) -> Array:
    return x.astype(np.float32).view(np.uint32)


def _from_bits(bits: Array) -> Array:
    return wide(bits.view(np.float32))


@dataclass(frozen=True)
class Core:
    """With its defaults it is sound."""

    work: Step = same  # rounds the result of each step
    load: Step = same
    summed: Step = same  # from the logits to those that reach the maximum and the sum
    shift: Step = peak
    term_shift: Step | None = None  # of the terms of the sum, if not the same
    exp: Step = np.exp
    log: Step = np.log
    total: Step = total  # of the exponentials
    other_sums: Step = total
    probability: Step = same
    log_probability: Step = same
    before_log: Step | None = None  # if given, log p is the log of what this makes of p
    skips_zeros: bool = True  # a weight or cotangent of 0 silences that log's infinity
    absorbed: Step | None = None  # if given, log p is x less what this makes of the logsumexp
    squared_total: Step | None = None  # if given, the gradient divides by what this makes of it

    def _parts(self, x: Bounded) -> tuple[Array, Array, Array]:
        """The logits, their shift, and the sum of exponentials."""
        logits = self.load(x.value.rough)
        summed = self.summed(logits)
        shift = self.shift(summed)
        terms = summed - (self.term_shift(summed) if self.term_shift else shift)
        return logits, shift, self.work(self.total(self.work(self.exp(self.work(terms)))))

    def _log_p(self, x: Bounded) -> Array:
        logits, shift, total = self._parts(x)
        log_total = self.work(self.log(total))
        if self.absorbed:
            return self.work(logits - self.absorbed(shift + log_total))
        return self.work(self.work(logits - shift) - log_total)

    def _p(self, x: Bounded) -> Array:
        if self.absorbed:
            return self.work(np.exp(self._log_p(x)))
        logits, shift, total = self._parts(x)
        return self.probability(self.work(self.work(self.exp(self.work(logits - shift))) / total))

    def _through_softmax(self, x: Bounded, p: Array, g: Array) -> Array:
        mean = self.other_sums(p * g)
        if self.squared_total:
            square = self._parts(x)[2] ** 2
            mean = mean * square / self.squared_total(square)
        return np.asarray(p * (g - mean))

    def softmax(self, x: Bounded) -> Bounded:
        p = self._p(x)
        return _result(x, p, lambda g: self._through_softmax(x, p, g))

    def log_softmax(self, x: Bounded) -> Bounded:
        if self.before_log is None:
            log_p = self.log_probability(self._log_p(x))
            return _result(x, log_p, lambda g: g - self._p(x) * self.other_sums(g))
        p = self._p(x)
        logged = self.before_log(p)
        slope = np.where(logged == self.before_log(np.zeros(())), 0, 1) / logged

        def gradient(g: Array) -> Array:
            skipped = (g == 0) & self.skips_zeros
            return self._through_softmax(x, p, np.where(skipped, 0, self.work(g * slope)))

        return _result(x, np.log(logged), gradient)

    def logsumexp(self, x: Bounded) -> Bounded:
        _, shift, total = self._parts(x)
        value = self.work(shift + self.work(self.log(total)))[..., -1]
        return _result(x, value, lambda g: self._p(x) * g[..., None])

    def sum(self, x: Bounded) -> Bounded:
        value = self.other_sums(x.value.rough)[..., 0]
        return _result(x, value, lambda g: np.broadcast_to(g[..., None], x.shape))


def _result(x: Bounded, value: Array, gradient: Step) -> Bounded:
    def back(g: Bounded) -> Bounded:
        return x.arithmetic.exact(gradient(g.value.rough))

    return x.arithmetic.bounded(Plain(value), EXACT, (x, back))
