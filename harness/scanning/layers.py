"""Judge each layer of a running model, by repeating its own steps in a wider dtype.

Each result that a module computes has a shadow. What it is given, and what its children return,
has none: it is taken as it is. So a shadow shows the error of that module's own steps alone.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..core.arrays import numbers
from ..core.origins import Origin
from ..core.program import Kind
from ..core.records import SITE_LIMIT, Layer
from ..recording import fused
from ..recording.operators import (
    changed_by,
    dtype_of,
    instances,
    is_plain,
    is_random,
    mapped,
    name_of,
    results_of,
)
from ..recording.storages import Place, Storages, is_whole, whole_of
from ..recording.torch_calls import KINDS, PRODUCTS
from ..reports.text import percent
from .faults import words
from .gathering import SOFTMAXES
from .tracking import is_view

AT_ONCE = 2**20  # values that are compared
FEW = 8  # so few sums may all cancel by chance, which makes any rounding large beside them
WITNESSES = 16  # values of a result, by which a write from outside PyTorch is noticed


def row_errors(got: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
    """Each row's error as a share of its own size, so that one huge token hides no others."""
    width = true.shape[-1] if true.ndim > 1 else true.numel()
    tables = (x.reshape(-1, width).split(1 + AT_ONCE // width) for x in (got, true))
    shares = []
    for some, wide in zip(*tables, strict=True):
        off, size = (some - wide).norm(dim=-1), wide.norm(dim=-1)
        if not (off + size).isfinite().all():
            # One or two masks at the dtype's lowest value overflow, which changes nothing.
            masks = (wide / torch.finfo(got.dtype).min).double()
            is_mask = ((masks - masks.round().clamp(1, 2)).abs() < 0.01) | (masks == math.inf)
            wide = wide.where(~is_mask, some).double()
            off = (some - wide).where(some != wide, 0).nan_to_num(math.inf).norm(dim=-1)
            size = wide.nan_to_num(0, 0, 0).norm(dim=-1)
        size = size.clamp(min=size.mean()) if width < FEW else size
        shares.append((off / size.clamp(min=torch.finfo(got.dtype).tiny)).clamp(max=1))
    return torch.cat(shares)


def float_tensors_in(result: Any) -> list[torch.Tensor]:
    tensors = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
    return [x for x in tensors if is_plain(x) and x.is_floating_point() and x.numel()]


@dataclass
class Shadow:
    """Of one storage."""

    values: torch.Tensor  # flat
    witnesses: torch.Tensor  # some of the real values, as the last step left them


@dataclass(frozen=True)
class ShadowedStep:
    """With the least and the largest value of its result, and then some others."""

    origin: Origin
    name: str
    real: torch.Tensor
    wide: torch.Tensor

    @property
    def overflows(self) -> bool:
        """Where both hold -inf, that is a mask."""
        least, largest = self.real[:2].isfinite().tolist()
        return not largest or (not least and bool(self.wide[0].isfinite()))

    @property
    def is_off(self) -> bool:
        return (
            self.real.shape == self.wide.shape
            and row_errors(self.real, self.wide).item() > SITE_LIMIT
        )


@dataclass
class ModuleCall:
    shadows: Storages[Shadow | None] = field(default_factory=lambda: Storages(lambda x: None))
    steps: list[ShadowedStep] = field(default_factory=list)


class Shadows:
    def __init__(self, dtype: torch.dtype, weights: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """`dtype` is that of the shadows. `weights` has the originals of those that were cast."""
        self.dtype, self.layers = dtype, dict[str, Layer]()
        self._calls = [ModuleCall()]
        self._originals: Storages[torch.Tensor | None] = Storages(lambda x: None)
        for narrow, original in weights.items():
            if narrow.stride() == original.stride() and is_whole(original):
                self._originals[narrow] = whole_of(original)

    def enter(self) -> None:
        self._calls.append(ModuleCall())

    def _shadow(self, x: torch.Tensor) -> torch.Tensor | None:
        shadows = self._calls[-1].shadows
        shadow = shadows[x]
        if shadow and not torch.equal(_witnesses(x), shadow.witnesses):
            shadow = shadows[x] = None
        values = shadow.values if shadow else self._originals[x]
        return None if values is None else Place.of(x).within(values)

    def operands(self, operator: Any, name: str, args: Any, kwargs: Any) -> Any:
        """The wide arguments of a call that is about to be made. None if it needs no shadow."""
        is_custom, tensors = "::" in name, instances(torch.Tensor, [args, kwargs])
        if not is_custom and (is_view(operator) or not all(map(is_plain, tensors))):
            return None
        shadows = {id(x): self._shadow(x) for x in tensors if is_plain(x) and x.is_floating_point()}
        changed = changed_by(operator, args, kwargs)
        has_shadows = any(x is not None for x in shadows.values())
        # A site answers for its softmax, and the wide run follows the real run's choices.
        taken_as_it_is = (
            name in SOFTMAXES
            or fused.is_attention(name)
            or name.endswith(("_like", "empty", "zeros", "ones", "full", "_local_scalar_dense"))
            or KINDS.get(name) is Kind.CHOICE
            or (KINDS.get(name) is Kind.MOVE and not has_shadows)
            or not shadows
            or is_random(operator, args, kwargs)
        )
        if taken_as_it_is and not is_custom:
            for x in changed:
                self._calls[-1].shadows[x] = None
            return None

        def wide(x: Any) -> Any:
            if isinstance(x, torch.dtype) and x.is_floating_point:
                return self.dtype
            if not isinstance(x, torch.Tensor):
                return x
            if id(x) not in shadows:
                return x.clone() if any(x is each for each in changed) else x
            shadow = shadows[id(x)]
            return (x if shadow is None else shadow).to(
                self.dtype, copy=any(x is c for c in changed)
            )

        if operator.namespace == "higher_order":  # its other arguments are code
            return [*map(wide, args)], kwargs
        return mapped(wide, [args, kwargs])

    def follow(
        self, operator: Any, origin: Origin, wide: Any, args: Any, kwargs: Any, result: Any
    ) -> bool:
        """Repeat a call that has been made. False if it is a custom one that can't be repeated."""
        results = results_of(result, changed_by(operator, args, kwargs))
        if not (floats := float_tensors_in(results)):
            return True
        try:
            shadows = results_of(operator(*wide[0], **wide[1]), changed_by(operator, *wide))
        except Exception:
            shadows = [None] * len(results)  # type: ignore[list-item]
        call = self._calls[-1]
        for x, shadow in zip(results, shadows, strict=False):
            if any(x is each for each in floats):
                self._keep(x, shadow)
        if shadows[0] is None:
            return operator.namespace == "aten"
        if floats[0] is results[0] and shadows[0].shape == results[0].shape:
            summaries = _summary(results[0]), _summary(shadows[0])
            call.steps.append(ShadowedStep(origin, name_of(operator), *summaries))
        return True

    def _keep(self, x: torch.Tensor, wide: torch.Tensor | None) -> None:
        shadows, place = self._calls[-1].shadows, Place.of(x)
        if wide is None or wide.shape != x.shape:
            shadows[x] = None
            return
        if is_whole(x) and is_whole(wide) and wide.stride() == x.stride():
            values = whole_of(wide)
        else:
            earlier = shadows[x]
            values = earlier.values if earlier else whole_of(x).to(self.dtype, copy=True)
            place.within(values).copy_(wide)
        shadows.forget_the_dead()
        shadows[x] = Shadow(values, _witnesses(x))

    def leave(self, module: str, result: Any) -> None:
        pairs = [(x, self._shadow(x)) for x in float_tensors_in(result)]
        call = self._calls.pop()
        if call.steps and call.steps[-1].name in PRODUCTS:  # as of a gate, for one token
            pairs = [(x, shadow) for x, shadow in pairs if x.numel() >= FEW]
        errors = [row_errors(x, shadow) for x, shadow in pairs if shadow is not None]
        if not errors:
            return
        mean = max(numbers(*(each.mean() for each in errors)))
        layer, worst_row = Layer(module, mean), max(numbers(*(each.max() for each in errors)))
        if worst_row > SITE_LIMIT:
            layer = _blamed(layer, call)
        keep_the_worst(self.layers, layer)


def keep_the_worst(layers: dict[str, Layer], layer: Layer) -> None:
    known = layers.get(layer.module, layer)
    layers[layer.module] = max(known, layer, key=lambda x: (x.verdict == "fail", x.error))


def _witnesses(x: torch.Tensor) -> torch.Tensor:
    flat = whole_of(x)
    return flat[:: 1 + len(flat) // WITNESSES].nan_to_num()


def _summary(x: torch.Tensor) -> torch.Tensor:
    flat = x.reshape(-1) if x.is_contiguous() else x[(0,) * (x.ndim - 1)]
    return torch.cat([torch.stack(x.aminmax()), flat[:: 1 + len(flat) // WITNESSES]])


def _blamed(layer: Layer, call: ModuleCall) -> Layer:
    """An overflow is a fault if it changes any row. Rounding has to change the rows as a whole."""
    overflow = next((step for step in call.steps if step.overflows), None)
    if not call.steps or (not overflow and layer.error <= SITE_LIMIT):
        return layer
    step = overflow or next((step for step in call.steps if step.is_off), call.steps[-1])
    dtype, name = dtype_of(step.real), words(step.origin, step.name)
    how = f"leaves {dtype}'s range" if overflow else f"is done in {dtype}"
    return replace(
        layer,
        verdict="fail",
        cause="overflow" if overflow else "low-precision",
        line=step.origin.place,
        step=step.origin.expression,
        symptom=f"its result is {percent(layer.error)} off, as {name} {how}",
    )
