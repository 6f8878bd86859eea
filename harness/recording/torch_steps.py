"""From one call of a PyTorch operator to steps. An operator that is in no list needs no rule."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core import cutting, program
from ..core.arrays import AnyArray, as_array, beside, namespace, possibly, row_maxima, row_sums
from ..core.errors import UsageError
from ..core.program import Kind, Program, Step
from ..core.softmax_steps import SOUND
from .operators import instances
from .torch_calls import Call, called_again, cast, number, with_its_axes_kept, without_tf32
from .widening import grouped_product

# Makes these steps: a loss's are then rounded one by one, a kink is a choice, and all can be cut.
DECOMPOSED = {
    *("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"),
    *("gelu", "gelu_backward", "threshold_backward", "hardtanh_backward", "leaky_relu_backward"),
    # Their sums cancel on a sparse row, which no noise on their operands would show.
    *("native_layer_norm_backward", "native_group_norm_backward", "native_batch_norm_backward"),
    "stack",
}
FILLS = {"zeros": 0.0, "zero": 0.0, "ones": 1.0, "empty": math.nan, "empty_strided": math.nan}
LARGE_TABLE = 2**19  # values
Rule = Callable[..., Step | list[Step] | None]  # with None, its operator is just called again


def steps_of(call: Call) -> list[Step]:
    """One for each of its results."""
    name = call.name.removeprefix("new_").removesuffix("_like")
    sizes = [each.size for each in instances(Step, call.args)] + [x.numel() for x in call.results]
    rule = COPIES.get(name)
    options = {key: each for key, each in call.kwargs.items() if key != "out"}
    if all(sizes):
        rule = rule or VIEWS.get(name)
        rule = rule or (ON_FLOATS.get(name) if call.results[0].is_floating_point() else None)
    if rule and (made := rule(call, *call.args, **options)):
        return made if isinstance(made, list) else [made]
    kept = with_its_axes_kept(call) if all(sizes) else call
    return [
        program.reshaped(called_again(kept, at), result.shape)
        for at, result in enumerate(call.results)
    ]


def _copied(call: Call, x: Step, source: Any = None, *rest: Any, **options: Any) -> Step:
    if call.name == "copy":
        x = source if isinstance(source, Step) else _constant(call, source)
    return program.broadcast(cast(x, call.dtype), call.shape)


def _constant(call: Call, value: Any) -> Step:
    dtype = call.results[0].dtype
    if dtype.is_floating_point or dtype.is_complex:
        dtype = torch.complex128 if isinstance(value, complex) else torch.float64
    elif math.isnan(value):
        value = 0
    return program.given(torch.full((), value, dtype=dtype, device=call.device))


def _filled(call: Call, *args: Any, **options: Any) -> Step:
    """It takes only the shape of any tensor that it is given."""
    name = call.name.removeprefix("new_").removesuffix("_like")
    value = FILLS[name] if name in FILLS else args[-1]
    value = value if isinstance(value, Step) else _constant(call, value)
    return program.broadcast(cast(value, call.dtype), call.shape)


def _reshaped(call: Call, x: Step, *rest: Any, **options: Any) -> Step:
    if call.operator._overloadname == "dtype":
        raise UsageError("The reference reads the bits of floats as another dtype.")
    return program.reshaped(x, call.shape)


def _transposed(call: Call, x: Step, first: int = 0, second: int = -1) -> Step:
    return program.transposed(x, first, second) if x.shape else x


def _slice(
    call: Call, x: Step, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Step:
    return cutting.sliced(x, cutting.along(x.shape, axis, range(x.shape[axis])[start:end:step]))


def _select(call: Call, x: Step, axis: int, at: int) -> Step:
    return program.reshaped(_slice(call, x, axis, at, at + 1 or None), call.shape)


def _split(call: Call, x: Step, sizes: Any, axis: int = 0) -> list[Step]:
    start = 0
    return [_slice(call, x, axis, start, start := start + y.shape[axis]) for y in call.results]


def _unbind(call: Call, x: Step, axis: int = 0) -> list[Step]:
    return [_select(call, x, axis, at) for at in range(x.shape[axis])]


def _slice_backward(
    call: Call, g: Step, shape: Any, axis: int, start: int, end: int, step: int
) -> Step | None:
    """Zeros on both sides of the gradient."""
    kept, zero = range(shape[axis])[start:end:step], cast(_constant(call, 0), call.dtype)
    before, after = (
        [program.broadcast(zero, (*shape[:axis], count, *shape[axis:][1:]))] if count else []
        for count in (kept.start, shape[axis] - kept.stop)
    )
    return program.joined([*before, g, *after], axis, call.dtype) if step == 1 else None


def _cat(call: Call, parts: Sequence[Step], axis: int = 0) -> Step | None:
    are_floats = all(each.holds_floats for each in parts)
    return program.joined(parts, axis, call.dtype) if are_floats else None


def _embedding(call: Call, table: Step, tokens: Step, *rest: Any) -> Step | None:
    """As a view, so that only the rows that are read of a large table are ever widened."""
    if table.size < LARGE_TABLE or tokens.varies:
        return None
    rows = as_array(Program([tokens]).run()[0])
    return Step("rows", Kind.VIEW, lambda x: x[beside(x, rows)], [table], call.shape, table.dtype)


def product(a: Step, b: Step, dtype: str) -> Step:
    step = program.matrix_product(a, b, dtype, without_tf32("matmul", torch.matmul))
    step.operator = "matmul"
    return step


def _product(call: Call, a: Step, b: Step, *rest: Any) -> Step:
    a = program.reshaped(a, (1, *a.shape)) if len(a.shape) == 1 else a
    b = program.reshaped(b, (*b.shape, 1)) if len(b.shape) == 1 else b
    step = product(a, b, call.dtype)
    step.in_tf32 = call.in_tf32
    return program.reshaped(step, call.shape)


def _grouped_product(
    call: Call, a: Step, b: Step, offs: Step | None = None, *rest: Any, **options: Any
) -> Step:
    if offs is None:
        return _product(call, a, b)
    function, terms = without_tf32("matmul", grouped_product), a.shape[-1]
    step = Step(call.name, Kind.PRODUCT, function, [a, b, offs], call.shape, call.dtype, terms)
    step.operator, step.in_tf32 = call.name, call.in_tf32
    return step


def scaled(x: Step, factor: float, dtype: str) -> Step:
    if factor == 1:
        return x
    return program.pointwise("mul", Kind.ARITHMETIC, operator.mul, [x, number(factor)], dtype)


def _product_and_sum(
    call: Call, bias: Step, a: Step, b: Step, *rest: Any, beta: float = 1, alpha: float = 1
) -> Step:
    terms = [scaled(_product(call, a, b), alpha, call.dtype), scaled(bias, beta, call.dtype)]
    if beta == 0:
        return terms[0]
    return program.pointwise("add", Kind.ARITHMETIC, operator.add, terms, call.dtype)


def _axes(x: Step, axes: int | Sequence[int] | None) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(len(x.shape))


def _reduced(call: Call, name: str, kind: Kind, function: Any, x: Step, axes: Any) -> Step:
    x = x if x.holds_floats else cast(x, call.dtype)
    step = program.along(name, kind, function, [x], _axes(x, axes), call.dtype, reduces=True)
    return program.reshaped(step, call.shape)


def _sum(call: Call, x: Step, axes: Any = None, *rest: Any, **options: Any) -> Step:
    return _reduced(call, "sum", Kind.SUM, row_sums, x, axes)


def _mean(call: Call, x: Step, axes: Any = None, *rest: Any, **options: Any) -> Step:
    operands = [_sum(call, x, axes), number(x.size / math.prod(call.shape))]
    return program.pointwise("div", Kind.FUNCTION, operator.truediv, operands, call.dtype)


def _amax(call: Call, x: Step, axes: Any = None, *rest: Any) -> Step:
    return _reduced(call, "amax", Kind.MOVE, row_maxima, x, axes)


def _cumsum(call: Call, x: Step, axis: int, **options: Any) -> Step:
    x = x if x.holds_floats else cast(x, call.dtype)
    return program.along("cumsum", Kind.SUM, lambda a: a.cumsum(-1), [x], [axis], call.dtype)


def _fused(name: str) -> Callable[..., AnyArray]:
    """PyTorch's own operator is the quickest, where the values are tensors."""

    def run(x: AnyArray) -> AnyArray:
        if not isinstance(x, torch.Tensor):
            return getattr(SOUND, name)(x)
        return x.logsumexp(-1, True) if name == "logsumexp" else getattr(x, name)(-1)

    return run


