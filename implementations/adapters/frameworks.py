"""Give a kernel its own kind of array, bit for bit, and take its gradient if asked."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...core.arrays import as_array
from ...core.dtypes import Array
from ...core.errors import UnsupportedError, UsageError, describe, require
from ...core.signatures import Signature
from ..kernel import Binding, Spec, Traits
from ..stopwatch import Stopwatch

Function = Callable[..., Any]


@dataclass(frozen=True)
class Framework:
    stack: str  # joins the results of a function of one row
    copy: str
    gradient: Callable[[Signature, str], list[str]] | None  # a body, around the forward call
    wrap: Callable[[Spec, Function], Binding]  # around `native`, a function of its own arrays


def differentiated(spec: Spec) -> bool:
    """Whether the target is a forward function whose gradient is wanted."""
    return spec.settings.grad and spec.signature.forward is not None


def bind_expression(
    spec: Spec,
    name: str,
    expression: str,
    *,
    gradient: bool,
    setup: str,
    namespace: dict[str, Any] | None = None,
    decorator: str = "",
) -> Binding:
    """Bind an expression in the op's arguments. `setup` is run unless its result is given."""
    framework, arguments = FRAMEWORKS[name], spec.signature.arguments
    body = f"return {expression}"
    if gradient and framework.gradient is None:
        raise UnsupportedError("a gradient needs autograd, so --framework torch or jax")
    if gradient and framework.gradient:
        body = "\n    ".join(framework.gradient(spec.signature, expression))
    function = "kernel" if name == "numpy" else "native"
    definition = f"{decorator}def {function}({', '.join(arguments)}):\n    {body}"
    scope: dict[str, Any] = {"np": np} | ({} if name == "numpy" else {name: require(name, name)})
    if namespace is None:
        exec(setup, scope)
    scope |= namespace or {}
    exec(definition, scope)
    wrapped = framework.wrap(spec, scope[function])
    source = "\n".join(filter(None, (setup, definition, wrapped.traits.source)))
    if name != "numpy" and f"import {name}" not in setup.splitlines():
        source = f"import {name}\n{source}"
    return replace(wrapped, traits=replace(wrapped.traits, source=source))


def _wrap_numpy(spec: Spec, function: Function) -> Binding:
    if spec.settings.device not in (None, "cpu"):
        raise UsageError("--device needs a torch or jax target; pass --framework to say which.")
    stopwatch = Stopwatch()
    return Binding(functools.partial(stopwatch, function), Traits(""), stopwatch)


def _wrap_torch(spec: Spec, native: Function) -> Binding:
    torch, device = require("torch", "torch"), spec.settings.device or "cpu"
    try:
        torch.zeros(1, device=device).cpu()
    except Exception as error:
        raise UsageError(f"PyTorch cannot use --device {device}: {describe(error)}") from None

    if device.startswith("mps") and spec.dtype == "float64":
        raise UnsupportedError("Apple's GPUs have no float64")
    from .torch_runner import TorchRunner

    runner, convert = TorchRunner(spec, native), "torch.from_numpy(a)"
    if spec.format.precision <= 8:
        raw = f"torch.from_numpy(a.view('i{spec.format.dtype.itemsize}')).view(torch.{spec.dtype})"
        convert = f"{raw} if a.dtype.name == {spec.dtype!r} else {convert}"
    lines = [f"torch.cuda.set_device({device!r})"] if device.startswith("cuda:") else []
    if device != "cpu":
        lines.append(_TO)
        convert = f"to({convert}, {device!r})"
    lines.append(f"def kernel(*arrays):\n    return native(*({convert} for a in arrays))")
    return Binding(runner, Traits("\n".join(lines), guarded=True), runner.stopwatch, runner=runner)


_TO = """\
def to(t, place):  # t.to() alone would lose the strides
    span = 1 + sum((size - 1) * step for size, step in zip(t.shape, t.stride()))
    return t.as_strided([span], [1]).to(place).as_strided(t.shape, t.stride())"""


