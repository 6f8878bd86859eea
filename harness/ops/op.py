"""The record that defines an op: its arguments with their roles, its parameters and its formula."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..core.dtypes import Array, Format
from ..core.settings import LONGEST_ROW
from ..core.signatures import Signature
from ..formula import Bounded, tanh
from ..formula.bounded import Arithmetic
from ..formula.reverse import gradient
from .case import Case
from .draw import Draw
from .roles import Cotangent, Logits, Role

Formula = Callable[..., Bounded | Sequence[Bounded]]
Sizes = Mapping[str, int]  # by the names of axes
Sampler = Callable[[Draw, Sizes], Case]

OPS: dict[str, "Op"] = {}
# Every op on logits takes these, and its formula gets softcap·tanh(x / softcap) / temperature.
SCALING: dict[str, Any] = {"softcap": None, "temperature": 1.0}


@dataclass(frozen=True)
class Op:
    """An op on rows of logits, `x`. One that computes its logits overrides how they are held."""

    name: str
    formula: Formula  # takes the arguments in order, and its parameters as keywords
    roles: Mapping[str, Role]
    returns: Mapping[str, str]  # each output's axes, with spaces between
    params: Mapping[str, Any] = field(default_factory=dict)  # those that were given
    keywords: Mapping[str, Any] = field(default_factory=dict)  # as in Signature
    by: tuple[str, ...] = ("x",)  # what --grad differentiates by
    gradient_name: str = ""  # by default, its own name and _grad
    forward: "Op | None" = None  # the op that this one differentiates
    focus: str = "x"  # of a divergence's two arrays of logits, the one that `logits` reads

    accurate: bool = False  # whether it has the accurate grade
    logarithmic: bool = False  # a tiny probability still moves the result
    masks: bool = True  # whether −inf is in the domain
    nan: bool = True  # whether NaN and +inf are
    confine: Callable[[Format, Case], Case] = lambda format, case: case  # into the domain
    domain: str = ""  # what lies outside it
    longest: int = LONGEST_ROW  # of the rows in a sweep
    height: Callable[[int, int], int] = lambda rows, n: rows  # rows in a batch of a swept shape
    effort: int = 1  # how many times a softmax's work it takes to judge a logit

    # Its parameters.

    @cached_property
    def _own_defaults(self) -> dict[str, Any]:
        declared = inspect.signature(self.formula).parameters.values()
        return {each.name: each.default for each in declared if each.kind is each.KEYWORD_ONLY}

    @cached_property
    def logit_names(self) -> tuple[str, ...]:
        return tuple(name for name, role in self.roles.items() if isinstance(role, Logits))

    @property
    def defaults(self) -> dict[str, Any]:
        return (SCALING if self.logit_names else {}) | self._own_defaults

    @cached_property
    def values(self) -> dict[str, Any]:
        """Of all its parameters, given or not."""
        return self.defaults | dict(self.params)

    def given(self, params: Mapping[str, Any]) -> "Op":
        """This op under parameters that have been checked."""
        if self.forward:
            return self.forward.given(params).differentiated(bool(self.signature.cotangents))
        roles = {name: role.given(params) for name, role in self.roles.items()}
        changed = [name for name, value in params.items() if value != self.defaults[name]]
        return replace(
            self,
            params=params,
            roles=roles,
            accurate=self.accurate and not changed,
            effort=self.effort + len(set(changed) & {*SCALING, "label_smoothing"}),
        )

    # Its gradient.

    def differentiated(self, cotangents: bool = True) -> Self:
        """The gradient op. With no cotangent among its arguments, that is 1."""
        several = len(self.returns) > 1
        added = {
            f"g_{name}" if several else "g": Cotangent(
                axes, max(r.group for r in self.roles.values())
            )
            for name, axes in self.returns.items()
            if cotangents
        }
        return replace(
            self,
            name=self.gradient_name or f"{self.name}_grad",
            roles={**self.roles, **added},
            returns={
                f"d{name}" if self.by[1:] or "y" in self.roles else "y": self.roles[name].names
                for name in self.by
            },
            forward=self,
            effort=self.effort * (2 if cotangents else 1),
        )

    @cached_property
    def signature(self) -> Signature:
        return Signature(
            self.name,
            {name: role.axes for name, role in self.roles.items()},
            {name: tuple(axes.split()) for name, axes in self.returns.items()},
            {name: role.dtype for name, role in self.roles.items() if role.dtype},
            self.params,
            self.keywords,
            self.forward.signature if self.forward else None,
            self.by if self.forward else (),
            {
                other.name: tuple(other.returns["y"].split())
                for other in OPS.values()
                if [*other.roles] == [*self.roles] and "y" in other.returns
            },
        )

    @cached_property
    def pooled(self) -> bool:
        """Whether it is judged as a whole, and not row by row."""
        (axes, *more) = self.signature.returns.values()
        whole = bool(more) or axes[:1] != ("rows",)
        return whole or bool(self.forward and self.forward.pooled)

    # Its true values and budgets.

    def evaluate(self, arithmetic: Arithmetic, arrays: Mapping[str, Array]) -> Sequence[Bounded]:
        if self.forward:
            arithmetic = replace(arithmetic, backward=True)
        arguments: dict[str, Any] = {
            name: arrays[name] if role.dtype else arithmetic.exact(arrays[name])
            for name, role in self.roles.items()
        }
        if not self.forward:
            return self.outputs(arguments)
        arguments |= {name: arguments[name].tracking() for name in self.by}
        cotangents = [arguments.pop(name) for name in self.signature.cotangents]
        outputs = self.forward.outputs(arguments)
        cotangents = cotangents or [arithmetic.exact(np.ones(each.shape)) for each in outputs]
        gradients = gradient(outputs, cotangents, [arguments[name] for name in self.by])
        # A row that is outside the domain has no gradient to enforce either. The single steps see
        # to that themselves.
        if self.signature.by_rows and not outputs[0].claim and np.isinf(outputs[0].slack).any():
            slack = outputs[0].slack.reshape(*outputs[0].shape[:1], -1)
            return [
                gradients[0].allowing(np.where(np.isinf(slack).any(-1, keepdims=True), np.inf, 0))
            ]
        return gradients

    def outputs(self, arguments: Mapping[str, Any]) -> Sequence[Bounded]:
        values = self.values
        scaled = {
            name: _scaled(arguments[name], values["softcap"], values["temperature"])
            for name in self.logit_names
        }
        own = {name: values[name] for name in self._own_defaults}
        result = self.formula(*{**arguments, **scaled}.values(), **own)
        return [result] if isinstance(result, Bounded) else result

    def second_check(self, case: Case) -> Callable[[Array], Array] | None:
        """From the output's signed errors to the share of a second budget, if there is one."""
        return None

    # How its arguments hold rows of logits.

    @property
    def holds_logits(self) -> bool:
        """Whether a case can be built from rows of logits. If not, it has samplers."""
        return True

    def holding(self, x: Array, sizes: Sizes) -> dict[str, Array]:
        """Those arguments that make these the logits. `sizes` may ask for other axes' lengths."""
        return {self.focus: x}

    def logits(self, case: Case) -> Array:
        """A float64 table, before any mask or parameter. It may be the argument itself."""
        return case[self.focus].astype(np.float64, copy=False)

    def with_logits(self, format: Format, case: Case, x: Array) -> Case:
        """The same case with another table of logits, of the same shape."""
        return case.with_arrays(**self.holding(format.saturate(x), case.sizes))

    def hidden(self, case: Case) -> Array | None:
        """The logits that a mask takes out, if there is one."""
        for name, role in self.roles.items():
            if (hidden := role.hidden(case[name])) is not None:
                return hidden.reshape(-1, case.n)
        return None

    @property
    def hides_later_keys(self) -> bool:
        """Whether the first row of a case sees only its first logit."""
        return False

    def visible(self, case: Case) -> Array:
        """The logits, with −inf where they are hidden."""
        hidden = self.hidden(case)
        return self.logits(case) if hidden is None else np.where(hidden, -np.inf, self.logits(case))

    # Its inputs.

    @property
    def fixed_axes(self) -> tuple[str, ...]:
        """Those that the shrinker may not cut."""
        return ()

    @property
    def swept_sizes(self) -> Sequence[Sizes]:
        """For an op with samplers, the shapes that a sweep gives each."""
        return ()

    @property
    def samplers(self) -> Mapping[str, Sampler]:
        """By name, ways to draw whole cases that rows of logits would not reach."""
        return {}

    def drawn(self, draw: Draw, x: Array, sizes: Sizes | None = None) -> Case:
        """A case with these logits, and random values in the other arguments."""
        return self.completed(draw, self.holding(x, sizes or {}))

    def plain(self, format: Format, x: Array) -> Case:
        """A case with these logits, and fixed and revealing values in the other arguments."""
        return self.completed(format, self.holding(x, {}))

    def completed(self, source: Draw | Format, arrays: Mapping[str, Array]) -> Case:
        """Add the arguments that are missing: random ones from a Draw, and otherwise plain."""
        case = Case(self.roles, arrays)
        sizes = case.sizes
        for name in (name for name in self.roles if name not in arrays):
            role = self.roles[name]
            shape = tuple(sizes[axis] for axis in role.axes)
            if isinstance(role, Cotangent):  # it goes with an output, and not with the logits
                columns = shape[-1] if len(shape) > 1 else 1
                x = np.empty((math.prod(shape) // columns, columns))
            else:
                x = arrays["x"] if "x" in arrays else self.logits(case)
            if isinstance(source, Draw):
                table = role.draw(replace(source, rows=len(x), n=x.shape[1]), x)
            else:
                table = role.plain(source, x)
            case = case.with_arrays(**{name: table.reshape(shape)})
        return case

    def fit(self, format: Format, case: Case, max_abs: float | None) -> Case:
        """The nearest case in the domain. An op that computes its logits keeps them in bounds."""
        fitted = {name: role.fit(format, case[name]) for name, role in self.roles.items()}
        return self.confine(format, case.with_arrays(**fitted))

    def defined(self, format: Format, case: Case) -> bool:
        """Whether its formula takes these arguments at all, which a user's reference may not."""
        return True

    def check(self, case: Case) -> None:
        """Raise UsageError if a user's arrays, each fine in its role, do not go together."""


def _scaled(x: Bounded, softcap: float | None, temperature: float) -> Bounded:
    if softcap is not None:
        x = capped(x, softcap)
    return x if temperature == 1 else x / temperature


def capped(x: Bounded, softcap: float) -> Bounded:
    return softcap * tanh(x / softcap)


def op(
    returns: str | Mapping[str, str], record: type[Op] = Op, **fields: Any
) -> Callable[[Formula], Op]:
    """Define an op by its formula. Keywords name its arguments' roles, and any fields of Op."""

    def define(formula: Formula) -> Op:
        roles = {name: role for name, role in fields.items() if isinstance(role, Role)}
        others = {name: value for name, value in fields.items() if name not in roles}
        outputs = {"y": returns} if isinstance(returns, str) else returns
        OPS[formula.__name__] = record(formula.__name__, formula, roles, outputs, **others)
        return OPS[formula.__name__]

    return define
