"""The library targets, each op as its users call it."""

from ...core.errors import UnsupportedError, require
from ..kernel import Binding, Spec
from . import onnx_models
from .frameworks import bind_expression

_CALLS = {
    "scipy": {
        "softmax": "scipy.special.softmax(x, axis={axis})",
        "log_softmax": "scipy.special.log_softmax(x, axis={axis})",
        "logsumexp": "scipy.special.logsumexp(x, axis={axis})",
    },
    "torch": {
        "softmax": "torch.softmax(x, dim={axis})",
        "log_softmax": "torch.log_softmax(x, dim={axis})",
        "logsumexp": "torch.logsumexp(x, dim={axis})",
        # Under axis 0, a batch of one with the rows as its spatial axis.
        "cross_entropy": "torch.nn.functional.cross_entropy(x{batch}, labels{batch}, "
        "reduction='none'){unbatch}",
        "soft_cross_entropy": "torch.nn.functional.cross_entropy(x{batch}, targets{batch}, "
        "reduction='none'){unbatch}",
        "mean_cross_entropy": "torch.nn.functional.cross_entropy(x{batch}, labels{batch})",
        "masked_softmax": "torch.masked.softmax(x, {axis}, mask=keep)",
        "attention": "torch.nn.functional.scaled_dot_product_attention(q, k, v, "
        "is_causal={causal})",
    },
    "jax": {
        "softmax": "jax.nn.softmax(x, axis={axis})",
        "log_softmax": "jax.nn.log_softmax(x, axis={axis})",
        "logsumexp": "jax.nn.logsumexp(x, axis={axis})",
        "masked_softmax": "jax.nn.softmax(x, axis={axis}, where=keep)",
        "attention": "jax.nn.dot_product_attention(*(a.swapaxes(1, 2) for a in (q, k, v)), "
        "is_causal={causal}).swapaxes(1, 2)",
    },
}
# On a GPU, JAX's float32 products are TF32 unless more is asked for.
_JAX_DECORATORS = "@jax.default_matmul_precision('highest')\n@jax.jit\n"
LIBRARIES = (*_CALLS, "onnxruntime")


def bind(spec: Spec, library: str) -> Binding:
    require(library, library)
    if library == "onnxruntime":
        return onnx_models.bind_operator(spec)
    forward, autograd = spec.signature.forward, library != "scipy"
    call = _CALLS[library].get(forward if forward and autograd else spec.op)
    if call is None:
        raise UnsupportedError(f"{library} has no {spec.op}")
    if not autograd and spec.dtype == "bfloat16":
        raise UnsupportedError(f"{library} has no bfloat16")
    spatial = spec.settings.axis == 0
    expression = call.format(
        axis=spec.settings.axis,
        causal=spec.settings.causal,
        batch="[None]" * spatial,
        unbatch="[0]" * spatial,
    )
    return bind_expression(
        spec,
        library if autograd else "numpy",
        expression,
        gradient=forward is not None,
        setup=f"import {library}" if autograd else "import scipy.special",
        decorator=_JAX_DECORATORS if library == "jax" else "",
    )
