"""Leave the user's arguments, buffers, caches and gradients as they were found."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .operators import Mode, changed_by, instances, is_dense
from .storages import Storages, is_whole, whole_of

DEEPEST = 3  # objects within objects, callables aside: a cache holds layers, which hold tensors


@contextlib.contextmanager
def as_found(*things: Any, watching: bool = True) -> Iterator[None]:
    """Put back what is changed meanwhile, in these things and in all that they hold.

    While `watching`, any other tensor that an operator overwrites comes back too. That would keep
    compiled code from running, so without it the things' tensors are copied at the start.
    """
    undo = _Undo()
    undo.note(things, DEEPEST)
    if not watching:
        for x in undo.tensors:
            if not isinstance(x, torch.nn.Parameter):
                undo.keep_values(x)
    try:
        with undo if watching else contextlib.nullcontext():
            yield
    finally:
        with torch.no_grad(), _disable_current_modes():
            for action in reversed(undo.actions):
                action()


class _Undo(Mode):
    def __init__(self) -> None:
        super().__init__()
        self.actions: list[Callable[[], object]] = []
        self.tensors: list[torch.Tensor] = []
        self._needs_a_copy = Storages(lambda x: True)
        self._noted: set[int] = set()

    def called(self, operator: Any, args: Any, kwargs: Any) -> Any:
        changed = changed_by(operator, args, kwargs)
        for x in changed:
            self.keep_values(x)
        result = operator(*args, **kwargs)
        if not getattr(operator, "is_view", False) or operator is torch.ops.aten.lift_fresh.default:
            for x in filter(is_dense, instances(torch.Tensor, result)):
                self._needs_a_copy[x] = False
        return result

    def keep_values(self, x: torch.Tensor) -> None:
        if is_dense(x) and self._needs_a_copy[x]:
            self._needs_a_copy[x] = False
            with _disable_current_modes():
                values = x.data if is_whole(x) else whole_of(x).data
                restore = torch.inference_mode(x.is_inference())(values.copy_)
                self.actions.append(functools.partial(restore, values.clone()))

    def note(self, thing: Any, depth: int) -> None:
        """Remember which attributes, items and gradients it has."""
        if isinstance(thing, str | int | float | None) or id(thing) in self._noted:
            return
        self._noted.add(id(thing))
        if isinstance(thing, torch.Tensor):
            self.tensors.append(thing)
            if thing.requires_grad and (thing.is_leaf or thing.retains_grad):
                self.actions.append(functools.partial(setattr, thing, "grad", thing.grad))
            return
        if type(thing) in (dict, list):
            self.actions.append(functools.partial(_refill, thing, thing.copy()))
        is_object = not isinstance(thing, dict | list | tuple) and not callable(thing)
        if depth or not is_object:
            for part in _parts(thing):
                self.note(part, depth - is_object)


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, dict):
        return list(thing.values())
    if isinstance(thing, list | tuple):
        return list(thing)
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if inspect.ismethod(thing):
        return [thing.__self__]
    if inspect.isfunction(thing) and hasattr(thing, "__wrapped__"):
        return [thing.__wrapped__]
    is_code = inspect.isroutine(thing) or inspect.isclass(thing) or inspect.ismodule(thing)
    return [] if is_code or not hasattr(thing, "__dict__") else [vars(thing)]


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
        return
    for key in container.keys() - contents.keys():
        del container[key]
    container.update(contents)
