"""Run a model once in each dtype, under the watcher."""

import contextlib
import copy
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..core.errors import UsageError, describe
from ..core.records import SCAN, Cell, Site, Verdict
from ..core.settings import Settings
from ..implementations.outputs import as_array
from ..references.torch_memory import dtype_of
from ..references.torch_recorder import Origins
from .ledger import Ledger
from .lineage import by_a_cast
from .tracking import is_plain
from .watching import Watcher

NO_SITE = (
    "no softmax, logsumexp, attention or top-k ran, and no result is named logits. Code outside "
    "PyTorch's operators can't be seen"
)
COMPILED = (
    "Its compiled parts were run as plain PyTorch, so the compiler's own steps are not judged."
)
FEWEST_LEVELS = 8  # distinct values in a buffer whose repeats show that it was rounded


def scan_once(
    name: str,
    target: str | None,
    model: Any,
    inputs: Any,
    dtype: str | None,
    settings: Settings,
    progress: Callable[[float], None],
) -> Cell:
    """With a `dtype`, it is a copy of the model that runs."""
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"scan takes a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(inputs, torch.Tensor | tuple | list | Mapping) and not callable(inputs):
        raise UsageError(
            "inputs is a tensor, a tuple of arguments, a dictionary of keywords, or a function "
            f"that takes the model and runs it; not {type(inputs).__name__}."
        )
    start, reason, left = time.perf_counter(), "", itertools.count(1)
    running, modules = _converted(model, dtype) if dtype else model, len(list(model.modules()))
    ledger = Ledger(dtype, lambda: progress(min(1.0, next(left) / modules)))
    watcher = Watcher(running, ledger, Origins(_run.__code__), settings.grad)
    _note_rounded_buffers(watcher, model, running)
    if dtype and callable(inputs):
        running.register_forward_pre_hook(
            lambda _, *given: _cast(watcher, given, dtype), with_kwargs=True
        )
    elif dtype:
        inputs = _cast(watcher, dict(inputs) if isinstance(inputs, Mapping) else inputs, dtype)
    try:
        with _uncompiled():
            _run(watcher, running, inputs, settings.grad)
    except UsageError:
        raise
    except Exception as error:
        reason = f"the model raised {describe(error)}"
    sites = tuple(ledger.rows.values())
    verdict, reason = _verdict(sites, reason, settings.grad)
    own = next((dtype_of(each) for each in model.parameters() if each.is_floating_point()), "")
    compiled = any(hasattr(e, "_orig_mod") or e._compiled_call_impl for e in model.modules())
    return Cell(
        name,
        SCAN,
        dtype
        or next((each.dtype for each in sites if each.dtype.endswith("16")), own or "float32"),
        target,
        settings,
        verdict,
        reason,
        sites=sites,
        seconds=time.perf_counter() - start,
        notes=(COMPILED,) * bool(compiled),
    )


def _verdict(sites: tuple[Site, ...], obstacle: str, grad: bool) -> tuple[Verdict, str]:
    if any(each.verdict == "fail" for each in sites):
        return "fail", obstacle
    untested = (
        f"in {each.module or 'the model'}, {each.symptom}"
        for each in sites
        if each.verdict == "untested"
    )
    reason = obstacle or next(untested, "") or ("" if sites else NO_SITE)
    if grad and not reason and not any(each.kind.endswith("gradient") for each in sites):
        reason = "no backward pass went through any site"
    return "untested" if reason else "pass", reason


def _run(watcher: Watcher, model: torch.nn.Module, inputs: Any, grad: bool) -> None:
    weights = [each for each in model.parameters() if each.requires_grad]
    with watcher.watching():
        if callable(inputs):
            result = inputs(model)
        else:
            args = (
                ()
                if isinstance(inputs, Mapping)
                else (inputs,)
                if isinstance(inputs, torch.Tensor)
                else inputs
            )
            with torch.set_grad_enabled(grad):
                result = model(*args, **inputs if isinstance(inputs, Mapping) else {})
        watcher.close()
        gradients = [each.grad for each in weights] if grad else []
        if grad and not watcher.went_back:
            given = [
                x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.requires_grad
            ]
            gradients = _gradients(result, [*weights, *given])
    watcher.check([result, gradients])


