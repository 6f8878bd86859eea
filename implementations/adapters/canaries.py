"""Call native code on arrays that lie between canaries, which show what it must not touch."""

import math

import numpy as np

from ...core.dtypes import Array, bits
from ..outputs import WrongOutputError
from ..stopwatch import Stopwatch
from .c_calls import Entry

# By item size. As floats, NaNs that no arithmetic makes afresh.
CANARIES = {8: 0x7FF9A5A57FF9A5A5, 4: 0x7FF9A5A5, 1: 0xA5}
ALIGNMENT = 64  # bytes, as the widest vector loads need; also the least gap between two rows
MARGIN = 4096  # canaries at both ends, so that a long overrun is reported and does not crash


class Guarded:
    """Room for one array in each of several calls."""

    def __init__(self, calls: int, size: int, dtype: str) -> None:
        width = np.dtype(dtype).itemsize
        guard = ALIGNMENT // min(width, 4)
        stride = (size // guard + 2) * guard
        self._canary = CANARIES[width]
        self._buffer = np.full(calls * stride + 2 * MARGIN, self._canary, f"u{width}")
        start = MARGIN - self._buffer.ctypes.data % ALIGNMENT // width
        table = self._buffer[start : start + calls * stride].reshape(calls, stride)
        self.inside = table[:, :size].view(dtype)
        first, step = table.ctypes.data, stride * width
        self.addresses = range(first, first + calls * step, step)

    def untouched(self) -> Array:
        return np.asarray(bits(self.inside) == self._canary)

    def overrun(self) -> bool:
        written = np.count_nonzero(self._buffer != self._canary)
        return bool(written > np.count_nonzero(~self.untouched()))


def call_guarded(
    entry: Entry, stopwatch: Stopwatch, *arguments: Array
) -> Array | tuple[Array, ...]:
    call, signature = entry.call, entry.call.signature
    given = [array.shape for array in arguments]
    sizes = {axis: math.prod(shape) for axis, shape in signature.sizes(given).items()}
    calls = sizes["rows"] if call.by_row else 1
    rooms = {
        name: Guarded(calls, math.prod(sizes[axis] for axis in axes) // calls, entry.dtypes[name])
        for name, axes in call.arrays.items()
    }
    function, counts = entry.function, [sizes[axis] for axis in call.sizes]

    def load() -> None:
        for name, array in zip(signature.arguments, arguments, strict=True):
            rooms[name].inside[...] = array.reshape(calls, -1)

    def each_call() -> None:
        for addresses in zip(*(room.addresses for room in rooms.values()), strict=True):
            function(*addresses, *counts)

    load()
    stopwatch(each_call)
    if stopwatch.span:  # a function that works in place has been working on its own results
        load()
        each_call()

    for name, array in zip(signature.arguments, arguments, strict=True):
        if name not in call.results:  # so that an overwritten argument shows
            array[...] = rooms[name].inside.reshape(array.shape)
    for name, room in rooms.items():
        if room.overrun():
            whole = "a row" if call.by_row else "an array"
            raise WrongOutputError(
                f"wrote outside {whole} of {room.inside.shape[1]} values in {name}"
            )
    outputs = []
    for name, shape in zip(call.results, signature.shapes(given), strict=True):
        if (untouched := rooms[name].untouched().any(axis=0)).any():
            raise WrongOutputError(
                f"left {name}[{untouched.argmax()}] of {untouched.size} unwritten, or computed it "
                f"from memory that it was not given, in {call.expression}"
            )
        outputs.append(rooms[name].inside.reshape(shape))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
