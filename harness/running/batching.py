"""A few independent rows of a cell's arguments, from which batches of any size can be made."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..budgets.precision import Precision
from ..core.arrays import as_array
from ..core.dtypes import Array
from ..core.errors import UsageError
from ..core.layouts import folded
from ..core.signatures import LEADING
from ..judging.mismatch import Mismatch
from ..search.ordinary import ordinary_case
from ..search.space import Space
from .job import Plan
from .on_device import comparison_of, record_of

ITEMS = 7  # at most; a prime, so that no block of a kernel holds each in one place only
DEPENDENT = "its results have no first axis of independent rows"


@dataclass(frozen=True)
class Items:
    """The arguments as the kernel takes them. Each item is one position of their first axis."""

    arrays: Sequence[Array]
    batched: tuple[bool, ...]  # the others are shared by all items, as weights are

    @property
    def count(self) -> int:
        return len(self.arrays[self.batched.index(True)])

    def taken(self, items: Sequence[int] | Array) -> "Items":
        pairs = zip(self.arrays, self.batched, strict=True)
        return Items([x[items] if own else x for x, own in pairs], self.batched)

    @property
    def sizes(self) -> list[int]:
        """The values in each batched argument."""
        return [x.size for x in itertools.compress(self.arrays, self.batched)]

    def described(self, names: Sequence[str], repeats: int = 1) -> dict[str, str]:
        over = f", {repeats:,} times over" if repeats > 1 else ""
        each = zip(names, self.arrays, self.batched, strict=True)
        return {name: f"values of shape {x.shape}{over if own else ''}" for name, x, own in each}


def independent_items(plan: Plan, space: Space, n: int, most: int = ITEMS) -> Items | None:
    """Ordinary values, in rows of about that length. None if its items depend on each other."""
    op, rng = space.op, np.random.default_rng(plan.spec.settings.seed)
    if op.lengths:
        return _of_examples(plan, space, most)
    (axes, *_) = op.signature.returns.values()
    outputs_lead = all(each[:1] == axes[:1] for each in op.signature.returns.values())
    if not axes or axes[0] not in LEADING or not outputs_lead or op.rows_interact or not space.axis:
        return None
    case = ordinary_case(
        space, (ITEMS, 2, 33, min(n, 257)) if axes[0] == "batch" else (most, n), rng
    )
    arrays = [folded(x, space.axis, op.shape) for x in case.arguments]
    return Items(arrays, tuple(role.axes[:1] == axes[:1] for role in op.roles.values()))


def _of_examples(plan: Plan, space: Space, most: int) -> Items | None:
    """Whether items are independent shows in the reference's true values."""
    op, first = space.op, [axes[:1] for axes in space.op.signature.returns.values()]
    if not all(first) or (op.inputs.is_large and op.forward):
        return None
    count = op.lengths[first[0][0]]
    rng, draws = np.random.default_rng(plan.spec.settings.seed), [op.inputs.examples]
    if not op.inputs.is_large and any(role.free for role in op.roles.values()):
        draws = [ordinary_case(space, (), rng).arguments for _ in range(0, most, count)]
    batched = tuple(tuple(x.shape[:1]) == (count,) for x in draws[0])
    # A weight may happen to be as long as the batch, so the later arguments are tried as shared.
    for last in reversed([at for at, own in enumerate(batched) if own]):
        chosen = tuple(own and at <= last for at, own in enumerate(batched))
        arrays = [
            np.concatenate([as_array(x[:most]) for x in each])[:most] if own else as_array(each[0])
            for own, *each in zip(chosen, *draws, strict=True)
        ]
        if _are_independent(plan, items := Items(arrays, chosen)):
            return items
    return None


def _are_independent(plan: Plan, items: Items) -> bool:
    def true(some: Items) -> list[Array]:
        record = record_of(plan.op, Precision.of(plan.spec.format), some.arrays)
        if any(shape[:1] != (some.count,) for shape in record.shapes):
            raise UsageError(DEPENDENT)
        return list(map(as_array, record.true))

    last = items.count - 1
    try:
        pairs = zip(true(items.taken([0, last, last])), true(items.taken([last])), strict=True)
        return all(np.allclose(x[2:], y, 1e-6, 1e-9, equal_nan=True) for x, y in pairs)
    except (UsageError, ValueError):
        return False


def first_mismatch(
    plan: Plan, arrays: Sequence[Array], results: Sequence[Array]
) -> Mismatch | None:
    """Of the first output that is wrong, if any is."""
    shape, axis = plan.op.shape, plan.spec.settings.axis

    def table(x: Array) -> Array:
        has_rows = x.ndim == len(shape) and x.shape[axis] > 1
        return np.moveaxis(x, axis, -1).reshape(-1, shape[axis]) if has_rows else x.ravel()

    if shape:  # the op's formula takes tables
        arrays, results = list(map(table, arrays)), list(map(table, results))
    mismatches = comparison_of(plan, arrays, results).mismatches().values()
    return next((each for each in mismatches if each.failed), None)
