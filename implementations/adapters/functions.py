"""Users' Python functions: work out their framework, and the keywords that they take."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ...core.errors import UsageError, describe
from ...core.layouts import CONTIGUOUS
from ...core.signatures import SIGNATURES, Signature
from ..kernel import Binding, LocalKernel, Spec
from .frameworks import FRAMEWORKS, bind_expression, differentiated


def bind(spec: Spec, function: Callable[..., Any], setup: str) -> Binding:
    if not callable(function):
        raise UsageError(f"A target is a function or a string, not {function!r}.")
    if inspect.isclass(function):  # such as torch.nn.Softmax
        keywords = _keywords(spec, function)
        try:
            function = cast(Callable[..., Any], function(**keywords))
        except Exception as error:
            raise UsageError(f"Cannot make a {function.__name__}: {describe(error)}") from None
        setup += f"\nf = f({', '.join(_assignments(keywords))})"
    framework = spec.settings.framework or _infer_framework(spec, function)
    return _bind(spec, function, setup, framework)


def _called_as(spec: Spec) -> Signature:
    forward = spec.signature.forward
    return SIGNATURES[forward] if forward and differentiated(spec) else spec.signature


def _bind(spec: Spec, function: Callable[..., Any], setup: str, framework: str) -> Binding:
    signature = _called_as(spec)
    names, keywords = ", ".join(signature.arguments), _keywords(spec, function)
    if declared := _declared(function):
        try:
            declared.bind(*signature.arguments, **keywords)
        except TypeError as error:
            raise UsageError(
                f"The target takes {declared}, but {signature.name} is called as f({names}): "
                f"{error}. Choose the op with --op."
            ) from None
    expression = f"f({', '.join([names, *_assignments(keywords)])})"
    if spec.settings.rowwise:
        rows = f"zip({names})" if "," in names else names
        expression = f"{FRAMEWORKS[framework].stack}([{expression} for {names} in {rows}])"
    return bind_expression(
        spec,
        framework,
        expression,
        gradient=differentiated(spec),
        setup=setup,
        namespace={"f": function},
    )


def _declared(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def _keywords(spec: Spec, function: Callable[..., Any]) -> dict[str, Any]:
    """Those of the usual keywords that the function takes."""
    signature = _called_as(spec)
    offered: dict[str, Any] = {}
    if signature.by_rows:
        offered |= dict.fromkeys(("dim", "axis"), spec.settings.axis)
    if signature.name in ("cross_entropy", "soft_cross_entropy"):
        offered["reduction"] = "none"
    if signature.name == "attention" and spec.settings.causal:
        offered |= {"is_causal": True, "causal": True}
    declared = _declared(function)
    if declared:
        taken = list(declared.parameters)
    else:  # PyTorch's compiled functions have no signature
        taken = ["dim", "is_causal"] if _package(function) == "torch" else []
    return {name: value for name, value in offered.items() if name in taken}


def _assignments(keywords: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in keywords.items()]


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]


def _infer_framework(spec: Spec, function: Callable[..., Any]) -> str:
    """A framework's own object says which it is. Anything else shows it on one small call."""
    owners = {_package(function), *map(_package, type(function).__mro__)}
    loaded = [name for name in ("torch", "jax") if name in sys.modules]
    for name in loaded:
        if owners & {name, f"{name}lib"}:
            return name
    if not loaded:
        return "numpy"

    returned: list[Any] = []
    types: dict[str, Any] = {"labels": np.int64, "keep": np.bool}

    def works(framework: str) -> bool:
        plain = replace(spec.settings, grad=False, device=None)
        trial = replace(spec, op=_called_as(spec).name, settings=plain)
        binding = _bind(trial, function, "", framework)
        recording = replace(
            binding, function=lambda *arrays: returned.append(binding.function(*arrays))
        )
        arguments = [
            np.zeros(_trial_shape(axes, spec), types.get(name, spec.format.dtype))
            for name, axes in trial.signature.takes.items()
        ]
        LocalKernel(trial, recording)(arguments, [CONTIGUOUS] * len(arguments))
        return bool(returned)

    if works("numpy"):
        first = returned[0][0] if isinstance(returned[0], tuple) and returned[0] else returned[0]
        return "jax" if _package(type(first)) in ("jax", "jaxlib") else "numpy"
    # It may refuse the trial's size or device; then go by the framework that it mentions.
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    mentioned = [name for name in loaded if name in names or spec.settings.device]
    return next(filter(works, loaded), next(iter(mentioned), "numpy"))


def _trial_shape(axes: tuple[str, ...], spec: Spec) -> tuple[int, ...]:
    n = spec.settings.n[0] if spec.settings.n else min(8, spec.settings.max_n or 8)
    shape = tuple({"n": n, "d": 64, "dv": 64}.get(axis, 2) for axis in axes)
    return (1, *shape) if len(axes) == 3 else shape
