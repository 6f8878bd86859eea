"""Run an unchanged PyTorch reference: on stand-ins, to trace it, or for real in float64."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ..core.dtypes import Array
from ..core.errors import UsageError
from ..formula import Traced
from ..implementations.outputs import as_array
from .dispatch import Mode, Tracing, as_traced, on_the_cpu
from .tensors import StandIn


@contextlib.contextmanager
def _running(mode: Mode) -> Iterator[None]:
    """Whatever the caller has switched off, and with no compiler in the way."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(mode)
        yield


def _outputs(result: Any) -> list[torch.Tensor]:
    outputs = [each for each in tree_leaves(result) if each is not None]
    for each in outputs:
        if not isinstance(each, torch.Tensor) or not each.is_floating_point():
            found = getattr(each, "dtype", type(each).__name__)
            raise UsageError(f"The reference returns {found}, but only float tensors have budgets.")
    return outputs


def _given(argument: Any) -> Any:
    return torch.tensor(argument) if isinstance(argument, np.ndarray) else argument


class _KeepingStandInsOut(TorchFunctionMode):
    """A real tensor whose `data` became a stand-in would point at no memory ever after."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            if isinstance(args[0], StandIn):
                return args[0].overwrite(as_traced(args[1]))
            if isinstance(args[1], StandIn):  # as in Module.to
                if args[1].traced.varies:
                    raise UsageError(
                        "The reference assigns an argument to a parameter's data, which cannot be "
                        "followed. Use torch.func.functional_call."
                    )
                with _disable_current_modes():
                    return function(args[0], args[1].real_tensor().to(args[0].device))
        return function(*args, **kwargs or {})


def trace(
    call: Callable[..., Any], arguments: Sequence[Any], dtypes: Sequence[str]
) -> list[Traced]:
    """Each argument is a traced array of its dtype, an array of integers, or no array at all."""
    with torch.inference_mode(False):
        given = [
            StandIn(each, getattr(torch, dtype)) if isinstance(each, Traced) else _given(each)
            for each, dtype in zip(arguments, dtypes, strict=True)
        ]
    with _running(Tracing()), _KeepingStandInsOut():
        result = call(*given)
    return [as_traced(each) for each in _outputs(result)]


class _InFloat64(Mode):
    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = on_the_cpu(kwargs)
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs["dtype"] = torch.float64
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
        result = operator(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or result.dtype != torch.float32:
            return result
        # It was made from integers, or from nothing.
        if any(each.name == "dtype" for each in operator._schema.arguments):
            return operator(*args, **kwargs | {"dtype": torch.float64})
        return operator(*tree_map_only(torch.Tensor, torch.Tensor.double, args), **kwargs)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, StandIn):
        tensor = StandIn(
            tensor.traced, torch.float64 if tensor.is_floating_point() else tensor.dtype
        ).real_tensor()
    return tensor.to("cpu", torch.float64 if tensor.is_floating_point() else tensor.dtype)


def in_float64(
    call: Callable[..., Any],
    arguments: Sequence[Any],
    by: Sequence[int] = (),
    cotangents: Sequence[Array] = (),
) -> list[Array]:
    """The reference's own result, or its gradients by the arguments at these positions."""
    with torch.inference_mode(False):
        given = [_given(each) for each in arguments]
        weights = [torch.tensor(each) for each in cotangents]
    with _running(_InFloat64()), warnings.catch_warnings(action="ignore"):
        leaves = [given[at].requires_grad_() for at in by]
        # Copies, since autograd does not let it write to a leaf.
        results = _outputs(call(*(x.clone() if at in by else x for at, x in enumerate(given))))
        if by:
            total = torch.stack(
                [(y * g).sum() for y, g in zip(results, weights, strict=True)]
            ).sum()
            if not total.requires_grad:
                raise UsageError("The reference's result has no gradient, so --grad cannot apply.")
            results = list(torch.autograd.grad(total, leaves, materialize_grads=True))
    return [as_array(each) for each in results]
