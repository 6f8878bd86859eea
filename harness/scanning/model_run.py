"""Run a model once in one dtype, under the watcher and beside its twin."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from ..core.errors import UsageError, describe
from ..core.origins import raised_at
from ..core.records import SCAN, Cell, ModelOutput
from ..core.settings import Settings
from ..implementations.adapters.compiled import eagerly
from ..recording.operators import Origins, dtype_of
from ..recording.restoring import as_found
from . import casting
from .fixes import fix_for
from .layers import Shadows, float_tensors_in
from .ledger import Ledger
from .twins import Returned, Twins, plain_run
from .watching import Watcher

NO_SITE = (
    "no softmax, logsumexp, attention or top-k ran, and no result is named logits. Code outside "
    "PyTorch's operators can't be seen"
)
COMPILED = "Its output is that of its compiled code. Sites and layers were judged in plain PyTorch."
NOT_CAST = (
    "its copy in {0} did not run, or not all of it. That happens where code is bound to the "
    "original, as compiled and traced code is. Cast the model to {0} first, and scan that"
)


def scan_once(
    name: str,
    model: Any,
    inputs: Any,
    dtype: str | None,
    settings: Settings,
    against: Any = None,
    progress: Callable[[float], None] = lambda share: None,
) -> Cell:
    """With another `dtype` than its own, it is a copy of the model that runs."""
    _check(model, inputs, against)
    start, left = time.perf_counter(), itertools.count(1)
    run = ModelRun(model, inputs, dtype, against, settings.grad)
    count = len(run.watcher.names)
    run.watcher.on_leaving = lambda: progress(min(1.0, next(left) / count))
    with warnings.catch_warnings(action="ignore"):
        run.watch()
        cell = run.judged(Cell(name, SCAN, run.dtype_name(), None, settings, "untested"))
    return replace(cell, seconds=time.perf_counter() - start)


def _check(model: Any, inputs: Any, against: Any) -> None:
    for each in (model, model if against is None else against):
        if not isinstance(each, Module):
            raise UsageError(f"scan takes a torch.nn.Module, not {type(each).__name__}.")
    if not isinstance(inputs, torch.Tensor | tuple | list | Mapping) and not callable(inputs):
        raise UsageError(
            "inputs is a tensor, a tuple of arguments, a dictionary of keywords, or a function "
            f"that takes the model and runs it; not {type(inputs).__name__}."
        )


class ModelRun:
    def __init__(
        self, model: Module, inputs: Any, dtype: str | None, against: Module | None, grad: bool
    ) -> None:
        self.original, self.inputs, self.dtype, self.against = model, inputs, dtype, against
        self.model, originals = casting.converted(model, dtype) if dtype else (model, {})
        floats = (*self.model.parameters(), *(() if dtype else tree_leaves(inputs)))
        sizes = [x.element_size() for x in floats if torch.is_tensor(x) and x.is_floating_point()]
        is_narrow = dtype.endswith("16") if dtype else min(sizes, default=4) < 4
        wide = torch.float32 if is_narrow or against else torch.float64
        shadows = None if against else Shadows(wide, originals)
        self.watcher = Watcher(self.model, Ledger(dtype), shadows, Origins(_run.__code__), grad)
        self.twins = Twins(self.watcher, self._pairs(), wide)
        self.obstacle = ""  # to its running as it was meant to
        casting.note_rounded_buffers(self.watcher.lineage, model, self.model)

    def _pairs(self) -> dict[Module, Module]:
        if self.against is None:
            return {self.model: self.original}
        trusted = dict(self.against.named_modules())
        own = ((name.replace("_orig_mod.", ""), x) for name, x in self.model.named_modules())
        return {module: trusted[name] for name, module in own if name in trusted}

    def watch(self) -> None:
        model, inputs, dtype = self.model, self.inputs, self.dtype
        if not callable(inputs):
            inputs = self._cast(dict(inputs) if isinstance(inputs, Mapping) else inputs)
        if model is not self.original:
            self.watcher.forbid(self.original.parameters())
        # In this order, the watcher's own operators do not pass through the mode that undoes.
        with eagerly(), self.watcher.watching(), as_found(self.original, self.inputs):
            try:
                with self._hooked():
                    _run(self.watcher, model, inputs)
            except UsageError:
                raise
            except (Exception, SystemExit) as error:
                place = raised_at(error)
                where = f", at {place}" if place else ""
                self.obstacle = f"the model raised {describe(error)}{where}"
        was_compiled = any(each._compiled_call_impl for each in self.original.modules())
        is_bound = model is not self.original and (self.watcher.ran_the_original or was_compiled)
        if dtype and (is_bound or getattr(torch, dtype) not in self.watcher.dtypes):
            self.obstacle = self.obstacle or NOT_CAST.format(dtype)

    def _cast(self, inputs: Any) -> Any:
        if not self.dtype or self.watcher.paused:
            return inputs
        return casting.cast_inputs(self.watcher.lineage, inputs, self.dtype)

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            if not isinstance(self.model, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(self.twins.hooked())
            if self.dtype and callable(self.inputs):
                register = self.model.register_forward_pre_hook
                hooks.enter_context(register(lambda _, *given: self._cast(given), with_kwargs=True))
            yield

    def dtype_name(self) -> str:
        narrow = (x.dtype for x in self.watcher.ledger.rows.values() if x.dtype.endswith("16"))
        own = (dtype_of(x) for x in self.model.parameters() if x.is_floating_point())
        return self.dtype or next(itertools.chain(narrow, own), "float32")

    def _output_again(self) -> ModelOutput | None:
        """Of its first call, with nothing watching: compiled code then runs compiled."""
        assert self.twins.first_call
        args, kwargs, true = self.twins.first_call
        args, kwargs = self._cast((args, kwargs))
        result = plain_run(self.model, args, kwargs)
        return Returned.of(self.model, result, args, kwargs).against(true)

    def judged(self, cell: Cell) -> Cell:
        watcher, twins, outputs = self.watcher, self.twins, self.twins.outputs
        layers = watcher.shadows.layers.values() if watcher.shadows else twins.judged_layers()
        cell = replace(cell, sites=tuple(watcher.ledger.rows.values()), layers=tuple(layers))
        if watcher.ran_compiled_code and twins.first_call and not self.obstacle:
            try:
                outputs = [*filter(None, [self._output_again()])]
                cell = replace(cell, notes=(COMPILED,))
            except Exception as error:
                self.obstacle = f"its compiled code raised {describe(error)}"
        cell = replace(cell, output=max(outputs, key=lambda each: each.harm, default=None))
        verdicts = {x.verdict for x in cell.sites} | {x.verdict for x in cell.layers}
        if "fail" in verdicts or (cell.output and cell.output.harm > 1):
            return replace(cell, verdict="fail", reason=self.obstacle, fix=self._fix(cell))
        reason = self.obstacle or self._doubt(cell)
        return replace(cell, verdict="untested" if reason else "pass", reason=reason)

    def _doubt(self, cell: Cell) -> str:
        """Why a run in which nothing failed would still be no pass."""
        for site in (each for each in cell.sites if each.verdict == "untested"):
            return f"in {site.module or 'the model'}, {site.symptom}"
        if self.twins.obstacle:
            return f"its wide twin raised {self.twins.obstacle}"
        if not cell.output and (self.against or self.watcher.ran_compiled_code):
            return "it returned nothing that could be compared with its twin's result"
        if not cell.sites and not self.against:
            return NO_SITE
        if self.watcher.grad and not any(each.kind.endswith("gradient") for each in cell.sites):
            return "no backward pass went through any site"
        return ""

    def _fix(self, cell: Cell) -> Any:
        if not cell.output or self.obstacle or not cell.dtype.endswith("16") or cell.notes:
            return None
        errors = {x.module: x.error for x in cell.layers if x.verdict == "fail"}
        for site in (each for each in cell.sites if each.verdict == "fail"):
            errors[site.module] = max(site.error, site.input_error, errors.get(site.module, 0))
        suspects = sorted(errors, key=errors.__getitem__, reverse=True)
        if "" in errors and cell.layers:  # its logits, which the last layers make
            suspects += [each.module for each in cell.layers if each.module][-1:]
        return fix_for(self.model, suspects, cell.dtype, cell.output.harm, self._output_again)


def _run(watcher: Watcher, model: Module, inputs: Any) -> None:
    if callable(inputs):
        result = inputs(model)
    else:
        args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
        with torch.set_grad_enabled(watcher.grad):
            result = model(*[args] if isinstance(args, torch.Tensor) else args, **kwargs)
    watcher.close()
    weights = [each for each in model.parameters() if each.requires_grad and watcher.grad]
    gradients = [each.grad for each in weights]
    if watcher.grad and not watcher.went_back:
        given = [x for x in float_tensors_in(inputs) if x.requires_grad]
        gradients = _gradients(result, [*weights, *given])
    watcher.close()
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
