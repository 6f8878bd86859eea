"""The built-in implementations. Each module has one function for each of its ops."""

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import FunctionType
from typing import Any

from ...core.errors import UnsupportedError
from ..adapters.frameworks import bind_expression
from ..kernel import Binding, Spec
from . import accurate, naive, online, stable, via_logsumexp

BUILTINS = {
    "naive": naive,
    "stable": stable,
    "log-sum-exp": via_logsumexp,
    "online": online,
    "accurate": accurate,
}


def builtins_for(ops: Iterable[str]) -> list[str]:
    """The built-ins that have any of these ops."""
    return [name for name, module in BUILTINS.items() if vars(module).keys() & set(ops)]


def bind(spec: Spec, name: str) -> Binding:
    function = getattr(BUILTINS[name], spec.op, None)
    if function is None:
        raise UnsupportedError(f"{name} has no {spec.op}")
    turn = ".T" * (spec.settings.axis == 0)
    arguments = [argument + turn for argument in spec.signature.arguments]
    if spec.op == "attention":
        arguments.append(f"causal={spec.settings.causal}")
    return bind_expression(
        replace(spec, settings=replace(spec.settings, device=None)),
        "numpy",
        f"f({', '.join(arguments)}){turn}",
        gradient=False,
        setup="\n".join(["Floats = np.ndarray", *_sources(function), f"f = {spec.op}"]),
        namespace={"f": function},
    )


def _sources(function: Callable[..., Any]) -> list[str]:
    """The text of a function, after that of the functions and constants which it uses."""
    scope = vars(sys.modules[function.__module__])
    used = []
    for name in function.__code__.co_names:
        if isinstance(scope.get(name), FunctionType):
            used += _sources(scope[name])
        elif isinstance(scope.get(name), int):
            used.append(f"{name} = {scope[name]}")
    return list(dict.fromkeys([*used, inspect.getsource(function).rstrip()]))
