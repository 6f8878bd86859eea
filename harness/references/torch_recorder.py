"""Record an unchanged PyTorch function as it runs once."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..core import program
from ..core.errors import UsageError
from ..core.origins import Origin, origin_of
from ..core.program import Kind, Program, Step
from ..implementations.outputs import as_array
from . import torch_steps
from .results import OpaqueError, Tree, flattened
from .torch_memory import Memory, dtype_of
from .torch_steps import Call, as_tensor, changed_by, instances, mapped, results_of

# An operator on this many values is recorded without being run, which spares its memory.
HUGE = 2**24
ESCAPES = {"numpy", "__array__", "tolist", "data_ptr", "__dlpack__"}
_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))


class _ValuesNeededError(Exception):
    """The code reads values that were not worked out."""


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under it, and importing the compiler takes seconds


@functools.cache
def is_composite(operator: Any) -> bool:
    """As a rule autograd has taken these apart already, but not under inference mode."""
    return bool(
        operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    )


class Recorder(Mode):
    def __init__(self, spares_memory: bool = True) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory, self.spares_memory = Memory(), spares_memory
        self._origins = Origins(record.__code__)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            if name in torch_steps.DECOMPOSED or is_composite(operator):
                parts = (
                    operator.decompose if is_composite(operator) else decomposition_table[operator]
                )
                with self:
                    return parts(*args, **kwargs)
            _refuse_randomness(operator, args, kwargs)
            if torch.Tag.inplace_view in operator.tags or name == "as_strided":
                return operator(*args, **kwargs)  # the next read finds its place in the storage
            return self._recorded(
                operator,
                name.strip("_") if name[:2] == "__" else name.removesuffix("_"),
                args,
                kwargs,
            )

    def _recorded(self, operator: Any, name: str, args: Any, kwargs: Any) -> Any:
        memory, tensors = self.memory, instances(torch.Tensor, [args, kwargs])
        changed = changed_by(operator, args, kwargs)
        on_integers = all(_is_integer(x) and memory.is_constant(x) for x in tensors)
        self._check_reads(operator, name, tensors)
        steps = mapped(
            lambda x: memory.read(x) if isinstance(x, torch.Tensor) else x, [args, kwargs]
        )
        for tensor in changed:
            memory.before_change(tensor, recorded=not on_integers)
        unfilled = not on_integers and not operator.is_view and self._is_huge(name, tensors)
        result = (_without_values if unfilled else _natively)(operator, args, kwargs)
        results = results_of(result, changed)
        if not operator.is_view or name == "lift_fresh":
            memory.made([x for x in results if not any(x is each for each in changed)])
        if not results or (on_integers and all(map(_is_integer, results))):
            return result
        origin = self._origins.current()
        call = Call(operator, name, steps[0], steps[1], results)
        made = (
            self._steps(call) if tensors or name in torch_steps.RULES else map(_constant, results)
        )
        for tensor, step in zip(results, made, strict=True):
            if name == "lift_fresh":
                step = _constant(tensor)
            program.stamp(step, origin)
            if operator.is_view and name != "lift_fresh":
                memory.viewed(tensor, step)
            else:
                memory.write(tensor, step, unfilled)
        return result

    def _steps(self, call: Call) -> list[Step]:
        node = torch._C._current_autograd_node()
        if call.name == "exp" and node and node.name().startswith("Logsumexp"):
            # PyTorch's exp(x − logsumexp) loses an offset's digits, which must excuse no kernel.
            x = call.args[0].operands[0]
            axes = np.array(node._saved_dim, np.uint64).astype(np.int64).tolist()  # type: ignore[attr-defined]
            return [torch_steps.family("softmax", [x], axes or range(len(x.shape)), call.dtype)]
        return torch_steps.steps_of(call)

    def _check_reads(self, operator: Any, name: str, tensors: Sequence[torch.Tensor]) -> None:
        """A branch on floats is taken as it went. A number or a shape that they give can't be."""
        sizing = torch.Tag.dynamic_output_shape in operator.tags
        if name in ("index", "masked_select"):
            tensors = [x for x in tensors if x.dtype == torch.bool]
        if not sizing and torch.Tag.data_dependent_output not in operator.tags:
            return
        for x in tensors:
            if self.memory.storage(x).unfilled:
                raise _ValuesNeededError
            if self.memory.storage(x).varies and (
                sizing or (x.is_floating_point() and name != "equal")
            ):
                raise OpaqueError("it reads floats into Python, or a shape depends on them")

    def _is_huge(self, name: str, tensors: Sequence[torch.Tensor]) -> bool:
        storages = [self.memory.storage(x) for x in tensors]
        if not self.spares_memory or not any(each.varies for each in storages):
            return False
        sizes = [x.numel() for x in tensors]
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            sizes.append(tensors[-2].shape[:-1].numel() * tensors[-1].shape[-1])
        return max(sizes) >= HUGE or any(each.unfilled for each in storages)


