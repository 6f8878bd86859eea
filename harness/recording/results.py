"""A reference's nested results, as a flat list and the tree that says where each one belongs."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

# A dictionary or a list of trees, None, or an output's place in the flat list.
Tree: TypeAlias = Any


class OpaqueError(Exception):
    """The code can be called, but its steps can't be recorded. The message says why."""


def as_container(result: Any) -> Any:
    """A plain dictionary or list, if it holds several results."""
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        return {each.name: getattr(result, each.name) for each in dataclasses.fields(result)}
    if isinstance(result, Mapping):
        return dict(result)
    return list(result) if isinstance(result, tuple | list) else result


def keys_of(tree: Tree) -> tuple[Any, ...] | None:
    """Of all its dictionaries, in order. None if it is one result, or a plain list of several."""
    if not isinstance(tree, dict | list):
        return None
    parts = list(tree.values()) if isinstance(tree, dict) else tree
    if parts is tree and parts[1:] and all(isinstance(each, int) for each in parts):
        return None
    inner = (key for part in parts for key in keys_of(part) or ())
    return (*tree, *inner) if isinstance(tree, dict) else tuple(inner)


def flattened(result: Any) -> tuple[Tree, list[Any]]:
    """Anything but an array or a number, such as a cache or a name, counts as None."""
    leaves: list[Any] = []

    def tree(part: Any) -> Tree:
        part = as_container(part)
        if isinstance(part, dict):
            return {key: tree(each) for key, each in part.items()}
        if isinstance(part, list):
            return [tree(each) for each in part]
        if not hasattr(part, "shape") and not isinstance(part, int | float):
            return None
        leaves.append(part)
        return len(leaves) - 1

    return tree(result), leaves
