"""What any watcher of PyTorch's operators needs to know of a call: its parts, and its place."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..core.origins import Origin, origin_of

OWN_NAMESPACES = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional")
_SEQUENCES = (list, tuple)
_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))


class Mode(TorchDispatchMode):
    """A subclass sees each operator in `called`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under it, and importing the compiler takes seconds

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.called(operator, args, kwargs or {})

    def called(self, operator: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


def name_of(operator: Any) -> str:
    """Without the underscore of an in-place one. A custom operator's has its namespace."""
    if operator.namespace not in OWN_NAMESPACES:
        return f"{operator.namespace}::{operator.name().rpartition(':')[2]}"
    name: str = operator.overloadpacket.__name__
    return name.strip("_") if name.startswith("__") else name.removesuffix("_")


def dtype_of(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def is_dense(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_nested or x.is_quantized)


def is_plain(x: torch.Tensor) -> bool:
    """Whether its values lie in its own storage. A subclass that has its own operators' may not."""
    wraps = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return is_dense(x) and not x.is_meta and not wraps


@functools.cache
def is_composite(operator: Any) -> bool:
    """As a rule autograd has taken these apart already, but not under inference mode."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return hasattr(operator, "_schema") and bool(operator.has_kernel_for_dispatch_key(key))


def is_random(operator: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return False
    given = named(operator, args, kwargs)
    return all(given.get(switch, True) for switch in ("dropout_p", "train", "training"))


def named(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name, with their defaults."""
    given = {each.name: each.default_value for each in operator._schema.arguments}
    return given | dict(zip(given, args, strict=False)) | dict(kwargs)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """An operator's arguments or results, with each single one changed."""
    if isinstance(value, _SEQUENCES):
        return [mapped(change, each) for each in value]
    if isinstance(value, dict):
        return {key: mapped(change, each) for key, each in value.items()}
    return change(value)


def with_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return mapped(lambda each: change(each) if isinstance(each, torch.Tensor) else each, value)


def instances(kind: type, value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, _SEQUENCES):
        return [found for each in value for found in instances(kind, each)]
    return [value] if isinstance(value, kind) else []


@functools.cache
def _changed_places(operator: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that it writes to."""
    declared = operator._schema.arguments if hasattr(operator, "_schema") else ()
    # Batch norm changes its running statistics without declaring it.
    hidden = "batch_norm" in str(operator) and "backward" not in str(operator)
    return [
        (at, each.name)
        for at, each in enumerate(declared)
        if (each.alias_info and each.alias_info.is_write) or (hidden and "running" in each.name)
    ]


def changed_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    places = _changed_places(operator)
    given = [args[at] if at < len(args) else kwargs.get(name) for at, name in places]
    return instances(torch.Tensor, given) if given else []


def results_of(result: Any, changed: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    returned = instances(torch.Tensor, result)
    return returned + [each for each in changed if not any(each is other for other in returned)]


class Origins:
    """Where each operator was called. One of a backward pass belongs to its forward line."""

    _replayed: Origin | None = None

    @classmethod
    @contextlib.contextmanager
    def replaying(cls, origin: Origin) -> Iterator[None]:
        """Meanwhile, an operator belongs to the line that first called it."""
        cls._replayed = origin
        try:
            yield
        finally:
            cls._replayed = None

    def __init__(self, entry: CodeType) -> None:
        """`entry` is the function of ours that calls the user's code."""
        self.entry = entry
        self._by_node: dict[int, Origin] = {}

    def current(self) -> Origin:
        if self._replayed:
            return self._replayed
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
