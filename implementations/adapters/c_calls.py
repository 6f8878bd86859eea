"""How a C or C++ function is called: an expression, and what follows from the names in it."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ...core.errors import UsageError
from ...core.signatures import Axes, Signature
from ..kernel import Spec

ELEMENTS = {"float64": "double", "float32": "float"}
# A name that is no member, no scope and no function.
_VARIABLE = re.compile(r"(?<![\w.])(?<!::)(?<!->)[A-Za-z_]\w*\b(?!\s*(?:\(|::))")
_ORDERS = [", ".join(order) for order in itertools.permutations(("x", "out", "n"))]
# The arguments of a function that needs no --call, each with whether its x must be const. Where
# both arrays can be written, nothing tells them apart, and the input is taken to come first.
USUAL_ARGUMENTS = (
    *((order, True) for order in _ORDERS),
    ("x, n", False),
    ("n, x", False),
    *((order, False) for order in _ORDERS if order.index("x") < order.index("out")),
)


def kind_of(signature: Signature, name: str) -> str:
    """Whether an array holds "values", "labels" or a "mask"."""
    return {"int64": "labels", "bool": "mask"}.get(signature.dtypes.get(name, ""), "values")


@dataclass(frozen=True)
class CallExpression:
    expression: str
    signature: Signature

    @cached_property
    def variables(self) -> set[str]:
        return set(_VARIABLE.findall(self.expression))

    @cached_property
    def outputs(self) -> dict[str, Axes]:
        """The first is `out`, unless it is one of several and the expression uses its own name."""
        returns = self.signature.returns
        first, *rest = returns
        return {
            first if rest and first in self.variables else "out": returns[first],
            **{name: returns[name] for name in rest},
        }

    @property
    def separable(self) -> bool:
        """Whether each row has its own arguments and results."""
        every = (*self.signature.takes.values(), *self.signature.returns.values())
        return all(axes[:1] == ("rows",) for axes in every)

    @property
    def by_row(self) -> bool:
        return self.separable and "rows" not in self.variables

    @property
    def returned(self) -> bool:
        """Whether the expression's value is the first output."""
        name, axes = next(iter(self.outputs.items()))
        return name not in self.variables and axes == (("rows",) if self.by_row else ())

    @property
    def in_place(self) -> bool:
        """Whether the first output replaces the first argument."""
        name, axes = next(iter(self.outputs.items()))
        return name not in self.variables and axes == next(iter(self.signature.takes.values()))

    @property
    def arrays(self) -> dict[str, Axes]:
        """Those that the function is handed, in order."""
        outputs = list(self.outputs.items())
        return {**self.signature.takes, **dict(outputs[1:] if self.in_place else outputs)}

    @property
    def results(self) -> list[str]:
        """The array that holds each output afterwards."""
        first, *rest = self.outputs
        return [self.signature.arguments[0] if self.in_place else first, *rest]

    @property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.signature.takes.values())))

    @property
    def sizes(self) -> list[str]:
        """The sizes that the function is handed, after the arrays."""
        return [axis for axis in self.axes if axis in self.variables]


@dataclass(frozen=True)
class Entry:
    """A function that is ready to be called, with the addresses of arrays and then sizes."""

    call: CallExpression
    function: Callable[..., object]
    dtypes: dict[str, str]  # of each array, as the function has it
    source: str  # plain Python that binds `call` to the function


def advice(signature: Signature, name: str) -> str:
    """A --call to start from."""
    bare = CallExpression("", signature)
    sizes = [axis for axis in bare.axes if not (bare.separable and axis == "rows")]
    names = ", ".join([*signature.arguments, *bare.outputs, *sizes])
    batch = " Use `rows` too if it takes a whole batch." if bare.separable else ""
    return (
        f"Say how to call it: start from --call '{name}({names})', and put the arguments in its "
        f"own order, with constants for any others.{batch}"
    )


def given_call(spec: Spec, name: str) -> CallExpression | None:
    """The user's --call, if there is one, once it is seen to make sense for this op."""
    signature, expression = spec.signature, spec.settings.call
    if not expression:
        if len(signature.arguments) > 1:
            raise UsageError(f"{signature.name} is {signature}. {advice(signature, name)}")
        return None
    call = CallExpression(expression.strip().removesuffix(";"), signature)
    if name.rpartition("::")[2] not in expression:
        raise UsageError(f"The target names {name}, but --call {expression!r} does not use it.")
    needed = list(call.arrays)
    if call.returned:
        needed.remove(call.results[0])
    if "rows" in call.axes and not call.separable:
        needed.append("rows")
    if len(spec.settings.n) != 1:  # otherwise the length may be built in
        needed.append("n")
    if missing := [each for each in needed if each not in call.variables]:
        raise UsageError(
            f"--call {expression!r} does not use {', '.join(missing)}, and {signature.name} is "
            f"{signature}. {advice(signature, name or 'f')}"
            + (" If its length is fixed, pass --n." if "n" in missing else "")
        )
    return call
