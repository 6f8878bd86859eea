"""Users' arguments, which may lie within lists, tuples and dictionaries."""

from collections.abc import Callable, Mapping
from typing import Any


def with_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: with_leaves(change, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)([with_leaves(change, each) for each in value])
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    with_leaves(found.append, value)
    return found
