"""Record an unchanged PyTorch function as it runs once."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from ..core import program
from ..core.arrays import as_array, as_tensor
from ..core.errors import UsageError
from ..core.naming import dtype_name
from ..core.program import Kind, OperandChanges, Program, Step
from ..implementations.adapters.compiled import eagerly
from . import fused, torch_steps
from .hollow import ValuesNeededError, without_values
from .operators import (
    Mode,
    Origins,
    changed_by,
    dtype_of,
    instances,
    is_composite,
    is_random,
    name_of,
    results_of,
    with_tensors,
)
from .restoring import as_found
from .results import OpaqueError, Tree, flattened
from .torch_calls import PRODUCTS, Call
from .torch_memory import Memory
from .widening import Widening, WideOperands, WideWeights

# An operator on this many values is recorded without being run, which spares its time and memory.
HUGE = 2**21
CHOOSING = {"topk", "sort", "argmax", "argmin", "max", "min"}
ESCAPES = {"numpy", "__array__", "tolist", "data_ptr", "__dlpack__"}


class Recorder(Mode):
    def __init__(self, device: torch.device, spares_memory: bool) -> None:
        super().__init__()
        self.memory, self.spares_memory = Memory(device), spares_memory
        self._origins = Origins(record.__code__)
        self.has_branched = False  # on floats, or may have raised an error for them

    def called(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator.namespace == "higher_order":
            raise OpaqueError(f"it calls {operator.name()}, a higher-order operator")
        name = name_of(operator)
        with torch._C.DisableTorchFunction():
            if name in torch_steps.DECOMPOSED or is_composite(operator):
                parts = (
                    operator.decompose if is_composite(operator) else decomposition_table[operator]
                )
                with self:
                    return parts(*args, **kwargs)
            _refuse(operator, args, kwargs)
            if torch.Tag.inplace_view in operator.tags or name == "as_strided":
                return operator(*args, **kwargs)  # the next read finds its place in the storage
            return self._recorded(operator, name, args, kwargs)

    def _recorded(self, operator: Any, name: str, args: Any, kwargs: Any) -> Any:
        memory, tensors = self.memory, instances(torch.Tensor, [args, kwargs])
        changed = changed_by(operator, args, kwargs)
        on_integers = all(_is_integer(x) and memory.is_constant(x) for x in tensors)
        self._check_reads(operator, name, tensors)
        steps = with_tensors(memory.read, [args, kwargs])
        for tensor in changed:
            memory.before_change(tensor, recorded=not on_integers)
        unfilled = not on_integers and not operator.is_view and self._is_huge(name, tensors)
        result = (without_values if unfilled else _natively)(operator, args, kwargs)
        results = results_of(result, changed)
        if not operator.is_view or name == "lift_fresh":
            memory.made([x for x in results if not any(x is each for each in changed)])
        self.has_branched |= not results and any(memory[x].varies for x in tensors)
        if not results or (on_integers and all(map(_is_integer, results))):
            return result
        origin = self._origins.current()
        made = self._steps(Call(operator, name, steps[0], steps[1], results, memory.device))
        for tensor, step in zip(results, made, strict=False):
            program.stamp(step, origin)
            if operator.is_view and name != "lift_fresh":
                memory.viewed(tensor, step)
            else:
                memory.write(tensor, step, unfilled)
        return result

    def _steps(self, call: Call) -> list[Step]:
        from_nothing = not instances(Step, [call.args, call.kwargs])
        if call.name == "lift_fresh" or (from_nothing and call.name not in torch_steps.COPIES):
            return list(map(self._constant, call.results))
        if fused.is_attention(call.name) and not fused.unfollowed(call.named):
            return fused.steps_of(call)
        node = torch._C._current_autograd_node()
        if call.name == "exp" and node and node.name().startswith("Logsumexp"):
            # PyTorch's exp(x − logsumexp) loses an offset's digits, which must excuse no kernel.
            x = call.args[0].operands[0]
            axes = np.array(node._saved_dim, np.uint64).astype(np.int64).tolist()  # type: ignore[attr-defined]
            return [torch_steps.family("softmax", [x], axes or range(len(x.shape)), call.dtype)]
        return torch_steps.steps_of(call)

    def _constant(self, x: torch.Tensor) -> Step:
        """Values that the code made from nothing, which were rounded to their dtype."""
        step = self.memory.given(x.clone())
        if _is_integer(x):
            return step
        return program.pointwise("cast", Kind.ARITHMETIC, program.same, [step], dtype_of(x))

    def _check_reads(self, operator: Any, name: str, tensors: Sequence[torch.Tensor]) -> None:
        """A branch on floats is taken as it went. A number or a shape that they give can't be."""
        sizing = torch.Tag.dynamic_output_shape in operator.tags
        if name in ("index", "masked_select"):
            tensors = [x for x in tensors if x.dtype == torch.bool]
        if not sizing and torch.Tag.data_dependent_output not in operator.tags:
            return
        for x in tensors:
            if self.memory[x].varies and (sizing or (x.is_floating_point() and name != "equal")):
                raise OpaqueError("it reads floats into Python, or a shape depends on them")
            if self.memory[x].unfilled:
                raise ValuesNeededError

    def _is_huge(self, name: str, tensors: Sequence[torch.Tensor]) -> bool:
        contents = [self.memory[x] for x in tensors]
        if any(each.unfilled for each in contents):
            return True
        if not self.spares_memory or not any(each.varies for each in contents):
            return False
        sizes = [x.numel() for x in tensors]
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            sizes.append(tensors[-2].shape[:-1].numel() * tensors[-1].shape[-1])
        return max(sizes) >= HUGE


