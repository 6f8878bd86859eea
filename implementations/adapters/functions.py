"""Users' Python functions, and the keywords that they take."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ...core.dtypes import Array
from ...core.errors import UsageError, describe
from ...core.signatures import Signature
from ..kernel import Binding, Kernel, LocalKernel, Spec
from .compiled import without_fallback
from .frameworks import FRAMEWORKS, bind_expression, differentiated
from .inference import InferringKernel, candidates, package_of


def load(
    spec: Spec,
    function: Callable[..., Any],
    setup: str,
    before_call: Callable[[], None] = lambda: None,
) -> Kernel:
    """`setup` is the Python that binds `f` to the function."""
    if not callable(function):
        raise UsageError(f"A target is a function or a string, not {function!r}.")
    if inspect.isclass(function):  # such as torch.nn.Softmax
        function, making = _instance(spec, function)
        setup += f"\nf = {making}"

    def bind(spec: Spec, framework: str) -> Binding:
        binding = _bind(spec, function, setup, framework)

        def call(*arrays: Array) -> Any:
            before_call()
            with without_fallback():
                return binding.function(*arrays)

        return replace(binding, function=call)

    frameworks = [spec.settings.framework] if spec.settings.framework else candidates(function)
    if len(frameworks) == 1:
        return LocalKernel(spec, bind(spec, frameworks[0]))
    return InferringKernel(spec, frameworks, bind)


def _instance(spec: Spec, kind: type) -> tuple[Callable[..., Any], str]:
    """An instance that is ready to be called, and the expression in `f` that makes it."""
    making = f"f({', '.join(_assignments(_keywords(spec, kind)))})"
    torch, mode = sys.modules.get("torch"), contextlib.nullcontext()
    if torch and issubclass(kind, torch.nn.Module):
        mode = torch.inference_mode(False)  # or autograd could not use its parameters
        making += ".eval()"
        if spec.settings.device:
            making += f".to({spec.settings.device!r})"
    try:
        with mode:
            return eval(making, {"f": kind}), making
    except Exception as error:
        raise UsageError(f"Cannot make a {kind.__name__}: {describe(error)}") from None


def _called_as(spec: Spec) -> Signature:
    forward = spec.signature.forward
    return forward if forward and differentiated(spec) else spec.signature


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
    """Those of the op's parameters and usual keywords that the function takes."""
    signature = _called_as(spec)
    offered = {**signature.keywords, **signature.params}
    if signature.by_rows:
        offered |= dict.fromkeys(("dim", "axis"), spec.settings.axis)
    declared = _declared(function)
    if declared:
        taken = list(declared.parameters)
    else:  # PyTorch's compiled functions have no signature
        taken = (
            ["dim", "is_causal", "scale", "enable_gqa"] if package_of(function) == "torch" else []
        )
    return {name: value for name, value in offered.items() if name in taken}


def _assignments(keywords: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in keywords.items()]