class Origins:
    """Where each operator was called. One of a backward pass belongs to its forward line."""

    def __init__(self, entry: CodeType) -> None:
        """`entry` is the function of ours that calls the user's code."""
        self.entry = entry
        self._by_node: dict[int, Origin] = {}

    def current(self) -> Origin:
        if node := torch._C._current_autograd_node():
            return replace(self._by_node.get(node._sequence_nr(), Origin()), backward=True)
        frame: Any = sys._getframe()
        while frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_back:
            if frame.f_code is self.entry:
                return Origin()
            frame = frame.f_back
        origin = origin_of(frame.f_code.co_filename, frame.f_code, frame.f_lasti)
        self._by_node.setdefault(newest_node(), origin)
        return origin


def newest_node() -> int:
    """The number of the autograd node of the operator that is running, if it has one."""
    return torch._C._autograd._get_sequence_nr() - 1


def _is_integer(x: torch.Tensor) -> bool:
    return not x.is_floating_point() and not x.is_complex()


def _constant(x: torch.Tensor) -> Step:
    """Values that the code made from nothing, which were rounded to their dtype."""
    step = program.given(as_array(x).copy())
    return (
        step
        if _is_integer(x)
        else program.pointwise("cast", Kind.ARITHMETIC, np.copy, [step], dtype_of(x))
    )