def _is_integer(x: torch.Tensor) -> bool:
    return not x.is_floating_point() and not x.is_complex()


def _refuse(operator: Any, args: Any, kwargs: Any) -> None:
    if is_random(operator, args, kwargs):
        raise UsageError(
            f"The reference is random: it calls {operator.overloadpacket.__name__}. Put a "
            "module in eval(), or draw the random values outside and pass them as an argument."
        )
    triton = sys.modules.get("torch._library.triton")
    if operator.name() in getattr(triton, "triton_ops_to_kernels", ()):
        raise UsageError(
            f"The reference calls {operator.name()}, a Triton kernel, which has no true value in "
            "float64. Write that part in plain PyTorch."
        )


def _natively(operator: Any, args: Any, kwargs: Any) -> Any:
    """A reference may get other dtypes or another device than it was written for."""
    try:
        return operator(*args, **kwargs)
    except RuntimeError:
        tensors = instances(torch.Tensor, [args, kwargs])
        floats = [x.dtype for x in tensors if x.is_floating_point()]
        if not floats or operator._schema.is_mutable:
            raise
        dtype = functools.reduce(torch.promote_types, floats, torch.float32)

        def promoted(x: torch.Tensor) -> torch.Tensor:
            return x.to(_device_of(tensors), dtype if x.is_floating_point() else None)

        if operator._overloadname == "dtype":  # mm(out_dtype=), which only a GPU has
            return operator.overloadpacket(*with_tensors(promoted, args[:-1])).to(args[-1])
        return operator(*with_tensors(promoted, args), **with_tensors(promoted, kwargs))


def _device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    return next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))


class _Functions(TorchFunctionMode):
    """Sees what no operator shows: values that leave PyTorch, and a choice of fused attention."""

    def __init__(self, memory: Memory | None = None) -> None:
        super().__init__()
        self.memory = memory

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in ESCAPES and self.memory and self.memory[args[0]].varies:
            raise OpaqueError("it takes values out of PyTorch")
        if name == "flex_attention":
            return sys.modules["torch._higher_order_ops.flex_attention"].math_attention(*args)
        with sdpa_kernel(SDPBackend.MATH) if "attention" in name else contextlib.nullcontext():
            return function(*args, **kwargs or {})


def _tensors(arguments: Sequence[Any], device: str | None) -> list[Any]:
    """Other libraries' arrays go to the device."""

    def tensor(x: Any) -> Any:
        is_foreign = dtype_name(x) and not isinstance(x, torch.Tensor)
        return as_tensor(x).to(device) if is_foreign else x

    with torch.inference_mode(False):
        return [
            tree_map(tensor, x) if type(x) in (dict, list, tuple) else tensor(x) for x in arguments
        ]


