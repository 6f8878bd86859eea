"""softmax, log_softmax, logsumexp and the loss at a label, each as a single step."""

import functools
from collections.abc import Callable

import numpy as np

from ..core.dtypes import Array, Floats
from ..core.program import Kind
from ..core.softmax_steps import SOUND
from ..oracle.number import Number
from . import backward, moves
from .bounded import Bounded, Claim
from .budget import WORST_PROBABILITY
from .logits import Logits
from .recording import on_rows, recorded

# A logsumexp near 0 is the difference of two terms; its own arithmetic amplifies them this much.
CANCELLING = 64.0


@recorded(on_rows("softmax", Kind.SOFTMAX, SOUND.softmax))
def softmax(x: Bounded) -> Bounded:
    logits = Logits.of(x)
    rows, budget = logits.rows, logits.budget

    def inner() -> tuple[Number, Floats]:
        error = budget.saved_probability if x.arithmetic.backward else budget.inner_probability
        if logits.masked is None:
            return rows.p, error + budget.floor
        # A masked probability is a true zero, which no infinity beside it can spoil.
        return rows.p.where(logits.masked, 0.0), np.where(logits.masked, 0, error + budget.floor)

    def result() -> Claim:
        if budget.fused:
            error = budget.inner_probability if logits.computed else budget.probability()
            return Claim(rows.p, np.minimum(error, WORST_PROBABILITY) + budget.floor)
        allowed = budget.probability()
        allowed += budget.floor
        return Claim(rows.p, allowed, under=rows.uneven(), shape=budget.probability_shape)

    return logits.step(x.shape, result, functools.partial(backward.softmax, logits), inner)


@recorded(on_rows("log_softmax", Kind.SOFTMAX, SOUND.log_softmax))
def log_softmax(x: Bounded) -> Bounded:
    logits = Logits.of(x)
    rows, budget = logits.rows, logits.budget

    def result() -> Claim:
        allowed = _surprisal_budget(logits, rows.surprisal, lambda table: table)
        return Claim(-rows.surprisal, allowed, shape=None if budget.fused else budget.log_shape)

    inner = functools.partial(_with_exact_masks, logits, result, lambda table: table)
    return logits.step(x.shape, result, functools.partial(backward.log_softmax, logits), inner)


def negative_log_likelihood(x: Bounded, labels: Array) -> Bounded:
    """−log p at each row's label: the cross-entropy."""
    if x.arithmetic.recording:
        return -moves.take(log_softmax(x), labels)
    logits = Logits.of(x)
    label = logits.rows.column(labels.reshape(-1))

    def result() -> Claim:
        loss = logits.rows.surprisal_at(label)
        return Claim(loss, _surprisal_budget(logits, loss, label.of))

    gradient = functools.partial(backward.surprisal, logits, label)
    inner = functools.partial(_with_exact_masks, logits, result, label.of)
    return logits.step(x.shape[:-1], result, gradient, inner)


def _with_exact_masks(
    logits: Logits, result: Callable[[], Claim], select: Callable[[Array], Array]
) -> tuple[Number, Floats]:
    """The log of a masked probability is exact. Any other infinity is float64's own overflow."""
    claim = result()
    infinite = np.isinf(claim.value.rough)
    if not infinite.any():
        return claim.value, claim.budget
    masked = select(logits.rows.given == -np.inf) & np.isfinite(claim.budget)
    return claim.value, np.where(infinite, np.where(masked, 0, np.inf), claim.budget)


def _surprisal_budget(logits: Logits, values: Number, select: Callable[[Array], Array]) -> Floats:
    budget = logits.budget
    if not logits.computed:
        return budget.surprisal(values.rough, 0.0)
    allowed = budget.surprisal(values.rough, select(np.asarray(budget.reach)))
    # A logit that overflowed downward is a mask to the others, but its own log p is lost.
    return np.where(np.isinf(select(logits.slack)), np.inf, allowed)


@recorded(on_rows("logsumexp", Kind.SOFTMAX, SOUND.logsumexp, reduces=True))
def logsumexp(x: Bounded) -> Bounded:
    logits = Logits.of(x)
    rows, budget = logits.rows, logits.budget

    def result() -> Claim:
        value = rows.peak + rows.log_total
        size = np.abs(value.rough)
        allowed = budget.log_total + 2 * budget.unit * size
        if budget.stable:  # a tree of logaddexp rounds at each level, by no more than it adds
            levels = (x.shape[-1] - 1).bit_length()
            rounding = 2 * levels * budget.sum_unit * (size + budget.log_sum)
            allowed += np.minimum(rounding, 2 * budget.log_sum)
        if budget.moves is not None:
            allowed += budget.spread(budget.moves)
        # Only a negative maximum cancels, as it does on a row of log-probabilities.
        negative = rows.peak.rough < 0
        terms = rows.log_total.size() * np.where(negative, CANCELLING, 0.0)
        return Claim(value, allowed, terms, under=negative & rows.uneven())

    def gradient(g: Bounded) -> Bounded:
        if x.arithmetic.recording:
            return softmax(x.detached()) * g.reshape((*g.shape, 1))
        return backward.logsumexp(logits, g)

    return logits.step(x.shape[:-1], result, gradient, at_special=rows.given_peak)
