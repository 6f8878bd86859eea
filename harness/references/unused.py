"""The slots of an argument that a length or a table of indices leaves out of use."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.dtypes import Array
from ..core.errors import UsageError
from ..core.program import Kind, Opaque, Program, Step
from .reference import Reference

SELECTIONS = ("index", "index_select", "gather")


def unused_slots(reference: Reference, arguments: Sequence[Any], place: int) -> Array | None:
    """None if it reads them all, or leaves out the same ones whatever its integers are."""

    def lowered(x: Any) -> Any:
        whole = type(x) is int or (isinstance(x, np.ndarray) and x.dtype.kind in "iu")
        return x - (x > 0) if whole else x

    unread = _unread(reference.record(arguments)[1], place)
    if not unread.any():
        return None
    try:
        other = _unread(reference.record(list(map(lowered, arguments)))[1], place)
    except UsageError:
        return None
    return None if np.array_equal(unread, other) else unread.reshape(arguments[place].shape)


def _unread(record: Program | Opaque, place: int) -> Array:
    """Follow each value's position through the steps that only select."""
    record = record.in_numpy() if isinstance(record, Program) else record
    steps = record.steps if isinstance(record, Program) else []
    argument = next((step for step in steps if step.argument == place), None)
    if argument is None or not isinstance(record, Program):
        return np.zeros(0, bool)
    positions: dict[Step, Array] = {
        argument: np.arange(float(argument.size)).reshape(argument.shape)
    }
    read = list(record.outputs)
    for step in steps:
        selects = step.kind is Kind.VIEW or step.name in SELECTIONS
        if selects and step.operands[0] in positions:
            indices = Program(step.operands[1:]).run()
            positions[step] = np.asarray(step.function(positions[step.operands[0]], *indices))
        else:
            read += step.operands
    unread = np.ones(argument.size, bool)
    for step in positions.keys() & read:
        unread[positions[step].astype(np.int64)] = False
    return unread
