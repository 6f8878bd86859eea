"""One of the ops, at the shapes of example arguments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..budgets import moves
from ..budgets.bounded import Bounded
from ..core.errors import UsageError
from ..core.layouts import CONTIGUOUS
from ..core.naming import dtype_name
from ..core.signatures import TABLE, Shape
from ..ops.derived import Formula
from ..ops.op import Op
from .examples import example_op, holds_floats, is_large, layout_of, tested_dtype
from .reference import FORMULA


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
        # It is searched in tables of rows, which the kernel gets folded into this shape.
        return replace(op, shape=tuple(examples[0].shape))
    # Such as attention, a mask that broadcasts, or labels of 32 bits.
    if op.forward:
        raise UsageError(f"These examples do not have the shapes and dtypes of {op.signature}.")
    found = example_op(
        op.name, lambda *given: _applied(op, given, axis), examples, list(op.roles), FORMULA
    )
    turn = dict.fromkeys(("dim", "axis"), axis) if op.signature.by_rows else {}
    marked = any(getattr(each, "requires_grad", False) for each in examples)
    assert isinstance(found.expect, Formula)
    return replace(
        found,
        expect=replace(found.expect, ieee=False),
        params=op.params,
        keywords={**op.keywords, **turn},
        gradient_inputs=found.gradient_inputs
        if marked and op.gradient_inputs
        else op.gradient_inputs,
        gradient_name=op.gradient_name,
    )


def _folds(op: Op, examples: Sequence[Any], axis: int) -> bool:
    """Whether the examples are tables of rows in all but their shapes."""
    shape, dtype = tuple(examples[0].shape), tested_dtype(examples)
    if not op.signature.by_rows or is_large([shape]) or 0 in shape:
        return False
    shapes = {TABLE: shape, ("rows",): tuple(np.delete(shape, axis))}
    return all(
        tuple(example.shape) == shapes.get(role.axes)
        and layout_of(example) == CONTIGUOUS
        and dtype_name(example) == (role.dtype or dtype)
        and (name in op.gradient_inputs or not getattr(example, "requires_grad", False))
        for (name, role), example in zip(op.roles.items(), examples, strict=True)
    )


def _moved(x: Any, source: int, destination: int) -> Any:
    move: Any = np.moveaxis if isinstance(x, np.ndarray) else moves.moved_axis
    return move(x, source, destination)


def _broadcast(x: Any, shape: Shape) -> Any:
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError
    if x.shape == shape:
        return x
    return np.broadcast_to(x, shape) if isinstance(x, np.ndarray) else moves.broadcast_to(x, shape)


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


def _applied(op: Op, arguments: Sequence[Any], axis: int) -> list[Bounded]:
    """The op's own formula, on arguments of the examples' shapes."""
    try:
        tables = dict(zip(op.roles, _tables(op, arguments, axis), strict=True))
        (n,) = op.signature.sizes([each.shape for each in tables.values()])["n"]
    except ValueError:
        found = ", ".join(str(each.shape) for each in arguments)
        raise UsageError(f"{op.name} is {op.signature}, but the examples are {found}.") from None
    for name, role in op.roles.items():
        if not role.holds_floats:
            tables[name] = role.checked(name, tables[name], n)
    assert isinstance(op.expect, Formula)
    outputs, rows = op.expect.outputs(op, tables), np.delete(arguments[0].shape, axis)
    if not op.signature.by_rows:
        return list(outputs)
    return [
        _moved(y.reshape(*rows, -1), -1, axis) if y.ndim == 2 else y.reshape(rows) if y.ndim else y
        for y in outputs
    ]
