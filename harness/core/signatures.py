"""How an op is called, and what it returns: all that adapters know of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, ...]
Axes = tuple[str, ...]

TABLE = ("rows", "n")
# As an argument's first axis, either of these stands for any number of leading axes.
LEADING = ("rows", "batch")


@dataclass(frozen=True)
class Signature:
    name: str
    takes: Mapping[str, Axes]
    returns: Mapping[str, Axes]
    dtypes: Mapping[str, str] = field(default_factory=dict)  # of arguments that are not floats
    params: Mapping[str, Any] = field(default_factory=dict)  # those that were given
    # Keywords by which common functions ask for this op. A function that takes one is passed it.
    keywords: Mapping[str, Any] = field(default_factory=dict)
    forward: "Signature | None" = None  # the op that this one differentiates
    gradient_inputs: tuple[str, ...] = ()  # the arguments that it is differentiated by
    # What other ops return from the same arguments, to tell a user who has named the wrong one.
    others: Mapping[str, Axes] = field(default_factory=dict)
    # Under --like: the shape in which the kernel gets its rows of logits,
    shape: Shape = ()
    # the lengths of its axes in the examples,
    lengths: Mapping[str, int] = field(default_factory=dict)
    # and, by their places in the call, Python for the arguments that are no arrays.
    literals: Mapping[int, str] = field(default_factory=dict)
    integer_outputs: tuple[str, ...] = ()  # such as a router's experts
    weights: tuple[str, ...] = ()  # a module's parameters, if it is differentiated by those
    # If its results are nested: the keys of the dictionaries among them, in the outputs' order.
    result_keys: tuple[Any, ...] | None = None

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def arguments(self) -> tuple[str, ...]:
        return tuple(self.takes)

    @property
    def call(self) -> list[str]:
        """The arguments, with the literals among them."""
        listed = list(self.takes)
        for place, text in sorted(self.literals.items()):
            listed.insert(place, text)
        return listed

    @property
    def cotangents(self) -> tuple[str, ...]:
        """One for each output of the forward op; none stands for ones."""
        return self.arguments[len(self.forward.takes) :] if self.forward else ()

    @property
    def by_rows(self) -> bool:
        """Whether the first argument is the logits, so that another axis makes sense."""
        return self.takes.get("x") == TABLE

    def sizes(self, shapes: Sequence[Shape]) -> dict[str, Shape]:
        """The size of each named axis. Raises ValueError if the shapes do not fit together."""
        sizes: dict[str, Shape] = {}
        for shape, axes in zip(shapes, self.takes.values(), strict=True):
            found: list[Shape] = [(size,) for size in shape]
            if axes and axes[0] in LEADING:
                lead = max(0, len(shape) - len(axes) + 1)
                found[:lead] = [shape[:lead]]
            for axis, size in zip(axes, found, strict=True):
                if sizes.setdefault(axis, size) != size:
                    raise ValueError(axis)
        return {axis: (length,) for axis, length in self.lengths.items()} | sizes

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
