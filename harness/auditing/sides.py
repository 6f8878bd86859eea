"""Tell a comparison's reference from the result under test, and find where it starts."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from ..core.dtypes import FORMATS, USUAL_DTYPES, Format
from ..core.graphs import descendants
from ..recording.operators import name_of
from ..recording.restoring import as_found
from .history import Block, Event, EventKind, Replay, Use, ancestry
from .tape import Tape, checksum

COPIES = ("clone", "_to_copy", "copy", "to", "contiguous", "type_as", "detach")
QUANTISING = ("round", "fake_quantize_per_tensor_affine_cachemask", "bucketize")


class Side:
    """One of a comparison's two tensors, with its history."""

    def __init__(self, tape: Tape, value: torch.Tensor) -> None:
        self.value, last = value, tape.last_write(value)
        self.use = tape.use(value)
        self.seen = ancestry([last], through_kernels=False)
        self.events = ancestry([last], through_kernels=True)

    def kernels(self, other: "Side") -> list[Event]:
        """A kernel that both sides depend on has only made their inputs."""
        return [x for x in self.seen - other.events if x.source is EventKind.KERNEL]

    def is_literal(self, other: "Side") -> bool:
        """Nothing that the test has computed or drawn is in it."""
        sources = {x.source for x in self.events if not x.call}
        is_given = (
            sources <= {EventKind.LITERAL, EventKind.OUTSIDE} and not self.events & other.events
        )
        return is_given and not any(map(computes, self.events))

    def format(self, other: "Side") -> Format:
        """The narrowest that it holds, or that its own steps and kernels have met."""
        own = self.events - other.events
        given = (x for event in own if event.source is EventKind.KERNEL for x in event.parents)
        dtypes = {self.value.dtype} | {y.place.dtype for x in (*own, *given) for y in x.results}
        formats = (FORMATS[name] for name in USUAL_DTYPES if getattr(torch, name) in dtypes)
        return min(formats, key=lambda each: each.precision, default=FORMATS["float32"])


def name_in(event: Event) -> str:
    return name_of(event.call[0]) if event.call else ""


def computes(event: Event) -> bool:
    return bool(event.parents) and name_in(event) not in ("", *COPIES)


@dataclass(frozen=True)
class Sides:
    got: Side
    reference: Side

    @functools.cached_property
    def inputs(self) -> set[Event]:
        """The reference's events that lead up to what the other side was given."""
        got, seen = self.got, self.reference.seen
        starts = got.kernels(self.reference) or _in_order(filter(computes, got.seen - seen))[:1]
        inputs = ancestry(starts, through_kernels=True) & seen | {x for x in seen if not x.call}
        narrowed = {x.results[0].place.dtype for x in got.events if name_in(x) in COPIES}
        for event in _in_order(seen - inputs):
            is_pointwise = event.call and torch.Tag.pointwise in event.call[0].tags
            is_a_copy = name_in(event) in COPIES and event.results[0].place.dtype in narrowed
            alike = is_a_copy or (is_pointwise and event in got.events)
            if alike and event.parents and inputs.issuperset(event.parents):
                inputs.add(event)
        return inputs

    def function(self) -> tuple[Callable[..., torch.Tensor], list[torch.Tensor]]:
        """The reference, and its arguments."""
        steps, result = self.reference.seen - self.inputs, self.reference.use
        read = {x for event in steps for x in event.parents} & self.inputs if steps else self.inputs
        values = _values_of(read)

        def reference(*arguments: torch.Tensor) -> torch.Tensor:
            replay, given = Replay(steps | read), iter(arguments)
            for event in replay.events:
                if event in read:
                    replay.bind({block: next(given) for block in values[event]})
                else:
                    replay.run(event)
                    replay.forget_after(event)
            return replay.tensor(result)

        return reference, [x for roots in values.values() for x in roots.values()]

    def doubt(self) -> str:
        """Why the two sides may differ by more than the reference's rounding, and be right."""
        got, reference = self.got, self.reference
        if not any(map(computes, reference.seen - self.inputs)):
            return "the other side computes nothing, so its rounding is unknown"
        if _quantises(got.events - reference.events) > _quantises(reference.seen - got.events):
            return "only one side quantises"
        return "the two sides start from different values" if self._start_apart() else ""

    def _start_apart(self) -> bool:
        """A fused kernel may well take more than one result needs, but nothing may be mixed in."""
        own, others = _checksums(self.got.events), _checksums(self.reference.events)
        if own and not set(others.values()) <= set(own.values()):
            return True
        unshared = {event for event in own if own[event] not in others.values()}
        calls = [x for x in _in_order(self.got.events) if x.call]
        extra, common = (
            descendants(starts, calls, lambda x: x.parents)
            for starts in (unshared, own.keys() - unshared)
        )
        return bool(extra & common or extra & self.got.seen)


def _in_order(events: Iterable[Event]) -> list[Event]:
    return sorted(events, key=lambda event: event.serial)


def _values_of(wanted: set[Event]) -> dict[Event, dict[Block, torch.Tensor]]:
    """What each of these has left in its blocks, to the bit."""
    replay, values = Replay(ancestry(wanted, through_kernels=False)), {}
    with as_found():
        for event in replay.events:
            roots = [Use(y.block, y.block.root, y.device) for y in event.results if y.block]
            if event.call:
                replay.run(event)
            else:
                replay.bind({y.block: event.value for y in roots if y.block})
            if event in wanted:
                found = {y.block: replay.tensor(y) for y in roots if y.block}
                values[event] = {b: x.clone() if event.call else x for b, x in found.items()}
            replay.forget_after(event)
    return values


def _quantises(events: Iterable[Event]) -> bool:
    def is_coarse(event: Event) -> bool:
        dtype = event.results[0].place.dtype
        return dtype.itemsize == 1 and dtype != torch.bool

    return any(name_in(x) in QUANTISING or is_coarse(x) for x in events)


def _checksums(events: Iterable[Event]) -> dict[Event, int]:
    drawn = (x for x in events if x.source in (EventKind.RANDOM, EventKind.OUTSIDE))
    return {
        x: checksum(x.value) for x in drawn if x.value.is_floating_point() and x.value.numel() > 1
    }


def ordered(tape: Tape, got: torch.Tensor, expected: torch.Tensor) -> tuple[list[Side], bool, str]:
    """The side under test and the other; whether they were swapped; and why it has no reference."""
    sides = [Side(tape, got), Side(tape, expected)]

    def fitness(one: Side, other: Side) -> tuple[bool, ...]:
        """To be the reference."""
        is_wider = one.format(other).precision > other.format(one).precision
        return not one.kernels(other), any(map(computes, one.seen - other.events)), is_wider

    literal = [one.is_literal(other) for one, other in (sides, sides[::-1])]
    swapped = literal[0] > literal[1] or (
        not any(literal) and fitness(*sides) > fitness(*sides[::-1])
    )
    one, other = sides = sides[::-1] if swapped else sides
    if any(literal):
        return sides, swapped, "the test does not compute what it expects"
    if other.kernels(one):
        return sides, swapped, "neither side is plain PyTorch"
    return sides, swapped, "its sides differ in shape" if got.shape != expected.shape else ""
