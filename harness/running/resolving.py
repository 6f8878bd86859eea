"""From settings to ops, with --reference and --like taken into account."""

import ast
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.dtypes import FORMATS
from ..core.errors import UsageError, choose
from ..core.naming import Target, dtype_name, parameters_of
from ..core.readers import REFERENCE
from ..core.settings import Settings
from ..implementations.adapters.inference import package_of
from ..implementations.adapters.python_functions import offered_keywords
from ..implementations.loading import is_python, load_task
from ..implementations.task_models import Task
from ..inputs.case import Case
from ..inputs.draw import Draw
from ..inputs.source import bounded
from ..ops import OPS, ops_of, with_gradients
from ..ops.op import Op
from ..references.examples import (
    argument_names,
    by_weights,
    example_op,
    holds_floats,
    tested_dtype,
    weights_of,
)
from ..references.lookup import function_of, load_examples, load_reference
from ..references.reference_ops import with_reference
from ..references.shaped import shaped

# A reference's first call has these sizes, which differ so that an output's shape shows its axes.
SAMPLE_ROWS, SAMPLE_N, SAMPLE_BATCH, SAMPLE_HEADS = 11, 13, 3, 2
RESOLVED_KEPT = 16
TASK_SETTINGS = ("dtype", "grad", "device", "max_rows", "range")  # those that shape its op
AXIS_KEYWORDS = ("dim", "axis")
COMPILED_ON_ROWS = ("softmax", "log_softmax", "logsumexp", "logcumsumexp")


def settled(settings: Settings) -> Settings:
    """With what the examples decide: the dtype, the device, and what a negative axis means."""
    if settings.task:
        return replace(settings, dtype=settings.dtype or ("float32",))
    if not settings.like:
        return settings
    examples = load_examples(settings.like)
    reference = function_of(settings.reference) if settings.reference else None
    dtype = settings.dtype or (tested_dtype([*examples, *weights_of(reference, examples)]),)
    rank = next((len(each.shape) for each in examples if dtype_name(each)), 0)
    axis = settings.axis
    if not settings.reference:
        if not -rank <= axis < rank:
            raise UsageError(f"--axis is {axis}, but the first example has {rank} axes.")
        axis = -1 if axis == rank - 1 or axis == -1 else axis % rank
    devices = (
        str(each.device)
        for each in examples
        if "torch" in map(package_of, type(each).__mro__) and dtype_name(each)
    )
    device = settings.device or next((each for each in devices if each != "cpu"), None)
    return replace(settings, dtype=dtype, axis=axis, device=device)


def with_itself_as_reference(target: Target, settings: Settings) -> Settings:
    """For --invariant on a model, or on other arguments than a softmax's one array."""
    first, *others = load_examples(settings.like or "")
    is_a_module = is_python(target) and hasattr(function_of(target), "named_parameters")
    if is_a_module or others or not holds_floats(first):
        return replace(settings, reference=REFERENCE("The target", target))
    return settings


def ops_for(settings: Settings) -> dict[str, Op]:
    """What these settings ask to be checked, by name."""
    if settings.task:
        kept = {name: getattr(settled(settings), name) for name in TASK_SETTINGS}
        return _task_ops(load_task(settings.task), Settings(**kept))
    if not settings.reference and not settings.like:
        return ops_of(settings)
    return _resolved(id(settings), settings)


@functools.lru_cache(RESOLVED_KEPT)
def _resolved(identity: int, settings: Settings) -> dict[str, Op]:
    """Equal settings may hold different functions of one name, so only the same ones share."""
    if not settings.reference:
        examples, axis = load_examples(settings.like or ""), settled(settings).axis
        plain = ops_of(replace(settings, grad=False, axis=-1)).values()
        found = [_within_ranges(_shaped(op, examples, axis), settings) for op in plain]
        return with_gradients(found, settings)
    op = _from_examples(settings) if settings.like else _from_op(settings)
    return _with_all_gradients(op, settings)


def _within_ranges(op: Op, settings: Settings) -> Op:
    free = [name for name, role in op.roles.items() if role.free]
    for name, _, _ in settings.range:
        choose("argument for --range", name, free)
    return replace(op, inputs=replace(op.inputs, fit=bounded(op.inputs.fit, settings.range)))


