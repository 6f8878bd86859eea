"""Note a running test's operators, and change nothing that they do."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..core.arrays import share_memory
from ..recording.operators import (
    OWN_NAMESPACES,
    Mode,
    Origins,
    changed_by,
    instances,
    is_plain,
    is_random,
    name_of,
    results_of,
    with_tensors,
)
from ..recording.storages import Place, Storages, is_whole, whole_of
from .history import Block, Event, EventKind, Use

MOST_EVENTS, MOST_HELD = 100_000, 2**32  # and bytes. A test that needs more is not followed.
OVERWRITES = ("copy", "fill", "zero")


@dataclass
class StorageState:
    """Of a storage that is alive."""

    block: Block
    last: Event
    is_held: bool = False  # the last event's value is this very memory
    # While a kernel may be writing to it: all that the kernel was given, and its checksum before.
    launch: list[Event] | None = None
    checksum: int | None = None


def checksum(x: torch.Tensor) -> int:
    """Of its storage, whatever the order of its values."""
    integers = getattr(torch, f"int{8 * min(x.element_size(), 8)}")
    return int(whole_of(x).view(integers).sum())


class Tape(Mode):
    def __init__(self, poisons: bool) -> None:
        """If it `poisons`, an empty array of floats is all NaN."""
        super().__init__()
        self.poisons, self.paused, self.gave_up = poisons, False, ""
        self._states = Storages(lambda x: self._leaf(x, EventKind.OUTSIDE, ()))
        self._origins = Origins(Tape.__init__.__code__)
        self._launch: list[Event] = []  # since the last operator
        self._last_launch: list[Event] = []
        self._events = self._held = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would run eager code

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """Our own operators are not noted, and an error of ours ends only the tape."""
        was_paused, self.paused = self.paused, True
        try:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                self.gave_up = "it captures a CUDA graph"
            yield
        except Exception as error:
            self.gave_up = f"its operators could not be followed ({type(error).__name__})"
        finally:
            self.paused = was_paused
        if self._events > MOST_EVENTS or self._held > MOST_HELD:
            self.gave_up = "the test is too long to follow"
        if self.gave_up:
            self._states = Storages(lambda x: self._leaf(x, EventKind.OUTSIDE, ()))

    def called(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if self.paused or self.gave_up:
            return operator(*args, **kwargs)
        tensors = instances(torch.Tensor, [args, kwargs])
        changed = changed_by(operator, args, kwargs)
        if operator.namespace not in OWN_NAMESPACES or not all(map(is_plain, tensors)):
            return self.as_a_kernel(lambda: operator(*args, **kwargs), tensors)
        name = name_of(operator)
        # Triton's interpreter copies each storage on to itself.
        if torch.Tag.inplace_view in operator.tags or name == "set" or _is_idle(name, args):
            return operator(*args, **kwargs)
        with self.bookkeeping():
            whole = name in OVERWRITES or "out" in kwargs
            blanks = [x for x in changed if whole and (is_whole(x) or not x.numel())]
            blanks += tensors[:1] if name.endswith("_like") or name.startswith("new_") else []
            read = [x for x in tensors if not any(x is each for each in blanks)]
            if not operator.is_view:
                parents = [self.last_write(x, any(x is y for y in changed)) for x in read]
            uses = {id(x): self.use(x) for x in read if name != "lift_fresh"}
            call = with_tensors(lambda x: uses.get(id(x)) or _blank(x), [args, kwargs])
            for x in changed:
                self._keep_held_values(self._states[x])
        result = operator(*args, **kwargs)
        with self.bookkeeping():
            results = results_of(result, changed)
            if name == "lift_fresh":
                self._note_a_literal(result)
            elif self.gave_up or not results or not all(map(is_plain, results)):
                pass
            elif not changed and read and share_memory(results[0], read[0]):
                self._note_views((operator, *call), read[0], results)
            else:
                parents = [self.last_write(x) for x in read] if operator.is_view else parents
                event = Event(
                    EventKind.OPERATOR, parents, [], (operator, *call), self._origins.current()
                )
                self._note(event, results, read, is_random(operator, args, kwargs))
        return result

    def _note(
        self, event: Event, results: Sequence[Any], read: Sequence[Any], random: bool
    ) -> None:
        assert event.call
        is_empty = "empty" in name_of(event.call[0])
        event.source = EventKind.EMPTY if is_empty else event.source
        for y in results:
            if random:
                self._states[y] = self._leaf(y, EventKind.RANDOM, ())
            elif any(y is x for x in read):
                self._states[y].last = event
            else:
                self._states[y] = StorageState(Block(_root_of(y)), event)
            if is_empty and self.poisons and y.is_floating_point():
                whole_of(y).view(torch.uint8).fill_(0xFF)
        event.results = [self.use(y) for y in results]
        if self._launch and not is_empty:
            self._launch = []
        self._events += 1

    def _note_views(self, call: Any, base: torch.Tensor, views: Sequence[torch.Tensor]) -> None:
        block = self._states[base].block
        block.views.setdefault(Place.of(base), None)
        for at, y in enumerate(views):
            block.views.setdefault(Place.of(y), (call, at))

    def _note_a_literal(self, x: torch.Tensor) -> None:
        """NumPy's memory, after tensors were lent out, holds some other code's result."""
        is_a_result = self._last_launch and not x.untyped_storage().resizable()
        source = EventKind.KERNEL if is_a_result else EventKind.LITERAL
        self._states[x] = self._leaf(x, source, self._last_launch if is_a_result else ())

    def use(self, x: torch.Tensor) -> Use:
        return Use(self._states[x].block, Place.of(x), x.device)

    def last_write(self, x: torch.Tensor, is_target: bool = False) -> Event:
        """If PyTorch has not written what it now reads, a kernel has."""
        state = self._states[x]
        by_a_kernel = state.last.source is EventKind.EMPTY and not is_target
        if state.launch is not None:
            by_a_kernel = state.checksum is None or state.checksum != checksum(x)
        if by_a_kernel:
            origin = state.last.origin
            state = self._states[x] = self._leaf(x, EventKind.KERNEL, state.launch or [state.last])
            state.last.origin = origin
        state.launch = None
        return state.last

    def lend(self, x: torch.Tensor) -> None:
        """Its address is going to code that PyTorch does not see."""
        if self.paused or self.gave_up or not is_plain(x):
            return
        with self.bookkeeping():
            if self.gave_up or self._states[x].launch is self._launch:
                return
            self._launch.append(self.last_write(x, is_target=True))
            state, self._last_launch = self._states[x], self._launch
            self._keep_held_values(state)
            state.launch = self._launch
            state.checksum = None if state.last.source is EventKind.EMPTY else checksum(x)

    def as_a_kernel(self, call: Any, tensors: Sequence[torch.Tensor]) -> Any:
        for x in tensors:
            self.lend(x)
        was_paused, self.paused = self.paused, True
        try:
            result = call()
        finally:
            self.paused = was_paused
        if was_paused or self.gave_up:
            return result
        with self.bookkeeping():
            for y in filter(is_plain, instances(torch.Tensor, result)):
                if not any(is_plain(x) and share_memory(x, y) for x in tensors):
                    self._states[y] = self._leaf(y, EventKind.KERNEL, self._launch)
        return result

    def _leaf(self, x: torch.Tensor, source: EventKind, parents: Sequence[Event]) -> StorageState:
        """Its values are copied only if something is about to change them."""
        block = Block(root := _root_of(x))
        value = x.data.as_strided(root.shape, root.strides, 0)
        self._held += value.nbytes * (source is not EventKind.OUTSIDE)
        event = Event(source, list(parents), [Use(block, root, x.device)], value=value)
        return StorageState(block, event, is_held=True)

    def _keep_held_values(self, state: StorageState) -> None:
        if state.is_held:
            state.last.value, state.is_held = state.last.value.clone(), False


def _root_of(x: torch.Tensor) -> Place:
    return Place.of(x if is_whole(x) else whole_of(x))


def _blank(x: torch.Tensor) -> Use:
    return Use(None, Place.of(x), x.device)


def _is_idle(name: str, args: Any) -> bool:
    is_a_copy = name == "copy" and isinstance(args[1], torch.Tensor)
    return is_a_copy and share_memory(*args[:2]) and Place.of(args[0]) == Place.of(args[1])
