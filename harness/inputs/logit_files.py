"""Read the user's own logits. No reader runs code from a file."""

import ast
import functools
import importlib
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..core.arrays import as_array
from ..core.dtypes import Array, is_float
from ..core.errors import UsageError, describe, require
from ..core.settings import LONGEST_ROW
from .csv_files import read_table

SAFETENSORS_FLOAT8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
SAFE_TORCH = "2.10"  # before it, weights_only=True was not safe: GHSA-63cw-57p8-fm3p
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


@dataclass(frozen=True)
class LogitsFile:
    name: str
    tensors: tuple[Tensor, ...]
    skipped: tuple[str, ...]  # what else the file holds

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.tensors)


@dataclass(frozen=True)
class _Unreadable:
    """An array of a type that NumPy cannot compute with, such as a quantised one."""

    dtype: str
    shape: tuple[int, ...]


# A name and its array; or, with None, a part of the file that is no array.
_Entry = tuple[str, Array | _Unreadable | None]


def read_logits(path: str) -> LogitsFile:
    """Every floating-point array in the file, or every integer one if there is no other."""
    file = Path(path)
    entries = _entries(file)
    arrays = {
        at: value
        for at, (_, value) in enumerate(entries)
        if isinstance(value, np.ndarray) and value.ndim and value.size
    }
    floats = {at: array for at, array in arrays.items() if is_float(array)}
    chosen = floats or {at: array for at, array in arrays.items() if array.dtype.kind in "iu"}

    # An array that cannot be read may be passed over only beside logits that are larger.
    largest = max((array.size for array in floats.values()), default=0)
    for name, value in entries:
        if isinstance(value, _Unreadable) and math.prod(value.shape) >= largest:
            raise UsageError(
                f"{path} holds {_described(name, value)}, which cannot be read and may be the "
                "logits. Save them as float32, which loses nothing of bfloat16 or float8."
            )
    if not chosen:
        raise UsageError(f"{path} holds no array of real numbers with at least one row.")
    tensors = []
    for at, array in chosen.items():
        if array.shape[-1] > LONGEST_ROW:
            raise UsageError(f"{path} has rows of {array.shape[-1]}; the limit is {LONGEST_ROW}.")
        name = f"{entries[at][0]} in {file.name}" if entries[at][0] else file.name
        tensors.append(Tensor(name, array.shape, _opener(file, array)))
    skipped = (_described(*entry) for at, entry in enumerate(entries) if at not in chosen)
    return LogitsFile(file.name, tuple(tensors), tuple(skipped))


def _entries(file: Path) -> list[_Entry]:
    reader = _READERS.get(file.suffix.lower())
    if not file.is_file():
        raise UsageError(f"There is no file {file}, which --inputs names.")
    if reader is None:
        raise UsageError(f"Cannot read {file}: --inputs takes {', '.join(_READERS)} files.")
    try:
        return list(reader(file))
    except UsageError:
        raise
    except Exception as error:  # each library has its own exceptions for a damaged file
        raise UsageError(f"Cannot read {file}: {describe(error)}") from None


def _described(name: str, value: Array | _Unreadable | None) -> str:
    if value is None:
        return name
    return f"{name or 'an array'} ({value.dtype}, shape {value.shape})"


def _opener(file: Path, array: Array) -> Callable[[], Array]:
    if isinstance(array, np.memmap):
        order: Any = "F" if np.isfortran(array) else "C"
        return functools.partial(
            np.memmap, file.absolute(), array.dtype, "r", array.offset, array.shape, order
        )
    return lambda: array


def _typed(array: Array) -> Array | _Unreadable:
    """NumPy saves bfloat16 and float8 as bare bytes, with no sign of which type they were."""
    if array.dtype.kind == "V" and array.dtype.names is None:
        return _Unreadable(f"{array.itemsize}-byte values with no type", array.shape)
    return array