def _gradients(result: Any, leaves: list[torch.Tensor]) -> list[Any]:
    """Of the loss if there is one, and else for a seeded cotangent. It leaves `.grad` alone."""
    outputs = [y for y in tree_leaves(result) if isinstance(y, torch.Tensor) and y.grad_fn]
    outputs = [y for y in outputs if not y.ndim][:1] or outputs[:1]
    if not outputs or not leaves:
        return []
    (y,), generator = outputs, torch.Generator().manual_seed(0)
    with torch._C._DisableTorchDispatch():
        noise = torch.randn(y.shape, generator=generator) / y.numel() ** 0.25
        cotangent = (noise if y.ndim else torch.ones(())).to(y)
    return list(torch.autograd.grad(y, leaves, cotangent, allow_unused=True))


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    compiler = "torch._dynamo" in sys.modules
    stance = torch.compiler.set_stance("force_eager") if compiler else contextlib.nullcontext()
    with stance, warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Using `torch.compile.module.` when there are global hooks"
        )
        yield


def _converted(model: torch.nn.Module, dtype: str) -> torch.nn.Module:
    """As a deep copy and then `to`, without a second set of wide weights on the way."""
    copies: dict[int, Any] = {}
    for x in (each for each in (*model.parameters(), *model.buffers()) if each.is_floating_point()):
        cast = x.detach().to(getattr(torch, dtype), copy=True)
        is_parameter = isinstance(x, torch.nn.Parameter)
        copies[id(x)] = torch.nn.Parameter(cast, x.requires_grad) if is_parameter else cast
    try:
        return copy.deepcopy(model, copies)
    except (TypeError, RuntimeError) as error:
        raise UsageError(
            f"dtype needs a copy of the model, but that raised {describe(error)}"
        ) from None


def _cast(watcher: Watcher, inputs: Any, dtype: str) -> Any:
    def cast(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point() or dtype_of(x) == dtype:
            return x
        # A mask at the lowest value of its dtype stays at the lowest.
        lowest, narrow = torch.finfo(x.dtype).min, getattr(torch, dtype)
        result = x.to(narrow).masked_fill(x == lowest, torch.finfo(narrow).min)
        watcher.lineage.storage(result).maker = by_a_cast(result, x.detach(), is_buffer=False)
        return result

    return tree_map_only(torch.Tensor, cast, inputs)


def _note_rounded_buffers(
    watcher: Watcher, model: torch.nn.Module, running: torch.nn.Module
) -> None:
    """A table of biases or positions may have lost its values to a narrow dtype."""
    for original, x in zip(model.buffers(), running.buffers(), strict=True):
        if not is_plain(x) or not x.is_floating_point() or x.element_size() > 2:
            continue
        true = original if original.element_size() > 2 else _before_rounding(x)
        if true is not None and not torch.equal(true.clamp(min=-1e4), x.to(true).clamp(min=-1e4)):
            watcher.lineage.storage(x).maker = by_a_cast(x, true, is_buffer=True)


def _before_rounding(x: torch.Tensor) -> torch.Tensor | None:
    """A ramp that has turned into stairs was rounded, and is smoothed again. All else is exact."""
    values = as_array(torch.atleast_1d(x)).astype(np.float32)
    rises, spacing = (
        np.abs(np.diff(values)),
        np.ldexp(torch.finfo(x.dtype).eps, np.frexp(values)[1] - 1),
    )
    flat, least = (rises == 0) & (values[..., 1:] != 0), rises == spacing[..., 1:]
    if min(flat.sum(), least.sum()) < FEWEST_LEVELS or len(np.unique(values)) < FEWEST_LEVELS:
        return None
    noise = np.random.default_rng(0).random(values.shape, np.float32) - np.float32(0.5)
    return torch.from_numpy(values + spacing * noise * (values != 0)).reshape(x.shape).to(x.device)
