"""An op's formula, from which its true values, its budgets and its gradient are derived."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..budgets.bounded import Arithmetic, Bounded
from ..budgets.precision import Precision
from ..budgets.reverse import gradient
from ..core.dtypes import Array
from ..core.program import Program
from ..formula import tanh
from ..inputs.case import Case
from ..oracle.plain import Plain

if TYPE_CHECKING:
    from .op import Op

# From an output's signed errors to the share of a second budget.
SecondCheck = Callable[[Array], Array]


@dataclass(frozen=True)
class Formula:
    # From the forward op, with its parameters, and its arguments by name, to its outputs.
    outputs: Callable[["Op", Mapping[str, Any]], Sequence[Bounded]]
    second_check: Callable[[Case], SecondCheck | None] = lambda case: None
    ieee: bool = False  # 0 × inf is NaN, as in a user's code, and not a zero weight's 0

    def bounds(
        self, op: "Op", arithmetic: Arithmetic, arrays: Mapping[str, Array]
    ) -> Sequence[Bounded]:
        arithmetic = replace(arithmetic, backward=bool(op.forward), ieee=self.ieee)
        arguments: dict[str, Any] = {
            name: arithmetic.argument(arrays[name], place, bool(role.dtype))
            if role.holds_floats
            else arrays[name]
            for place, (name, role) in enumerate(op.roles.items())
        }
        if not op.forward:
            return self.outputs(op, arguments)
        arguments |= {name: arguments[name].tracking() for name in op.gradient_inputs}
        cotangents = [arguments.pop(name) for name in op.signature.cotangents]
        outputs = self.outputs(op.forward, arguments)
        cotangents = cotangents or [arithmetic.exact(np.ones(each.shape)) for each in outputs]
        return gradients(
            outputs,
            cotangents,
            [arguments[name] for name in op.gradient_inputs],
            op.signature.by_rows,
        )

    def record(self, op: "Op", precision: Precision, case: Case) -> Program:
        outputs = self.bounds(op, Arithmetic(Plain, precision, recording=True), case.arrays)
        return Program([each.step for each in outputs])


def gradients(
    outputs: Sequence[Bounded],
    cotangents: Sequence[Bounded],
    inputs: Sequence[Bounded],
    by_rows: bool,
) -> list[Bounded]:
    """What is outside the domain has no gradient to enforce either."""
    arithmetic = outputs[0].arithmetic
    cotangents = [g.reshape(y.shape) for y, g in zip(outputs, cotangents, strict=True)]
    if arithmetic.recording:
        return gradient(outputs, cotangents, inputs)
    if arithmetic.ieee:
        outside = (np.isinf(y.slack) | np.isnan(y.value.rough) for y in outputs)
        pairs = zip(cotangents, outside, strict=True)
        cotangents = [
            g.allowing(np.where(free, np.inf, 0)) if free.any() else g for g, free in pairs
        ]
    found = gradient(outputs, cotangents, inputs)
    # The single steps see to their own rows.
    if (
        by_rows
        and not arithmetic.ieee
        and not outputs[0].claim
        and np.isinf(outputs[0].slack).any()
    ):
        slack = outputs[0].slack.reshape(*outputs[0].shape[:1], -1)
        return [found[0].allowing(np.where(np.isinf(slack).any(-1, keepdims=True), np.inf, 0))]
    return found


def capped(x: Bounded, softcap: float) -> Bounded:
    return softcap * tanh(x / softcap)


def scaled(x: Bounded, softcap: float | None, temperature: float) -> Bounded:
    if softcap is not None:
        x = capped(x, softcap)
    return x if temperature == 1 else x / temperature
