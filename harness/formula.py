"""Write a reference as a formula, and softfuzz derives its true value, budget and gradient.

    from softfuzz.formula import log_softmax, take, tanh

    def capped_loss(x, labels):
        return -take(log_softmax(30 * tanh(x / 30)), labels)

A reference's floating-point arguments arrive as `Bounded` arrays, which have the arithmetic
operators, `**`, `@`, comparisons, indexing, `shape`, `reshape`, `swapaxes`, `T` and `mT`. Labels
and masks arrive as NumPy arrays. Reductions are over the last axis unless `axis` says otherwise.
"""

from .budgets.bounded import Bounded
from .budgets.vocabulary import (
    abs,
    amax,
    amin,
    clamp,
    concatenate,
    cos,
    cumsum,
    detach,
    erf,
    exp,
    expm1,
    log,
    log1p,
    log_sigmoid,
    log_softmax,
    logaddexp,
    logcumsumexp,
    logsumexp,
    maximum,
    mean,
    minimum,
    power,
    sigmoid,
    sin,
    softmax,
    sqrt,
    stack,
    sum,
    take,
    tanh,
    where,
    xlogy,
)

__all__ = [
    "Bounded",
    "abs",
    "amax",
    "amin",
    "clamp",
    "concatenate",
    "cos",
    "cumsum",
    "detach",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log_sigmoid",
    "log_softmax",
    "logaddexp",
    "logcumsumexp",
    "logsumexp",
    "maximum",
    "mean",
    "minimum",
    "power",
    "sigmoid",
    "sin",
    "softmax",
    "sqrt",
    "stack",
    "sum",
    "take",
    "tanh",
    "where",
    "xlogy",
]
