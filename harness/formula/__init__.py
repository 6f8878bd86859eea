"""Write a reference as a formula, and softfuzz derives its true value, budget and gradient.

    from softfuzz.formula import log_softmax, take, tanh

    def capped_loss(x, labels):
        return -take(log_softmax(30 * tanh(x / 30)), labels)

Floating-point arguments arrive as `Bounded` arrays, which have the arithmetic operators, `@`,
indexing, `shape`, `reshape`, `swapaxes` and `mT`. Labels and masks arrive as NumPy arrays.
Reductions are over the last axis unless `axis` says otherwise.
"""

from .bounded import Bounded
from .cumulative import logcumsumexp
from .family import log_softmax, logsumexp, softmax
from .functions import exp, log, tanh
from .moves import concatenate, take, where
from .steps import mean, sum

__all__ = [
    "Bounded",
    "concatenate",
    "exp",
    "log",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "mean",
    "softmax",
    "sum",
    "take",
    "tanh",
    "where",
]