def _with_all_gradients(op: Op, settings: Settings) -> dict[str, Op]:
    op = _within_ranges(op, settings)
    ops = with_gradients([op], settings)
    if settings.grad and (weights := by_weights(op.forward or op)):
        ops[weights.name] = weights
    return ops


@functools.lru_cache(1)  # a task's weights can fill a gigabyte
def _task_ops(task: Task, settings: Settings) -> dict[str, Op]:
    from ..references.task_examples import examples_of, reference_of

    examples = examples_of(task, settings)
    reference, arguments = reference_of(task, settings), examples.arguments
    names, device = argument_names(reference, len(arguments)), settings.device
    op = example_op("task", reference, arguments, names, "torch", is_task=True, device=device)
    note = "; ".join(filter(None, (examples.note, op.inputs.note)))
    op = replace(op, inputs=replace(op.inputs, note=note, own_batch=examples.own))
    return _with_all_gradients(op, settings)


def _shaped(op: Op, examples: tuple[Any, ...], axis: int) -> Op:
    if axis != -1 and not op.signature.by_rows:
        raise UsageError(f"--axis does not apply to {op.name}.")
    return shaped(op, examples, axis)


def _value(text: Any) -> Any:
    """A parameter from the command line, where all is text."""
    try:
        return ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


def _loaded(
    settings: Settings, offered: Mapping[str, Any], own: Mapping[str, Any]
) -> Callable[..., Any]:
    """`own` are the parameters that mean nothing unless the reference takes them."""
    reference, taken = load_reference(settings.reference or "", offered)
    if unknown := [name for name in own if name not in taken]:
        raise UsageError(f"The reference has no keyword {unknown[0]} to take that parameter.")
    return reference


def _from_op(settings: Settings) -> Op:
    named = OPS[choose("op", settings.op[0], OPS)]
    own = {name: _value(value) for name, value in settings.params if name not in named.defaults}
    params: Any = tuple(pair for pair in settings.params if pair[0] not in own)
    (given,) = ops_of(replace(settings, params=params, grad=False)).values()
    op = given.forward or given
    reference = _loaded(settings, offered_keywords(op.signature, settings) | own, own)
    found = with_reference(
        op, reference, _sample(op, settings), settings.axis == 0, settings.device
    )
    # A kernel is asked for a loss for each row only if the reference gives one.
    unreduced = found.returns == op.returns
    keywords = {
        name: value for name, value in op.keywords.items() if unreduced or name != "reduction"
    }
    found = replace(found, params={**op.params, **own}, keywords=keywords)
    return found.differentiated(bool(given.signature.cotangents)) if given.forward else found


def _from_examples(settings: Settings) -> Op:
    examples = load_examples(settings.like or "")
    own = {name: _value(value) for name, value in settings.params}
    keywords: dict[str, Any] = {}
    if settings.axis != -1 or _needs_axis(function_of(settings.reference or ""), len(examples)):
        keywords |= dict.fromkeys(AXIS_KEYWORDS, settings.axis)
    if settings.causal:
        keywords |= {"causal": True, "is_causal": True}
    reference = _loaded(settings, keywords | own, own)
    names, device = argument_names(reference, len(examples)), settled(settings).device
    op = example_op("reference", reference, examples, names, device=device)
    return replace(op, params=own, keywords=keywords)


def _needs_axis(function: Any, count: int) -> bool:
    """Whether it has no axis of its own to fall back on."""
    if (declared := parameters_of(function)) is None:
        return count == 1 and getattr(function, "__name__", "") in COMPILED_ON_ROWS
    later = declared if inspect.isclass(function) else declared[count:]
    return any(each.name in AXIS_KEYWORDS and each.default in (None, each.empty) for each in later)


def _sample(op: Op, settings: Settings) -> Case:
    """Ordinary arguments, within the declared limits."""
    n = max(settings.n, default=min(SAMPLE_N, settings.max_n or SAMPLE_N))
    rows = n if settings.square else min(SAMPLE_ROWS, settings.max_rows or SAMPLE_ROWS)
    draw = Draw(np.random.default_rng(0), FORMATS["float32"], rows, n)
    with np.errstate(all="ignore"):
        x = draw.format.round(2 * draw.noise())
        sizes = {"batch": SAMPLE_BATCH, "heads": SAMPLE_HEADS}
        return op.inputs.fit(draw.format, op.drawn(draw, x, sizes), None)
