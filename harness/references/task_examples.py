"""A KernelBench task as a reference, with examples that are small enough to search."""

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
from ..recording.operators import Mode
from .examples import LARGEST_STEP, LARGEST_TASK_STEP
from .lookup import seeded

# Values in the reference's largest step. A taller batch than gives this shows nothing new.
WANTED_STEP = 2**15
FEWEST_ITEMS = 4  # where they fit; a batch norm of fewer is all rounding


@dataclass(frozen=True)
class Examples:
    arguments: tuple[Any, ...]
    note: str  # how they differ from the task's own


class _Sizes(Mode):
    """Finds the largest array that is computed. A view of a weight computes nothing."""

    largest = 0

    def called(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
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


def examples_of(task: Task, dtype: str) -> Examples:
    """Raises UsageError if they are too large even with one item in the batch."""
    whole = _outlines(task, task.get_inputs)
    get_inputs, step, note = task.get_inputs, _largest_step(task, whole), ""
    if step > WANTED_STEP and (name := _batch_variable(task, whole)):
        own = task.get_inputs.__globals__[name]
        each = math.ceil(step / own)
        items = max(WANTED_STEP // each, min(FEWEST_ITEMS, LARGEST_STEP // 4 // each), 1)
        items = min(own, 2 ** (items.bit_length() - 1))
        get_inputs = _with(task.get_inputs, name, items)
        step = _largest_step(task, _outlines(task, get_inputs))
        note = f"the task's {name} of {own} was cut to {items}" if items < own else ""
    if step > LARGEST_TASK_STEP:
        raise UsageError(
            f"{task.path} computes an array of {step:,} values"
            f"{' even at a batch of 1' if note else ', and has no batch to cut'}. The search takes "
            f"{LARGEST_TASK_STEP:,}, so make the sizes in the file smaller."
        )
    with seeded():
        arguments = list(get_inputs())
    floats = (isinstance(each, torch.Tensor) and each.is_floating_point() for each in arguments)
    cast = (
        each.to(getattr(torch, dtype)) if is_float else each
        for each, is_float in zip(arguments, floats, strict=True)
    )
    return Examples(tuple(cast), note)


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
    model, sizes = task.outline(), _Sizes()  # type: ignore[no-untyped-call]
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
    variables = task.get_inputs.__globals__
    for name in task.get_inputs.__code__.co_names:
        if type(own := variables.get(name)) is not int or (own,) not in (s[:1] for s in shapes):
            continue
        cut = _outlines(task, _with(task.get_inputs, name, 1))
        cut_shapes = [tuple(each.shape) for each in cut if _size(each)]
        only_first = [each[1:] for each in cut_shapes] == [each[1:] for each in shapes]
        in_weights = name in task.get_init_inputs.__code__.co_names
        if only_first and cut_shapes != shapes and not in_weights:
            return name
    return None
