"""A case as the exact bits that a run or a baseline keeps of it."""

from collections.abc import Sequence

import numpy as np

from ..core.errors import UsageError
from ..core.records import Stored
from ..inputs.case import Case
from .op import Op


def stored(case: Case | None) -> tuple[Stored, ...]:
    return tuple(map(Stored.of, case.arguments, case.layouts)) if case else ()


def restored(op: Op, arguments: Sequence[Stored], before: Sequence[Stored] = ()) -> Case:
    """Raises UsageError if the arguments do not fit the op."""
    arrays = dict(zip(op.roles, (argument.values() for argument in arguments), strict=False))
    try:
        if op.forward and len(arrays) == len(op.forward.roles) < len(op.roles):
            # Format 1 had no cotangent where it was 1 for each row.
            arrays["g"] = np.ones(len(arrays["x"]), arrays["x"].dtype)
        (n,) = op.signature.sizes([array.shape for array in arrays.values()]).get("n", (1,))
        for name, role in op.roles.items():
            if role.checked(name, arrays[name], n).ndim != len(role.axes):
                raise ValueError(name)
    except (ValueError, KeyError):
        raise UsageError(f"A stored input is damaged: it does not fit {op.name}.") from None
    if op.signature.by_rows and arrays["x"].dtype.kind in "iu":  # quantised levels
        arrays["x"] = arrays["x"].astype(np.float32)
    layouts = zip(op.roles, (argument.layout for argument in arguments), strict=False)
    strides = {name: layout for name, layout in layouts if layout != op.roles[name].layout}
    return Case(op.roles, arrays, strides, restored(op, before) if before else None)
