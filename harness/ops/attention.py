"""Scaled dot-product attention: plain, with a mask, and with a bias.

Its `rows` are the queries, and `n` counts the keys.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .. import formula as f
from ..budgets.bounded import Bounded
from ..budgets.precision import underflow_allowance
from ..core.arrays import row_sums
from ..core.dtypes import Array, Format, wide
from ..core.errors import UsageError
from ..inputs import attention_inputs
from ..inputs.case import Case
from ..inputs.draw import Draw
from ..inputs.roles import Bias, DenseValues, Mask, Role, scaled_down
from ..inputs.source import Arrays, Sizes
from .derived import SecondCheck, capped
from .op import OPS, Op, op
from .views import LogitView, masked_by_roles

SCORES = "batch query_heads rows n"
# However its scores move, a row of probabilities adds up to 1. This is far above any rounding.
MASS_ALLOWANCE = 0.25
SCORES_AT_ONCE = 2**17  # each takes some thirty float64 values to judge
LONGEST, LONGEST_SQUARE = 8193, 1025  # keys in a sweep
# A kernel that rescales lazily lets its weights grow to this before it does.
LAZY_WEIGHT = 256
MERGE_UNITS = 16  # a sigmoid, a difference of up to 2·|v| and a product, each counted twice


def seen(queries: int, keys: int, window: int | None, align: str) -> Array:
    """Which keys each query sees under a causal mask."""
    offset = keys - queries if align == "bottom-right" else 0
    visible = np.tri(queries, keys, offset, dtype=bool)
    if window and window < queries + keys:
        visible &= ~np.tri(queries, keys, offset - window, dtype=bool)
    return visible


def _as_bias(added: Bounded | Array) -> Bounded | Array:
    """Kernels may add a mask, and a query that sees no key then spoils its head's dk and dv."""
    return added if isinstance(added, Bounded) else np.where(added, 0, -np.inf)


def _merged_by_differences(y: Bounded, terms: Bounded, keys: int) -> Bounded:
    """Ring attention's a − w·(a − b) rounds at the size of a, however little weight that keeps.

    It merges logsumexps in the same way. `keys` is their axis in `terms`.
    """
    if y.precision.grade != "fused":
        return y
    return y.allowing(MERGE_UNITS * y.precision.sums.unit * terms.size.max(keys, keepdims=True))


def _with_a_stored_output(y: Bounded, scores: Bounded, p: Bounded) -> Bounded:
    """A flash backward pass takes Σ p·dP as Σ dy·y, from the output as the dtype has stored it."""
    precision = y.precision
    if not scores.tracked or precision.steps == precision.inputs:
        return y  # steps in the dtype have a budget for as much already

    stored = 2 * precision.inputs.unit * y.size + underflow_allowance(precision.inputs)
    return y.allowing_in_the_gradient(
        scores, lambda g: row_sums(g.size * stored) * (p.size + p.slack)
    )


