"""Work a large program out in pieces, so that none of its arrays need exist whole."""

import functools
import math
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..core import cutting
from ..core.arrays import copy_of, is_on_host
from ..core.cutting import Selection
from ..core.program import Kind, Program, Step, joined, pointwise, viewed

# The values in one step. A CPU's then stay in its cache, and a device's outweigh their launches.
ON_A_CPU, LARGEST = 2**19, 2**24
DEEP = 300  # steps, as in a whole model, which take longer to cut than the cache can save
BYTES_A_VALUE = 160  # in the float64 arrays that a run and its measure hold at one time


@dataclass(frozen=True)
class Piece:
    """Some positions of some outputs. Both go by the outputs' places in the whole program."""

    steps: Mapping[int, Step]
    selections: Mapping[int, Selection]

    @classmethod
    def of(cls, steps: Mapping[int, Step]) -> "Piece":
        return cls(steps, {at: (None,) * len(step.shape) for at, step in steps.items()})

    @property
    def program(self) -> Program:
        return Program(list(self.steps.values()))

    def cut(self, selections: Sequence[Selection]) -> "Piece":
        steps = cutting.cut(list(self.steps.values()), selections)
        pairs = zip(self.selections.items(), selections, strict=True)
        return Piece(
            dict(zip(self.steps, steps, strict=True)),
            {at: cutting.combined(own, inner) for (at, own), inner in pairs},
        )


def limit_for(program: Program) -> int:
    """The most values in a step of a piece."""
    if max(step.size for step in program.steps) <= ON_A_CPU:
        return ON_A_CPU
    given = (step.function() for step in program.steps if step.kind is Kind.GIVEN)
    if device := next((x.device for x in given if not is_on_host(x)), None):
        memory = getattr(sys.modules["torch"].get_device_module(device), "mem_get_info", None)
        return min(LARGEST, memory(device)[0] // BYTES_A_VALUE) if memory else LARGEST
    if len(program.steps) > DEEP:
        return LARGEST
    # Each piece widens a layer's weights anew, so it has to be worth that.
    layers = (step for step in program.steps if step.name == "matmul" and len(step.shape) == 2)
    return min(LARGEST, max([ON_A_CPU, *(step.operands[1].size // 4 for step in layers)]))


def pieces(piece: Piece, limit: int) -> Iterator[Piece]:
    """Together they give its outputs. Those that share their leading axes are cut together."""
    steps = list(piece.steps.values())
    if not (excess := _excess(steps, limit)):
        yield piece
        return
    too_large = max(step.size for step in steps) > limit
    axes = [_Axis(steps, axis, limit) for axis in range(min(len(step.shape) for step in steps))]
    axes = [axis for axis in axes if axis.length > 1]
    clean = (axis for axis in axes if axis.helps(excess))
    if axis := next(clean, axes[0] if axes and too_large and not steps[1:] else None):
        for span in axis.spans():
            yield from pieces(piece.cut(axis.selections(span)), limit)
    elif steps[1:]:
        for at, step in piece.steps.items():
            yield from pieces(Piece({at: step}, {at: piece.selections[at]}), limit)
    else:
        yield replace(piece, steps={at: _unrolled(steps[0], limit) for at in piece.steps})


def _footprint(step: Step, limit: int) -> int:
    """The values that it holds, if those are too many. Weights are worth holding for longer."""
    if step.kind in (Kind.GIVEN, Kind.VIEW):
        return 0
    read = max((each.size for each in step.operands), default=0)
    if step.kind is Kind.PRODUCT and read <= min(LARGEST, 16 * limit):
        read = 0
    return max(step.size, read) * (max(step.size, read) > limit)


def _excess(steps: Sequence[Step], limit: int) -> int:
    return sum(_footprint(step, limit) for step in Program(steps).steps)


class _Axis:
    """An axis of some steps, and what a cut to its first position would do."""

    def __init__(self, steps: Sequence[Step], axis: int | Sequence[int], limit: int) -> None:
        """Each step may have its own axis. They are cut in proportion, as grouped heads are."""
        self.steps, self.limit = steps, limit
        self.axes = [axis] * len(steps) if isinstance(axis, int) else axis
        self.length = math.gcd(*(x.shape[at] for x, at in zip(steps, self.axes, strict=True)))

    def selections(self, span: range) -> list[Selection]:
        selections = []
        for step, axis in zip(self.steps, self.axes, strict=True):
            each = step.shape[axis] // self.length
            positions = range(span.start * each, span.stop * each)
            selections.append(cutting.along(step.shape, axis, positions))
        return selections

    @functools.cached_property
    def _first(self) -> tuple[list[Step], list[Step]]:
        """The cut steps, and all that had to be made for them."""
        first, whole = cutting.cut(self.steps, self.selections(range(1))), Program(self.steps).steps
        return first, [step for step in Program(first).steps if step.serial > whole[-1].serial]

    def helps(self, excess: int) -> bool:
        """Whether it makes large steps smaller, with none that each span would compute whole."""
        first, made = self._first
        parts = (step for step in made if step.name == cutting.PART)
        repeated = any(_footprint(part.operands[0], self.limit) for part in parts)
        return not repeated and _excess(first, self.limit) < excess

    def spans(self) -> list[range]:
        sizes = (step.size for step in self._first[1] if step.size <= self.limit * self.length)
        most = min(self.limit // max(sizes, default=1), self.length // 2)
        height = 2 ** (max(most, 1).bit_length() - 1)  # which reshapes are likely to divide
        return [range(at, min(at + height, self.length)) for at in range(0, self.length, height)]


def _unrolled(output: Step, limit: int) -> Step:
    """The same values. A step that large ones lead to is computed span by span, and joined."""
    plans: dict[Step, Step] = {}
    done: dict[Step, Step] = {}
    waiting = [output]
    while waiting:  # depth first, so that each span is finished before the next begins
        step = waiting[-1]
        plan = plans[step] = plans.get(step) or _in_spans(step, limit)
        if missing := [each for each in plan.operands if each not in done]:
            waiting.append(missing[0])
        else:
            operands = [done[each] for each in plan.operands]
            done[waiting.pop()] = replace(plan, operands=operands) if operands else plan
    return done[output]


def _in_spans(step: Step, limit: int) -> Step:
    if not any(_footprint(viewed(each), limit) for each in (step, *step.operands)):
        return step
    excess = _excess([step], limit)
    for at in range(len(step.shape)):
        axis = _Axis([step], at, limit)
        if axis.length > 1 and axis.helps(excess):
            parts = [cutting.cut([step], axis.selections(span))[0] for span in axis.spans()]
            # A part may be a view of a large array, which a copy lets go.
            copies = [Step("copy", Kind.VIEW, copy_of, [x], x.shape, x.dtype) for x in parts]
            return joined(copies, at, step.dtype)
    adds_up = step.name == "matmul" or (step.name == "sum" and step.kind is Kind.SUM)
    if adds_up and step.operands[0].shape[-1] > 1:
        terms = _Axis(step.operands, [-1, -2][: len(step.operands)], limit)
        spans = (cutting.cut(step.operands, terms.selections(span)) for span in terms.spans())
        if terms.helps(_excess(step.operands, limit) or excess) and step.size <= limit:
            return functools.reduce(_added, (replace(step, operands=each) for each in spans))
    return step


def _added(total: Step, part: Step) -> Step:
    """Exactly, as each part has had its own rounding."""
    return pointwise("add", Kind.MOVE, operator.add, [total, part], part.dtype)
