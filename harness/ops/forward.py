"""softmax, log_softmax, logsumexp and masked_softmax."""

import math

import numpy as np

from ..core.dtypes import Array
from ..oracle.number import Number, Tier
from ..oracle.rows import Rows
from .budget import Budget
from .op import Claim, Op, Specials
from .sides import KEEP

FORWARD = Specials(nan=math.nan)


def softmax(rows: Rows, budget: Budget, *arguments: Array) -> list[Claim]:
    allowed = budget.probability()
    allowed += budget.floor
    return [Claim(rows.p, allowed, under=rows.uneven(), shape=budget.probability_shape)]


def log_softmax(rows: Rows, budget: Budget, x: Array) -> list[Claim]:
    return [Claim(-rows.surprisal, budget.surprisal(rows.surprisal.rough), shape=budget.log_shape)]


def logsumexp(rows: Rows, budget: Budget, x: Array) -> list[Claim]:
    value = rows.peak + rows.log_total
    size = np.abs(value.rough)
    allowed = budget.log_total + 2 * budget.unit * size
    if budget.stable:  # a tree of logaddexp rounds at each level, by no more than it adds
        levels = (x.shape[1] - 1).bit_length()
        rounding = 2 * levels * budget.sum_unit * (size + budget.log_sum)
        allowed += np.minimum(rounding, 2 * budget.log_sum)
    # Only a negative maximum cancels, as it does on a row of log-probabilities.
    negative = rows.peak.rough < 0
    terms = rows.log_total.size() * (64.0 * negative)
    return [Claim(value, allowed, terms, under=negative & rows.uneven())]


def kept_logits(tier: Tier, x: Array, keep: Array) -> Number:
    logits = np.where(keep, x, -np.inf)
    if not x.max() < np.inf:
        # Libraries differ on NaN or +inf under a mask. A +inf logit makes the row as free.
        logits[~keep & ~(x < np.inf)] = np.inf
    return tier(logits)


OPS = (
    Op("softmax", softmax, specials=FORWARD),
    Op("log_softmax", log_softmax, specials=FORWARD, logarithmic=True),
    Op("logsumexp", logsumexp, specials=Specials(math.nan, math.inf, -math.inf)),
    Op(
        "masked_softmax",
        softmax,
        (KEEP,),
        FORWARD,
        grades=("stable",),
        hidden=lambda case: ~case.parts[1],
        logits=kept_logits,
    ),
)
