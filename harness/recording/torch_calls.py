"""One call of a PyTorch operator, and the step that just calls it again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..core import program
from ..core.errors import UsageError, describe
from ..core.program import Kind, Step
from .operators import changed_by, dtype_of, instances, mapped, named, results_of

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
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "convolution", "_grouped_mm"}
# These read across the axes that their `dim` names, and across no other.
ALONG_A_DIM = {
    *("all", "amin", "any", "argmax", "argmin", "cat", "cummax", "cummin", "cumprod", "flip"),
    *("gather", "linalg_vector_norm", "logcumsumexp", "max", "min", "prod", "scatter"),
    *("scatter_add", "slice_scatter", "sort", "std", "sum", "topk", "var", "var_mean"),
}


@dataclass(frozen=True)
class Call:
    """With a step in the place of each tensor."""

    operator: Any
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    results: Sequence[torch.Tensor]
    device: torch.device  # of the program's values

    @property
    def dtype(self) -> str:
        return dtype_of(self.results[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.results[0].shape)

    @property
    def named(self) -> dict[str, Any]:
        return named(self.operator, self.args, self.kwargs)

    @property
    def in_tf32(self) -> bool:
        return self.dtype == "float32" and may_use_tf32(self.name, self.results[0].device)


def may_use_tf32(name: str, device: torch.device) -> bool:
    """By default cuDNN's convolutions may, and cuBLAS's products may not."""
    if device.type != "cuda":
        return False
    backends: Any = torch.backends
    switches = backends.cudnn.conv if "convolution" in name else backends.cuda.matmul
    return bool(switches.fp32_precision == "tf32")


def without_tf32(name: str, function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Where it is allowed, a float32 product goes through float64. So no setting need change."""

    def product(*operands: torch.Tensor) -> torch.Tensor:
        if operands[0].dtype != torch.float32 or not may_use_tf32(name, operands[0].device):
            return function(*operands)
        return function(*(x.double() if x.is_floating_point() else x for x in operands)).float()

    return product


def number(value: float) -> Step:
    """On the CPU, from where any device's operators take a single value with no wait."""
    return program.given(torch.scalar_tensor(value, dtype=torch.float64, device="cpu"))


def cast(x: Step, dtype: str) -> Step:
    step = program.cast(x, dtype, lambda a: a.to(getattr(torch, dtype)))
    if step.name.startswith("to "):
        step.operator = "to"
    return step


@dataclass(frozen=True)
class _Slot:
    at: int  # among a step's operands
    is_a_number: bool


