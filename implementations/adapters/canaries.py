"""Call native code on arrays that lie between canaries, which show what it must not touch."""

import math

import numpy as np

from ...core.dtypes import Array, bits
from ..kernel import Tiling
from ..outputs import MemoryFaultError
from ..stopwatch import Stopwatch
from .c_calls import Entry

# By item size. As floats, NaNs that no arithmetic makes afresh.
CANARIES = {8: 0x7FF9A5A57FF9A5A5, 4: 0x7FF9A5A5, 1: 0xA5}
ALIGNMENT = 64  # bytes, as the widest vector loads need; also the least gap between two rows
AT_ONCE = 2**24  # values that are looked at
MARGIN = 4096  # canaries at both ends, so that a long overrun is reported and does not crash


class Guarded:
    """Room for one array in each of several calls."""

    def __init__(self, calls: int, size: int, dtype: str, wrap: int = 0) -> None:
        """An array of `wrap` values has as many before it, among which a wrapped index lands."""
        width = np.dtype(dtype).itemsize
        guard = ALIGNMENT // min(width, 4)
        stride, front = (size // guard + 2) * guard, wrap if size >= wrap else 0
        self._canary, self._size = CANARIES[width], size
        memory = np.empty(front + calls * stride + 3 * MARGIN, f"u{width}")
        start = front + 2 * MARGIN - memory.ctypes.data % ALIGNMENT // width
        self._table = memory[start : start + calls * stride].reshape(calls, stride)
        # Of a wide band, only the part that wrapped indices reach takes any memory.
        first = start - front - MARGIN
        self._before = memory[first : min(start, first + 2 * MARGIN + max(size - front, 0))]
        self._before, self._distance = self._before[: start - first], start - first
        self._after = memory[start + calls * stride :]
        for part in (self._before, self._table, self._after):
            part[...] = self._canary
        self.inside = self._table[:, :size].view(dtype)
        address, step = self._table.ctypes.data, stride * width
        self.addresses = range(address, address + calls * step, step)

    def first_untouched(self) -> int | None:
        """Its place in a call's array."""
        for start in range(0, self._size, AT_ONCE):
            untouched = (bits(self.inside[:, start : start + AT_ONCE]) == self._canary).any(axis=0)
            if untouched.any():
                return start + int(untouched.argmax())
        return None

    def overrun(self) -> str:
        """Where it wrote, in words. Empty if that was only inside."""
        if len(before := np.flatnonzero(self._before != self._canary)):
            return f"{self._distance - before[0]} values before the start"
        gaps = (self._table[:, self._size :] != self._canary).any(axis=0)
        after = np.flatnonzero(np.concatenate([gaps, self._after != self._canary]))
        return f"up to {after[-1] + 1} values past the end" if len(after) else ""


def call_guarded(
    entry: Entry, stopwatch: Stopwatch, *arguments: Array, tiling: Tiling | None = None
) -> Array | tuple[Array, ...]:
    call, signature = entry.call, entry.call.signature
    counts = [tiling.count if tiling and tiling.batched[at] else 1 for at in range(len(arguments))]
    given = [
        (len(x) * n, *x.shape[1:]) if n > 1 else x.shape
        for x, n in zip(arguments, counts, strict=True)
    ]
    sizes = {axis: math.prod(shape) for axis, shape in signature.sizes(given).items()}
    calls, wrap = sizes["rows"] if call.by_row else 1, tiling.wrap if tiling else 0
    rooms = {
        name: Guarded(
            calls, math.prod(sizes[axis] for axis in axes) // calls, entry.dtypes[name], wrap
        )
        for name, axes in call.arrays.items()
    }
    function, lengths = entry.function, [sizes[axis] for axis in call.sizes]

    def load() -> None:
        for name, array, count in zip(signature.arguments, arguments, counts, strict=True):
            rooms[name].inside.reshape(count * calls, -1)[...] = array.reshape(calls, -1)

    def each_call() -> None:
        for addresses in zip(*(room.addresses for room in rooms.values()), strict=True):
            function(*addresses, *lengths)

    load()
    stopwatch(each_call)
    if stopwatch.span:  # a function that works in place has been working on its own results
        load()
        each_call()

    for name, array in zip(signature.arguments, arguments, strict=True):
        if name not in call.results and not tiling:  # so that an overwritten argument shows
            array[...] = rooms[name].inside.reshape(array.shape)
    for name, room in rooms.items():
        if where := room.overrun():
            whole = f"a row of {name}" if call.by_row else name
            raise MemoryFaultError("out-of-bounds", f"wrote {where} of {whole}")
    outputs = []
    for name, shape in zip(call.results, signature.shapes(given), strict=True):
        if (place := rooms[name].first_untouched()) is not None:
            raise MemoryFaultError(
                "unwritten-memory",
                f"left {name}[{place}] of {rooms[name].inside.shape[1]} unwritten, or computed it "
                f"from memory that it was not given, in {call.expression}",
            )
        outputs.append(rooms[name].inside.reshape(shape))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
