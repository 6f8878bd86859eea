"""From one call of a PyTorch operator to steps. An operator that is in no list needs no rule."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..budgets.softmax_steps import SOUND
from ..core import program
from ..core.dtypes import Array
from ..core.errors import UsageError, describe
from ..core.program import Kind, Step
from ..implementations.outputs import as_array
from .torch_memory import dtype_of

_NAMES = {
    Kind.MOVE: """abs amax amin aminmax cat clamp clamp_max clamp_min constant_pad_nd cummax cummin
        diag_embed embedding eq flip gather hardtanh index index_copy index_fill index_put
        index_select isinf isnan isneginf isposinf kthvalue masked_fill masked_scatter masked_select
        max max_pool2d_with_indices max_pool3d_with_indices maximum min minimum nan_to_num ne neg
        relu repeat roll scatter select_backward select_scatter slice_backward slice_scatter sort
        stack take topk tril triu where _unsafe_index _index_put_impl _unsafe_index_put""",
    Kind.ARITHMETIC: "add mul rsub sub",
    Kind.FUNCTION: """cos div erf exp exp2 expm1 log log10 log1p log2 pow reciprocal rsqrt sigmoid
        sin sqrt tanh""",
    Kind.PRODUCT: "convolution convolution_backward",
    Kind.CHOICE: "ceil floor floor_divide fmod frac heaviside remainder round sgn sign trunc",
}
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# Makes these steps: a loss's are then rounded one by one, and a kink is a choice.
DECOMPOSED = {
    *("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"),
    *("gelu", "threshold_backward", "hardtanh_backward", "leaky_relu_backward"),
}
RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
FILLS = {"zeros": 0.0, "zero": 0.0, "ones": 1.0, "empty": math.nan, "empty_strided": math.nan}


def as_tensor(array: Array) -> torch.Tensor:
    array = np.asarray(array)
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.isbuiltin == 1 or array.dtype.kind in "iubc":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def on_arrays(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    def run(*arrays: Array) -> Array:
        with torch._C._DisableAutocast():
            return as_array(function(*map(as_tensor, arrays)))

    return run


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """An operator's arguments or results, with each single one changed."""
    if isinstance(value, list | tuple):
        return [mapped(change, each) for each in value]
    if isinstance(value, dict):
        return {key: mapped(change, each) for key, each in value.items()}
    return change(value)


