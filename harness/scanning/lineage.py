"""How each live tensor of a running model came about, as far back as a site needs to know.

A tensor is either a step of a program, or an input: real values, at which programs start. The
result of a layer with weights is an input, and so is all that leaves a module with parameters.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..core import cutting
from ..core.origins import Origin
from ..core.program import Kind, Program, Step
from ..recording.operators import dtype_of
from ..recording.storages import Place, Storages, is_whole

MOST_MAKERS = 8  # a layer makes q, k and v, and may normalise two of them
WEIGHTS_AT_ONCE = 2**21  # that are widened


@dataclass(frozen=True)
class Maker:
    """What made an input, and can make it again without the rounding."""

    origin: Origin
    place: Place  # of its result
    # Writes that result into a wider array. It may keep to these rows, unless they are None.
    fill: Callable[[torch.Tensor, torch.Tensor | None], None]
    is_buffer: bool = False
    has_inputs: bool = False  # which may have makers of their own


@dataclass(frozen=True, eq=False)
class FirstOverflow:
    """The operator that first gave NaN or an infinity."""

    module: str
    name: str
    dtype: str
    origin: Origin
    steps: Sequence[Step]
    given: bool  # its operands held such a value already, which no operator had made


@dataclass(eq=False)
class Input:
    """The function of a step that is given."""

    tensor: torch.Tensor
    maker: Maker | None
    place: Place

    def __call__(self) -> torch.Tensor:
        return with_float64(self.tensor.detach())

    def unrounded(self, selection: cutting.Selection) -> torch.Tensor:
        """Those positions, as its maker gives them in a wider dtype."""
        assert self.maker
        made, like = self.maker.place, self()
        wide = torch.float32 if like.element_size() < 4 else torch.float64
        flat = like.new_empty(made.offset + made.span, dtype=wide)
        self.maker.fill(made.within(flat), self._rows_made(made, selection))
        return cutting.selected(self.place.within(flat), selection)  # type: ignore[no-any-return]

    def _rows_made(self, made: Place, selection: cutting.Selection) -> torch.Tensor | None:
        """The rows of a layer's result that hold the selected ones. None if that isn't plain."""
        place, starts = self.place, torch.tensor(self.place.offset)
        if len(made.shape) != 2 or not place.strides[-1:] == (1,) == made.strides[1:]:
            return None
        for length, stride, some in zip(place.shape[:-1], place.strides, selection, strict=False):
            starts = starts[..., None] + torch.tensor(some or range(length)) * stride
        width = made.shape[1]
        return (
            (starts // width).unique()
            if (starts % width + place.shape[-1] <= width).all()
            else None
        )


def with_float64(x: torch.Tensor) -> torch.Tensor:
    """On its own device, unless that is one of Apple's GPUs, which have none."""
    return x.cpu() if x.is_mps else x


@dataclass(eq=False)
class Storage:
    varies: bool = True  # with the model's input; positions and masks do not
    is_weight: bool = False
    is_the_originals: bool = False  # a weight of the model that the running one was copied from
    unwritten: Origin | None = None  # where it was made, if no operator has given it values
    maker: Maker | None = None
    overflow: FirstOverflow | None = None  # set while it holds NaN or +inf
    peak: float = 0.0  # the size of its largest value
    steps: dict[Place, Step] = field(default_factory=dict)
    inputs: weakref.WeakValueDictionary[Place, Step] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def let_go(self) -> None:
        """Of all that its values were made from."""
        self.steps, self.maker = {}, None


class Lineage:
    def __init__(self) -> None:
        self._storages = Storages(lambda x: Storage(), Storage.let_go)
        self._made: list[list[Storage]] = [[]]  # in each module call that is under way
        self._with_makers: list[Storage] = []
        self._read: list[list[weakref.ref[Input]]] = [[]]
        # The real values of small steps that large ones lead to, which spare a program those.
        self.shortcuts: weakref.WeakKeyDictionary[Step, torch.Tensor] = weakref.WeakKeyDictionary()

    def storage(self, x: torch.Tensor) -> Storage:
        return self._storages[x]

    def read(self, x: torch.Tensor) -> Step:
        storage, place = self.storage(x), Place.of(x)
        if step := storage.steps.get(place) or storage.inputs.get(place):
            return step
        given, varies = Input(x, storage.maker, place), storage.varies and x.is_floating_point()
        step = storage.inputs[place] = Step(
            "given", Kind.GIVEN, given, (), place.shape, dtype_of(x), varies=varies
        )
        self._read[-1].append(weakref.ref(given))
        return step

    def write(self, x: torch.Tensor, step: Step, is_view: bool) -> None:
        """A write to part of a storage, as to a cache, leaves all of that an input."""
        storage = self.storage(x)
        if not is_view and not is_whole(x):
            storage.varies |= step.varies
            return
        if not storage.steps:
            storage.varies = step.varies
            self._made[-1].append(storage)
        storage.steps[Place.of(x)] = step

    def before_change(self, x: torch.Tensor) -> None:
        """Programs that have read its values keep a copy."""
        storage = self.storage(x)
        for step in storage.inputs.values():
            assert isinstance(step.function, Input)
            step.function.tensor = step.function.tensor.clone()
        storage.inputs.clear()
        storage.steps, storage.maker = {}, None

    def enter(self) -> None:
        self._made.append([])
        self._read.append([])

    def leave(self, kept: Callable[[Step], bool]) -> None:
        """What a module has computed becomes an input to the rest, but for the `kept` steps."""
        for storage in self._made.pop():
            first = next(iter(storage.steps.items()), None)
            if first and storage.varies and not any(map(kept, storage.steps.values())):
                storage.steps = {}
                self.made_by(storage, _by_its_steps(*first))
        for reference in self._read.pop():  # or each layer would hold on to all those before it
            if (given := reference()) and given.maker and given.maker.has_inputs:
                given.maker = None

    def made_by(self, storage: Storage, maker: Maker) -> None:
        """A maker holds on to its inputs, so only the latest are kept."""
        storage.maker = maker
        self._with_makers.append(storage)
        if len(self._with_makers) > MOST_MAKERS:
            self._with_makers.pop(0).maker = None


def _by_its_steps(place: Place, step: Step) -> Maker:
    def fill(wide: torch.Tensor, rows: torch.Tensor | None) -> None:
        wide.copy_(Program([step]).run()[0])

    return Maker(step.origin or Origin(), place, fill, has_inputs=True)


def by_a_layer(origin: Origin, result: torch.Tensor, operands: Sequence[Any]) -> Maker:
    """`operands` are those of mm, or of addmm."""
    *bias, x, weight = operands

    def fill(wide: torch.Tensor, rows: torch.Tensor | None) -> None:
        kept: Any = slice(None) if rows is None else rows
        taken, width = x[kept].to(wide), max(1, WEIGHTS_AT_ONCE // len(weight))
        for start in range(0, wide.shape[1], width):
            columns = slice(start, start + width)
            added = sum(each.expand(wide.shape)[:, columns][kept].to(wide) for each in bias)
            wide[kept, columns] = taken @ weight[:, columns].to(wide) + added

    return Maker(origin, Place.of(result), fill)


def by_a_cast(narrow: torch.Tensor, original: torch.Tensor, is_buffer: bool) -> Maker:
    def fill(wide: torch.Tensor, rows: torch.Tensor | None) -> None:
        wide.copy_(original)

    return Maker(Origin(), Place.of(narrow), fill, is_buffer)
