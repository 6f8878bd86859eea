"""PyTorch's fused operators, written out as the steps that they stand for."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..core import program
from ..core.dtypes import Array
from ..core.program import Kind, Step
from ..core.signatures import Shape
from ..references.torch_memory import dtype_of
from ..references.torch_steps import family, instances, mapped

Read = Callable[[torch.Tensor], Step]
# Whole layers, of which only the result can be seen.
LAYERS = ("transformer_encoder_layer_fwd", "native_multi_head_attention")


def is_attention(name: str) -> bool:
    return name.startswith("scaled_dot_product")


def named(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name, with their defaults."""
    given = {each.name: each.default_value for each in operator._schema.arguments}
    return given | dict(zip(given, args, strict=False)) | dict(kwargs)


def steps_of(name: str, given: Mapping[str, Any], read: Read) -> list[Step]:
    if not is_attention(name):
        return _summed_loss(given, read)
    attention = Attention(given, read)
    return attention.gradients() if "backward" in name else attention.output()


def scores_behind(output: Step) -> Step:
    """Of a fused attention."""
    return output.operands[0].operands[1]


def layer_error(
    operator: Any, args: Any, kwargs: Any, got: torch.Tensor
) -> tuple[float, Shape, bool]:
    """A whole layer's error and shape, and whether it gives NaN in float64 too."""

    def widened(x: Any) -> Any:
        return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x

    true = instances(torch.Tensor, operator(*mapped(widened, args), **mapped(widened, kwargs)))[0]
    got, true = (x.to_padded_tensor(0) if x.is_nested else x for x in (got, true))
    error = ((got - true).abs().sum() / true.abs().sum()).nan_to_num(math.inf, math.inf).item()
    return error, tuple(got.shape), bool(got.isnan().any() and true.isnan().any())


def _transposed(x: Step) -> Step:
    return program.permuted(x, [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2])


class Attention:
    """Its inner steps are in float32 at least, as in all of PyTorch's kernels."""

    def __init__(self, given: Mapping[str, Any], read: Read) -> None:
        self.given, self.read, self.q = given, read, read(given["query"])
        self.dtype, self.group = self.q.dtype, self.q.shape[1] // given["key"].shape[1]
        self.inner = "float64" if self.dtype == "float64" else "float32"
        self.k, self.v = (self._repeated(read(given[name])) for name in ("key", "value"))
        scores = self._scaled(self._product(self.q, _transposed(self.k), self.inner))
        mask = given.get("attn_mask", given.get("attn_bias"))
        if mask is not None:
            join = _kept if mask.dtype == torch.bool else np.add
            scores = program.pointwise(
                "add", Kind.ARITHMETIC, join, [scores, read(mask)], self.inner
            )
        if given.get("is_causal"):
            queries, keys = map(np.arange, scores.shape[-2:])
            operands = [scores, program.given(queries[:, None]), program.given(keys)]
            scores = program.pointwise("where", Kind.MOVE, _causal, operands, self.inner)
        self.scores = scores
        self.weights = self._or_zeros(family("softmax", [scores], [-1], self.inner))

    def output(self) -> list[Step]:
        return [self._product(self.weights, self.v, self.dtype)]

    def gradients(self) -> list[Step]:
        g = self.read(self.given.get("grad_out", self.given.get("grad_out_")))
        by_weights = self._product(g, _transposed(self.v), self.inner)
        by_scores = family("softmax_backward", [self.scores, by_weights], [-1], self.inner)
        by_scores = self._scaled(self._or_zeros(by_scores))
        return [
            self._product(by_scores, self.k, self.dtype),
            self._summed(self._product(_transposed(by_scores), self.q, self.dtype)),
            self._summed(self._product(_transposed(self.weights), g, self.dtype)),
        ]

    def _product(self, a: Step, b: Step, dtype: str) -> Step:
        return program.matrix_product(np.matmul, a, b, dtype)

    def _scaled(self, x: Step) -> Step:
        scale = program.given(np.array(self.given.get("scale") or self.q.shape[-1] ** -0.5))
        return program.pointwise("mul", Kind.ARITHMETIC, np.multiply, [x, scale], self.inner)

    def _or_zeros(self, x: Step) -> Step:
        """A query that sees no key gets zeros."""

        def guarded(y: Array, scores: Array) -> Array:
            return np.where(scores.max(-1, keepdims=True) == -np.inf, 0, y)

        return program.pointwise("where", Kind.MOVE, guarded, [x, self.scores], self.inner)

    def _repeated(self, x: Step) -> Step:
        shape = (x.shape[0], self.q.shape[1], *x.shape[2:])
        repeated = Step("repeat", Kind.VIEW, lambda a: a.repeat(self.group, 1), [x], shape, x.dtype)
        return repeated if self.group > 1 else x

    def _summed(self, x: Step) -> Step:
        shape = (x.shape[0], x.shape[1] // self.group, *x.shape[2:])
        grouped = program.reshaped(x, (*shape[:2], self.group, *shape[2:]))
        summed = Step("sum", Kind.SUM, lambda a: a.sum(2), [grouped], shape, x.dtype)
        return summed if self.group > 1 else x


def _kept(scores: Array, keep: Array) -> Array:
    return np.where(keep, scores, -np.inf)


def _causal(scores: Array, query: Array, key: Array) -> Array:
    return np.where(key <= query, scores, -np.inf)


def _summed_loss(given: Mapping[str, Any], read: Read) -> list[Step]:
    """nll_loss, from the log-probabilities at the labels. The others are too many to keep."""
    x, labels, weight = (
        torch.atleast_2d(given["self"]),
        given["target"].reshape(-1),
        given["weight"],
    )
    kept = labels != given["ignore_index"]
    picked = read(x.gather(1, (labels * kept).long()[:, None])[:, 0].where(kept, 0))
    weights = (kept if weight is None else kept * weight[labels * kept]).cpu().double().numpy()

    def loss(log_p: Array) -> Array:
        terms = -log_p * weights
        return np.asarray((terms, terms.sum() / weights.sum(), terms.sum())[given["reduction"]])

    shape = () if given["reduction"] else tuple(given["target"].shape)
    return [Step("sum", Kind.SUM, lambda a: loss(a).reshape(shape), [picked], shape, dtype_of(x))]
