"""Enter each operator that has run into the lineage, and follow NaN from where it starts."""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..core import program
from ..core.origins import Origin
from ..core.program import Kind, Step
from ..implementations.outputs import as_array
from ..references.torch_memory import dtype_of
from ..references.torch_recorder import newest_node
from ..references.torch_steps import Call, instances, mapped, steps_of
from . import fused
from .lineage import Lineage, Overflow, by_a_layer

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "embedding")
ALONG_AN_AXIS = ("topk", "sort", "cat", "scatter", "max", "argmax")
RANGES = ("arange", "linspace")
LONGEST_CHAIN = 150  # of steps; past it a tensor counts as an input, as in a recurrent loop
LONGEST_TOTAL = 20_000  # likewise, for a single number
LARGE = 2**18  # values, which are not worked out whole for the sake of a far smaller result


@dataclass(frozen=True)
class Operation:
    """An operator's call, once it has run."""

    operator: Any
    name: str  # without the underscores around it
    args: Any
    kwargs: Mapping[str, Any]
    operands: Sequence[torch.Tensor]
    results: Sequence[torch.Tensor]
    module: str
    origin: Origin

    @property
    def is_view(self) -> bool:
        return is_view(self.operator)


@dataclass(frozen=True)
class Facts:
    """What is known of a step from the real run."""

    depth: int = 0  # the steps in a row that lead to it
    node: int = -1  # of autograd
    peak: float = 0.0  # the size of its largest value, or 0 if that is infinite


def is_view(operator: Any) -> bool:
    return bool(operator.is_view or operator is torch.ops.aten._unsafe_view.default)


def is_plain(x: torch.Tensor) -> bool:
    dense = x.layout == torch.strided and not (x.is_nested or x.is_quantized or x.is_meta)
    return dense and type(x) in (torch.Tensor, torch.nn.Parameter)


class Tracker:
    def __init__(self) -> None:
        self.lineage = Lineage()
        self.facts: weakref.WeakKeyDictionary[Step, Facts] = weakref.WeakKeyDictionary()

    def takes_steps(self, operator: Any, name: str, operands: Sequence[torch.Tensor]) -> bool:
        """Whether a call is to become steps. The results of any other are inputs."""
        storages = list(map(self.lineage.storage, operands))
        if is_view(operator):
            return bool(storages[0].steps)
        seeded = torch.Tag.nondeterministic_seeded in operator.tags and not fused.is_attention(name)
        unsteady = seeded or (torch.Tag.dynamic_output_shape in operator.tags and name != "index")
        weighty = name in (*PRODUCTS, "to_copy") and any(each.is_weight for each in storages)
        return not (unsteady or weighty or "empty" in name or name == "nll_loss_backward")

    def record(self, done: Operation, read: Any) -> list[Step]:
        """`read` has its arguments as steps, if it takes any. Returns those of its results."""
        steps = self._steps(done, read) if read else []
        depth = 1 + max((self.fact(each).depth for each in instances(Step, read)), default=0)
        for each in steps:
            program.stamp(each, done.origin)
        found = self._overflow(done, steps)
        for at, x in enumerate(done.results):
            storage, step = self.lineage.storage(x), steps[at] if at < len(steps) else None
            peak = storage.peak
            if not done.is_view:
                storage.overflow, storage.peak = found[at]
                self._describe(done, x, step)
            if (
                step
                and step.holds_floats
                and depth < (LONGEST_CHAIN if step.size > 1 else LONGEST_TOTAL)
            ):
                self.lineage.write(x, step, done.is_view)
            if step and step not in self.facts:
                self.facts[step] = Facts(
                    depth, newest_node(), peak if done.is_view else storage.peak
                )
                if _is_a_summary(done, x):
                    self.lineage.shortcuts[step] = x.clone()
        return steps

    def fact(self, step: Step) -> Facts:
        return self.facts.get(step, _NO_FACTS)

    def _describe(self, done: Operation, x: torch.Tensor, step: Step | None) -> None:
        storage, operands = self.lineage.storage(x), done.operands
        storage.unwritten = "empty" in done.name and x.numel() > 0
        if not step and any(self.lineage.storage(each).is_weight for each in operands):
            storage.is_weight = done.name == "to_copy"
            if done.name in ("mm", "addmm") and not done.kwargs:
                self.lineage.made_by(storage, by_a_layer(done.origin, x, operands))

    def _steps(self, done: Operation, read: Any) -> list[Step]:
        operator, name, (args, kwargs) = done.operator, done.name, read
        if fused.is_attention(name) or name == "nll_loss_forward":
            return fused.steps_of(
                name, fused.named(operator, done.args, done.kwargs), self.lineage.read
            )
        if not any(x.is_floating_point() for x in (*done.operands, *done.results)):
            return []
        if name in RANGES:  # positions, which their dtype may round
            true = operator(*done.args, **{**done.kwargs, "dtype": torch.float64, "device": "cpu"})
            given = program.given(as_array(true))
            return [
                program.pointwise(
                    "cast", Kind.ARITHMETIC, np.copy, [given], dtype_of(done.results[0])
                )
            ]
        full_name = operator.overloadpacket.__name__.removesuffix("_")
        steps = steps_of(Call(operator, full_name, args, kwargs, done.results))
        if name in ALONG_AN_AXIS and _is_along_rows(done):
            for step in steps:
                step.by_rows = len(step.shape) == done.operands[0].ndim
        return steps

    def _overflow(
        self, done: Operation, steps: Sequence[Step]
    ) -> list[tuple[Overflow | None, float]]:
        """For each result: where its NaN or +inf came from, if it has any; and its peak."""
        found: list[tuple[Overflow | None, float]] = []
        for at, x in enumerate(() if done.is_view else done.results):
            auxiliary = at > 0 and fused.is_attention(done.name) and "backward" not in done.name
            low, high = (0, 0) if "empty" in done.name or auxiliary else _range(x)
            # Elsewhere −inf is a mask.
            if high < math.inf and (low > -math.inf or done.name not in PRODUCTS):
                found.append((None, max(high, -low) if low > -math.inf else 0))
                continue
            earlier = (self.lineage.storage(each).overflow for each in done.operands)
            others = [each for each in done.operands if each is not x]
            given = not all(_range(each)[1] < math.inf for each in others) or not done.operands
            own = Overflow(done.module, done.name, dtype_of(x), done.origin, steps, given)
            found.append((next(filter(None, earlier), own), 0))
        return found

    def read(self, args: Any, kwargs: Any) -> Any:
        return mapped(
            lambda x: self.lineage.read(x) if isinstance(x, torch.Tensor) else x, [args, kwargs]
        )


_NO_FACTS = Facts()


def _is_a_summary(done: Operation, x: torch.Tensor) -> bool:
    """Whether a result is far smaller than a large operand, which it takes all of to work out."""
    if done.is_view or done.name in (*PRODUCTS, "nll_loss_forward") or x.numel() > LARGE:
        return False
    return any(each.numel() > max(LARGE, 8 * x.numel()) for each in done.operands)


def _range(x: torch.Tensor) -> tuple[float, float]:
    if not x.is_floating_point() or not x.numel() or x.element_size() == 1:
        return 0, 0
    low, high = x.aminmax()
    return low.item(), high.item()


def _is_along_rows(done: Operation) -> bool:
    axis, first = fused.named(done.operator, done.args, done.kwargs).get("dim"), done.operands[0]
    alike = all(x.shape[:-1] == first.shape[:-1] for x in done.operands)
    return alike and axis in (-1, first.ndim - 1)