def family(name: str, operands: Sequence[Step], axes: Sequence[int], dtype: str) -> Step:
    function = getattr(SOUND, name) if name.endswith("backward") else _fused(name)
    return program.along(name, Kind.SOFTMAX, function, operands, axes, dtype)


def _softmax(call: Call, x: Step, axis: int, *rest: Any, **options: Any) -> Step:
    return family(call.name.removeprefix("_"), [x], [axis], call.dtype)


def zero_on_empty_rows(y: Step, x: Step, axis: int) -> Step:
    def guarded(y: AnyArray, x: AnyArray) -> AnyArray:
        xp = namespace(y)
        return xp.where(row_maxima(x) == -math.inf, 0.0, y) if possibly(xp.isnan(y[..., 0])) else y

    return program.along("zero_on_empty_rows", Kind.MOVE, guarded, [y, x], [axis], y.dtype)


def _safe_softmax(call: Call, x: Step, axis: int, *rest: Any, **options: Any) -> Step:
    return zero_on_empty_rows(family("softmax", [x], [axis], call.dtype), x, axis)


def _logsumexp(call: Call, x: Step, axes: Any, *rest: Any) -> Step:
    return _reduced(call, "logsumexp", Kind.SOFTMAX, _fused("logsumexp"), x, axes)


