"""The ops on one row of logits at a time, other than the losses."""

import numpy as np

from ..budgets import vocabulary as f
from ..budgets.bounded import Bounded
from ..core.dtypes import Array, Format, wide
from ..inputs.case import Case
from ..inputs.roles import Logits, Mask, Weights, loser, scaled_down
from ..inputs.source import then
from .op import op

LOGITS = Logits("rows n")


@op(x=LOGITS, returns="rows n", accurate=True, gradient_name="softmax_vjp")
def softmax(x: Bounded) -> Bounded:
    return f.softmax(x)


@op(x=LOGITS, returns="rows n", accurate=True, gradient_name="log_softmax_vjp")
def log_softmax(x: Bounded) -> Bounded:
    return f.log_softmax(x)


@op(x=LOGITS, returns="rows", accurate=True)
def logsumexp(x: Bounded) -> Bounded:
    return f.logsumexp(x)


@op(x=LOGITS, keep=Mask("rows n"), returns="rows n", effort=2)
def masked_softmax(x: Bounded, keep: Array) -> Bounded:
    return f.softmax(f.where(keep, x, -np.inf))


@op(x=LOGITS, returns="rows", effort=2)
def entropy(x: Bounded) -> Bounded:
    return -f.sum(f.softmax(x) * f.log_softmax(x))


@op(x=LOGITS, y=LOGITS, returns={"kl": "rows"}, effort=4)
def kl_divergence(x: Bounded, y: Bounded) -> Bounded:
    return f.sum(f.softmax(y) * (f.log_softmax(y) - f.log_softmax(x)))


def _with_a_positive_total(format: Format, case: Case) -> Case:
    x, b = wide(case["x"]), wide(case["b"])
    empty = ~((b != 0) & np.isfinite(x)).any(axis=1)
    b[empty, loser(x[empty])] = 1
    seen = np.where((b != 0) & np.isfinite(x), x, -np.inf)
    total = (b / case.n * np.exp(seen - seen.max(axis=1, keepdims=True))).sum(axis=1, keepdims=True)
    excess = (np.abs(b) * (8 / format.accumulator.largest)).sum(axis=1, keepdims=True)
    positive = format.round(np.where(total < 0, -b, b))
    return case.with_arrays(b=scaled_down(format, positive, excess))


@op(
    x=LOGITS,
    b=Weights("rows n"),
    returns="rows",
    fit=then(_with_a_positive_total),
    domain="weights whose total is not positive, or whose sizes add up to over an eighth of the "
    "accumulator's largest value",
    effort=3,
)
def weighted_logsumexp(x: Bounded, b: Bounded) -> Bounded:
    x = f.where(b.value.nonzero, x, -np.inf)
    p = f.softmax(x)
    total = f.sum(b * p)

    def in_the_gradient(g: Bounded) -> Bounded:
        """Of g, b·exp(x − max) and their unnormalised total, a kernel may join any two first."""
        weights = p.size / p.size.max(axis=-1, keepdims=True)
        underflows = (g.size / total.size)[:, None] + b.size * weights
        return x.arithmetic.exact(np.zeros(x.shape)).allowing(x.precision.floor * underflows)

    return (f.logsumexp(x) + f.log(total)).allowing(np.zeros(()), (x, in_the_gradient))


@op(x=LOGITS, returns="rows n", effort=6, longest=65537)
def logcumsumexp(x: Bounded) -> Bounded:
    return f.logcumsumexp(x)
