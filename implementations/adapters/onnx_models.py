"""ONNX Runtime: users' model files, and its own operators at opset 13."""

import math
from dataclasses import replace
from typing import Any

from ...core.errors import UnsupportedError, UsageError, describe, require
from ..kernel import Binding, Spec
from .frameworks import bind_expression, differentiated

_TYPES = {"float64": "double", "float32": "float", "float16": "float16"}
_OPERATORS = {
    "softmax": ("Softmax <axis = {axis}> (x)", "[a, b]"),
    "log_softmax": ("LogSoftmax <axis = {axis}> (x)", "[a, b]"),
    "logsumexp": ("ReduceLogSumExp <axes = [{axis}], keepdims = 0> (x)", "[c]"),
    "cross_entropy": ('SoftmaxCrossEntropyLoss <reduction = "none"> (x, labels)', "[a]"),
    "mean_cross_entropy": ("SoftmaxCrossEntropyLoss (x, labels)", ""),
}


def _provider(spec: Spec) -> tuple[str, dict[str, str]]:
    """The execution provider that --device names, with its options."""
    kind, _, index = (spec.settings.device or "cpu").partition(":")
    available = require("onnxruntime", "onnxruntime").get_available_providers()
    devices = {name.removesuffix("ExecutionProvider").lower(): name for name in available}
    if kind.lower() not in devices:
        raise UsageError(
            f"This onnxruntime has no provider for --device {kind}. It has: {', '.join(devices)}."
        )
    return devices[kind.lower()], {"device_id": index} if index else {}


def _open(spec: Spec, model: str, imports: str, *, whole: bool = False) -> tuple[str, Any]:
    """The setup lines, and the session that they make. If `whole`, no node may go to the CPU."""
    provider, options = _provider(spec)
    lines = [f"import {imports}", "options = onnxruntime.SessionOptions()"]
    if whole and provider != "CPUExecutionProvider":
        lines.append("options.add_session_config_entry('session.disable_cpu_ep_fallback', '1')")
    lines += [
        f"session = onnxruntime.InferenceSession({model}, options, [{(provider, options)!r}])",
        "session.disable_fallback()",
    ]
    setup = "\n".join(lines)
    scope: dict[str, Any] = {}
    exec(setup, scope)
    # A provider that is installed but cannot start is dropped with no more than a warning.
    if provider not in scope["session"].get_providers():
        raise UsageError(
            f"onnxruntime cannot start {provider} for --device {spec.settings.device}, and would "
            "run on the CPU. Check the device and its drivers."
        )
    return setup, scope["session"]


def _bind(spec: Spec, expression: str, setup: str, session: Any, **fixed: Any) -> Binding:
    binding = bind_expression(
        replace(spec, settings=replace(spec.settings, device=None)),
        "numpy",
        expression,
        gradient=differentiated(spec),
        setup=setup,
        namespace={"session": session},
    )
    return replace(binding, traits=replace(binding.traits, strided=False, **fixed))


def bind_operator(spec: Spec) -> Binding:
    require("onnx", "onnxruntime")
    names = spec.signature.arguments
    if spec.op not in _OPERATORS or spec.dtype not in _TYPES:
        raise UnsupportedError(f"onnxruntime has no {spec.op} in {spec.dtype}")
    if "labels" in names and spec.settings.axis == 0:
        raise UnsupportedError(f"onnxruntime's {spec.op} has no axis")
    (node, shape), element = _OPERATORS[spec.op], _TYPES[spec.dtype]
    inputs = f"{element}[a, b] x" + (", int64[a] labels" if "labels" in names else "")
    text = (
        f'<ir_version: 8, opset_import: ["" : 13]> model ({inputs}) => ({element}{shape} y) '
        f"{{ y = {node.format(axis=spec.settings.axis)} }}"
    )
    return _bind_text(spec, text)


def bind_quantised(spec: Spec) -> Binding:
    require("onnx", "onnxruntime")
    text = (
        '<ir_version: 8, opset_import: ["" : 13, "com.microsoft" : 1]> '
        "model ({dtype}[a, b] x) => ({dtype}[a, b] y) <float s = {{{scale!r}}}, "
        "{dtype} z = {{{zero_point}}}, float os = {{{out_scale!r}}}, "
        "{dtype} oz = {{{out_zero_point}}}> "
        "{{ y = com.microsoft.QLinearSoftmax <axis = {axis}, opset = 13> (x, s, z, os, oz) }}"
    )
    return _bind_text(
        spec, text.format(dtype=spec.dtype, axis=spec.settings.axis, **spec.signature.params)
    )


def _bind_text(spec: Spec, text: str) -> Binding:
    model = f"onnx.parser.parse_model({text!r}).SerializeToString()"
    try:
        setup, session = _open(spec, model, "onnx.parser, onnxruntime", whole=True)
    except UsageError:
        raise
    except Exception as error:
        raise UnsupportedError(describe(error)) from None
    feed = ", ".join(f"{name!r}: {name}" for name in spec.signature.arguments)
    return _bind(spec, f"session.run(None, {{{feed}}})[0]", setup, session)


def bind_file(spec: Spec, path: str) -> Binding:
    try:
        setup, session = _open(spec, repr(path), "onnxruntime")
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot load {path}: {describe(error)}") from None
    signature, inputs = spec.signature, session.get_inputs()
    if len(inputs) != len(signature.arguments):
        raise UsageError(f"{path} has {len(inputs)} inputs, but {spec.op} is {signature}.")
    if inputs[0].type != f"tensor({_TYPES.get(spec.dtype)})":
        raise UnsupportedError(f"the model takes {inputs[0].type}, not {spec.dtype}")

    sizes = [size if isinstance(size, int) else None for size in inputs[0].shape] or [None, None]
    reshaped = signature.by_rows and len(sizes) != 2
    if reshaped and spec.settings.axis == 0:
        raise UsageError(f"--axis 0 needs a model with two axes; {path} takes {inputs[0].shape}.")
    if not signature.by_rows and any(sizes[:-1]):
        raise UsageError(f"{spec.op} needs a model with free sizes; {path} fixes {sizes}.")
    *leading, n = sizes[::-1] if spec.settings.axis == 0 else sizes
    fixed_rows = math.prod(size or 1 for size in leading)
    rows = None if None in leading and fixed_rows == 1 else fixed_rows
    # With more or fewer than two axes, the rows fill the first free one.
    lead = [size or 1 for size in leading]
    if rows is None:
        lead[leading.index(None)] = -1
    feed = ", ".join(
        f"{each.name!r}: {name}" + (f".reshape(*{lead}, *{name}.shape[1:])" if reshaped else "")
        for each, name in zip(inputs, signature.arguments, strict=True)
    )
    call = f"session.run(None, {{{feed}}})" + ("[0]" if len(signature.returns) == 1 else "[:2]")
    if reshaped and signature.returns["y"]:
        call += ".reshape(len(x), -1)"
    return _bind(
        spec, call, setup, session, **({"rows": rows, "n": n} if signature.by_rows else {})
    )