def _softmax_backward(call: Call, g: Step, y: Step, axis: int, *rest: Any) -> Step | None:
    """The gradient is taken from the logits, as a kernel may work out their softmax again."""
    guarded = False
    while y.kind is Kind.VIEW or y.name in ("zero_on_empty_rows", "cast"):
        y, guarded = y.operands[0], guarded or y.name == "zero_on_empty_rows"
    name = call.name.removeprefix("_").removesuffix("_data")
    if f"{y.name}_backward" != name or not g.shape:
        return None
    (table,) = y.operands
    order = list(range(len(g.shape) - 1))
    order.insert(axis % len(g.shape), len(g.shape) - 1)
    x = program.permuted(table, order)
    gradient = family(name, [x, g], [axis], call.dtype)
    return zero_on_empty_rows(gradient, x, axis) if guarded else gradient


COPIES: dict[str, Rule] = {
    **dict.fromkeys(("_to_copy", "copy", "clone", "detach", "alias", "lift_fresh"), _copied),
    **dict.fromkeys((*FILLS, "full", "fill", "scalar_tensor"), _filled),
}
VIEWS: dict[str, Rule] = {
    **dict.fromkeys(("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"), _reshaped),
    **dict.fromkeys(("t", "transpose"), _transposed),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    "permute": lambda call, x, order: program.permuted(x, [at % len(order) for at in order]),
    "expand": lambda call, x, *rest, **options: program.broadcast(x, call.shape),
    "slice": _slice,
    "select": _select,
    "unbind": _unbind,
}
ON_FLOATS: dict[str, Rule] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _product_and_sum),
    **dict.fromkeys(("_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _softmax_backward),
    "_grouped_mm": _grouped_product,
    "cat": _cat,
    "embedding": _embedding,
    "slice_backward": _slice_backward,
    "_safe_softmax": _safe_softmax,
    "logsumexp": _logsumexp,
    "sum": _sum,
    "mean": _mean,
    "amax": _amax,
    "cumsum": _cumsum,
}
