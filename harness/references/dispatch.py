"""Turn each operator that a PyTorch reference calls into steps of a formula.

Integers and masks stay real tensors, so whatever it does with labels just happens. Casts between
floating-point dtypes are ignored.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .. import formula as f
from ..core.errors import UsageError
from ..formula import Bounded, Traced
from ..formula.rearranging import broadcast_to
from ..formula.traced import Constant, lift, pointwise
from ..implementations.outputs import as_array
from . import aten, aten_layers, aten_moves
from .tensors import StandIn, View

RULES = aten.RULES | aten.CONDITIONS | aten_moves.MOVES | aten_layers.LAYERS
# Keywords that say how a result is stored, and not what it is.
STORAGE = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
READS_VALUES = ("_local_scalar_dense", "equal", "allclose", "nonzero")
# What each of these fills a new tensor with; None if an argument says.
FILLS = {"zeros": 0, "ones": 1, "empty": math.nan, "full": None, "scalar_tensor": None}
ON_BOOLEANS = {"mul": "logical_and", "add": "logical_or"}
COUNTS = ("arange", "linspace", "eye")


class Mode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler, which takes seconds


class Tracing(Mode):
    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operator.overloadpacket.__name__, on_the_cpu(kwargs)
        if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name:
            raise UsageError(
                f"The reference calls {name}, which is random. Call eval() on a module with "
                "dropout, and pass any other random values in as arguments."
            )
        if name.removeprefix("new_").removesuffix("_like") in FILLS:
            return _filled(name, args, kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if not any(isinstance(each, StandIn) or each.is_floating_point() for each in tensors):
            args = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
            result = operator(*args, **kwargs)
            if not isinstance(result, torch.Tensor) or not result.is_floating_point():
                return result
            if name in COUNTS:
                return _counted(operator(*args, **kwargs | {"dtype": torch.float64}), result.dtype)
            kwargs["dtype"] = result.dtype
        if name in READS_VALUES:
            return operator(*tree_map_only(StandIn, StandIn.real_tensor, args), **kwargs)
        if name in ("lift_fresh", "lift_fresh_copy"):  # torch.tensor() has rounded its numbers
            rounding = torch.finfo(args[0].dtype).eps / 2
            return StandIn(Constant(as_array(args[0]).astype(np.float64), rounding), args[0].dtype)
        return _step(operator, name, args, kwargs, tensors)


def on_the_cpu(kwargs: dict[str, Any] | None) -> dict[str, Any]:
    return {key: "cpu" if key == "device" else value for key, value in (kwargs or {}).items()}


def _filled(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    fill = FILLS[name.removeprefix("new_").removesuffix("_like")]
    value = args[-1] if fill is None else fill
    if name.endswith("_like"):
        shape, dtype = args[0].shape, args[0].dtype
    elif name.startswith("new_"):
        shape, dtype = args[1], args[0].dtype
    else:
        shape = () if name == "scalar_tensor" else args[0]
        dtype = torch.tensor(value if name == "full" else 0.0).dtype
    dtype = kwargs.get("dtype") or dtype
    if not dtype.is_floating_point:
        return torch.full(shape, 0 if "empty" in name else value, dtype=dtype)
    return StandIn(broadcast_to(lift(float(value)), tuple(shape)), dtype)


def _counted(values: torch.Tensor, dtype: torch.dtype) -> StandIn:
    whole = bool((values == values.round()).all())
    return StandIn(Constant(values.numpy(), 0.0 if whole else torch.finfo(values.dtype).eps), dtype)


def as_traced(value: Any) -> Any:
    if isinstance(value, StandIn):
        return value.traced
    if not isinstance(value, torch.Tensor):
        return value
    # The reference may yet write to a tensor of integers, but not to one of floats that it holds.
    return Constant(as_array(value) if value.is_floating_point() else as_array(value).copy())


def _step(
    operator: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: Sequence[torch.Tensor]
) -> Any:
    in_place = name.endswith("_") and not name.endswith("__")
    name = name.removesuffix("_") if in_place else name
    target = args[0] if in_place else kwargs.pop("out", None)
    dtype = _result_dtype(name, args, kwargs, tensors)
    if dtype == torch.bool:
        name = ON_BOOLEANS.get(name, name)
    rule = functools.partial(_cast, args[0], dtype) if name == "_to_copy" else RULES.get(name)
    if rule is None or operator is torch.ops.aten.view.dtype:
        raise UsageError(
            f"The reference uses {name} ({operator}), a step that softfuzz has no rule for, so its "
            "error cannot be bounded. Write that step another way, or pass its result in."
        )
    if name.startswith("bitwise") and dtype != torch.bool:
        raise UsageError(f"The reference uses {name} on integers that it computes from floats.")
    if name == "index_put" and any(_is_computed_index(each) for each in args[1]):
        raise UsageError("The reference writes at an index that it computes from floats.")
    options = {key: as_traced(value) for key, value in kwargs.items() if key not in STORAGE}
    first, *rest = tree_map(as_traced, args)
    if name == "xlogy" and args[0] is args[1]:
        rest = [first]
    stopped = _gradient_is_stopped()

    def apply(x: Any) -> list[Traced]:
        result = rule(x, *rest, **options)
        results = [result] if isinstance(result, Traced) else result
        return [f.detach(each) if stopped and each.varies else each for each in results]

    results = apply(first)
    if target is not None:
        if stopped and in_place:  # autograd does not see the change
            return _overwritten(target, pointwise(_unseen, results[0], first), operator, args)
        return _overwritten(target, results[0], operator, args)
    if operator.is_view:
        outputs = _views(operator, name, args, results, apply)
    else:
        outputs = [
            _tensor(each, torch.int64 if aten.POSITIONS.get(name) == at else dtype)
            for at, each in enumerate(results)
        ]
    (first_return, *more) = operator._schema.returns
    if more:
        return tuple(outputs)
    return outputs if isinstance(first_return.type, torch.ListType) else outputs[0]


def _unseen(new: Bounded, old: Bounded) -> Bounded:
    return new.arithmetic.bounded(new.value, new.error, (old, lambda g: g))


def _is_computed_index(index: Any) -> bool:
    return isinstance(index, StandIn) and index.dtype != torch.bool


def _gradient_is_stopped() -> bool:
    """As under no_grad. Inside an autograd.Function, where forward mode is off too, it is not."""
    return not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled()


def _result_dtype(
    name: str, args: Any, kwargs: dict[str, Any], tensors: Sequence[torch.Tensor]
) -> torch.dtype:
    """Only the reference itself sees this, so PyTorch's main rules are enough."""
    if name in aten.CONDITIONS:
        return torch.bool
    if dtype := kwargs.get("dtype"):
        return dtype  # type: ignore[no-any-return]
    floats = [each for each in tensors if each.is_floating_point()]
    if not floats and (name in ("div", "mean") or any(isinstance(each, float) for each in args)):
        return torch.get_default_dtype()
    if not floats and name in ("sum", "cumsum"):
        return torch.int64
    deciding = [each for each in floats if each.ndim] or floats or tensors
    return functools.reduce(torch.promote_types, [each.dtype for each in deciding])


