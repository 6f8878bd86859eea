"""Evaluate traced arrays: whole, or in pieces that fit in memory."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ..core.dtypes import FORMATS, Array
from ..core.errors import UsageError
from ..oracle.plain import Plain
from . import moves
from .bounded import Arithmetic, Bounded
from .precision import Precision
from .traced import Argument, Constant, Region, Traced, shape_of, whole

Read: TypeAlias = Callable[[int, Region], Bounded]  # a region of the argument at a position
Key: TypeAlias = tuple[int, Region]

# Elements in a piece: enough to outweigh NumPy's cost per call, yet within the cache.
PIECE = 2**17
# A matrix product prepares its other operand anew for each piece, so its pieces are larger.
PRODUCT_PIECE = 2**20
# A step holds some thirty float64 copies of what it cannot cut.
LARGEST_UNCUT = 2**24


@dataclass(frozen=True, eq=False)
class Task:
    """One region of one array."""

    array: Traced
    region: Region
    operands: Sequence[Key] = ()
    step: Callable[..., Bounded] | None = None  # None for a leaf, and for one that must be cut

    @property
    def key(self) -> Key:
        return self.array.serial, self.region


def size(region: Region) -> int:
    return math.prod(map(len, region))


def plan(wanted: Sequence[tuple[Traced, Region]], limit: float = math.inf) -> list[Task]:
    """Each task after its operands, depth first, so that few results are alive at once."""
    tasks: dict[Key, Task] = {}
    waiting: list[tuple[Traced, Region] | Task] = list(wanted)
    while waiting:
        item = waiting.pop()
        if isinstance(item, Task):
            tasks[item.key] = item
            continue
        array, region = item
        if (array.serial, region) in tasks:
            continue
        if array.kind == "leaf" or not size(region) or _axes_to_cut(array, region, limit):
            waiting.append(Task(array, region))
            continue
        regions, step = array.part(region)
        needed = list(zip(array.operands, regions, strict=True))
        waiting.append(Task(array, region, [(each.serial, at) for each, at in needed], step))
        waiting += reversed(needed)
    return list(tasks.values())


def _largest(array: Traced, region: Region) -> int:
    """The most that one step holds at once."""
    return max(map(size, (region, *array.part(region)[0])))


def _halves(region: Region, axis: int) -> list[Region]:
    span, middle = region[axis], len(region[axis]) // 2
    return [(*region[:axis], half, *region[axis + 1 :]) for half in (span[:middle], span[middle:])]


def _axes_to_cut(array: Traced, region: Region, limit: float) -> list[int]:
    """If a step needs too much of an operand, the axes along which halving it would help."""
    if limit == math.inf or (largest := _largest(array, region)) <= limit:
        return []
    if largest == size(region):  # the step that asked for this much could not be cut
        return []
    return _helpful_axes(array, region)


def _helpful_axes(array: Traced, region: Region) -> list[int]:
    largest = _largest(array, region)
    return [
        axis
        for axis, span in enumerate(region)
        if len(span) > 1 and min(_largest(array, half) for half in _halves(region, axis)) < largest
    ]


def _work(array: Traced, region: Region) -> int:
    return sum(size(task.region) for task in plan([(array, region)]))


def _best_axis(array: Traced, region: Region, axes: Sequence[int]) -> int:
    """The first of those whose halves repeat least of each other's work."""
    if len(axes) == 1:
        return axes[0]
    return min(axes, key=lambda axis: sum(_work(array, half) for half in _halves(region, axis)))


class Evaluation:
    """Use under `np.errstate(all="ignore")`."""

    def __init__(self, arithmetic: Arithmetic, read: Read, limit: float = math.inf) -> None:
        self.arithmetic, self.read, self.limit = arithmetic, read, limit
        self._reduced: dict[Key, Bounded] = {}  # small arrays that took a pass over large ones

    def run(self, tasks: Sequence[Task], wanted: Sequence[Key]) -> list[Bounded]:
        uses = Counter([*wanted, *(key for task in tasks for key in task.operands)])
        results: dict[Key, Bounded] = {}
        for task in tasks:
            results[task.key] = self._result(task, [results[key] for key in task.operands])
            for key in task.operands:
                uses[key] -= 1
                if not uses[key]:
                    del results[key]
        return [results[key] for key in wanted]

    def of(self, array: Traced, region: Region) -> Bounded:
        return self.run(plan([(array, region)], self.limit), [(array.serial, region)])[0]

    def pieces(self, array: Traced, region: Region) -> Iterator[tuple[Region, Bounded]]:
        """Regions that together make up this one, each with its values."""
        if size(region) > self.limit:
            axis = _best_axis(array, region, [a for a, span in enumerate(region) if len(span) > 1])
            halves = _halves(region, axis)
            # Half of a softmax's row takes the whole row.
            repeats = sum(_work(array, half) for half in halves) - _work(array, region)
            if repeats < size(region) or size(region) > shape_of(region)[axis]:
                for half in halves:
                    yield from self.pieces(array, half)
                return
        yield region, self.of(array, region)

    def _result(self, task: Task, operands: Sequence[Bounded]) -> Bounded:
        array, region = task.array, task.region
        if size(region) > LARGEST_UNCUT:
            raise UsageError(
                f"A step of the reference takes an array of {shape_of(region)} at once, which is "
                f"over the limit of {LARGEST_UNCUT} values. Use smaller arguments."
            )
        if task.step:
            return task.step(*operands)
        if not size(region):
            return self.arithmetic.exact(np.zeros(shape_of(region)))
        if isinstance(array, Constant):
            return array.read(self.arithmetic, region)
        if isinstance(array, Argument):
            return self.read(array.position, region)
        if task.key in self._reduced:
            return self._reduced[task.key]
        axis = _best_axis(array, region, _axes_to_cut(array, region, self.limit))
        result = moves.concatenate([self.of(array, half) for half in _halves(region, axis)], axis)
        if region == whole(array.shape) and size(region) <= self.limit:
            self._reduced[task.key] = result
        return result


def piece_size(tasks: Sequence[Task]) -> int:
    return PRODUCT_PIECE if any(task.array.kind == "product" for task in tasks) else PIECE


def constant_values(array: Traced) -> Array | None:
    """Its float64 values, or None if they vary with the floating-point arguments."""
    if isinstance(array, Constant):
        return array.values
    if array.varies:
        return None
    arithmetic = Arithmetic(Plain, Precision.of(FORMATS["float64"]), ieee=True)
    with np.errstate(all="ignore"):
        return Evaluation(arithmetic, NotImplemented).of(array, whole(array.shape)).value.rough
