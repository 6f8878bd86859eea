"""Put a PyTorch kernel's arrays between bands of poison, which show what it must not touch.

It needs only PyTorch, since a finding's snippet holds this file as it is.
"""

import os
import sys
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

# As bytes. The first is NaN in every float type, and -1 as an index. A maximum may pass NaN over,
# but not the second, which is a huge float.
POISONS = 0xFF, 0x7B
BEFORE, AFTER = 4096, 2**17  # bytes. The first keeps the alignment by which kernels choose a path.
MOST_HELD = 2**28  # bytes, past which the bands of dead arrays are looked at and let go
UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
WRITTEN = {"zeros", "zeros_like", "new_zeros", "full", "full_like", "ones", "ones_like", "clone"}


class Band(NamedTuple):
    array: str  # in words
    owner: StorageWeakRef
    bytes: torch.Tensor
    fill: int
    start: int  # in bytes: from the array's start if it is negative, and else from its end
    item_size: int

    def overrun(self) -> str:
        """What was written into it, in words. Empty if nothing was."""
        if all(int(each) == self.fill for each in self.bytes.aminmax()):
            return ""
        written = (self.bytes != self.fill).nonzero()[:, 0] + self.start
        first, last = (int(written[at]) // self.item_size for at in (0, -1))
        if self.start < 0:
            return f"wrote {-first} values before the start of {self.array}"
        return f"wrote up to {last + 1} values past the end of {self.array}"


class Guards(TorchDispatchMode):
    """Each array that is made meanwhile gets bands too, and an empty one is all poison."""

    supports_higher_order_operators = True

    def __init__(
        self, poison: int = POISONS[0], poisoned: int = sys.maxsize, wrap: int = 0
    ) -> None:
        """Only the first so many regions are `poisoned`, and the rest hold zeros.

        An array of `wrap` values has a band of as many before it, in which a wrapped index lands.
        """
        super().__init__()  # type: ignore[no-untyped-call]
        self.poison, self.poisoned, self.wrap = poison, poisoned, wrap
        self.regions: list[tuple[str, str]] = []  # each one's side, and its array in words
        self._bands: list[Band] = []
        self._overrun, self._held = "", 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing the compiler takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.called(op, args, kwargs or {})

    def called(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(getattr(op, "overloadpacket", None), "__name__", "")
        if name in ("resize_", "resize_as_"):  # it would grow into its band
            args[0].set_(args[0].clone())
        tensors = [x for x in args if type(x) is torch.Tensor]
        if name and op.namespace not in ("aten", "prim", "prims") and tensors:
            with self:  # a custom operator makes its arrays inside
                keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
                return op.redispatch(keys & torch._C._dispatch_keys(tensors[0]), *args, **kwargs)
        result = op(*args, **kwargs)
        if (name not in UNWRITTEN and name not in WRITTEN) or kwargs.get("pin_memory"):
            return result
        frame: Any = sys._getframe()
        libraries = os.path.dirname(torch.__file__), os.path.dirname(__file__)
        while frame.f_back and (
            frame.f_code.co_filename.startswith(libraries) or "Guards" in frame.f_code.co_qualname
        ):
            frame = frame.f_back
        place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        return self.housed(result, f"the array made at {place}", name in WRITTEN)

    def housed(self, x: torch.Tensor, name: str, written: bool = True) -> torch.Tensor:
        """The same tensor, but between bands. One that is not `written` is all poison."""
        is_plain = type(x) is torch.Tensor and x.layout == torch.strided and not x.is_quantized
        if not is_plain or x.is_nested or x.is_meta or not x.numel():
            return x
        span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        values = x.detach().as_strided((span,), (1,))
        y = self.room(span, x.dtype, x.device, name, written)
        return (y.copy_(values) if written else y).as_strided(x.shape, x.stride())

    def room(
        self, count: int, dtype: torch.dtype, device: Any, name: str, written: bool
    ) -> torch.Tensor:
        """A flat tensor. Its storage starts where it does, and ends with the band after it."""
        size = count * dtype.itemsize
        start = self.wrap * dtype.itemsize if 0 < self.wrap <= count else BEFORE
        block = torch.empty(start + size + AFTER, dtype=torch.uint8, device=device)
        storage = block.untyped_storage()[start:]
        # Of a wide band, only the part that wrapped indices reach takes any memory.
        reached = start if start == BEFORE else min(start, size - start + BEFORE)
        self._held += size + AFTER
        for side, band, at in (("before", block[:reached], -start), ("after", block[-AFTER:], 0)):
            fill = self._fill(band, side, name, dtype)
            self._bands.append(Band(name, StorageWeakRef(storage), band, fill, at, dtype.itemsize))
        if not written:
            self._fill(block[start:-AFTER], "inside", name, dtype)
        if self._held > MOST_HELD:
            self.overrun(of_the_dead=True)
        return block.new_empty(0, dtype=dtype).set_(storage, 0, (count,), (1,))

    def overrun(self, of_the_dead: bool = False) -> str:
        """The first write into a band, in words. Empty if there was none."""
        bands, self._bands, self._held = self._bands, [], 0
        for band in bands:
            if of_the_dead and not band.owner.expired():
                self._bands.append(band)
            else:
                self._overrun = self._overrun or band.overrun()
        return self._overrun

    def _fill(self, region: torch.Tensor, side: str, name: str, dtype: torch.dtype) -> int:
        poison = self.poison if dtype.is_floating_point else POISONS[0]
        fill = poison if len(self.regions) < self.poisoned else 0
        self.regions.append((side, name))
        region.fill_(fill)
        return fill
