"""Read the user's own logits. No reader runs code from a file."""

import importlib
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..core.dtypes import Array, is_float
from ..core.errors import UsageError, describe, require
from ..core.settings import LONGEST_ROW
from ..implementations.outputs import as_array
from .text import read_table

CHUNK = 2**17  # elements read and judged at once


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    open: Callable[[], Array]

    def chunks(self) -> Iterator[tuple[int, Array]]:
        """Blocks of rows, each with the number of its first."""
        *leading, n = (1, *self.shape)
        rows, step = math.prod(leading), max(1, CHUNK // n)
        for start in range(0, rows, step):
            index = np.unravel_index(np.arange(start, min(start + step, rows)), leading)
            # A memory map is opened afresh for each block, or the pages read would pile up.
            yield start, np.ascontiguousarray(self.open()[None][index])


def read_logits(path: str) -> list[Tensor]:
    """Every floating-point array in the file, or every integer one if there is no other."""
    file = Path(path)
    reader = _READERS.get(file.suffix.lower())
    if not file.is_file():
        raise UsageError(f"There is no file {path}, which --inputs names.")
    if reader is None:
        raise UsageError(f"Cannot read {path}: --inputs takes {', '.join(_READERS)} files.")
    try:
        arrays = {name: array for name, array in reader(file).items() if array.ndim and array.size}
    except UsageError:
        raise
    except Exception as error:  # each library has its own exceptions for a damaged file
        raise UsageError(f"Cannot read {path}: {describe(error)}") from None
    logits = {name: array for name, array in arrays.items() if is_float(array)} or {
        name: array for name, array in arrays.items() if array.dtype.kind in "iu"
    }
    if not logits:
        raise UsageError(f"{path} holds no array of real numbers with at least one row.")
    for array in logits.values():
        if array.shape[-1] > LONGEST_ROW:
            raise UsageError(f"{path} has rows of {array.shape[-1]}; the limit is {LONGEST_ROW}.")
    return [
        Tensor(f"{name} in {file.name}" if name else file.name, array.shape, _opener(file, array))
        for name, array in logits.items()
    ]


def _opener(file: Path, array: Array) -> Callable[[], Array]:
    return (lambda: _npy(file)[""]) if isinstance(array, np.memmap) else (lambda: array)


def _npy(file: Path) -> dict[str, Array]:
    array = np.lib.format.open_memmap(file, "r")
    if array.dtype == "V2":
        raise UsageError(
            f"{file} holds 2-byte values with no type, which is how .npy saves bfloat16. "
            "Save them as float32, which loses nothing."
        )
    return {"": array}


def _npz(file: Path) -> dict[str, Array]:
    with zipfile.ZipFile(file) as archive:
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
            for name in archive.namelist()
        }


def _safetensors(file: Path) -> dict[str, Array]:
    require("safetensors", "safetensors")
    importlib.import_module("ml_dtypes")  # which lets NumPy, and so safetensors, read bfloat16
    return dict(require("safetensors.numpy", "safetensors").load_file(file))


def _torch(file: Path) -> dict[str, Array]:
    torch = require("torch", "torch")
    try:
        saved = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:
        # PyTorch's own message recommends the unsafe way to load it.
        raise UsageError(
            f"{file} is damaged, or holds more than tensors. softfuzz never unpickles code; "
            "save the logits alone, with torch.save(logits, path)."
        ) from None

    def tensors(name: str, value: Any) -> Iterator[tuple[str, Array]]:
        if isinstance(value, torch.Tensor):
            yield name, as_array(value)
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from tensors(f"{name}.{key}".removeprefix("."), item)

    return dict(tensors("", saved))


_READERS: dict[str, Callable[[Path], dict[str, Array]]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".safetensors": _safetensors,
    ".pt": _torch,
    ".pth": _torch,
} | dict.fromkeys((".csv", ".tsv", ".txt"), lambda file: {"": read_table(file)})