def record(
    call: Callable[..., Any],
    arguments: Sequence[Any],
    device: str | None = None,
    spares_memory: bool = True,
) -> tuple[Tree, Program]:
    """It runs on `device`, if that is given. The program's values stay where the arguments are."""
    tensors = _tensors(arguments, device)
    home = _device_of(instances(torch.Tensor, arguments if device else tensors))
    # Apple's GPUs have no float64.
    recorder = Recorder(torch.device("cpu") if home.type == "mps" else home, spares_memory)
    for place, argument in enumerate(tensors):
        for x in instances(torch.Tensor, argument):
            recorder.memory.add_argument(x, place)
    torch.clear_autocast_cache()
    try:
        with eagerly(), as_found(call, tensors), _Functions(recorder.memory), recorder:
            tree, results = flattened(call(*tensors))
    except ValuesNeededError:
        return record(call, arguments, device, spares_memory=False)
    finally:
        torch.clear_autocast_cache()
    if not all(isinstance(each, torch.Tensor | int) for each in results):
        raise OpaqueError("it returns something other than tensors")
    outputs = [recorder.memory.read(torch.as_tensor(each)) for each in results]
    return tree, Program(outputs, recorder.has_branched or recorder.memory.has_copied_an_argument)


class _Called(Widening):
    def __init__(self, dtype: torch.dtype, changes: OperandChanges) -> None:
        super().__init__(dtype, "cpu")
        self.changes = changes

    def called(self, operator: Any, args: Any, kwargs: Any) -> Any:
        _refuse(operator, args, kwargs)
        name = name_of(operator)
        kind = Kind.PRODUCT if name in PRODUCTS else Kind.RANKING if name in CHOOSING else None
        if not kind or kind not in self.changes or operator._schema.is_mutable:
            return super().called(operator, args, kwargs)
        changed = with_tensors(lambda x: x if _is_integer(x) else self.changes[kind](x), args)
        result = super().called(operator, changed, kwargs)
        if kind is Kind.PRODUCT or name.startswith("arg"):
            return result
        # Only the positions may differ, since the code may compare its scores with the values.
        plain = super().called(operator, args, kwargs)
        return plain if isinstance(plain, torch.Tensor) else (plain[0], result[1])


def called(
    call: Callable[..., Any],
    arguments: Sequence[Any],
    dtype: str,
    changes: OperandChanges | None = None,
) -> tuple[Tree, list[Any]]:
    """Run code that can't be recorded, on arrays of this dtype. `changes` come before widening."""
    tensors, default = _tensors(arguments, None), torch.get_default_dtype()
    wide, changes = getattr(torch, dtype), changes or {}
    weights: TorchFunctionMode = WideOperands(wide)
    if hasattr(call, "is_differentiated"):
        weights = WideWeights(wide, changes.get(Kind.PRODUCT))
    torch.set_default_dtype(wide)
    try:
        with eagerly(), as_found(call, tensors), torch._C._DisableAutocast(), _Functions():
            with _Called(wide, changes), weights:
                tree, results = flattened(call(*tensors))
            return tree, [as_array(each).copy() for each in results]
    finally:
        torch.set_default_dtype(default)


def differentiated(
    call: Callable[..., Any], count: int, by: Sequence[int], weights: Any = ()
) -> Callable[..., Any]:
    """Takes `count` arguments and then a cotangent for each result, and returns the gradients.

    `weights` are more tensors to differentiate by, or a function that finds them from the results
    and the arguments that require a gradient.
    """

    def gradients(*given: Any) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            # Each argument is an input of its own, whatever it was made from.
            arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in given[:count]]
            leaves = [arguments[at].requires_grad_() for at in by]
            # Copies, since autograd does not let the code write to a leaf.
            copies = (x.clone() if at in by else x for at, x in enumerate(arguments))
            _, results = flattened(call(*copies))
            inputs = [*leaves, *(weights(results, leaves) if callable(weights) else weights)]
            pairs = [
                (y, g.reshape(y.shape).to(y))
                for y, g in zip(results, given[count:], strict=True)
                if g is not None and y.requires_grad
            ]
            if not pairs:
                raise UsageError("The reference's result has no gradient, so none can be judged.")
            outputs, seeds = zip(*pairs, strict=True)
            return torch.autograd.grad(
                outputs, inputs, seeds, retain_graph=True, materialize_grads=True
            )

    vars(gradients).update(__wrapped__=call, is_differentiated=True)
    return gradients
