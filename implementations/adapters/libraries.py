"""The library targets, each op as its users call it."""

from collections.abc import Callable, Mapping
from typing import Any

from ...core.dtypes import LEVELS
from ...core.errors import UnsupportedError, require
from ...core.signatures import Signature
from ..kernel import Binding, Spec
from . import onnx_models
from .frameworks import bind_expression

# Under axis 0, a loss takes a batch of one, with the rows as its spatial axis.
_TORCH_LOSS = "torch.nn.functional.cross_entropy({x}{batch}, "
_CALLS = {
    "scipy": {
        "softmax": "scipy.special.softmax({x}, axis={axis})",
        "log_softmax": "scipy.special.log_softmax({x}, axis={axis})",
        "logsumexp": "scipy.special.logsumexp({x}, axis={axis})",
        "weighted_logsumexp": "scipy.special.logsumexp({x}, axis={axis}, b=b)",
    },
    "torch": {
        "softmax": "torch.softmax({x}, dim={axis})",
        "log_softmax": "torch.log_softmax({x}, dim={axis})",
        "logsumexp": "torch.logsumexp({x}, dim={axis})",
        "cross_entropy": _TORCH_LOSS + "labels{batch}, reduction='none'{keywords}){unbatch}",
        "soft_cross_entropy": _TORCH_LOSS + "targets{batch}, reduction='none'){unbatch}",
        "mean_cross_entropy": _TORCH_LOSS + "labels{batch}{keywords})",
        "masked_softmax": "torch.masked.softmax({x}, {axis}, mask=keep)",
        "entropy": "torch.distributions.Categorical(logits={x}{turn}).entropy()",
        "kl_divergence": "torch.nn.functional.kl_div({x}.log_softmax({axis}), "
        "{y}.log_softmax({axis}), reduction='none', log_target=True).sum({axis})",
        "logcumsumexp": "torch.logcumsumexp({x}, dim={axis})",
    },
    "jax": {
        "softmax": "jax.nn.softmax({x}, axis={axis})",
        "log_softmax": "jax.nn.log_softmax({x}, axis={axis})",
        "logsumexp": "jax.nn.logsumexp({x}, axis={axis})",
        "masked_softmax": "jax.nn.softmax({x}, axis={axis}, where=keep)",
        "weighted_logsumexp": "jax.nn.logsumexp({x}, axis={axis}, b=b)",
        "logcumsumexp": "jax.lax.cumlogsumexp({x}, axis={axis} % 2)",
    },
}
_TANH = {"scipy": "np.tanh", "torch": "torch.tanh", "jax": "jax.numpy.tanh"}
# On a GPU, JAX's float32 products are TF32 unless more is asked for.
_JAX_DECORATORS = "@jax.default_matmul_precision('highest')\n@jax.jit\n"
LIBRARIES = (*_CALLS, "onnxruntime")


def bind(spec: Spec, library: str) -> Binding:
    require(library, library)
    if spec.dtype in LEVELS:
        return _quantised(spec, library)
    if library == "onnxruntime":
        _refuse(library, spec.signature.params)
        return onnx_models.bind_operator(spec)
    forward, autograd = spec.signature.forward, library != "scipy"
    called = forward if forward and autograd else spec.signature
    if called.name in _CALLS[library]:
        expression = _row_call(library, called, spec.settings.axis)
    elif autograd and called.arguments[:3] == ("q", "k", "v"):
        expression = _ATTENTION[library](called)
    else:
        raise UnsupportedError(f"{library} has no {spec.op}")
    if not autograd and spec.format.precision <= 8:
        raise UnsupportedError(f"{library} has no {spec.dtype}")
    imports = [f"import {library}" if autograd else "import scipy.special"]
    if "causal_lower_right" in expression:
        imports.append("from torch.nn.attention.bias import causal_lower_right")
    return bind_expression(
        spec,
        library if autograd else "numpy",
        expression,
        gradient=forward is not None,
        setup="\n".join(imports),
        decorator=_JAX_DECORATORS if library == "jax" else "",
    )


