"""The ops on one row of logits at a time, other than the losses."""

from collections.abc import Callable

import numpy as np

from .. import formula as f
from ..budgets.bounded import Bounded
from ..core.dtypes import Array, Format, wide
from ..inputs.case import Case
from ..inputs.roles import LogitRows, Mask, Weights, loser, scaled_down
from ..inputs.source import then
from .op import op

LOGITS = LogitRows("rows n")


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


def _or_fused(stable: Bounded, one_pass: Callable[[], Bounded]) -> Bounded:
    """The fused grade also allows a form whose terms are as large as the logits."""
    if stable.precision.grade != "fused":
        return stable
    fused = one_pass()
    # A cotangent of 0 that may be off by a few roundings gives that form's errors in the gradient.
    doubt = 8 * stable.precision.work_unit
    return stable.allowing(fused.slack, (fused, lambda g: (g * 0.0).allowing(doubt * g.size)))


@op(x=LOGITS, returns="rows", effort=2)
def entropy(x: Bounded) -> Bounded:
    stable = -f.sum(f.softmax(x) * f.log_softmax(x))
    return _or_fused(stable, lambda: f.logsumexp(x) - f.sum(f.softmax(x) * x))


@op(x=LOGITS, y=LOGITS, returns={"kl": "rows"}, effort=4)
def kl_divergence(x: Bounded, y: Bounded) -> Bounded:
    stable = f.sum(f.softmax(y) * (f.log_softmax(y) - f.log_softmax(x)))
    return _or_fused(
        stable,
        lambda: f.sum(f.softmax(y) * y) - f.sum(f.softmax(y) * x) - f.logsumexp(y) + f.logsumexp(x),
    )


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

    def underflows(g: Bounded) -> Array:
        """Of g, b·exp(x − max) and their unnormalised total, a kernel may join any two first."""
        weights = p.size / p.size.max(axis=-1, keepdims=True)
        return np.asarray(x.precision.floor * ((g.size / total.size)[:, None] + b.size * weights))

    return (f.logsumexp(x) + f.log(total)).allowing_in_the_gradient(x, underflows)


@op(x=LOGITS, returns="rows n", effort=6, longest=65537)
def logcumsumexp(x: Bounded) -> Bounded:
    return f.logcumsumexp(x)
