"""Follow PyTorch's memory, and not its objects: many tensors may show one storage."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..core.arrays import AnyArray, strided

Entry = TypeVar("Entry")
# In bytes. A weak reference pins a small block beside a storage's own, so that the allocator can't
# use that again. Unless the dead are soon forgotten, a scan's memory grows by gigabytes.
FORGETTING_AFTER, LEAST_COUNTED = 2**23, 2**15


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

    @property
    def span(self) -> int:
        """The values from its first to its last."""
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return 1 + reach if all(self.shape) else 0

    def within(self, flat: AnyArray) -> AnyArray:
        return strided(flat[self.offset :], self.shape, self.strides)


def storage_of(x: torch.Tensor) -> torch.UntypedStorage:
    """That of a tensor with no values is its outline's."""
    outline: torch.Tensor = getattr(x, "outline", x)
    return outline.untyped_storage()


def is_whole(x: torch.Tensor) -> bool:
    return x.numel() * x.element_size() == storage_of(x).nbytes()


def whole_of(x: torch.Tensor) -> torch.Tensor:
    """All of its storage, as a flat tensor."""
    return x.detach().as_strided((storage_of(x).nbytes() // x.element_size(),), (1,), 0)


class Storages(Generic[Entry]):
    """An entry for each storage that has been met. It keeps none of them alive."""

    def __init__(
        self,
        new_entry: Callable[[torch.Tensor], Entry],
        on_death: Callable[[Entry], None] = lambda entry: None,
    ) -> None:
        self._new_entry, self._on_death = new_entry, on_death
        self._entries: dict[StorageWeakRef, Entry] = {}
        self._bytes_met = 0  # since the dead were last forgotten

    def __getitem__(self, x: torch.Tensor) -> Entry:
        key = StorageWeakRef(storage_of(x))
        if key not in self._entries:
            self[x] = self._new_entry(x)
        return self._entries[key]

    def __setitem__(self, x: torch.Tensor, entry: Entry) -> None:
        self._entries[StorageWeakRef(storage := storage_of(x))] = entry
        self._bytes_met += max(storage.nbytes(), LEAST_COUNTED)
        if self._bytes_met > FORGETTING_AFTER:
            self.forget_the_dead()

    def forget_the_dead(self) -> None:
        self._bytes_met = 0
        for key in [key for key in self._entries if key.expired()]:
            self._on_death(self._entries.pop(key))
