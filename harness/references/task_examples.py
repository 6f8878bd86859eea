"""A KernelBench task as a reference: its own examples, and a shorter batch for repeated calls."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..core.errors import UsageError, describe
from ..core.settings import Settings
from ..implementations.task_models import Task
from ..inputs.source import OwnBatch
from ..recording.operators import Mode
from .examples import LARGEST_ON_THE_HOST
from .lookup import seeded

# Values in the reference's largest step. A taller batch than gives this shows nothing new.
WANTED_STEP = 2**15
FEWEST_ITEMS = 4  # where they fit; a batch norm of fewer is all rounding


@dataclass(frozen=True)
class TaskExamples:
    arguments: tuple[Any, ...]  # for the repeated calls
    own: OwnBatch | None  # if those have a shorter batch than the task
    note: str


class _Sizes(Mode):
    """Finds the largest array that is computed. A view of a weight computes nothing."""

    largest = 0

    def called(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        if not operator.is_view:
            self.largest = max(self.largest, *map(_size, tree_leaves(result)), 0)
        return result


def _size(value: Any) -> int:
    return value.numel() if isinstance(value, torch.Tensor) else 0


def reference_of(task: Task, settings: Settings) -> Any:
    model, _ = task.build(task.model, settings)
    for module in model.modules():
        if module.training and hasattr(module, "track_running_stats"):
            # In training mode they do not touch the result, and a reference may keep no state.
            module.track_running_stats = False
            module.running_mean = module.running_var = None
    return model


def examples_of(task: Task, settings: Settings) -> TaskExamples:
    whole = _outlines(task, task.get_inputs)
    step, dtype = _largest_step(task, whole), settings.dtype[0]
    if not (name := _batch_variable(task, whole)):
        if settings.max_rows:
            raise UsageError(f"{task.path} has no batch that --max-rows could cut.")
        return TaskExamples(_drawn(task.get_inputs, dtype), None, "")
    each = math.ceil(step / task.namespace[name])
    own = min(task.namespace[name], settings.max_rows or task.namespace[name])
    items = max(WANTED_STEP // each, min(FEWEST_ITEMS, LARGEST_ON_THE_HOST // 4 // each), 1)
    items = own if own * each <= WANTED_STEP else min(own, 2 ** (items.bit_length() - 1))
    arguments = _drawn(_with(task.get_inputs, name, items), dtype)
    if items == own:
        return TaskExamples(arguments, None, "")
    draw = functools.partial(_drawn, _with(task.get_inputs, name, own), dtype)
    # Its arguments, and two of its largest arrays at one time.
    values = sum(map(_size, arguments)) * own // items + 2 * own * each
    batch = OwnBatch(draw, own, values * getattr(torch, dtype).itemsize)
    return TaskExamples(arguments, batch, f"its {name} of {own} was cut to {items} for the search")


def _drawn(get_inputs: Callable[[], Any], dtype: str) -> tuple[Any, ...]:
    with seeded():
        arguments = list(get_inputs())
    return tuple(
        x.to(getattr(torch, dtype)) if _size(x) and x.is_floating_point() else x for x in arguments
    )


def _with(function: Callable[[], Any], name: str, value: int) -> Callable[[], Any]:
    """The function, as it is with another value for one of its file's variables."""
    return FunctionType(function.__code__, function.__globals__ | {name: value})


def _outlines(task: Task, get_inputs: Callable[[], Any]) -> list[Any]:
    """Its results with shapes and no values, as some would fill gigabytes."""
    try:
        with torch.device("meta"):
            return list(get_inputs())
    except Exception:  # it reads a value, so it must have them
        try:
            with seeded():
                return [each.to("meta") if _size(each) else each for each in get_inputs()]
        except Exception as error:
            raise UsageError(f"The get_inputs() of {task.path} raised {describe(error)}") from None


def _largest_step(task: Task, arguments: Sequence[Any]) -> int:
    """If the reference reads a value, the largest up to there."""
    model, sizes = task.outline(), _Sizes()
    sizes.largest = max(map(_size, arguments), default=0)
    try:
        with sizes:
            model(*arguments)
    except Exception:
        return sizes.largest
    return sizes.largest


def _batch_variable(task: Task, whole: Sequence[Any]) -> str | None:
    """The file's variable that sets the first axis of arguments, and nothing else."""
    shapes = [tuple(each.shape) for each in whole if _size(each)]
    model = task.model
    readers = (task.namespace["get_init_inputs"], model.__init__, model.forward)
    read_elsewhere = {name for each in readers for name in _names_read_by(each)}
    for name in _names_read_by(task.get_inputs):
        own = task.namespace.get(name)
        if type(own) is not int or (own,) not in (each[:1] for each in shapes):
            continue
        cut = _outlines(task, _with(task.get_inputs, name, 1))
        cut_shapes = [tuple(each.shape) for each in cut if _size(each)]
        only_first = [each[1:] for each in cut_shapes] == [each[1:] for each in shapes]
        if only_first and cut_shapes != shapes and name not in read_elsewhere:
            return name
    return None


def _names_read_by(function: Any) -> Sequence[str]:
    return function.__code__.co_names if isinstance(function, FunctionType) else ()