def _npy(file: Path) -> Iterator[_Entry]:
    first = np.lib.format.open_memmap(file, "r")
    if file.stat().st_size > first.offset + first.nbytes:
        raise UsageError(
            f"{file} goes on past its first array, as after several calls of np.save on one open "
            "file. Save them with np.savez, or joined into one array."
        )
    yield "", _typed(first)


def _npz(file: Path) -> Iterator[_Entry]:
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            try:
                yield (
                    name.removesuffix(".npy"),
                    _typed(np.lib.format.read_array(archive.open(name))),
                )
            except ValueError:
                yield name.removesuffix(".npy"), _unreadable(archive.open(name))


def _unreadable(stream: IO[bytes]) -> _Unreadable:
    """From the header of an array of objects, or of a type that NumPy has no name for."""
    version = np.lib.format.read_magic(stream)
    length = int.from_bytes(stream.read(2 if version == (1, 0) else 4), "little")
    header = ast.literal_eval(stream.read(length).decode())
    if re.fullmatch(r"[<>|][iubf][248]|\|[iub]1", header["descr"]):
        raise ValueError("an array is cut short")
    return _Unreadable("Python objects" if header["descr"] == "|O" else "float8", header["shape"])


def _safetensors(file: Path) -> Iterator[_Entry]:
    safetensors = require("safetensors", "safetensors")
    importlib.import_module("ml_dtypes")  # which lets NumPy, and so safetensors, read bfloat16
    contents = functools.cache(lambda: dict(safetensors.deserialize(file.read_bytes())))
    with safetensors.safe_open(file, "numpy") as saved:
        for name in sorted(saved.keys()):
            try:
                yield name, saved.get_tensor(name)
            except (AttributeError, TypeError):  # NumPy has no such dtype
                header = saved.get_slice(name)
                dtype, shape = header.get_dtype(), tuple(header.get_shape())
                if dtype in SAFETENSORS_FLOAT8:
                    data = contents()[name]["data"]
                    yield name, np.frombuffer(data, SAFETENSORS_FLOAT8[dtype]).reshape(shape)
                else:
                    yield name, _Unreadable(dtype, shape)


def _torch(file: Path) -> Iterator[_Entry]:
    torch = require("torch", "torch")
    if torch.__version__ < SAFE_TORCH:  # its version strings compare as versions
        raise UsageError(
            f"A crafted .pt file can run code in PyTorch {torch.__version__}. Upgrade to "
            f"{SAFE_TORCH} or newer, or save the logits as .safetensors or .npy."
        )
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:
        if protocol := re.search(
            r"pickle protocol \d+", " ".join(str(each.message) for each in warned)
        ):
            raise UsageError(
                f"{file} was saved with {protocol[0]}, which PyTorch cannot load safely. Save it "
                "again with torch.save's default."
            ) from None
        # PyTorch's own message recommends the unsafe way to load it.
        raise UsageError(
            f"{file} is damaged, or holds more than tensors. softfuzz never unpickles code; "
            "save the logits alone, with torch.save(logits, path)."
        ) from None

    def entries(name: str, value: Any) -> Iterator[_Entry]:
        if isinstance(value, torch.Tensor):
            try:
                array = as_array(value)
            except TypeError:  # quantised or sparse
                array = None
            readable = array is not None and (is_float(array) or array.dtype.isbuiltin == 1)
            yield name, array if readable else _Unreadable(str(value.dtype), tuple(value.shape))
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from entries(f"{name}.{key}".removeprefix("."), item)
        else:
            yield f"{name} (not a tensor)", None

    return entries("", saved)


def _text(file: Path) -> Iterator[_Entry]:
    logits, skipped = read_table(file)
    yield "", logits
    yield from ((part, None) for part in skipped)


_READERS: dict[str, Callable[[Path], Iterator[_Entry]]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".safetensors": _safetensors,
    ".pt": _torch,
    ".pth": _torch,
} | dict.fromkeys((".csv", ".tsv", ".txt"), _text)
