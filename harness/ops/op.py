"""An op: how it is called, what it should return, where its inputs come from, and its logits."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ..budgets.bounded import Bounded
from ..budgets.precision import Precision
from ..core.dtypes import Array, Format, wide
from ..core.program import Opaque, Program
from ..core.signatures import Shape, Signature
from ..inputs.case import Case
from ..inputs.draw import Draw
from ..inputs.roles import Cotangent, LogitRows, Role
from ..inputs.source import Arrays, Sizes, Source
from .derived import Formula, scaled
from .views import Argument, LogitView

OPS: dict[str, "Op"] = {}
# Every op on logits takes these, and its formula gets softcap·tanh(x / softcap) / temperature.
SCALING: dict[str, Any] = {"softcap": None, "temperature": 1.0}


class Expect(Protocol):
    """What an op should return: a `Formula`, or a user's reference."""

    def record(self, op: "Op", precision: Precision, case: Case) -> Program | Opaque:
        """How its outputs come about. Raises RefusedError if it does not take these arguments."""


@dataclass(frozen=True)
class Op:
    name: str
    roles: Mapping[str, Role]
    returns: Mapping[str, str]  # each output's axes, with spaces between
    expect: Expect
    inputs: Source = field(default_factory=Source)
    logits: LogitView | None = field(default_factory=Argument)  # None if it can't be given any

    defaults: Mapping[str, Any] = field(default_factory=dict)  # of its parameters
    params: Mapping[str, Any] = field(default_factory=dict)  # those that were given
    # Brings the other fields into line with the parameters, where they depend on them.
    adaptation: Callable[["Op"], "Op"] = lambda op: op
    gradient_inputs: tuple[str, ...] = ("x",)  # what --grad differentiates by
    gradient_name: str = ""  # by default, its own name and _grad
    forward: "Op | None" = None  # the op that this one differentiates
    accurate: bool = False  # whether it has the accurate grade
    effort: int = 1  # how many times a softmax's work it takes to judge a logit
    rows_interact: bool = False  # though it has a result for each row

    # As in Signature.
    keywords: Mapping[str, Any] = field(default_factory=dict)
    shape: Shape = ()
    lengths: Mapping[str, int] = field(default_factory=dict)
    literals: Mapping[int, str] = field(default_factory=dict)
    integer_outputs: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    result_keys: tuple[Any, ...] | None = None

    @cached_property
    def signature(self) -> Signature:
        return Signature(
            self.name,
            {name: role.axes for name, role in self.roles.items()},
            {name: tuple(axes.split()) for name, axes in self.returns.items()},
            dtypes={name: role.dtype for name, role in self.roles.items() if role.dtype},
            params=self.params,
            keywords=self.keywords,
            forward=self.forward.signature if self.forward else None,
            gradient_inputs=self.gradient_inputs if self.forward else (),
            others={
                other.name: tuple(other.returns["y"].split())
                for other in OPS.values()
                if self.logits and [*other.roles] == [*self.roles] and "y" in other.returns
            },
            shape=self.shape,
            lengths=self.lengths,
            literals=self.literals,
            integer_outputs=self.integer_outputs,
            weights=self.weights,
            result_keys=self.result_keys,
        )

    @cached_property
    def pooled(self) -> bool:
        """Whether it is judged as a whole, and not row by row."""
        (axes, *more) = self.signature.returns.values()
        whole = self.rows_interact or bool(more) or axes[:1] != ("rows",)
        return whole or bool(self.forward and self.forward.pooled)

    @property
    def is_built_in(self) -> bool:
        """Whether it has our own formula, and so the parameters of ours."""
        forward = self.forward or self
        return forward.name in OPS and OPS[forward.name].expect is forward.expect

    @cached_property
    def logit_names(self) -> tuple[str, ...]:
        return tuple(name for name, role in self.roles.items() if isinstance(role, LogitRows))

    @cached_property
    def values(self) -> dict[str, Any]:
        """Of all its parameters, given or not."""
        return {**self.defaults, **self.params}

    def given(self, params: Mapping[str, Any]) -> "Op":
        """This op under parameters that have been checked."""
        if self.forward:
            return self.forward.given(params).differentiated(bool(self.signature.cotangents))
        changed = [name for name, value in params.items() if value != self.defaults[name]]
        op = replace(
            self,
            params=params,
            roles={name: role.given(params) for name, role in self.roles.items()},
            accurate=self.accurate and not changed,
            effort=self.effort + len(set(changed) & {*SCALING, "label_smoothing"}),
        )
        return self.adaptation(op)

    def differentiated(self, cotangents: bool = True) -> "Op":
        """The gradient op. With no cotangent among its arguments, that is 1."""
        group = max(role.group for role in self.roles.values())
        added = {
            f"g_{name}" if len(self.returns) > 1 else "g": Cotangent(axes, group)
            for name, axes in self.returns.items()
            if cotangents and name not in self.integer_outputs
        }
        returns = {f"d{name}": self.roles[name].names for name in self.gradient_inputs}
        if len(returns) == 1 and "y" not in self.roles:
            returns = {"y": returns.popitem()[1]}
        return replace(
            self,
            name=self.gradient_name or f"{self.name}_grad",
            roles={**self.roles, **added},
            returns=returns,
            forward=self,
            effort=self.effort * (2 if cotangents else 1),
            integer_outputs=(),
        )

    # Its cases.

    @property
    def view(self) -> LogitView:
        """For code that runs only where the op has logits."""
        assert self.logits
        return self.logits

    def visible(self, case: Case) -> Array:
        """The logits, with −inf where they are hidden.

        With no logits, it is all that the search draws, as one row: enough to tell a hard case.
        """
        if not self.logits:
            roles = (self.forward or self).roles.items()
            drawn = [wide(case[name]).ravel() for name, role in roles if role.free]
            return np.concatenate([np.zeros(0 if drawn else 1), *drawn])[None]
        table, hidden = self.logits.table(case), self.logits.hidden(case)
        return table if hidden is None else np.where(hidden, -np.inf, table)

    def drawn(self, draw: Draw, x: Array, sizes: Sizes | None = None) -> Case:
        """A case with these logits, and random values in the other arguments."""
        around = self.inputs.around_logits
        return self.completed(
            draw, around(draw, x) if around else self.view.holding(x, sizes or {})
        )

    def sampled(self, draw: Draw, sampler: str, sizes: Sizes) -> Case:
        return self.completed(draw, self.inputs.samplers[sampler](draw, sizes))

    def plain(self, format: Format, x: Array) -> Case:
        """A case with these logits, if it has any, and fixed and revealing values elsewhere."""
        return self.completed(format, self.logits.plainly_holding(x) if self.logits else {})

    def completed(self, source: Draw | Format, arrays: Arrays) -> Case:
        """Add the arguments that are missing: random ones from a Draw, and otherwise plain."""
        case = Case(self.roles, arrays)
        sizes = {**self.lengths, **case.sizes}
        for name in (name for name in self.roles if name not in arrays):
            role = self.roles[name]
            shape = tuple(sizes[axis] for axis in role.axes)
            if isinstance(role, Cotangent) or not self.logits:  # it does not go with the logits
                columns = shape[-1] if len(shape) > 1 else 1
                x = np.empty((math.prod(shape) // columns, columns))
            else:
                x = arrays["x"] if "x" in arrays else self.logits.table(case)
            if isinstance(source, Draw):
                table = role.draw(replace(source, rows=len(x), n=x.shape[1]), x)
            else:
                table = role.plain(source, x)
            case = case.with_arrays(**{name: table.reshape(shape)})
        return case


def op(returns: str | Mapping[str, str], **parts: Any) -> Callable[[Callable[..., Any]], Op]:
    """Define an op by its formula, whose keywords are its parameters.

    Keywords here name its arguments' roles, and any fields of Op and of Source.
    """

    def define(function: Callable[..., Bounded | Sequence[Bounded]]) -> Op:
        roles = {name: parts.pop(name) for name in [*parts] if isinstance(parts[name], Role)}
        inputs = {each.name: parts.pop(each.name) for each in fields(Source) if each.name in parts}
        declared = inspect.signature(function).parameters.values()
        own = {each.name: each.default for each in declared if each.kind is each.KEYWORD_ONLY}

        def outputs(op: Op, arguments: Mapping[str, Any]) -> Sequence[Bounded]:
            values = op.values
            logits = {
                name: scaled(arguments[name], values["softcap"], values["temperature"])
                for name in op.logit_names
            }
            result = function(
                *{**arguments, **logits}.values(), **{name: values[name] for name in own}
            )
            return [result] if isinstance(result, Bounded) else result

        name = parts.pop("name", function.__name__)
        scaling = SCALING if any(isinstance(role, LogitRows) for role in roles.values()) else {}
        OPS[name] = Op(
            name,
            roles,
            {"y": returns} if isinstance(returns, str) else returns,
            Formula(outputs, parts.pop("second_check", Formula.second_check)),
            Source(**inputs),
            defaults=scaling | own,
            **parts,
        )
        return OPS[name]

    return define
