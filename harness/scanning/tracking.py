"""Enter each operator that has run into the lineage, and follow NaN from where it starts."""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..core import program
from ..core.arrays import numbers
from ..core.origins import Origin
from ..core.program import Kind, Step
from ..recording import fused
from ..recording.operators import dtype_of, instances, named, newest_node, with_tensors
from ..recording.torch_calls import PRODUCTS, Call
from ..recording.torch_steps import steps_of
from .lineage import FirstOverflow, Lineage, by_a_layer, with_float64

WEIGHING = {*PRODUCTS, "embedding"}  # the operators that take a layer's weights
RANGES = ("arange", "linspace")
LONGEST_CHAIN = 150  # of steps; past it a tensor counts as an input, as in a recurrent loop
LONGEST_TOTAL = 20_000  # likewise, for a single number
LARGEST_WHOLE = 2**18  # values that are worked out for the sake of a far smaller result


@dataclass(frozen=True)
class Operation:
    """An operator's call, once it has run."""

    operator: Any
    name: str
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


class Tracker:
    def __init__(self) -> None:
        self.lineage = Lineage()
        self.facts: weakref.WeakKeyDictionary[Step, Facts] = weakref.WeakKeyDictionary()

    def takes_steps(self, operator: Any, name: str, operands: Sequence[torch.Tensor]) -> bool:
        """Whether a call is to become steps. The results of any other are inputs."""
        storages = list(map(self.lineage.storage, operands))
        if is_view(operator):
            return bool(storages[0].steps)
        tags = operator.tags
        is_random = torch.Tag.nondeterministic_seeded in tags and not fused.is_attention(name)
        shape_may_change = torch.Tag.dynamic_output_shape in tags and name != "index"
        reads_weights = name in (*WEIGHING, "_to_copy") and any(x.is_weight for x in storages)
        has_no_rule = "empty" in name or "::" in name or name == "nll_loss_backward"
        return not (is_random or shape_may_change or reads_weights or has_no_rule)

    def record(self, done: Operation, read: Any) -> list[Step]:
        """`read` has its arguments as steps, if it takes any. Returns those of its results."""
        steps = self._steps(done, read) if read else []
        for step in steps:
            program.stamp(step, done.origin)
        if not done.is_view:
            self._describe_new_values(done, steps)
        depth = 1 + max((self.fact(each).depth for each in instances(Step, read)), default=0)
        for x, step in zip(done.results, steps, strict=False):
            if step.holds_floats and depth < (LONGEST_CHAIN if step.size > 1 else LONGEST_TOTAL):
                self.lineage.write(x, step, done.is_view)
            if step not in self.facts:
                self.facts[step] = Facts(depth, newest_node(), self.lineage.storage(x).peak)
                if _is_a_summary(done, x):
                    self.lineage.shortcuts[step] = x.clone()
        return steps

    def fact(self, step: Step) -> Facts:
        return self.facts.get(step, _NO_FACTS)

    def _describe_new_values(self, done: Operation, steps: Sequence[Step]) -> None:
        """In the storage of each result: its peak, any overflow, and the layer that made it."""
        # A result may overwrite an operand, so all are looked at before any storage changes.
        found = [self._overflow_and_peak(done, at, steps) for at in range(len(done.results))]
        for at, x in enumerate(done.results):
            storage = self.lineage.storage(x)
            storage.overflow, storage.peak = found[at]
            storage.unwritten = done.origin if "empty" in done.name and x.numel() else None
            if at >= len(steps) and any(self.lineage.storage(y).is_weight for y in done.operands):
                storage.is_weight = done.name == "_to_copy"  # as under autocast
                if done.name in ("mm", "addmm") and not done.kwargs:
                    self.lineage.made_by(storage, by_a_layer(done.origin, x, done.operands))

    def _steps(self, done: Operation, read: Any) -> list[Step]:
        operator, name, (args, kwargs) = done.operator, done.name, read
        device = with_float64(done.results[0].new_empty(0)).device
        call = Call(operator, name, args, kwargs, done.results, device)
        if fused.is_attention(name):
            return fused.steps_of(call)
        if name == "nll_loss_forward":
            return [self._summed_loss(named(operator, done.args, done.kwargs))]
        if not any(x.is_floating_point() for x in (*done.operands, *done.results)):
            return []
        if name in RANGES:  # positions, which their dtype may round
            true = operator(*done.args, **{**done.kwargs, "dtype": torch.float64, "device": device})
            given = [program.given(true)]
            return [program.pointwise("cast", Kind.ARITHMETIC, program.same, given, call.dtype)]
        return steps_of(call)

    def _summed_loss(self, given: Mapping[str, Any]) -> Step:
        """nll_loss, from the log-probabilities at the labels. The others are too many to keep."""
        x, labels = torch.atleast_2d(given["self"]), given["target"].reshape(-1)
        kept = labels != given["ignore_index"]
        picked = x.gather(1, (labels * kept).long()[:, None])[:, 0].where(kept, 0)
        weights = kept if given["weight"] is None else kept * given["weight"][labels * kept]
        weights = with_float64(weights).double()
        shape = () if given["reduction"] else tuple(given["target"].shape)

        def loss(log_p: torch.Tensor) -> torch.Tensor:
            terms: torch.Tensor = -log_p * weights
            unreduced_mean_and_sum = terms, terms.sum() / weights.sum(), terms.sum()
            return unreduced_mean_and_sum[given["reduction"]].reshape(shape)

        return Step("sum", Kind.SUM, loss, [self.lineage.read(picked)], shape, dtype_of(x))

    def _overflow_and_peak(
        self, done: Operation, at: int, steps: Sequence[Step]
    ) -> tuple[FirstOverflow | None, float]:
        """Of one result: where its NaN or +inf came from, if it has any; and its largest size."""
        x = done.results[at]
        is_a_statistic = at > 0 and fused.is_attention(done.name) and "backward" not in done.name
        if "empty" in done.name or is_a_statistic:  # which may hold anything
            return None, 0
        low, high = _range(x)
        if high < math.inf and low > -math.inf:
            return None, max(high, -low)
        if high < math.inf and done.name not in WEIGHING:  # its −inf is a mask
            return None, 0
        for operand in done.operands:
            if earlier := self.lineage.storage(operand).overflow:
                return earlier, 0
        others = [each for each in done.operands if each is not x]
        was_given = not done.operands or not all(_range(each)[1] < math.inf for each in others)
        return FirstOverflow(done.module, done.name, dtype_of(x), done.origin, steps, was_given), 0

    def read(self, args: Any, kwargs: Any) -> Any:
        return with_tensors(self.lineage.read, [args, kwargs])


_NO_FACTS = Facts()


def _is_a_summary(done: Operation, x: torch.Tensor) -> bool:
    """Whether a result is far smaller than a large operand, which it takes all of to work out."""
    if done.is_view or done.name in (*WEIGHING, "nll_loss_forward") or x.numel() > LARGEST_WHOLE:
        return False
    return any(each.numel() > max(LARGEST_WHOLE, 8 * x.numel()) for each in done.operands)


def _range(x: torch.Tensor) -> tuple[float, float]:
    if not x.is_floating_point() or not x.numel() or x.element_size() == 1:
        return 0, 0
    low, high = numbers(*x.aminmax())
    return low, high
