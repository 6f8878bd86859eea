"""The built-in implementations. Each module has one function for each of its ops."""

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import FunctionType
from typing import Any

from ...core.errors import UnsupportedError
from ...core.naming import keywords_text
from ...core.signatures import TABLE
from ..adapters.frameworks import bind_expression
from ..kernel import Binding, Spec
from . import accurate, arrays, naive, online, stable, stable_gradients, via_logsumexp

BUILTINS = {
    "naive": naive,
    "stable": stable,
    "log-sum-exp": via_logsumexp,
    "online": online,
    "accurate": accurate,
}
_IN_THE_DTYPE = ("naive", "log-sum-exp")  # the others widen half types to float32
_SCALING: tuple[str, ...] = ("softcap", "temperature")
_SHOWN_BY_THE_ARRAYS = ("head_size", "group", "layout")


def function_of(name: str, op: str) -> Callable[..., Any] | None:
    modules = (stable, stable_gradients) if name == "stable" else (BUILTINS[name],)
    return next((vars(module)[op] for module in modules if op in vars(module)), None)


def builtins_for(ops: Iterable[str]) -> list[str]:
    """The built-ins that have any of these ops."""
    ops = list(ops)
    return [name for name in BUILTINS if any(function_of(name, op) for op in ops)]


def bind(spec: Spec, name: str) -> Binding:
    function = function_of(name, spec.op)
    if function is None:
        raise UnsupportedError(f"{name} has no {spec.op}")
    params = {k: v for k, v in spec.signature.params.items() if k not in _SHOWN_BY_THE_ARRAYS}
    if spec.signature.by_rows:
        scaling = {key: params.pop(key) for key in _SCALING if key in params}
        expression = _row_call(spec, name, keywords_text(scaling), keywords_text(params))
    else:
        expression = _call(spec, keywords_text(params))
    declared = inspect.signature(function).parameters
    if "params" not in declared and (missing := params.keys() - declared.keys()):
        raise UnsupportedError(f"{name} has no {', '.join(sorted(missing))}")
    helpers = {each.__name__: each for each in (arrays.widen, arrays.scaled, arrays.slope)}
    used = [function, *(each for key, each in helpers.items() if f"{key}(" in expression)]
    sources = dict.fromkeys(source for each in used for source in _sources(each))
    return bind_expression(
        replace(spec, settings=replace(spec.settings, device=None)),
        "numpy",
        expression,
        gradient=False,
        setup="\n".join(["Floats, Any = np.ndarray, object", *sources, f"f = {spec.op}"]),
        namespace={"f": function, **helpers},
    )


def _call(spec: Spec, keywords: str) -> str:
    signature = spec.signature
    if signature.params.get("layout") != "bshd":
        return f"f({', '.join(signature.arguments)}{keywords})"
    turned = (
        name if axes[-1] == "n" else f"{name}.swapaxes(1, 2)"
        for name, axes in signature.takes.items()
    )
    call = f"f({', '.join(turned)}{keywords})"
    return f"[a.swapaxes(1, 2) for a in {call}]" if signature.forward else f"{call}.swapaxes(1, 2)"


def _row_call(spec: Spec, name: str, scaling: str, keywords: str) -> str:
    """Scale the logits first, and give a gradient the rest of the chain rule."""
    signature, turn = spec.signature, ".T" if spec.settings.axis == 0 else ""
    arguments = {each: each + turn for each in signature.arguments}
    factors = []
    if signature.cotangents and signature.takes["g"] != TABLE:
        factors.append(f"{arguments.pop('g')}[..., None]")
    load = "{}" if name in _IN_THE_DTYPE else "widen({})"
    if scaling and signature.forward:
        factors.append(f"slope({load.format(arguments['x'])}{scaling})")
    if scaling or factors:
        for logits in arguments.keys() & {"x", "y"}:
            loaded = load.format(arguments[logits])
            arguments[logits] = f"scaled({loaded}{scaling})" if scaling else loaded
    call = " * ".join([f"f({', '.join(arguments.values())}{keywords})", *factors])
    return (f"({call}).astype(x.dtype)" if scaling or factors else call) + turn


def _sources(function: Callable[..., Any]) -> list[str]:
    """The text of a function, after that of the functions and constants which it uses."""
    scope = vars(sys.modules[function.__module__])
    used = []
    for name in function.__code__.co_names:
        if isinstance(scope.get(name), FunctionType):
            used += _sources(scope[name])
        elif isinstance(scope.get(name), int):
            used.append(f"{name} = {scope[name]}")
    return [*used, inspect.getsource(function).rstrip()]