def _refuse_randomness(operator: Any, args: Any, kwargs: Any) -> None:
    if torch.Tag.nondeterministic_seeded in operator.tags:
        declared = operator._schema.arguments
        given = {each.name: each.default_value for each in declared}
        given |= dict(zip(given, args, strict=False)) | kwargs
        if all(given.get(switch, True) for switch in ("dropout_p", "train", "training")):
            raise UsageError(
                f"The reference is random: it calls {operator.overloadpacket.__name__}. Put a "
                "module in eval(), or draw the random values outside and pass them as an argument."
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

        def promoted(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            return x.cpu().to(dtype) if x.is_floating_point() else x.cpu()

        if operator._overloadname == "dtype":  # mm(out_dtype=), which only a GPU has
            return operator.overloadpacket(*mapped(promoted, args[:-1]), **kwargs).to(args[-1])
        return operator(*mapped(promoted, args), **mapped(promoted, kwargs))


def _without_values(operator: Any, args: Any, kwargs: Any) -> Any:
    """Results of the right shapes, in memory that is never touched."""
    originals = {}

    def outline(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return torch.device("meta") if isinstance(x, torch.device) else x
        meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        originals[id(meta)] = x
        return meta

    def placed(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or id(x) in originals:
            return originals.get(id(x), x)
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    device = kwargs.get("device") or instances(torch.Tensor, args)[0].device
    outlines, named = mapped(outline, [args, kwargs])
    try:
        result = operator(*outlines, **named)
    except RuntimeError:
        raise _ValuesNeededError from None
    return tuple(mapped(placed, result)) if isinstance(result, tuple) else mapped(placed, result)


class _Escapes(TorchFunctionMode):
    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self.memory = memory

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in ESCAPES:
            with torch._C._DisableTorchDispatch():
                if self.memory.storage(args[0]).varies:
                    raise OpaqueError("it takes values out of PyTorch")
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """With no compiler in the way, and attention as its plain steps."""
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if bias := sys.modules.get("torch.nn.attention.bias"):
            # Its inherited constructor fails under any dispatch mode. It never uses its own values.
            bias.CausalBias.__new__ = lambda kind, *sizes, **named: kind._make_subclass(
                kind, torch.empty(0)
            )
            stack.callback(delattr, bias.CausalBias, "__new__")
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def _tensors(arguments: Sequence[Any]) -> list[Any]:
    def tensor(x: Any) -> Any:
        is_array = hasattr(x, "__array__") and not isinstance(x, torch.Tensor | np.generic)
        return as_tensor(np.asarray(x)) if is_array else x

    with torch.inference_mode(False):
        return list(map(tensor, arguments))


def record(
    call: Callable[..., Any], arguments: Sequence[Any], spares_memory: bool = True
) -> tuple[Tree, Program]:
    """Whatever the call changes in place is put back afterwards."""
    recorder, tensors = Recorder(spares_memory), _tensors(arguments)
    for place, argument in enumerate(tensors):
        for x in instances(torch.Tensor, argument):
            recorder.memory.add_argument(x, place)
    torch.clear_autocast_cache()
    try:
        with _eagerly(), _Escapes(recorder.memory), recorder:
            tree, results = flattened(call(*tensors))
    except _ValuesNeededError:
        tree = None
    except NotImplementedError as error:
        if "HigherOrderOperator" not in str(error):
            raise
        raise OpaqueError("it calls a higher-order operator") from None
    finally:
        recorder.memory.restore()
        torch.clear_autocast_cache()
    if tree is None and spares_memory:
        return record(call, arguments, spares_memory=False)
    if not all(isinstance(each, torch.Tensor | int) for each in results):
        raise OpaqueError("it returns something other than tensors")
    steps = [recorder.memory.read(torch.as_tensor(each)) for each in results]
    return tree, Program(steps)


class _Widening(Mode):
    """Every float is of one dtype, whatever the code casts to or holds."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype = dtype

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        changed = changed_by(operator, args, kwargs or {})

        def widened(x: Any) -> Any:
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                return (
                    x
                    if operator.is_view or any(x is each for each in changed)
                    else x.to("cpu", self.dtype)
                )
            return self.dtype if isinstance(x, torch.dtype) and x.is_floating_point else x

        _refuse_randomness(operator, args, kwargs or {})
        return operator(*mapped(widened, args), **mapped(widened, kwargs or {}))


def called(call: Callable[..., Any], arguments: Sequence[Any], dtype: str) -> Any:
    """Run code that can't be recorded, on arrays of this dtype."""
    tensors, default = _tensors(arguments), torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        with _eagerly(), torch._C._DisableAutocast(), _Widening(getattr(torch, dtype)):
            return call(*tensors)
    finally:
        torch.set_default_dtype(default)


def differentiated(
    call: Callable[..., Any], count: int, by: Sequence[int], weights: Sequence[Any] = ()
) -> Callable[..., Any]:
    """Takes `count` arguments and then a cotangent for each result, and returns the gradients."""

    def gradients(*given: Any) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            arguments, cotangents = list(given[:count]), given[count:]
            for at in by:
                if not arguments[at].requires_grad:
                    arguments[at] = arguments[at].clone().requires_grad_()
            # Copies, since autograd does not let it write to a leaf.
            _, results = flattened(
                call(*(x.clone() if at in by else x for at, x in enumerate(arguments)))
            )
            pairs = [
                (y, g.reshape(y.shape).to(y))
                for y, g in zip(results, cotangents, strict=True)
                if g is not None and y.requires_grad
            ]
            if not pairs:
                raise UsageError("The reference's result has no gradient, so none can be judged.")
            outputs, seeds = zip(*pairs, strict=True)
            inputs = [*(arguments[at] for at in by), *weights]
            return torch.autograd.grad(
                outputs, inputs, seeds, retain_graph=True, materialize_grads=True
            )

    return gradients
