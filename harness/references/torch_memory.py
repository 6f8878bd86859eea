"""Which step each PyTorch tensor holds, through views and in-place changes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..core.dtypes import Array
from ..core.errors import UsageError
from ..core.program import Kind, Step, given
from ..implementations.outputs import as_array


class Place(NamedTuple):
    """Where a tensor's values lie in its storage."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    conjugate: bool = False

    @classmethod
    def of(cls, x: torch.Tensor) -> "Place":
        return cls(int(x.storage_offset()), tuple(x.shape), x.stride(), x.dtype, x.is_conj())

    def within(self, flat: Array) -> Array:
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, strides)


@dataclass
class _Storage:
    made_inside: bool = False
    varies: bool = False
    unfilled: bool = False  # the operator that makes its values was recorded, but not run
    known: dict[Place, Step] = field(default_factory=dict)  # since it was last changed
    # What has been put into it, in order. With none, its real values are read as they are.
    writes: list[tuple[Place, Step]] = field(default_factory=list)


def dtype_of(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def _whole(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(0).set_(x.untyped_storage())


class Memory:
    def __init__(self) -> None:
        self._storages: dict[StorageWeakRef, _Storage] = {}
        self._originals: list[tuple[torch.Tensor, torch.Tensor]] = []

    def storage(self, x: torch.Tensor) -> _Storage:
        if x.layout != torch.strided or x.is_nested or x.is_quantized:
            raise UsageError("The reference uses a sparse, nested or quantised tensor.")
        key = StorageWeakRef(x.untyped_storage())
        if key not in self._storages:
            # A wide buffer, such as a table of frequencies, is kept wide on purpose.
            held_narrow = isinstance(x, torch.nn.Parameter) or x.element_size() < 4
            self._storages[key] = _Storage(varies=held_narrow and x.is_floating_point())
        return self._storages[key]

    def add_argument(self, x: torch.Tensor, place: int) -> None:
        storage = self.storage(x)
        storage.varies = x.is_floating_point() or x.is_complex()
        self.read(x).argument = place

    def is_constant(self, x: torch.Tensor) -> bool:
        storage = self.storage(x)
        return not storage.writes and not storage.varies

    def read(self, x: torch.Tensor) -> Step:
        storage, place = self.storage(x), Place.of(x)
        if place not in storage.known:
            storage.known[place] = (
                self._gathered(x, storage, place)
                if storage.writes
                else given(as_array(x), storage.varies)
            )
        return storage.known[place]

    def _gathered(self, x: torch.Tensor, storage: _Storage, place: Place) -> Step:
        """Lay all that was written out flat, and read the tensor's place in that."""
        places, steps = zip(*storage.writes, strict=True)
        if any(each.dtype != x.dtype for each in places):
            raise UsageError("The reference reads the bits of floats as another dtype.")
        size = x.untyped_storage().nbytes() // x.element_size()

        def laid_out(*arrays: Array) -> Array:
            flat = np.zeros(size, np.result_type(*arrays))
            for each, array in zip(places, arrays, strict=True):
                each.within(flat)[...] = array
            return flat

        flat = Step("overwrite", Kind.MOVE, laid_out, steps, (size,), dtype_of(x))
        storage.writes = [(Place(0, (size,), (1,), x.dtype), flat)]
        return Step("view", Kind.VIEW, place.within, [flat], place.shape, flat.dtype)

    def before_change(self, x: torch.Tensor, recorded: bool) -> None:
        """Steps have read its real values, which must stay for them, and come back for the user."""
        storage = self.storage(x)
        if storage.writes:
            return
        for step in storage.known.values():
            if step.kind is Kind.GIVEN:
                step.function = given(step.function().copy("K")).function
        whole = _whole(x)
        if recorded or not storage.made_inside:
            copy = whole.clone()
            self._originals += [] if storage.made_inside else [(whole, copy)]
            storage.writes = [(Place.of(whole), given(as_array(copy), storage.varies))] * recorded
        storage.known = {}

    def restore(self) -> None:
        for whole, copy in reversed(self._originals):
            whole.copy_(copy)

    def viewed(self, x: torch.Tensor, step: Step) -> None:
        self.storage(x).known.setdefault(Place.of(x), step)

    def made(self, results: Sequence[Any]) -> None:
        for x in results:
            self.storage(x).made_inside, self.storage(x).varies = True, False

    def write(self, x: torch.Tensor, step: Step, unfilled: bool) -> None:
        storage, place = self.storage(x), Place.of(x)
        covers = x.numel() * x.element_size() == x.untyped_storage().nbytes()
        storage.writes = [*([] if covers else storage.writes), (place, step)]
        storage.known = {place: step}
        storage.varies |= step.varies
        storage.unfilled |= unfilled
