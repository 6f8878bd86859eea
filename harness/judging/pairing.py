"""Pair a kernel's results with its reference's, and find the dtype that it works in."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.dtypes import FORMATS, Format
from ..core.errors import UsageError
from ..core.naming import dtype_name
from ..core.program import Kind, Opaque, Program, Step
from ..recording.results import Tree, as_container


@dataclass(frozen=True)
class Output:
    """One of a kernel's results."""

    name: str  # as the user would write it
    value: Any

    @property
    def format(self) -> Format | None:
        return _format_of(dtype_name(self.value))


def paired(got: Any, tree: Tree, record: Program | Opaque) -> dict[int, Output]:
    """Each result, by its place among the reference's. Raises AssertionError if one can't match."""
    __tracebackhide__ = True
    outputs = dict(_paired(got, tree, "got"))
    check_kinds(outputs, record)
    return outputs


def _paired(got: Any, tree: Tree, name: str) -> Iterator[tuple[int, Output]]:
    """Dictionaries go by key, and anything else by position."""
    __tracebackhide__ = True
    if got is None or tree is None:
        return
    parts = as_container(got)
    # Where one array is expected, a list may be that array's values.
    are_values = isinstance(got, list) and not (len(got) == 1 and dtype_name(got[0]))
    if not isinstance(parts, list | dict) or (isinstance(tree, int) and are_values):
        if isinstance(tree, int):
            yield tree, Output(name, got if dtype_name(got) else np.asarray(got))
        elif len(kept := _without_none(tree)) == 1:
            yield from _paired(got, kept[0], name)
        else:
            raise AssertionError(f"{name} is one result; the reference returns {len(tree)}.")
    elif isinstance(parts, dict) and isinstance(tree, dict):
        if parts.keys() != tree.keys():
            raise AssertionError(f"{name} has the keys {[*parts]}; the reference's are {[*tree]}.")
        for key, part in parts.items():
            yield from _paired(part, tree[key], f"{name}[{key!r}]")
    else:
        listed = list(parts.items() if isinstance(parts, dict) else enumerate(parts))
        trees = (
            [tree]
            if isinstance(tree, int)
            else list(tree.values() if isinstance(tree, dict) else tree)
        )
        if len(listed) != len(trees):
            listed, trees = [pair for pair in listed if pair[1] is not None], _without_none(trees)
        if len(listed) != len(trees):
            raise AssertionError(
                f"{name} has {len(listed)} results; the reference returns {len(trees)}."
            )
        for (key, part), each in zip(listed, trees, strict=True):
            yield from _paired(part, each, f"{name}[{key!r}]")


def _without_none(trees: Any) -> list[Tree]:
    return [
        each for each in (trees.values() if isinstance(trees, dict) else trees) if each is not None
    ]


def check_kinds(results: Mapping[int, Output], record: Program | Opaque) -> None:
    __tracebackhide__ = True
    if not results:
        raise AssertionError(
            "There is nothing to judge: got, or the reference's result, holds no array."
        )
    shapes, integers = record.shapes, record.are_integers
    for at, result in results.items():
        dtype, shape = dtype_name(result.value), tuple(result.value.shape)
        if not _format_of(dtype) and "int" not in dtype and dtype != "bool":
            raise UsageError(
                f"{result.name} holds {dtype}; softfuzz takes {', '.join(FORMATS)} and integers."
            )
        if integers[at] != ("int" in dtype or dtype == "bool"):
            wanted = "integers" if integers[at] else "floats"
            raise AssertionError(
                f"Got {dtype} values in {result.name}; the reference returns {wanted}."
            )
        if shape != shapes[at]:
            raise AssertionError(
                f"Got shape {shape} in {result.name}; the reference returns {shapes[at]}."
            )


def _format_of(dtype: str) -> Format | None:
    return FORMATS.get({"complex64": "float32", "complex128": "float64"}.get(dtype, dtype))


def kernel_format(results: Mapping[int, Output], record: Program | Opaque) -> Format:
    """The narrowest dtype of the results, and of the floats that they come from.

    A narrow mask or bias that is added to wider values does not narrow those.
    """
    formats = [each.format for each in results.values()]
    if isinstance(record, Opaque):
        floats = [each for each in record.arguments if dtype_name(each) in FORMATS]
        formats += [FORMATS[each.dtype.name] for each in floats[:1]]
    else:
        narrowest: dict[Step, Format] = {}
        for step in (step for step in record.steps if step.varies):
            before = [narrowest[each] for each in step.operands if each in narrowest]
            own = _format_of(step.dtype) if step.kind in (Kind.GIVEN, Kind.PRODUCT) else None
            if step.name in ("add", "sub", "where", "masked_fill"):
                before = sorted(before, key=lambda each: each.precision)[-1:]
            if before := [*before, own] if own and (own.precision < 24 or not before) else before:
                narrowest[step] = min(before, key=lambda each: each.precision)
        formats += [narrowest.get(each) for each in record.outputs]
    # A result in float8 was worked out as its arguments were, and then rounded.
    found = [each for each in formats if each]
    found = (
        found
        if any(each.is_a_byte for each in found[len(results) :])
        else [each for each in found if not each.is_a_byte]
    )
    return min(found, key=lambda each: each.precision, default=FORMATS["float32"])
