"""Pair the parameters behind a reference's results with those behind the kernel's."""

import gc
from collections.abc import Sequence
from typing import Any

import torch

from ..core.errors import UsageError
from ..core.graphs import reached
from ..core.program import Program, Step


class Parameters:
    """They pair by identity, then by name, and then by value."""

    def __init__(self, module: torch.nn.Module | None) -> None:
        self._known = {id(x): name for name, x in module.named_parameters()} if module else {}
        self.weights: list[torch.Tensor] = []  # the reference's
        self.constant_results: set[int] = set()  # the places of those that have no gradient
        self._by_value: list[int] = []  # the places of the weights that were paired so

    @property
    def names(self) -> list[str]:
        return [self._known.get(id(x), f"parameter {at}") for at, x in enumerate(self.weights)]

    def find(self, results: Sequence[Any], arguments: Sequence[Any]) -> list[torch.Tensor]:
        """As the reference runs."""
        self.weights = _behind(results, arguments)
        self.constant_results = {at for at, y in enumerate(results) if not y.requires_grad}
        if not self.weights and not arguments:
            raise UsageError("grad=True, but no argument or parameter requires a gradient.")
        return self.weights

    def of_the_kernel(self, results: Sequence[Any], arguments: Sequence[Any]) -> list[torch.Tensor]:
        """One for each of the reference's. One that it lacks stands for itself, and gets zeros."""
        own = {id(x): x for x in _behind(results, arguments)}
        paired = [own.pop(id(weight), None) for weight in self.weights]
        names = _names_of(own) if own else {}
        for at, (name, weight) in enumerate(zip(self.names, self.weights, strict=True)):
            namesakes = [key for key in own if name in names[key] and _equal(own[key], weight)]
            if paired[at] is None and len(namesakes) == 1:
                paired[at] = own.pop(namesakes[0])
        for at, weight in enumerate(self.weights):
            if paired[at] is None and (equal := [key for key in own if _equal(own[key], weight)]):
                paired[at] = own.pop(equal[0])
                self._by_value.append(at)
        lacking = [name for name, x in zip(self.names, paired, strict=True) if x is None]
        if lacking and own:
            raise UsageError(
                f"The reference's {lacking[0]} equals none of the kernel's parameters, so their "
                "gradients can't be paired. Pass the weights as arguments."
            )
        return [weight if x is None else x for weight, x in zip(self.weights, paired, strict=True)]

    def in_their_order(self, gradients: Sequence[Any], true: Sequence[Step]) -> list[Any]:
        """Of equal weights with no name, as in two fresh norms, the nearest gradients pair."""
        ordered, places = list(gradients), self._by_value
        for turn, at in enumerate(places):
            rivals = [
                each for each in places[turn:] if _equal(self.weights[each], self.weights[at])
            ]
            if rivals[1:]:
                (wanted,) = Program([true[at]]).true
                misses = [float((ordered[x].detach().to(wanted) - wanted).norm()) for x in rivals]
                nearest = rivals[misses.index(min(misses))]
                ordered[at], ordered[nearest] = ordered[nearest], ordered[at]
        return ordered


def _equal(x: torch.Tensor, weight: torch.Tensor) -> bool:
    return x.shape == weight.shape and bool((x == weight.to(x)).all())


def _behind(results: Sequence[Any], arguments: Sequence[Any]) -> list[torch.Tensor]:
    """The tensors that require a gradient behind these results, but not through the arguments."""
    ends = {None, *(torch.autograd.graph.get_gradient_edge(each).node for each in arguments)}

    def earlier(node: Any) -> list[Any]:
        return [] if node in ends else [each for each, _ in node.next_functions]

    nodes = reached([each.grad_fn for each in results], earlier)
    return [node.variable for node in nodes if node not in ends and hasattr(node, "variable")]


def _names_of(weights: dict[int, torch.Tensor]) -> dict[int, set[str]]:
    """A tensor does not know its module, so all the modules that exist are asked."""
    names: dict[int, set[str]] = {key: set() for key in weights}
    for module in (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)):
        for name, x in module.named_parameters() if "_modules" in vars(module) else ():
            names.get(id(x), set()).add(name)
    return names
