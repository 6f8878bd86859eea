"""One of the ops, at the shapes of example arguments."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..core.errors import UsageError
from ..core.naming import dtype_name
from ..core.signatures import TABLE, Shape, Signature
from ..formula import Bounded, Traced, rearranging
from ..formula.traced import Part, Region, slices, whole
from ..ops.op import Op
from .examples import check_size, example_op, tested_dtype
from .reference import Reference, holds_floats


@dataclass(frozen=True)
class Folded(Op):
    """It is searched in tables of rows, which the kernel gets folded into this shape."""

    shape: Shape = ()

    @cached_property
    def signature(self) -> Signature:
        return replace(super().signature, shape=self.shape)


def shaped(op: Op, examples: Sequence[Any], axis: int) -> Op:
    """The forward op. `axis` is within the first example's."""
    if len(examples) != len(op.roles) or not all(map(dtype_name, examples)):
        raise UsageError(
            f"{op.name} takes {len(op.roles)} arrays, ({', '.join(op.roles)}), which the examples "
            "are not. Choose the op with --op, or pass --reference."
        )
    for (name, role), example in zip(op.roles.items(), examples, strict=True):
        if holds_floats(example) == bool(role.dtype) or (
            (dtype_name(example) == "bool") != (role.dtype == "bool")
        ):
            raise UsageError(
                f"{name} of {op.name} holds {role.dtype or 'floats'}, but its example holds "
                f"{dtype_name(example)}."
            )
    if _folds(op, examples, axis):
        check_size(tuple(examples[0].shape))
        own = {each.name: getattr(op, each.name) for each in fields(op)}
        return Folded(**own, shape=tuple(examples[0].shape))
    # Such as attention, a mask that broadcasts, or labels of 32 bits.
    if op.forward:
        raise UsageError(f"These examples do not have the shapes and dtypes of {op.signature}.")
    formula = Reference(lambda *arguments: _applied(op, arguments, axis))
    formula.in_pytorch = False
    found = example_op(op.name, formula, examples, list(op.roles))
    turn = dict.fromkeys(("dim", "axis"), axis) if op.signature.by_rows else {}
    marked = any(getattr(each, "requires_grad", False) for each in examples)
    return replace(
        found,
        params=op.params,
        keywords={**op.keywords, **turn},
        by=found.by if marked and op.by else op.by,
        gradient_name=op.gradient_name,
    )


def _folds(op: Op, examples: Sequence[Any], axis: int) -> bool:
    """Whether the examples are tables of rows in all but their shapes."""
    shape, dtype = tuple(examples[0].shape), tested_dtype(examples)
    if not op.signature.by_rows:
        return False
    shapes = {TABLE: shape, ("rows",): tuple(np.delete(shape, axis))}
    return all(
        tuple(example.shape) == shapes.get(role.axes)
        and dtype_name(example) == (role.dtype or dtype)
        and (name in op.by or not getattr(example, "requires_grad", False))
        for (name, role), example in zip(op.roles.items(), examples, strict=True)
    )


def _moved(x: Any, source: int, destination: int) -> Any:
    if isinstance(x, np.ndarray):
        return np.moveaxis(x, source, destination)
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return rearranging.permuted(x, order)


def _broadcast(x: Any, shape: Shape) -> Any:
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError
    return (
        np.broadcast_to(x, shape)
        if isinstance(x, np.ndarray)
        else rearranging.broadcast_to(x, shape)
    )


def _tables(op: Op, arguments: Sequence[Any], axis: int) -> list[Any]:
    """The arguments with the op's own axes. Raises ValueError if they do not fit together."""
    shape = arguments[0].shape
    if op.signature.by_rows:
        return [
            _moved(_broadcast(each, shape), axis, -1).reshape(-1, shape[axis])
            if role.axes == TABLE
            else each.reshape(-1)
            for role, each in zip(op.roles.values(), arguments, strict=True)
        ]
    sizes: dict[str, int] = {}
    tables = []
    for role, each in zip(op.roles.values(), arguments, strict=True):
        if sizes.keys() >= set(role.axes):
            each = _broadcast(each, tuple(sizes[axis] for axis in role.axes))
        sizes |= zip(role.axes, each.shape, strict=True)
        tables.append(each)
    return tables


def _applied(op: Op, arguments: Sequence[Any], axis: int) -> list[Traced]:
    """The op's own formula, as one step of a reference."""
    try:
        tables = dict(zip(op.roles, _tables(op, arguments, axis), strict=True))
        given = [each.shape for each in tables.values()]
        shapes, (n,) = op.signature.shapes(given), op.signature.sizes(given)["n"]
    except ValueError:
        found = ", ".join(str(each.shape) for each in arguments)
        raise UsageError(f"{op.name} is {op.signature}, but the examples are {found}.") from None
    floats = {name: each for name, each in tables.items() if isinstance(each, Traced)}
    for name in tables.keys() - floats.keys():
        tables[name] = op.roles[name].checked(name, tables[name], n)

    def output(at: int) -> Traced:
        def part(region: Region) -> Part:
            def step(*values: Bounded) -> Bounded:
                result = op.outputs(tables | dict(zip(floats, values, strict=True)))[at]
                return result if region == whole(shapes[at]) else result[slices(region)]

            return [whole(each.shape) for each in floats.values()], step

        if not op.signature.by_rows:
            return Traced("product", shapes[at], list(floats.values()), part)
        result = Traced("softmax", shapes[at], list(floats.values()), part)
        rows = np.delete(arguments[0].shape, axis)
        if result.ndim == 2:
            return _moved(result.reshape(*rows, -1), -1, axis)  # type: ignore[no-any-return]
        return result.reshape(rows) if result.ndim else result

    return [output(at) for at in range(len(shapes))]
