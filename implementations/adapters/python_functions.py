"""Users' Python functions, and the keywords that they take."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...core.errors import InapplicableError, UsageError, describe
from ...core.naming import keywords_text, parameters_of
from ...core.settings import Settings
from ...core.signatures import Signature
from ..kernel import Binding, Kernel, LocalKernel, Spec
from .compiled import without_fallback
from .frameworks import FRAMEWORKS, bind_expression, differentiated
from .inference import InferringKernel, candidates, package_of

_LISTED = """\
def listed(result, keys):  # its arrays, in the order of the reference's
    if hasattr(result, '__dataclass_fields__') and not hasattr(result, 'keys'):
        result = vars(result)
    if hasattr(result, 'keys'):
        result = [result[key] for key in dict.fromkeys(keys) if key in result.keys()]
    if isinstance(result, (list, tuple)):
        return [array for part in result for array in listed(part, keys)]
    return [result] if hasattr(result, 'shape') else []"""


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
        offered = offered_keywords(_called_as(spec), spec.settings)
        function, making = instance(function, offered, spec.settings.device)
        if ".eval()" in making:
            setup += "\nimport torch\ntorch.manual_seed(0)"
        setup += f"\nf = {making}"

    if spec.signature.weights:
        spec = replace(
            spec, signature=replace(spec.signature, weights=_weights(function, spec.signature))
        )

    def context() -> contextlib.AbstractContextManager[None]:
        before_call()
        return without_fallback()

    def bind(spec: Spec, framework: str) -> Binding:
        return replace(_bind(spec, function, setup, framework), context=context)

    frameworks = [spec.settings.framework] if spec.settings.framework else candidates(function)
    if len(frameworks) == 1:
        return LocalKernel(spec, bind(spec, frameworks[0]))
    return InferringKernel(spec, frameworks, bind)


def _weights(function: Any, signature: Signature) -> tuple[str, ...]:
    """The target's names for the reference's parameters: the same, or else in the same order."""
    own = dict(function.named_parameters()) if hasattr(function, "named_parameters") else {}
    if not own:
        raise InapplicableError("it has no parameters")
    names = signature.weights if own.keys() >= set(signature.weights) else tuple(own)
    shapes = [
        tuple(signature.lengths[axis] for axis in axes) for axes in signature.returns.values()
    ]
    if [tuple(own[name].shape) for name in names] != shapes:
        raise InapplicableError("its parameters are not laid out as the reference's are")
    return names


def instance(
    kind: type, offered: Mapping[str, Any], device: str | None = None
) -> tuple[Callable[..., Any], str]:
    """An instance that is ready to be called, and the expression in `f` that makes it."""
    making = f"f({keywords_text(taken_keywords(kind, offered)).removeprefix(', ')})"
    torch = sys.modules.get("torch")
    try:
        with contextlib.ExitStack() as modes:
            if torch and issubclass(kind, torch.nn.Module):
                # Outside inference mode, or autograd could not use its parameters.
                modes.enter_context(torch.inference_mode(False))
                modes.enter_context(seeded_torch())
                making += ".eval()" + (f".to({device!r})" if device else "")
            return eval(making, {"f": kind}), making
    except Exception as error:
        raise UsageError(f"Cannot make a {kind.__name__}: {describe(error)}") from None


@contextlib.contextmanager
def seeded_torch() -> Iterator[None]:
    """So that a kernel and its reference, made alike, get the same random parameters."""
    torch = sys.modules["torch"]
    accelerator = (
        torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    )
    devices = range(torch.accelerator.device_count() if accelerator else 0)
    with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cuda"):
        torch.manual_seed(0)  # on every device
        yield


def _called_as(spec: Spec) -> Signature:
    forward = spec.signature.forward
    return forward if forward and differentiated(spec) else spec.signature


def _bind(spec: Spec, function: Callable[..., Any], setup: str, framework: str) -> Binding:
    signature = _called_as(spec)
    names = ", ".join(signature.call)
    keywords = taken_keywords(function, offered_keywords(signature, spec.settings))
    if (parameters := parameters_of(function)) is not None:
        if signature.literals:  # which may stand for keywords
            given = [each.name for each in parameters[: len(signature.call)]]
            keywords = {name: value for name, value in keywords.items() if name not in given}
        declared = inspect.signature(function)
        try:
            declared.bind(*signature.call, **keywords)
        except TypeError as error:
            raise UsageError(
                f"The target takes {declared}, but {signature.name} is called as f({names}): "
                f"{error}. Choose the op with --op, or give example arguments with --like."
            ) from None
    expression = f"f({names}{keywords_text(keywords)})"
    namespace = {"f": function}
    if signature.result_keys is not None:
        exec(_LISTED, namespace)
        setup += f"\n{_LISTED}"
        expression = f"listed({expression}, {list(signature.result_keys)})"
        expression += "[0]" * (len(signature.returns) == 1)
    if spec.settings.rowwise:
        rows = f"zip({names})" if "," in names else names
        # A copy of each, as the function may reuse its buffer.
        stack, copy = FRAMEWORKS[framework].stack, FRAMEWORKS[framework].copy
        expression = f"{stack}([{copy}({expression}) for {names} in {rows}])"
    return bind_expression(
        spec,
        framework,
        expression,
        gradient=differentiated(spec),
        setup=setup,
        namespace=namespace,
        # KernelBench runs a solution so.
        decorator="@torch.no_grad()\n" if spec.settings.task and not differentiated(spec) else "",
    )


def offered_keywords(signature: Signature, settings: Settings) -> dict[str, Any]:
    """The op's parameters, and its usual keywords."""
    offered = {**signature.keywords, **signature.params}
    if signature.by_rows:
        offered |= dict.fromkeys(("dim", "axis"), settings.axis)
    return offered


def taken_keywords(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those that it declares, but for any that the user has bound already."""
    bound = function.keywords if isinstance(function, functools.partial) else {}
    torch = sys.modules.get("torch")
    if torch and isinstance(function, torch.nn.Module):
        function = function.forward
    parameters = parameters_of(function)
    taken = [each.name for each in parameters or ()]
    if parameters is None and package_of(function) == "torch":
        taken = ["dim", "is_causal", "scale", "enable_gqa"]
    return {name: value for name, value in offered.items() if name in taken and name not in bound}
