"""How a test's tensors came about, in a form that can be run again."""

import enum
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..core.graphs import reached
from ..core.origins import Origin
from ..recording.operators import Origins, instances, mapped
from ..recording.storages import Place

OperatorCall = tuple[Any, Any, Any]  # an operator, its arguments and its keywords
_serials = itertools.count()


class EventKind(enum.Enum):
    OPERATOR = enum.auto()  # one of PyTorch's, which can be called again
    EMPTY = enum.auto()  # likewise, but it leaves its result unwritten
    RANDOM = enum.auto()
    LITERAL = enum.auto()
    OUTSIDE = enum.auto()  # it was there before the test
    KERNEL = enum.auto()  # code that writes unseen, such as Triton's


@dataclass(eq=False)
class Block:
    """A storage. Its `root` covers all of it, and each view has the call that returned it."""

    root: Place
    views: dict[Place, tuple[OperatorCall, int] | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Use:
    """Stands for a tensor. With no block, its values do not matter."""

    block: Block | None
    place: Place
    device: torch.device


@dataclass(eq=False, repr=False)
class Event:
    """One write to some blocks. Its parents are the last writes to the blocks that it read."""

    source: EventKind
    parents: Sequence["Event"]
    results: Sequence[Use]
    call: OperatorCall | None = None
    origin: Origin = field(default_factory=Origin)
    value: Any = None  # if it has no call: its block's root, as it left that
    serial: int = field(default_factory=_serials.__next__)


def ancestry(events: Iterable[Event], through_kernels: bool) -> set[Event]:
    """These events, and all that they depend on."""
    return set(reached(events, lambda x: x.parents if x.call or through_kernels else ()))


class Replay:
    """Runs events in their first order, on tensors that stand in for their blocks."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.events = sorted(events, key=lambda event: event.serial)
        self._tensors: dict[Block | None, dict[Place, torch.Tensor]] = {}
        self._last = {use.block: event for event in self.events for use in _uses_in(event)}

    def bind(self, roots: Mapping[Block, torch.Tensor]) -> None:
        self._tensors |= {block: {block.root: x} for block, x in roots.items()}

    def run(self, event: Event) -> None:
        assert event.call
        with Origins.replaying(event.origin):
            results = self._called(*event.call)
        for use, y in zip(event.results, results, strict=False):
            self._tensors.setdefault(use.block, {use.place: y})

    def forget_after(self, event: Event) -> None:
        """The blocks that no later event reads."""
        for use in _uses_in(event):
            if self._last[use.block] is event and use not in event.results:
                self._tensors.pop(use.block, None)

    def tensor(self, use: Use) -> torch.Tensor:
        place = use.place
        if use.block is None:
            shape, strides = place.shape, place.strides
            return torch.empty_strided(shape, strides, dtype=place.dtype, device=use.device)
        known = self._tensors[use.block]
        if place not in known and (view := use.block.views.get(place)):
            call, at = view
            known[place] = self._called(*call)[at]
        elif place not in known:
            first = next(iter(known.values()))
            known[place] = first.as_strided(place.shape, place.strides, place.offset)
        return known[place]

    def _called(self, operator: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
        def real(x: Any) -> Any:
            return self.tensor(x) if isinstance(x, Use) else x

        return instances(torch.Tensor, operator(*mapped(real, args), **mapped(real, kwargs)))


def _uses_in(event: Event) -> list[Use]:
    return instances(Use, event.call or ())
