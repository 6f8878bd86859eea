"""Run a model's trusted twin on the inputs that the model gets, and compare what the two return."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Linear, Module, functional
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from ..core.errors import describe
from ..core.records import SITE_LIMIT, Layer, ModelOutput
from ..core.thinning import Thinning
from ..recording.restoring import as_found
from ..recording.widening import Widening, WideOperands
from ..reports.text import percent
from .layers import AT_ONCE, FEW, float_tensors_in, keep_the_worst, row_errors
from .watching import Watcher, logits_in

MOST_TOKENS = 512  # rows of logits that are kept of a call, and compared


def plain_run(model: Module, args: Any, kwargs: Any, dtype: torch.dtype | None = None) -> Any:
    """It leaves no trace in the model, its inputs or the generators. A `dtype` widens each step."""

    def widened(x: torch.Tensor) -> torch.Tensor:
        return x.to(dtype, copy=True) if x.is_floating_point() else x

    with (
        _disable_current_modes(),
        torch.no_grad(),
        torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())),
        as_found(model, args, kwargs, watching=dtype is not None),
        contextlib.ExitStack() as widening,
    ):
        if dtype:
            widening.enter_context(torch._C._DisableAutocast())
            args, kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs))
            widening.enter_context(WideOperands(dtype))
            widening.enter_context(Widening(dtype))
        return model(*args, **kwargs)


@dataclass(frozen=True)
class Returned:
    """What is kept of a model's result: its logits, or else all its floats."""

    tensors: list[torch.Tensor]
    are_logits: bool
    loss: float

    @classmethod
    def of(cls, model: Module, result: Any, args: Any, kwargs: Mapping[str, Any]) -> "Returned":
        fields = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
        logits, mask = logits_in(result), kwargs.get("attention_mask")
        are_logits = logits is not None
        tensors = [x.detach() for x in float_tensors_in(logits if are_logits else result)]
        loss = float(fields["loss"]) if fields.get("loss") is not None else math.nan
        if are_logits and math.isnan(loss):
            loss = _next_token_loss(
                model, tensors[0], kwargs.get("input_ids", (*args, None)[0]), mask
            )
        # Nothing reads the rows that are padding.
        tensors = [
            x[mask.bool()] if x.ndim == 3 and x.shape[:2] == getattr(mask, "shape", None) else x  # type: ignore[union-attr]
            for x in tensors
        ]
        if are_logits:
            rows = tensors[0].reshape(-1, tensors[0].shape[-1])
            tensors = [rows[:: 1 + (len(rows) - 1) // MOST_TOKENS].clone()]
        return cls(tensors, are_logits, loss)

    def against(self, true: "Returned") -> ModelOutput | None:
        """None if the two have nothing in common."""
        both = zip(self.tensors, true.tensors, strict=False)
        pairs = [(x, wide.to(x.device)) for x, wide in both if x.shape == wide.shape and x.numel()]
        if not pairs:
            return None
        error = max(float(row_errors(*pair).mean()) for pair in pairs)
        if not self.are_logits:
            return ModelOutput(error)
        ((got, wide),), total = pairs, 0.0
        height = 1 + AT_ONCE // got.shape[-1]
        for some, others in zip(got.split(height), wide.split(height), strict=True):
            log_q, log_p = some.to(others).log_softmax(-1), others.log_softmax(-1)
            terms = (log_p.exp() * (log_p - log_q)).where(log_p > -80, 0)
            total += float(terms.nan_to_num(math.inf, math.inf).sum())
        agreement = float((got.argmax(-1) == wide.argmax(-1)).float().mean())
        return ModelOutput(error, max(total / len(got), 0), agreement, self.loss, true.loss)


def _next_token_loss(model: Module, logits: torch.Tensor, ids: Any, mask: Any) -> float:
    """Of a language model that is given several tokens. NaN for any other."""
    config = getattr(model, "config", None)
    generates = getattr(model, "can_generate", bool)() and not getattr(
        config, "is_encoder_decoder", 0
    )
    if not generates or getattr(ids, "shape", None) != logits.shape[:-1] or ids.shape[-1] < 2:
        return math.nan
    labels = ids.roll(-1, -1).index_fill(-1, ids.new_tensor(-1), -100)
    if getattr(mask, "shape", None) == ids.shape:
        labels = labels.where(mask.bool() & mask.bool().roll(-1, -1), -100)
    height = 1 + AT_ONCE // logits.shape[-1]
    parts = zip(logits.flatten(0, -2).split(height), labels.flatten().split(height), strict=True)
    total = sum(functional.cross_entropy(x.float(), y, reduction="sum") for x, y in parts)
    return float(total / (labels != -100).sum())


class Twins:
    """Runs a twin just before its namesake, and so from the model's own caches and tokens."""

    def __init__(
        self, watcher: Watcher, pairs: Mapping[Module, Module], dtype: torch.dtype
    ) -> None:
        """`pairs` has the twin of the model, and of any modules that are held to their own."""
        self.watcher, self.pairs, self.dtype = watcher, pairs, dtype
        self.layers: dict[str, Layer] = {}
        self.outputs: list[ModelOutput] = []  # of the model's calls
        self.first_call: tuple[Any, Any, Returned] | None = None  # with the twin's result
        self.obstacle = ""  # why the model's twin did not run
        self._waiting: list[Any] = []  # for each call that is under way, its twin's result
        self._calls = Thinning()

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self.pairs:
                before = module.register_forward_pre_hook(self._before, with_kwargs=True)
                after = module.register_forward_hook(self._after, with_kwargs=True)
                hooks.enter_context(before)
                hooks.enter_context(after)
            yield

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        self.watcher.paused = True
        try:
            with _disable_current_modes():
                yield
        finally:
            self.watcher.paused = False

    def _before(self, module: Module, args: Any, kwargs: Any) -> None:
        if self.watcher.paused:
            return
        self._waiting.append(None)
        if not self._calls.is_due(module):
            return
        with self.unwatched():
            try:
                true = plain_run(self.pairs[module], args, kwargs, self.dtype)
            except Exception as error:  # a port's layer may take other arguments than its namesake
                self.obstacle = describe(error) if module is self.watcher.model else self.obstacle
                return
            if module is self.watcher.model:
                true = Returned.of(module, true, args, kwargs)
                # The call may change a cache among its arguments, and a fix is tried on it again.
                self.first_call = self.first_call or (_copied(args), _copied(kwargs), true)
            self._waiting[-1] = true

    def _after(self, module: Module, args: Any, kwargs: Any, result: Any) -> None:
        if self.watcher.paused or (true := self._waiting.pop()) is None:
            return
        with self.unwatched():
            if module is self.watcher.model:
                output = Returned.of(module, result, args, kwargs).against(true)
                self.outputs += [output] if output else []
                return
            pairs = zip(float_tensors_in(result), float_tensors_in(true), strict=False)
            if isinstance(self.pairs[module], Linear) and true.numel() < FEW:
                return
            if errors := [row_errors(x, y).mean() for x, y in pairs if x.shape == y.shape][:1]:
                keep_the_worst(self.layers, Layer(self.watcher.names[module], float(errors[0])))

    def judged_layers(self) -> list[Layer]:
        """A module that is off because one within it is, is not to blame."""
        off = [name for name, layer in self.layers.items() if layer.error > SITE_LIMIT]
        innermost = [x for x in off if not any(other.startswith(f"{x}.") for other in off)]
        layers = dict(self.layers)
        for name in innermost:
            symptom = f"its result is {percent(layers[name].error)} off that of the trusted model's"
            layers[name] = Layer(name, layers[name].error, "fail", symptom=symptom)
        return list(layers.values())


def _copied(values: Any) -> Any:
    """Tensors within a graph can't be copied as they are."""
    detached = tree_map_only(torch.Tensor, torch.Tensor.detach, values)
    with contextlib.suppress(TypeError, RuntimeError):
        return copy.deepcopy(detached)
    return detached
