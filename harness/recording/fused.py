"""PyTorch's fused attention operators, written out as the steps that they stand for."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch

from ..core import program
from ..core.arrays import AnyArray, namespace, row_sums
from ..core.program import Kind, Step
from .torch_calls import Call
from .torch_steps import family, product, scaled, zero_on_empty_rows

# These take their heads after their positions.
POSITIONS_FIRST = ("_flash_attention", "_efficient_attention")
# A call with any of these has sequences of several lengths, a window, or something else more.
UNFOLLOWED = (
    *("dropout_p", "cum_seq_q", "cu_seqlens_q", "seqlen_k", "seqused_k", "window_size"),
    *("window_size_left", "window_size_right", "alibi_slopes", "block_table"),
)
TOP_LEFT, BOTTOM_RIGHT = 1, 2  # where a causal mask's diagonal starts, as PyTorch numbers them


def is_attention(name: str) -> bool:
    return name.startswith(("_scaled_dot_product", "_cudnn_attention", *POSITIONS_FIRST))


def unfollowed(given: Mapping[str, Any]) -> str | None:
    """The argument, if any, for which this call's steps are not known."""

    def is_set(value: Any) -> bool:
        return (
            bool(math.prod(value.shape)) if hasattr(value, "shape") else value not in (None, 0, -1)
        )

    return next((name for name in UNFOLLOWED if is_set(given.get(name))), None)


def steps_of(call: Call) -> list[Step]:
    """Of its output, or of the gradients of its queries, keys and values."""
    attention = Attention(call)
    steps = attention.gradients() if "backward" in call.name else [attention.output()]
    return list(map(attention.turned, steps))


def scores_behind(output: Step) -> Step:
    while output.name != "zero_on_empty_rows":
        output = output.operands[0]
    return output.operands[1]


class Attention:
    """Its inner steps are in float32 at least, as in all of PyTorch's kernels."""

    def __init__(self, call: Call) -> None:
        self.call, self.given = call, call.named
        self.q, k, v = (self.turned(self.given[name]) for name in ("query", "key", "value"))
        self.dtype, self.group = call.dtype, self.q.shape[1] // k.shape[1]
        self.inner = "float64" if self.dtype == "float64" else "float32"
        self.k, self.v = self._repeated(k), self._repeated(v)
        self.scores = self._masked(
            self._scaled(product(self.q, program.transposed(self.k), self.inner))
        )
        self.weights = self._or_zeros(family("softmax", [self.scores], [-1], self.inner))

    def turned(self, x: Step) -> Step:
        return program.transposed(x, 1, 2) if self.call.name.startswith(POSITIONS_FIRST) else x

    def output(self) -> Step:
        return product(self.weights, self.v, self.dtype)

    def gradients(self) -> list[Step]:
        g = self.turned(self.given.get("grad_out") or self.given["grad_out_"])
        by_weights = product(g, program.transposed(self.v), self.inner)
        by_scores = family("softmax_backward", [self.scores, by_weights], [-1], self.inner)
        by_scores = self._scaled(self._or_zeros(by_scores))
        return [
            product(by_scores, self.k, self.dtype),
            self._summed(product(program.transposed(by_scores), self.q, self.dtype)),
            self._summed(product(program.transposed(self.weights), g, self.dtype)),
        ]

    def _masked(self, scores: Step) -> Step:
        given = self.given
        if mask := given.get("attn_mask") or given.get("attn_bias") or given.get("bias"):
            join = _kept if mask.dtype == "bool" else operator.add
            scores = program.pointwise("add", Kind.ARITHMETIC, join, [scores, mask], self.inner)
        corner = given.get("custom_mask_type") or (TOP_LEFT if given.get("is_causal") else 0)
        if corner and "flash" in self.call.name and "for_cpu" not in self.call.name:
            corner = BOTTOM_RIGHT
        if not corner:
            return scores
        queries, keys = (torch.arange(n, device=self.call.device) for n in scores.shape[-2:])
        last_seen = queries[:, None] + (len(keys) - len(queries) if corner == BOTTOM_RIGHT else 0)
        positions = [program.given(keys), program.given(last_seen)]
        seen = program.pointwise("le", Kind.MOVE, operator.le, positions, "bool")
        return program.pointwise("where", Kind.MOVE, _kept, [scores, seen], self.inner)

    def _scaled(self, x: Step) -> Step:
        return scaled(x, self.given.get("scale") or self.q.shape[-1] ** -0.5, self.inner)

    def _or_zeros(self, x: Step) -> Step:
        """A query that sees no key gets zeros."""
        return zero_on_empty_rows(x, self.scores, -1)

    def _repeated(self, x: Step) -> Step:
        batch, heads, *matrix = x.shape
        apart = program.reshaped(x, (batch, heads, 1, *matrix))
        copies = program.broadcast(apart, (batch, heads, self.group, *matrix))
        return program.reshaped(copies, (batch, heads * self.group, *matrix))

    def _summed(self, x: Step) -> Step:
        if self.group == 1:
            return x
        batch, heads, *matrix = x.shape
        grouped = program.reshaped(x, (batch, heads // self.group, self.group, *matrix))
        summed = program.along("sum", Kind.SUM, row_sums, [grouped], [2], x.dtype, reduces=True)
        return program.reshaped(summed, (batch, heads // self.group, *matrix))


def _kept(scores: AnyArray, keep: AnyArray) -> AnyArray:
    return namespace(scores).where(keep, scores, -math.inf)