def _quantised(spec: Spec, library: str) -> Binding:
    if spec.op != "softmax" or library not in ("torch", "onnxruntime"):
        raise UnsupportedError(f"{library} has no {spec.op} in {spec.dtype}")
    if library == "onnxruntime":
        return onnx_models.bind_quantised(spec)
    call = (
        "torch.ops.quantized.softmax(torch._make_per_tensor_quantized_tensor(x, {scale}, "
        "{zero_point}), {axis}, {out_scale}, {out_zero_point})"
    )
    expression = call.format(axis=spec.settings.axis, **spec.signature.params)
    return bind_expression(spec, "torch", expression, gradient=False, setup="import torch")


def _refuse(library: str, params: Mapping[str, Any]) -> None:
    if params:
        given = ", ".join(f"{name}={value}" for name, value in params.items())
        raise UnsupportedError(f"{library} has no such op with {given}")


def _keywords(params: Mapping[str, Any]) -> str:
    return "".join(f", {name}={value}" for name, value in params.items())


def _row_call(library: str, signature: Signature, axis: int) -> str:
    """No library scales the logits itself, so that is done first, in their own dtype."""
    params = dict(signature.params)
    logits = "{0}"
    if softcap := params.pop("softcap", None):
        logits = f"({softcap} * {_TANH[library]}({logits} / {softcap}))"
    if temperature := params.pop("temperature", None):
        logits = f"({logits} / {temperature})"
    _refuse(library, {name: value for name, value in params.items() if name == "z_loss"})
    spatial = axis == 0
    return _CALLS[library][signature.name].format(
        x=logits.format("x"),
        y=logits.format("y"),
        axis=axis,
        keywords=_keywords(params),
        turn=".T" if spatial else "",
        batch="[None]" if spatial else "",
        unbatch="[0]" if spatial else "",
    )


def _attention_call(function: str, layout: str, params: dict[str, Any], keywords: str) -> str:
    """`layout` is the function's own."""
    if params.get("layout", "bhsd") == layout:
        return f"{function}(q, k, v{keywords})"
    return f"{function}(*(a.swapaxes(1, 2) for a in (q, k, v)){keywords}).swapaxes(1, 2)"


def _torch_attention(signature: Signature) -> str:
    params = dict(signature.params)
    _refuse("torch", {name: params[name] for name in params.keys() & {"softcap", "window"}})
    keywords = {"scale": params["scale"]} if "scale" in params else {}
    if params.get("group", 1) > 1:
        keywords["enable_gqa"] = True
    if added := signature.arguments[3:]:
        _refuse("torch", {"causal": True} if params.get("causal") else {})
        keywords["attn_mask"] = added[0]
    elif params.get("align") == "bottom-right":
        length = 1 if params.get("layout") == "bshd" else 2
        keywords["attn_mask"] = f"causal_lower_right(q.shape[{length}], k.shape[{length}])"
    elif params.get("causal"):
        keywords["is_causal"] = True
    function = "torch.nn.functional.scaled_dot_product_attention"
    return _attention_call(function, "bhsd", params, _keywords(keywords))


def _jax_attention(signature: Signature) -> str:
    params = dict(signature.params)
    lacking = {name for name in params if name == "softcap" or params[name] == "bottom-right"}
    _refuse("jax", {name: params[name] for name in lacking})
    keywords = {"scale": params["scale"]} if "scale" in params else {}
    if params.get("causal"):
        keywords["is_causal"] = True
    if "window" in params:
        keywords["local_window_size"] = (params["window"] - 1, 0)
    for added in signature.arguments[3:]:
        keywords["mask" if signature.dtypes else "bias"] = added
    return _attention_call("jax.nn.dot_product_attention", "bshd", params, _keywords(keywords))


_ATTENTION: dict[str, Callable[[Signature], str]] = {
    "torch": _torch_attention,
    "jax": _jax_attention,
}