def instances(kind: type, value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(lambda each: found.append(each) if isinstance(each, kind) else None, value)
    return found


@functools.cache
def changed_places(operator: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that it writes to."""
    declared = enumerate(operator._schema.arguments)
    return [
        (at, each.name) for at, each in declared if each.alias_info and each.alias_info.is_write
    ]


def changed_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    given = [
        args[at] if at < len(args) else kwargs.get(name) for at, name in changed_places(operator)
    ]
    return instances(torch.Tensor, given)


def results_of(result: Any, changed: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    returned = instances(torch.Tensor, result)
    return returned + [each for each in changed if not any(each is other for other in returned)]


@dataclass(frozen=True)
class Call:
    """One operator's call, with a step in the place of each tensor."""

    operator: Any
    name: str  # without the underscore of an in-place one
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    results: Sequence[torch.Tensor]

    @property
    def dtype(self) -> str:
        return dtype_of(self.results[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.results[0].shape)


def steps_of(call: Call) -> list[Step]:
    """One for each of its results."""
    sizes = [each.size for each in instances(Step, call.args)] + [x.numel() for x in call.results]
    rule = RULES.get(call.name.removeprefix("new_").removesuffix("_like"))
    on_floats = call.results[0].is_floating_point() and all(sizes) and "out" not in call.kwargs
    if rule and (on_floats or rule in (_copied, _filled)):
        step = rule(call, *call.args, **call.kwargs)
        if step is not None:
            return [step]
    return [_general(call, at) for at in range(len(call.results))]


def _kind(call: Call, result: torch.Tensor, operands: Sequence[Step]) -> Kind:
    if call.operator.is_view:
        return Kind.VIEW
    kind = KINDS.get(call.name, Kind.COMPOSITE)
    if result.is_floating_point() or result.is_complex():
        adds = "reduce" in call.operator._overloadname or (
            "index_put" in call.name and True in call.args[3:4]
        )
        jumps = call.kwargs.get("rounding_mode")
        return Kind.CHOICE if jumps else Kind.COMPOSITE if adds else kind
    if not any(each.holds_floats for each in operands):
        return Kind.MOVE
    if torch.Tag.pointwise in call.operator.tags:
        return Kind.MOVE if kind is Kind.MOVE else Kind.CHOICE
    return Kind.RANKING if kind is Kind.MOVE or "arg" in call.name else Kind.CHOICE


def _general(call: Call, at: int) -> Step:
    """The operator itself, run again in whatever dtype its operands then have."""
    operator, result = call.operator, call.results[at]
    pointwise = torch.Tag.pointwise in operator.tags or call.name == "masked_fill"
    kind = _kind(call, result, instances(Step, [call.args, call.kwargs]))
    arithmetic = kind in (Kind.ARITHMETIC, Kind.FUNCTION)
    operands: list[Step] = []
    numbers: set[int] = set()

    def operand(value: Any) -> Any:
        """A kernel rounds the numbers in its source, so those are operands too."""
        rounded = isinstance(value, float) or (arithmetic and type(value) is int)
        if rounded and pointwise and kind is not Kind.MOVE:
            numbers.add(len(operands))
            value = program.given(np.array(float(value)))
        if not isinstance(value, Step):
            return "cpu" if isinstance(value, torch.device) else value
        operands.append(
            cast(value, dtype_of(result)) if arithmetic and not value.holds_floats else value
        )
        return _Slot(len(operands) - 1)

    args = mapped(operand, call.args)
    kwargs = {name: mapped(operand, x) if name != "alpha" else x for name, x in call.kwargs.items()}
    # Batch norm changes its running statistics without declaring it.
    copies = operator._schema.is_mutable or "batch_norm" in call.name

    def run(*tensors: torch.Tensor) -> torch.Tensor:
        floats = (each.dtype for each in tensors if each.is_floating_point())
        dtype = next(floats, torch.float64)

        def filled(value: Any) -> Any:
            if isinstance(value, _Slot):
                tensor = tensors[value.at]
                return (
                    tensor.item() if value.at in numbers else tensor.clone() if copies else tensor
                )
            return dtype if isinstance(value, torch.dtype) and value.is_floating_point else value

        given, named = mapped(filled, args), mapped(filled, kwargs)
        try:
            return results_of(operator(*given, **named), changed_by(operator, given, named))[at]
        except RuntimeError as error:
            raise UsageError(
                f"The reference calls {operator}, which fails on the CPU in {dtype}: "
                f"{describe(error)}"
            ) from None

    name = "amax" if call.name == "max" and not pointwise else call.name
    terms = (
        _terms(call, operands) if kind in (Kind.COMPOSITE, Kind.PRODUCT) and not pointwise else 1
    )
    by_rows = (pointwise and "out" not in call.kwargs) or _gathers_rows(call)
    dtype = operands[0].dtype if kind is Kind.VIEW and not result.is_complex() else dtype_of(result)
    return Step(name, kind, on_arrays(run), operands, tuple(result.shape), dtype, terms, by_rows)


@dataclass(frozen=True)
class _Slot:
    at: int  # among a step's operands


def _terms(call: Call, operands: Sequence[Step]) -> int:
    """A guess at how many values it adds up, from how much smaller a result is than an operand."""
    sizes = [each.numel() for each in call.results if each.numel()]
    terms = max((each.size for each in operands), default=1) // min(sizes, default=1)
    if "cum" in call.name:
        terms = max(call.shape, default=1)
    if "convolution" in call.name:
        weight = operands[2 if "backward" in call.name else 1]
        terms = max(terms, weight.size // max(1, min(weight.shape[:2])))
    return max(terms, 1)


def _gathers_rows(call: Call) -> bool:
    if call.name != "gather":
        return False
    x, axis, index = call.args[:3]
    return bool(
        x.shape and axis % len(x.shape) == len(x.shape) - 1 and x.shape[:-1] == index.shape[:-1]
    )


# The rules. One that returns None leaves its operator to the general way.


def cast(x: Step, dtype: str) -> Step:
    return program.cast(x, dtype, on_arrays(lambda a: a.to(getattr(torch, dtype))))


def _copied(call: Call, x: Step, source: Any = None, *rest: Any, **options: Any) -> Step:
    if call.name == "copy":
        x = source if isinstance(source, Step) else program.given(np.array(source))
    return program.broadcast(cast(x, call.dtype), call.shape)


def _filled(call: Call, *args: Any, **options: Any) -> Step:
    """It takes only the shape of any tensor that it is given."""
    name = call.name.removeprefix("new_").removesuffix("_like")
    value = FILLS[name] if name in FILLS else args[-1]
    if not isinstance(value, Step):
        floats = call.results[0].is_floating_point() or call.results[0].is_complex()
        value = program.given(
            np.array(
                value * 1.0 if floats else np.nan_to_num(value), None if floats else call.dtype
            )
        )
    return program.broadcast(cast(value, call.dtype), call.shape)


def _reshaped(call: Call, x: Step, *rest: Any, **options: Any) -> Step:
    if call.operator._overloadname == "dtype":
        raise UsageError("The reference reads the bits of floats as another dtype.")
    return program.reshaped(x, call.shape)


_matmul = on_arrays(torch.matmul)


def _product(call: Call, a: Step, b: Step, *rest: Any) -> Step:
    a = program.reshaped(a, (1, *a.shape)) if len(a.shape) == 1 else a
    b = program.reshaped(b, (*b.shape, 1)) if len(b.shape) == 1 else b
    return program.reshaped(program.matrix_product(_matmul, a, b, call.dtype), call.shape)


def _product_and_sum(
    call: Call, bias: Step, a: Step, b: Step, *rest: Any, beta: float = 1, alpha: float = 1
) -> Step:
    def scaled(x: Step, factor: float) -> Step:
        operands = [x, program.given(np.array(float(factor)))]
        return (
            x
            if factor == 1
            else program.pointwise("mul", Kind.ARITHMETIC, np.multiply, operands, call.dtype)
        )

    product = scaled(_product(call, a, b), alpha)
    if beta == 0:
        return product
    return program.pointwise(
        "add", Kind.ARITHMETIC, np.add, [product, scaled(bias, beta)], call.dtype
    )


def _axes(x: Step, axes: int | Sequence[int] | None) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(len(x.shape))


def _reduced(call: Call, name: str, kind: Kind, function: Any, x: Step, axes: Any) -> Step:
    x = x if x.holds_floats else cast(x, call.dtype)
    step = program.along(name, kind, function, [x], _axes(x, axes), call.dtype, reduces=True)
    return program.reshaped(step, call.shape)


def _sum(call: Call, x: Step, axes: Any = None, *rest: Any, **options: Any) -> Step:
    return _reduced(call, "sum", Kind.SUM, program.row_sums, x, axes)


def _mean(call: Call, x: Step, axes: Any = None, *rest: Any, **options: Any) -> Step:
    count = program.given(np.array(x.size / math.prod(call.shape)))
    return program.pointwise(
        "div", Kind.FUNCTION, np.divide, [_sum(call, x, axes), count], call.dtype
    )


def _amax(call: Call, x: Step, axes: Any = None, *rest: Any) -> Step:
    return _reduced(call, "amax", Kind.MOVE, lambda a: a.max(-1, keepdims=True), x, axes)


def _cumsum(call: Call, x: Step, axis: int, **options: Any) -> Step:
    x = x if x.holds_floats else cast(x, call.dtype)
    return program.along("cumsum", Kind.SUM, lambda a: a.cumsum(-1), [x], [axis], call.dtype)


_FAMILY = {
    "softmax": on_arrays(lambda x: x.softmax(-1)),
    "log_softmax": on_arrays(lambda x: x.log_softmax(-1)),
    "softmax_backward": SOUND.softmax_backward,
    "log_softmax_backward": SOUND.log_softmax_backward,
}


def family(name: str, operands: Sequence[Step], axes: Sequence[int], dtype: str) -> Step:
    return program.along(name, Kind.SOFTMAX, _FAMILY[name], operands, axes, dtype)


def _softmax(call: Call, x: Step, axis: int, *rest: Any, **options: Any) -> Step:
    return family(call.name.removeprefix("_"), [x], [axis], call.dtype)


def _zero_on_empty_rows(y: Step, x: Step, axis: int) -> Step:
    def guarded(y: Array, x: Array) -> Array:
        if not np.isnan(y[..., 0]).any():
            return y
        return np.where(x.max(-1, keepdims=True) == -np.inf, 0, y)

    return program.along("zero_on_empty_rows", Kind.MOVE, guarded, [y, x], [axis], y.dtype)


def _safe_softmax(call: Call, x: Step, axis: int, *rest: Any, **options: Any) -> Step:
    return _zero_on_empty_rows(family("softmax", [x], [axis], call.dtype), x, axis)


def _logsumexp(call: Call, x: Step, axes: Any, *rest: Any) -> Step:
    return _reduced(
        call, "logsumexp", Kind.SOFTMAX, on_arrays(lambda x: x.logsumexp(-1, True)), x, axes
    )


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
    return _zero_on_empty_rows(gradient, x, axis) if guarded else gradient


RULES: dict[str, Callable[..., Step | None]] = {
    **dict.fromkeys(("_to_copy", "copy", "clone", "detach", "alias", "lift_fresh"), _copied),
    **dict.fromkeys((*FILLS, "full", "fill", "scalar_tensor"), _filled),
    **dict.fromkeys(RESHAPES, _reshaped),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _product_and_sum),
    **dict.fromkeys(("_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _softmax_backward),
    "_safe_softmax": _safe_softmax,
    "logsumexp": _logsumexp,
    "sum": _sum,
    "mean": _mean,
    "amax": _amax,
    "cumsum": _cumsum,
}
