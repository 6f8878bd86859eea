"""Walks over anything that is made from other things: steps, events and autograd's nodes."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Node = TypeVar("Node")


def reached(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """These nodes, and all that they lead to, each once."""
    found: dict[Node, None] = {}
    waiting = list(starts)
    while waiting:
        if (node := waiting.pop()) not in found:
            found[node] = None
            waiting += neighbours(node)
    return list(found)


def descendants(
    starts: Iterable[Node], nodes: Iterable[Node], parents: Callable[[Node], Iterable[Node]]
) -> set[Node]:
    """The starts, and those of the nodes that come from one. A node must follow its parents."""
    found = set(starts)
    for node in nodes:
        if not found.isdisjoint(parents(node)):
            found.add(node)
    return found
