"""Call a PyTorch kernel on its device, with its memory guarded."""

import contextlib
import inspect
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...core.arrays import as_tensor
from ...core.dtypes import Array
from ..kernel import Spec, Tiling
from ..outputs import MemoryFaultError
from ..stopwatch import DeviceStopwatch, Stopwatch
from . import guards
from .compiled import eagerly, is_within_compiled_code

LARGEST_HOUSED = 2**30  # bytes in an argument, of which that takes a second copy
_GUARDED = """\
def native(*tensors, unguarded=native):
    guards = Guards({poison})
    tensors = [guards.housed(*pair) for pair in zip(tensors, {names})]
    with guards:
        result = unguarded(*tensors)
    print(guards.overrun() or 'it wrote into no band')
    return result"""


class _Guards(guards.Guards):
    met_compiled_code = False

    def called(self, op: Any, args: Any, kwargs: Any) -> Any:
        self.met_compiled_code = self.met_compiled_code or is_within_compiled_code()
        return super().called(op, args, kwargs)


class TorchRunner:
    def __init__(self, spec: Spec, native: Callable[..., Any]) -> None:
        self.spec, self.native, self.device = spec, native, spec.settings.device or "cpu"
        self.stopwatch = (
            Stopwatch() if self.device == "cpu" else DeviceStopwatch(torch, self.device)
        )
        # Guards would keep compiled code from running, so only its arguments get them.
        self.is_compiled = False
        self.poisoned = sys.maxsize  # regions of the next call
        self.guards = _Guards()  # of the last

    def __call__(self, *arrays: Array) -> Any:
        """They keep their strides, and show any change that the kernel makes to its copies."""
        # A strided array starts where its storage does, so moving the storage keeps its strides.
        storages = [_storage(array) for array in arrays]
        moved: list[torch.Tensor] = []

        def arguments() -> Iterator[torch.Tensor]:
            moved.clear()
            for name, array, storage in zip(
                self.spec.signature.arguments, arrays, storages, strict=True
            ):
                moved.append(self._housed(storage.to(self.device), name))
                yield moved[-1].as_strided(
                    array.shape, [each // array.itemsize for each in array.strides]
                )

        result = self._called(arguments, poison_for(arrays[0]))
        for storage, copy in zip(storages, moved, strict=True):
            storage.copy_(copy)
        return result

    def on_its_own_arrays(self, arrays: Sequence[Any], tiling: Tiling | None = None) -> Any:
        """The results stay on the device."""
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []

        def arguments() -> Iterator[torch.Tensor]:
            for at, (name, array) in enumerate(
                zip(self.spec.signature.arguments, arrays, strict=True)
            ):
                x = as_tensor(array).detach().to(self.device)
                if tiling and tiling.batched[at]:
                    room = self.guards.room(x.numel() * tiling.count, x.dtype, x.device, name, True)
                    x = room.view(tiling.count, *x.shape).copy_(x).flatten(0, 1)
                elif x.nbytes <= LARGEST_HOUSED and all(x.stride()):
                    original, x = x, self._housed(x, name)
                    copies.append((original, x))
                yield x

        result = self._called(arguments, guards.POISONS[0], tiling.wrap if tiling else 0)
        for original, copy in copies:  # which shows any change that the kernel has made
            original.copy_(copy.detach())
        return result

    def _housed(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return x if self.stopwatch.span else self.guards.housed(x, name)

    def _called(
        self, arguments: Callable[[], Iterator[torch.Tensor]], poison: int, wrap: int = 0
    ) -> Any:
        self.guards = _Guards(poison, self.poisoned, wrap)
        had_a_compiler = "torch._dynamo" in sys.modules
        with contextlib.ExitStack() as modes:
            if self.spec.signature.forward:
                modes.enter_context(torch.inference_mode(False))
            if self.device.startswith("cuda:"):  # Triton launches on the current device
                modes.enter_context(torch.cuda.device(self.device))
            modes.enter_context(torch.enable_grad())
            tensors = list(arguments())
            if not self.is_compiled and not self.stopwatch.span:
                modes.enter_context(eagerly())
                modes.enter_context(self.guards)
            try:
                result = self.stopwatch(self.native, *tensors)
            except Exception:
                if not self.guards.met_compiled_code:
                    raise
        if self.guards.met_compiled_code:
            self.is_compiled = True
            if not had_a_compiler:  # it has been told to skip the code that it met under the guards
                torch.compiler.reset()
            return self._called(arguments, poison, wrap)
        if overrun := self.guards.overrun():
            raise MemoryFaultError("out-of-bounds", overrun)
        return result

    def guarded_source(self, first: Array) -> str:
        """What a snippet needs besides, to show a fault of memory without luck."""
        names = list(self.spec.signature.arguments)
        wrapper = _GUARDED.format(poison=hex(poison_for(first)), names=names)
        if self.is_compiled:
            wrapper = wrapper.replace("with guards:", "if True:")
        source = inspect.getsource(guards).replace("os.path.dirname(__file__)", "'softfuzz'")
        return f"{source.rstrip()}\n{wrapper}"


def poison_for(array: Array) -> int:
    """By the input, so that the same call always gets the same."""
    return guards.POISONS[zlib.crc32(array.flat[:16].tobytes()) % 4 == 0]


def _storage(array: Array) -> torch.Tensor:
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return torch.from_numpy(owner.ravel("K").view(np.uint8)).view(getattr(torch, array.dtype.name))