def jax_precision(spec: Spec) -> contextlib.AbstractContextManager[Any]:
    """JAX rounds float64 to float32 unless it is told not to."""
    double = spec.dtype == "float64"
    return require("jax", "jax").enable_x64(True) if double else contextlib.nullcontext()


def _wrap_jax(spec: Spec, native: Function) -> Binding:
    jax = require("jax", "jax")
    platform, _, index = (spec.settings.device or "").partition(":")
    try:
        device = jax.devices(platform or None)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        raise UsageError(f"JAX cannot use --device {spec.settings.device}: {error}") from None

    stopwatch = Stopwatch()

    def finished(*arrays: Any) -> Any:
        return jax.block_until_ready(native(*arrays))

    def kernel(*arrays: Array) -> Any:
        with jax_precision(spec):
            result = stopwatch(finished, *(jax.device_put(array, device) for array in arrays))
            return jax.tree.map(as_array, result)

    place = f", jax.devices({platform!r})[{int(index or 0)}]" if platform else ""
    source = f"def kernel(*arrays):\n    return native(*(jax.device_put(a{place}) for a in arrays))"
    if spec.dtype == "float64":
        source = f"jax.config.update('jax_enable_x64', True)\n{source}"
    return Binding(kernel, Traits(source, strided=False), stopwatch)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names)


def _outputs(signature: Signature, ones: str, like: str) -> tuple[list[str], list[str]]:
    """The forward op's outputs, and their cotangents. An output may be wider, or keep an axis."""
    forward = signature.forward
    names = (
        [f"out_{name}" for name in forward.returns if name not in forward.integer_outputs]
        if forward
        else []
    )
    if not signature.cotangents:
        return names, [ones.format(y=name) for name in names]
    pairs = zip(signature.cotangents, names, strict=True)
    return names, [like.format(g=cotangent, y=name) for cotangent, name in pairs]


def _results(signature: Signature) -> str:
    """Names for all the forward op's outputs, integers too."""
    return _listed(f"out_{name}" for name in (signature.forward or signature).returns)


def _torch_gradient(signature: Signature, forward: str) -> list[str]:
    outputs, cotangents = _outputs(
        signature, "torch.ones_like({y})", "to({g}, {y}.dtype).reshape_as({y})"
    )
    inputs = [
        *signature.gradient_inputs,
        *(f"f.get_parameter({name!r})" for name in signature.weights),
    ]
    lists = [f"[{_listed(names)}]" for names in (outputs, inputs, cotangents)]
    several = len(signature.gradient_inputs) > 1 or signature.weights
    constant = []
    if outputs[1:]:  # one may be detached, as a statistic is
        constant = [f"{name} = {name}.clone().requires_grad_()" for name in outputs]
    if several:  # and so may an argument, as a teacher's logits are
        lists.append("materialize_grads=True")
    return [
        *(_TO.splitlines() if signature.cotangents else ()),
        *(f"{name}.requires_grad_()" for name in signature.gradient_inputs),
        f"{_results(signature)} = {forward}",
        *constant,
        f"return torch.autograd.grad({_listed(lists)})" + ("" if several else "[0]"),
    ]


def _jax_gradient(signature: Signature, forward: str) -> list[str]:
    outputs, cotangents = _outputs(
        signature, "jax.numpy.ones_like({y})", "{g}.astype({y}.dtype).reshape({y}.shape)"
    )
    by = _listed(signature.gradient_inputs)
    return [
        f"def floats({by}):",
        f"    {_results(signature)} = {forward}",
        f"    return {_listed(outputs)}",
        f"({_listed(outputs)}), backward = jax.vjp(floats, {by})",
        f"return backward(({_listed(cotangents)}))"
        + ("" if signature.gradient_inputs[1:] else "[0]"),
    ]


FRAMEWORKS = {
    "numpy": Framework("np.stack", "np.array", None, _wrap_numpy),
    "torch": Framework("torch.stack", "torch.clone", _torch_gradient, _wrap_torch),
    "jax": Framework("jax.numpy.stack", "jax.numpy.array", _jax_gradient, _wrap_jax),
}