def called_again(call: Call, at: int) -> Step:
    """For one of its results: the operator itself, in whatever dtype its operands then have."""
    operator, result = call.operator, call.results[at]
    pointwise = torch.Tag.pointwise in operator.tags or call.name == "masked_fill"
    kind = _kind(call, result)
    arithmetic = kind in (Kind.ARITHMETIC, Kind.FUNCTION)
    operands: list[Step] = []

    def slot(value: Any) -> Any:
        """A kernel rounds the numbers in its source, so those are operands too."""
        rounded = isinstance(value, float) or (arithmetic and type(value) is int)
        if rounded and pointwise and kind is not Kind.MOVE:
            operands.append(number(value))
        elif isinstance(value, Step):
            to_floats = arithmetic and not value.holds_floats
            operands.append(cast(value, dtype_of(result)) if to_floats else value)
        else:
            return call.device if isinstance(value, torch.device) else value
        return _Slot(len(operands) - 1, not isinstance(value, Step))

    args = mapped(slot, call.args)
    kwargs = {name: mapped(slot, x) if name != "alpha" else x for name, x in call.kwargs.items()}
    copies = operator._schema.is_mutable or "batch_norm" in call.name
    packs = call.name == "view_as_complex"  # it needs each value's two parts side by side

    def run(*tensors: torch.Tensor) -> torch.Tensor:
        dtype = next((each.dtype for each in tensors if each.is_floating_point()), torch.float64)

        def filled(value: Any) -> Any:
            if isinstance(value, _Slot):
                tensor = tensors[value.at].contiguous() if packs else tensors[value.at]
                return tensor.item() if value.is_a_number else tensor.clone() if copies else tensor
            return dtype if isinstance(value, torch.dtype) and value.is_floating_point else value

        given, keywords = mapped(filled, args), mapped(filled, kwargs)
        try:
            outputs = results_of(
                operator(*given, **keywords), changed_by(operator, given, keywords)
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise UsageError(
                f"The reference calls {operator}, which fails in {dtype}: {describe(error)}"
            ) from None
        return outputs[at]

    name = "amax" if call.name == "max" and not pointwise else call.name
    if kind is Kind.COMPOSITE and name in ("sum", "cumsum"):
        name += " along any axis"  # a step of the plain name works along the last
    is_real_view = kind is Kind.VIEW and not result.is_complex()
    step = Step(
        "view" if kind is Kind.VIEW else name,
        kind,
        without_tf32(name, run) if kind is Kind.PRODUCT else run,
        operands,
        tuple(result.shape),
        operands[0].dtype if is_real_view else dtype_of(result),
        _terms(call, operands) if kind in (Kind.COMPOSITE, Kind.PRODUCT) and not pointwise else 1,
        operator=call.name,
        in_tf32=kind is Kind.PRODUCT and call.in_tf32,
    )
    if "out" not in call.kwargs:
        step.across = () if pointwise else _across(call, step)
    return step


def with_its_axes_kept(call: Call) -> Call:
    """A reduction that keeps its axes can be cut along the others."""
    given = call.named if call.name in ALONG_A_DIM else {}
    if given.get("keepdim", True) or given.get("dim") in (None, []) or not call.args[0].shape:
        return call
    (x, *_), axes = call.args, instances(int, given["dim"])
    shape = [1 if at in axes or at - len(x.shape) in axes else n for at, n in enumerate(x.shape)]
    results = [torch.empty(shape, dtype=each.dtype, device="meta") for each in call.results]
    positional = list(given).index("keepdim")
    kwargs = {**call.kwargs, "keepdim": True}
    return replace(call, args=call.args[:positional], kwargs=kwargs, results=results)


def _kind(call: Call, result: torch.Tensor) -> Kind:
    if call.operator.is_view:
        return Kind.VIEW
    kind = KINDS.get(call.name, Kind.COMPOSITE)
    if result.is_floating_point() or result.is_complex():
        adds = "reduce" in call.operator._overloadname or (
            "index_put" in call.name and True in call.args[3:4]
        )
        jumps = call.kwargs.get("rounding_mode")
        return Kind.CHOICE if jumps else Kind.COMPOSITE if adds else kind
    if not any(each.holds_floats for each in instances(Step, [call.args, call.kwargs])):
        return Kind.MOVE
    if torch.Tag.pointwise in call.operator.tags:
        return Kind.MOVE if kind is Kind.MOVE else Kind.CHOICE
    return Kind.RANKING if kind is Kind.MOVE or "arg" in call.name else Kind.CHOICE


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


def _across(call: Call, step: Step) -> tuple[int, ...] | None:
    """The axes, from the end, along which it reads other positions. None if that is not known."""
    name, rank = call.name, len(step.shape)
    if not step.operands or len(step.operands[0].shape) != rank:
        return None
    if name in ("tril", "triu"):
        return -2, -1
    if name == "native_layer_norm":
        return tuple(range(-len(call.named["normalized_shape"]), 0))
    if name == "constant_pad_nd":
        return tuple(range(-len(call.named["pad"]) // 2, 0))
    if name == "convolution" or ("pool" in name and "backward" not in name and rank > 3):
        return tuple(range(1 - rank, 0))
    axes = instances(int, call.named.get("dim", call.named.get("dims")))
    if name not in ALONG_A_DIM or not axes or any(len(x.shape) != rank for x in step.operands):
        return None
    # These operators don't broadcast: a shorter index covers only the first positions.
    return tuple(
        axis
        for axis in range(-rank, 0)
        if {axis, axis + rank} & set(axes)
        or any(x.shape[axis] != step.shape[axis] for x in step.operands)
    )
