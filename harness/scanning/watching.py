"""Watch a model's operators as they run, unchanged, and gather the calls of its sites."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ..core.origins import Origin
from ..core.program import Kind, Program, Step
from ..core.thinning import Thinning
from ..implementations.adapters.compiled import is_within_compiled_code
from ..recording import fused
from ..recording.operators import (
    Mode,
    Origins,
    changed_by,
    instances,
    is_composite,
    is_plain,
    name_of,
    named,
    newest_node,
    results_of,
)
from .gathering import EXPONENTIALS, RANKINGS, SOFTMAXES, SiteCall, is_a_choice, scores_of
from .layers import Shadows, float_tensors_in
from .ledger import Ledger
from .tracking import WEIGHING, Operation, Tracker, is_view

GROWTH = 1.25  # of a site's largest score, past which a call is judged out of its turn
# Whole layers, of which only the result can be seen.
FUSED_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")


class Watcher(Mode):
    def __init__(
        self,
        model: torch.nn.Module,
        ledger: Ledger,
        shadows: Shadows | None,
        origins: Origins,
        grad: bool,
    ) -> None:
        """With no `shadows`, the layers are held to another model's, custom kernels and all."""
        super().__init__()
        self.model, self.ledger, self.origins, self.grad = model, ledger, origins, grad
        self.shadows = shadows
        self.on_leaving: Callable[[], None] = lambda: None  # a module
        self.paused = False  # while a twin runs
        self.dtypes: set[torch.dtype] = set()  # in which steps were done
        self.ran_compiled_code = self.ran_the_original = False
        self.tracker = Tracker()
        self.lineage = self.tracker.lineage
        self.names = {module: name for name, module in model.named_modules()}
        self.modules = [""]  # the calls that are under way
        self.open: list[SiteCall] = []
        self.members: weakref.WeakKeyDictionary[Step, SiteCall] = weakref.WeakKeyDictionary()
        self.absorbed: dict[SiteCall, SiteCall] = {}  # into which open call
        self.calls = Thinning()  # by site
        self.records: dict[object, float] = {}  # of each site's largest score
        # By autograd node: its module, and the call of a site that it is part of.
        self.node_modules: dict[int, str] = {}
        self.node_sites: dict[int, SiteCall] = {}
        self.backward: tuple[SiteCall, SiteCall] | None = None  # a forward call, and its gradient's
        self.went_back = False
        for weight in filter(is_plain, model.parameters()):
            self.lineage.storage(weight).is_weight = weight.ndim > 1
        for buffer in filter(is_plain, model.buffers()):
            self.lineage.storage(buffer).varies = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # Hooks on the modules themselves would turn off PyTorch's fused layers.
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            self,
        ):
            yield

    def forbid(self, weights: Iterable[torch.Tensor]) -> None:
        """Those of the model that this one is a copy of."""
        for weight in filter(is_plain, weights):
            self.lineage.storage(weight).is_the_originals = weight.is_floating_point()

    def close(self) -> None:
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            self._close(0)

    # Modules.

    def _is_own_call(self, module: torch.nn.Module) -> bool:
        """nn.Softmax, nn.Dropout and their like are part of their caller."""
        built_in = type(module).__module__.startswith("torch.nn") and module is not self.model
        return module in self.names and (not built_in or _has_parameters(module))

    def _enter(self, module: torch.nn.Module, args: Any) -> None:
        if self.paused:
            return
        if self.shadows and module in self.names:
            self.shadows.enter()
        if self._is_own_call(module):
            if len(self.modules) == 1:
                self.close()
                self.lineage.leave(self._is_kept)
                self.lineage.enter()
            self.modules.append(self.names[module])
            if _has_parameters(module):
                self.lineage.enter()

    def _leave(self, module: torch.nn.Module, args: Any, result: Any) -> None:
        if self.paused or module not in self.names:
            return
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            if self.shadows:
                self.shadows.leave(self.names[module], result)
            if not self._is_own_call(module):
                return
            if len(self.modules) == 2:
                self._returned(result)
            if _has_parameters(module):
                self._close(len(self.modules))
                self.lineage.leave(self._is_kept)
        self.modules.pop()
        self.on_leaving()

    def _returned(self, result: Any) -> None:
        """Logits that the model returns go into a softmax outside it."""
        if (logits := logits_in(result)) is not None and is_plain(logits):
            step, storage = self.lineage.read(logits), self.lineage.storage(logits)
            origin = storage.maker.origin if storage.maker else step.origin or Origin()
            call = self._opened(self.modules[-1], origin, step, storage.peak)
            call.kind = "logits"
            call.add(step, logits, storage.overflow)
        self._close(len(self.modules))
        self.check(result)

    def check(self, result: Any) -> None:
        """NaN in a result of the model is a fault, wherever it arose."""
        for x in float_tensors_in(result):
            if overflow := self.lineage.storage(x).overflow:
                self.ledger.spread(overflow)

    def _is_kept(self, step: Step) -> bool:
        """A backward pass works from the scores, and not from their rounded softmax."""
        return self.grad and step.kind is Kind.SOFTMAX and not step.is_backward

    # Operators.

    def called(self, operator: Any, args: Any, kwargs: Any) -> Any:
        node = torch._C._current_autograd_node()
        self.went_back |= bool(node)
        if node and not self.grad:
            return operator(*args, **kwargs)
        if is_composite(operator):
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        name, origin = name_of(operator), self.origins.current()
        self.ran_compiled_code = self.ran_compiled_code or is_within_compiled_code()
        if not self.shadows or node:
            return self._followed(operator, name, origin, args, kwargs)
        wide = self.shadows.operands(operator, name, args, kwargs)
        result = self._followed(operator, name, origin, args, kwargs)
        if wide and not self.shadows.follow(operator, origin, wide, args, kwargs, result):
            self._unseen(origin, f"it calls {name}")
        return result

    def _unseen(self, origin: Origin, why: str) -> None:
        if self.shadows:
            self.ledger.unseen(self.modules[-1], origin, why)

    def _followed(self, operator: Any, name: str, origin: Origin, args: Any, kwargs: Any) -> Any:
        node, operands = torch._C._current_autograd_node(), instances(torch.Tensor, [args, kwargs])
        if name in FUSED_LAYERS:
            result = operator(*args, **kwargs)
            self._fused_layer(operator, origin, args, kwargs, result)
            return result
        if fused.is_attention(name) and (
            unknown := fused.unfollowed(named(operator, args, kwargs))
        ):
            self._unseen(origin, f"its fused attention has {unknown}")
            return operator(*args, **kwargs)
        if operator.namespace == "higher_order" or not all(map(is_plain, operands)):
            if fused.is_attention(name) or name in (*SOFTMAXES, *EXPONENTIALS):
                self._unseen(origin, f"it calls {name} on a special kind of tensor")
            return operator(*args, **kwargs)
        if node and self.open and not self.backward:  # a training step has gone on to its gradient
            self._close(0)
        forward = self.node_sites.get(node._sequence_nr()) if node else None
        stepping = (forward or not node) and self.tracker.takes_steps(operator, name, operands)
        if is_view(operator) and not stepping and name != "lift_fresh":
            return operator(*args, **kwargs)
        read = self.tracker.read(args, kwargs) if stepping else None
        changed = changed_by(operator, args, kwargs)
        only_read = (x for x in operands if not any(x is each for each in changed))
        # Within one of its own functions, such as a CTC loss, PyTorch may fill an array unseen.
        written = (None,) if node else (None, origin)
        unwritten = any(self.lineage.storage(x).unwritten not in written for x in only_read)
        for x in changed:
            self.lineage.before_change(x)
        result = operator(*args, **kwargs)
        results = results_of(result, changed)
        if not results or not all(map(is_plain, results)):
            return result
        module = self.node_modules.get(node._sequence_nr(), "") if node else self.modules[-1]
        done = Operation(operator, name, args, kwargs, operands, results, module, origin)
        if unwritten and not is_view(operator) and "like" not in name and "new" not in name:
            self._unseen(origin, "it reads what code outside PyTorch has written")
        if not is_view(operator):
            self.dtypes.update(x.dtype for x in results)
            self.ran_the_original |= any(self.lineage.storage(x).is_the_originals for x in operands)
        steps = self.tracker.record(done, read)
        if self.grad and not node:
            self.node_modules[newest_node()] = module
        self._gather(done, instances(Step, read), steps, forward)
        return result

    def _fused_layer(
        self, operator: Any, origin: Origin, args: Any, kwargs: Any, result: Any
    ) -> None:
        operands, (first, *_) = instances(torch.Tensor, args), instances(torch.Tensor, result)
        earlier = next(
            filter(None, (self.lineage.storage(x).overflow for x in operands if is_plain(x))), None
        )
        self.dtypes.add(first.dtype)
        overflow = self.ledger.fused_layer(
            self.modules[-1], origin, operator, args, kwargs, first, earlier
        )
        if is_plain(first):
            self.lineage.storage(first).overflow = overflow

    # Sites.

    def _gather(
        self, done: Operation, read: Sequence[Step], steps: Sequence[Step], forward: SiteCall | None
    ) -> None:
        if not steps:
            for x in done.operands if done.name == "multinomial" else ():
                if sampler := self.members.get(self.lineage.read(x)):
                    sampler.names.add(done.name)
            return
        if forward:
            call: SiteCall | None = self._of_gradient(forward)
        else:
            call = self._continued(read) or self._started(done, read, steps)
        if not call:
            return
        call.names.add(done.name)
        compares = is_a_choice(steps[0]) and sum(each.varies for each in read) > 1
        if compares or done.name == "searchsorted":
            call.names.add("draw")
        ends_it = done.name in WEIGHING or fused.is_attention(done.name)
        for step, x in zip(steps, done.results, strict=False):
            overflow = self.lineage.storage(x).overflow
            outgrows_it = step.size > 4 * call.scores.size and not forward and not ends_it
            if done.is_view and (outgrows_it or not overflow):
                self.members[step] = call
            elif not outgrows_it:
                if step.holds_floats and done.name != "nll_loss_forward":
                    shortcuts = self.lineage.shortcuts
                    call.forget([each for each in _through_views(read) if each not in shortcuts])
                if step.holds_floats or is_a_choice(step):
                    call.add(step, x, overflow)
                if overflow or not ends_it:
                    self.members[step] = call

    def _continued(self, read: Sequence[Step]) -> SiteCall | None:
        """The open call that these steps are part of. Several become one."""
        members = (self.members[each] for each in read if each in self.members)
        reached = dict.fromkeys(self.absorbed.get(each, each) for each in members)
        calls = [each for each in reached if each in self.open]
        for other in calls[1:]:
            calls[0].absorb(other)
            self.open.remove(other)
            self.absorbed[other] = calls[0]
        return calls[0] if calls else None

    def _started(
        self, done: Operation, read: Sequence[Step], steps: Sequence[Step]
    ) -> SiteCall | None:
        if fused.is_attention(done.name):
            scores = fused.scores_behind(steps[0])
            call = self._opened(done.module, done.origin, scores, self.tracker.fact(read[0]).peak)
            call.kind = "attention"
            return call
        if done.name in SOFTMAXES | RANKINGS | EXPONENTIALS and read[0].varies and read[0].size > 1:
            peak = self.lineage.storage(done.operands[0]).peak
            call = self._opened(done.module, done.origin, scores_of(done.name, read[0]), peak)
            call.is_unshifted = done.name in EXPONENTIALS and call.scores is read[0]
            return call
        return None

    def _opened(self, module: str, origin: Origin, scores: Step, peak: float) -> SiteCall:
        key = module, origin
        record = self.records.get(key, 0)
        judged = self.calls.is_due(key) or peak > GROWTH * record
        self.records[key] = max(record, peak) if judged else record
        self.open.append(SiteCall(module, origin, scores, len(self.modules), judged))
        return self.open[-1]

    def _of_gradient(self, forward: SiteCall) -> SiteCall:
        if not self.backward or self.backward[0] is not forward:
            self._close(0)
            call = self._opened(
                forward.module, replace(forward.origin, backward=True), forward.scores, 0
            )
            call.kind, self.backward = f"{forward.described()} gradient", (forward, call)
        return self.backward[1]

    def _close(self, depth: int) -> None:
        """Judge the calls that began in this module call, or in one within it."""
        for call in [each for each in self.open if each.depth >= depth]:
            self.open.remove(call)
            if call.described():
                self.ledger.add(call, self.tracker)
                if self.grad and not call.origin.backward and call.kind != "logits":
                    self.node_sites |= dict.fromkeys(self._nodes(call), call)
            call.results = {}
        self.backward, self.absorbed = None, self.absorbed if self.open else {}

    def _nodes(self, call: SiteCall) -> list[int]:
        """Of its own steps, and of those that make its scores."""
        own = [step for step, each in self.members.items() if self.absorbed.get(each, each) is call]
        steps = [each for each in Program([*own, *call.results, call.scores]).steps if each.varies]
        before = Program([call.scores]).steps
        start = max((x.serial for x in before if x.kind is Kind.PRODUCT and x.varies), default=0)
        return [self.tracker.fact(each).node for each in steps if each.serial >= start]


def logits_in(result: Any) -> torch.Tensor | None:
    """A model's result of that name, as transformers has it."""
    fields = result if isinstance(result, Mapping) else {}
    logits = fields.get("logits", getattr(result, "logits", None))
    return logits if isinstance(logits, torch.Tensor) and logits.shape[-1:] > (1,) else None


def _has_parameters(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _through_views(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if step.kind is Kind.VIEW:
            yield from _through_views(step.operands)