def _attention(
    q: Bounded,
    k: Bounded,
    v: Bounded,
    added: Bounded | Array | None = None,  # a bias, or a mask
    *,
    causal: bool = False,
    head_size: int = 64,
    scale: float | None = None,
    softcap: float | None = None,
    window: int | None = None,
    group: int = 1,
    align: str = "top-left",
    layout: str = "bhsd",
) -> Bounded:
    """`head_size` and `group` are for the search; here the arrays show them."""
    if layout == "bshd":
        q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
    batch, query_heads, queries, d = q.shape
    _, heads, keys, _ = k.shape
    # The query heads of a group get an axis of their own, along which k and v broadcast.
    grouped = (batch, heads, query_heads // heads, queries)
    every_q = q.reshape((*grouped, d))
    k, v = (each.reshape((batch, heads, 1, *each.shape[2:])) for each in (k, v))
    biases = [] if added is None else [added.reshape((*grouped, keys))]
    if causal:
        biases.append(seen(queries, keys, window, align))
    tier = q.arithmetic.tier
    factor = scale or q.arithmetic.constant(tier(np.array(float(d))).sqrt().reciprocal())

    def outputs(rows: slice) -> Bounded:
        q = every_q if rows.stop - rows.start >= queries else every_q[..., rows, :]
        scores = q @ k.mT * factor
        if softcap:
            scores = capped(scores, softcap)
        scores = _merged_by_differences(scores, scores, -1)
        for mask in (_as_bias(each[..., rows, :]) for each in biases):
            scores = scores + mask
        p = f.softmax(scores)
        return _with_a_stored_output(_merged_by_differences(p @ v, v, -2), scores, p)

    # A gradient keeps every step anyway, so pieces would not save it any memory.
    # And float8 operands are scaled as wholes.
    whole = q.tracked or q.precision.operands
    step = queries if whole else max(1, SCORES_AT_ONCE // (batch * query_heads * keys))
    pieces = [outputs(slice(start, start + step)) for start in range(0, queries, step)]
    result = f.concatenate(pieces, axis=-2).reshape((batch, query_heads, queries, v.shape[-1]))
    return result.swapaxes(1, 2) if layout == "bshd" else result


@dataclass(frozen=True)
class _Heads(LogitView):
    """It works on arrays of (batch, heads, length, d), and turns them to and from the layout."""

    values: Mapping[str, Any]  # of the op's parameters
    added: str | None  # the name of its mask or bias

    def turned(self, array: Array) -> Array:
        """q, k or v, from (batch, heads, length, d) to the layout, or back."""
        bshd = self.values["layout"] == "bshd"
        return np.ascontiguousarray(array.swapaxes(1, 2)) if bshd else array

    def scale(self, d: int) -> float:
        return float(self.values["scale"] or d**-0.5)

    def full(self, sizes: Sizes) -> dict[str, int]:
        full = {"batch": 1, "heads": 1, "d": self.values["head_size"], **sizes}
        return full | {"query_heads": full["heads"] * self.values["group"]}

    @property
    def hides_later_keys(self) -> bool:
        return bool(self.values["causal"] and self.values["align"] == "top-left")

    def table(self, case: Case) -> Array:
        q, k = (wide(self.turned(case[name])) for name in "qk")
        by_head = q.reshape(*k.shape[:2], -1, q.shape[-1]) * self.scale(q.shape[-1])
        return np.asarray(by_head @ k.swapaxes(-1, -2)).reshape(-1, case.n)

    def holding(self, x: Array, sizes: Sizes) -> Arrays:
        full = self.full({"rows": len(x), **sizes})
        shape = tuple(full[axis] for axis in ("batch", "query_heads", "rows"))
        scores = np.resize(wide(x), (*shape, x.shape[1]))
        masked = scores == -np.inf
        # Without an argument for it, a mask can only be a very low score.
        scores[masked] = 0 if self.added else -np.finfo(np.float64).max
        q, k, v = attention_inputs.one_hot(
            scores, full["heads"], full["d"], self.scale(full["d"]), x.dtype
        )
        arrays = {"q": self.turned(q), "k": self.turned(k), "v": self.turned(v)}
        if masked.any() and self.added == "keep":
            arrays["keep"] = ~masked
        if masked.any() and self.added == "bias":
            arrays["bias"] = np.where(masked, -np.inf, 0).astype(x.dtype)
        return arrays

    def hidden(self, case: Case) -> Array | None:
        hidden = masked_by_roles(case)
        if not self.values["causal"]:
            return hidden
        sizes = case.sizes
        future = ~seen(case.rows, case.n, self.values["window"], self.values["align"])
        future = np.tile(future, (sizes["batch"] * sizes["query_heads"], 1))
        return future if hidden is None else future | hidden


def _sampled(heads: _Heads, make: attention_inputs.Dense, draw: Draw, sizes: Sizes) -> Arrays:
    d = sizes["d"]
    queries = (sizes["batch"], sizes["query_heads"], sizes["rows"])
    keys = (sizes["batch"], sizes["heads"], sizes["n"])
    q, k, v = make(*(replace(draw, rows=math.prod(each), n=d) for each in (queries, keys)))
    # The samplers aim at the default scale.
    q = q * (d**-0.5 / heads.scale(d))
    return {
        name: heads.turned(draw.format.saturate(array).reshape(*shape, d))
        for name, array, shape in (("q", q, queries), ("k", k, keys), ("v", v, keys))
    }


def _in_range(heads: _Heads, format: Format, case: Case, max_abs: float | None) -> Case:
    room = format.accumulator.largest / 16
    q = format.saturate(wide(case["q"]), room / case.sizes["d"])
    scale, reach = heads.scale(q.shape[-1]), max(1.0, np.abs(wide(q)).sum(axis=-1).max())
    score = min(format.largest / 2, room, max_abs or room)
    case = case.with_arrays(
        q=q,
        k=format.saturate(wide(case["k"]), min(score / scale, room) / reach),
        v=format.saturate(wide(case["v"]), room / LAZY_WEIGHT / case.n),
    )
    return (
        case.with_arrays(g=_cotangent_in_range(heads, format, case)) if "g" in case.roles else case
    )


def _cotangent_in_range(heads: _Heads, format: Format, case: Case) -> Array:
    """Kernels round the scores' gradient to the dtype, and may scale dq and dk last of all."""
    q, k, v = (max(1.0, float(np.abs(wide(case[name])).max())) for name in "qkv")
    scale, readers = heads.scale(case.sizes["d"]), case.rows * heads.values["group"]
    room = min(
        format.largest / 4 / max(1.0, max(q, k) * scale),
        format.accumulator.largest / 16 / max(q * readers, k) / max(1.0, scale),
    )
    excess = (np.abs(wide(case["g"])) / room).sum(axis=-1, keepdims=True) * v
    return scaled_down(format, case["g"], excess.clip(0, np.finfo(np.float64).max))


def _check_groups(case: Case) -> None:
    sizes = case.sizes
    if sizes["query_heads"] % sizes["heads"]:
        raise UsageError(
            f"q has {sizes['query_heads']} heads, which is no multiple of k's {sizes['heads']}."
        )


def _mass_check(case: Case) -> SecondCheck | None:
    """Under one-hot values, each row of the output is a distribution."""
    v = case["v"]
    if "g" in case.roles or v.min() < 0 or (v.sum(axis=-1, dtype=np.float64) != 1).any():
        return None

    def mass(error: Array) -> Array:
        worst = np.abs(error) == np.abs(error).max(axis=-1, keepdims=True)
        return np.where(worst, np.abs(error.sum(axis=-1, keepdims=True)) / MASS_ALLOWANCE, 0)

    return mass


def _adapted(attention: Op) -> Op:
    values = attention.values
    for name in ("window", "align"):
        if name in attention.params and not values["causal"]:
            raise UsageError(f"The parameter {name} applies to a causal mask; pass --causal.")

    def laid(axes: str) -> str:
        batch, *middle, last = axes.split()
        heads_first = sorted(middle, key=lambda axis: "heads" not in axis)
        turned = values["layout"] == "bshd" and axes != SCORES
        return " ".join([batch, *heads_first[:: -1 if turned else 1], last])

    heads = _Heads(values, next(iter([*attention.roles][3:]), None))
    switches = {"is_causal": values["causal"], "enable_gqa": values["group"] > 1}
    inputs = replace(
        attention.inputs,
        fit=partial(_in_range, heads),
        # From the top left, a query sees no more keys than there are queries before it.
        longest=LONGEST_SQUARE if heads.hides_later_keys else LONGEST,
        samplers={
            name: partial(_sampled, heads, make) for name, make in attention_inputs.DENSE.items()
        },
        swept_sizes=[heads.full(sizes) for sizes in attention_inputs.swept_sizes(values)],
    )
    return replace(
        attention,
        roles={
            name: replace(role, names=laid(role.names), group=values["group"])
            for name, role in attention.roles.items()
        },
        returns={"y": laid(attention.returns["y"])},
        keywords={name: True for name, wanted in switches.items() if wanted},
        inputs=inputs,
        logits=heads,
    )


def _define(name: str, **added: Role) -> None:
    define = op(
        name=name,
        q=DenseValues("batch query_heads rows d"),
        k=DenseValues("batch heads n d"),
        v=DenseValues("batch heads n dv"),
        **added,
        returns="batch query_heads rows dv",
        gradient_inputs=("q", "k", "v"),
        adaptation=_adapted,
        second_check=_mass_check,
        masks=bool(added),
        nan=False,
        domain="q, k or v not finite; scaled scores over half of the dtype's largest value",
        batch_rows=lambda rows, n: min(rows, 33),
        fixed_axes=("query_heads", "d", "dv"),
        validation=_check_groups,
        effort=8,
    )
    OPS[name] = _adapted(define(_attention))


_define("attention")
_define("masked_attention", keep=Mask(SCORES))
_define("biased_attention", bias=Bias(SCORES))
