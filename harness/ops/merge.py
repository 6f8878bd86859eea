"""Merging two partial results of attention, as split-key and ring kernels do."""

import numpy as np

from .. import formula as f
from ..budgets.bounded import Bounded
from ..core.dtypes import Array, Format, wide
from ..inputs.case import Case
from ..inputs.draw import Draw
from ..inputs.roles import DenseValues, Statistic
from ..inputs.source import Arrays, Sizes, then
from .op import op
from .views import LogitView

OUTPUT, LOGSUMEXP = DenseValues("rows n"), Statistic("rows")


class _Logsumexps(LogitView):
    """The two logsumexps are the ends of a row of logits, and `n` is the head size."""

    def table(self, case: Case) -> Array:
        return wide(np.stack([case["lse_a"], case["lse_b"]], axis=1))

    def holding(self, x: Array, sizes: Sizes) -> Arrays:
        return {"lse_a": x[:, 0].copy(), "lse_b": x[:, -1].copy()}

    def plainly_holding(self, x: Array) -> Arrays:
        return {**self.holding(x, {}), "a": np.ones_like(x), "b": np.full_like(x, -2)}


def _with_outputs(draw: Draw, x: Array) -> Arrays:
    return {**_Logsumexps().holding(x, {}), **{name: OUTPUT.draw(draw, x) for name in "ab"}}


def _with_room_to_add(format: Format, case: Case) -> Case:
    empty = ((case["lse_a"] == -np.inf) & (case["lse_b"] == -np.inf))[:, None]
    bound = np.where(empty, format.largest / 16, format.accumulator.largest / 8)
    return case.with_arrays(
        **{name: format.round(wide(case[name]).clip(-bound, bound)) for name in "ab"}
    )


def _batch_rows(rows: int, n: int) -> int:
    """A batch is judged as one, so each regime has its own; few need to be tall."""
    return rows if n == 8 else min(rows, 17)


@op(
    a=OUTPUT,
    lse_a=LOGSUMEXP,
    b=OUTPUT,
    lse_b=LOGSUMEXP,
    returns={"y": "rows n", "lse": "rows"},
    logits=_Logsumexps(),
    around_logits=_with_outputs,
    gradient_inputs=("a", "lse_a", "b", "lse_b"),
    nan=False,
    fit=then(_with_room_to_add),
    domain="outputs that are not finite, and a logsumexp of NaN or +inf",
    longest=257,
    batch_rows=_batch_rows,
    effort=4,
)
def merge_attention(
    a: Bounded, lse_a: Bounded, b: Bounded, lse_b: Bounded
) -> tuple[Bounded, Bounded]:
    # Each is a rounded logsumexp already, so a kernel may weigh them through their own.
    logits = f.concatenate([lse_a[:, None], lse_b[:, None]]).allowing(np.zeros(()))
    weights = f.softmax(logits)
    merged = weights[:, :1] * a + weights[:, 1:] * b
    empty = (logits.value.rough == -np.inf).all(axis=1, keepdims=True)
    any_finite = a.arithmetic.lift(0.0).allowing(np.array(a.precision.inputs.largest / 4))
    return f.where(empty, any_finite, merged), f.logsumexp(logits)
