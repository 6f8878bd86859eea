"""Reverse mode, in the same arithmetic, so that a gradient has a budget too."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.origins import Origin
from ..core.program import stamp
from . import steps
from .bounded import Bounded, Shape


def gradient(
    outputs: Sequence[Bounded], cotangents: Sequence[Bounded], inputs: Sequence[Bounded]
) -> list[Bounded]:
    """The inputs must have come from `Bounded.tracking`."""
    nodes: dict[int, Bounded] = {}
    waiting = list(outputs)
    while waiting:
        node = waiting.pop()
        if node.serial not in nodes:
            nodes[node.serial] = node
            node.tracked = False  # or the backward pass would keep a tape of its own
            waiting += [source for source, _ in node.sources]

    gradients: dict[int, Bounded] = {}

    def add(node: Bounded, part: Bounded) -> None:
        known = gradients.get(node.serial)
        gradients[node.serial] = part if known is None else known + part

    for output, cotangent in zip(outputs, cotangents, strict=True):
        add(output, cotangent)
    # A node is made after its operands, so its gradient is whole by the time it is reached.
    for serial in sorted(nodes, reverse=True):
        node = nodes.pop(serial)
        if node.sources:
            g = gradients.pop(serial)
            for source, back in node.sources:
                add(source, _summed_to(back(g), source.shape))
                if node.arithmetic.recording:
                    origin = replace(node.step.origin or Origin(), backward=True)
                    stamp(gradients[source.serial].step, origin)
        # The tape is spent, and its cycles would hold large arrays until the next collection.
        node.sources, node.shared = [], {}
    return [gradients.get(x.serial, x.arithmetic.exact(np.zeros(x.shape))) for x in inputs]


def _summed_to(g: Bounded, shape: Shape) -> Bounded:
    """Undo broadcasting."""
    for axis, length in enumerate((1,) * (g.ndim - len(shape)) + shape):
        if length < g.shape[axis]:
            g = steps.sum(g, axis, keepdims=True)
    return g.reshape(shape)
