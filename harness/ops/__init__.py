"""The ops. Each is one `Op` record; search, shrinking and diagnosis never ask which."""

from ..core.errors import choose
from . import attention, classifier, forward, gradients, losses
from .op import Op

OPS: dict[str, Op] = {
    op.name: op
    for module in (forward, losses, gradients, classifier, attention)
    for op in module.OPS
}


def op_named(name: str, causal: bool = False) -> Op:
    op = OPS[choose("op", name, OPS)]
    return op.causal if causal and op.causal else op
