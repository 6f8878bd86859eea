"""How each op is called, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]
Axes = tuple[str, ...]

# "rows" stands for any number of leading axes: one in a search, batch and heads in attention.
TABLE, COLUMN, SCALAR = ("rows", "n"), ("rows",), ()


@dataclass(frozen=True)
class Signature:
    name: str
    takes: dict[str, Axes]
    returns: dict[str, Axes]
    forward: str | None = None  # the op that this one differentiates

    @property
    def arguments(self) -> tuple[str, ...]:
        return tuple(self.takes)

    @property
    def by_rows(self) -> bool:
        """Whether the first argument is the logits, so that another axis makes sense."""
        return self.takes.get("x") == TABLE

    @property
    def gradient(self) -> str | None:
        return next((op.name for op in SIGNATURES.values() if op.forward == self.name), None)

    def sizes(self, shapes: Sequence[Shape]) -> dict[str, Shape]:
        """The size of each named axis. Raises ValueError if the shapes do not fit together."""
        sizes: dict[str, Shape] = {}
        for shape, axes in zip(shapes, self.takes.values(), strict=True):
            lead = max(0, len(shape) - len(axes) + 1) if axes[0] == "rows" else 1
            found = [shape[:lead], *((size,) for size in shape[lead:])]
            for axis, size in zip(axes, found, strict=True):
                if sizes.setdefault(axis, size) != size:
                    raise ValueError(axis)
        return sizes

    def shapes(self, shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        """The shapes of the outputs, from those of the arguments."""
        sizes = self.sizes(shapes)
        return tuple(sum((sizes[axis] for axis in axes), ()) for axes in self.returns.values())

    def __str__(self) -> str:
        takes, returns = (
            ", ".join(
                f"{name}[{', '.join(axes)}]".removesuffix("[]") for name, axes in side.items()
            )
            for side in (self.takes, self.returns)
        )
        return f"{takes} -> {returns}"


_LOGITS: dict[str, Axes] = {"x": TABLE}
_LABELLED = _LOGITS | {"labels": COLUMN}
SIGNATURES = {
    signature.name: signature
    for signature in (
        Signature("softmax", _LOGITS, {"y": TABLE}),
        Signature("log_softmax", _LOGITS, {"y": TABLE}),
        Signature("logsumexp", _LOGITS, {"y": COLUMN}),
        Signature("cross_entropy", _LABELLED, {"y": COLUMN}),
        Signature("cross_entropy_grad", _LABELLED, {"y": TABLE}, "cross_entropy"),
        Signature("logsumexp_grad", _LOGITS, {"y": TABLE}, "logsumexp"),
        Signature("softmax_vjp", _LOGITS | {"g": TABLE}, {"y": TABLE}, "softmax"),
        Signature("log_softmax_vjp", _LOGITS | {"g": TABLE}, {"y": TABLE}, "log_softmax"),
        Signature(
            "linear_classifier",
            {"X": ("samples", "d"), "W": ("d", "n"), "labels": ("samples",)},
            {"loss": SCALAR, "dW": ("d", "n")},
        ),
        Signature("masked_softmax", _LOGITS | {"keep": TABLE}, {"y": TABLE}),
        Signature("soft_cross_entropy", _LOGITS | {"targets": TABLE}, {"y": COLUMN}),
        Signature("mean_cross_entropy", _LABELLED, {"y": SCALAR}),
        Signature(
            "attention",
            {"q": ("rows", "queries", "d"), "k": ("rows", "n", "d"), "v": ("rows", "n", "dv")},
            {"y": ("rows", "queries", "dv")},
        ),
    )
}