def _cast(source: torch.Tensor, dtype: torch.dtype, x: Traced) -> Any:
    if dtype == torch.bool:
        return x != 0
    if source.is_floating_point() and not dtype.is_floating_point and x.varies:
        raise UsageError(f"The reference rounds floats to {dtype}, a step that has no rule.")
    if dtype.is_floating_point and dtype.itemsize == 1:
        raise UsageError(f"The reference rounds to {dtype}, a step that has no rule.")
    return x


def _tensor(traced: Traced, dtype: torch.dtype) -> torch.Tensor:
    """A mask or an index that the floating-point arguments do not affect becomes real again."""
    tensor = StandIn(traced, dtype)
    return tensor if dtype.is_floating_point or traced.varies else tensor.real_tensor()


def _overwritten(target: torch.Tensor, new: Traced, operator: Any, args: Any) -> torch.Tensor:
    if not isinstance(target, StandIn):
        if target.is_floating_point() or new.varies:
            raise UsageError(
                f"The reference uses {operator} to write to a tensor that it keeps between calls, "
                "or to write results of floats into integers. Use the form that is not in place."
            )
        return target.copy_(StandIn(new, target.dtype).real_tensor())
    if torch.Tag.inplace_view in operator.tags:  # such as unsqueeze_
        with no_dispatch():
            operator(*args)
        target._view = None
    target.overwrite(broadcast_to(new, tuple(target.shape)))
    return target


def _views(
    operator: Any,
    name: str,
    args: Any,
    results: Sequence[Traced],
    apply: Callable[[Traced], list[Traced]],
) -> list[torch.Tensor]:
    """Their strides decide whether a later reshape or contiguous() is a view or a copy."""
    base, *options = args
    meta = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
    # Other results are taken to be contiguous, so a view that PyTorch allows may look impossible.
    shown = meta.reshape(*options) if name == "view" else operator(meta, *options)
    views: list[torch.Tensor] = []
    for at, (traced, like) in enumerate(zip(results, tree_leaves(shown), strict=True)):

        def read(x: Traced, at: int = at) -> Traced:
            return apply(x)[at]

        write = functools.partial(aten_moves.written_through, name, read, options)
        view = View(base, read, write) if isinstance(base, StandIn) else None
        views.append(StandIn(traced, base.dtype, like.stride(), view))
    return views
