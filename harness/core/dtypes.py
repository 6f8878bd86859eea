"""The number formats under test."""

import importlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .errors import choose

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.floating]


@dataclass(frozen=True)
class Format:
    name: str
    precision: int  # significant bits
    max_exponent: int
    top: float | None = None  # its largest value, if it has no infinity and so goes on further

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.precision <= 8:
            importlib.import_module("ml_dtypes")  # on first use, as it takes most of a second
        return np.dtype(self.name)

    @property
    def largest(self) -> float:
        return self.top or math.ldexp(2 - 2 * self.unit, self.max_exponent)

    @property
    def tiny(self) -> float:
        """The smallest normal value."""
        return math.ldexp(1, 1 - self.max_exponent)

    @property
    def unit(self) -> float:
        """The unit roundoff."""
        return math.ldexp(1, -self.precision)

    @property
    def smallest(self) -> float:
        """The smallest subnormal value."""
        return self.tiny * (2 * self.unit)

    @property
    def is_a_byte(self) -> bool:
        """It only stores values. Kernels work on them in float32."""
        return self.precision < 8

    @property
    def gross(self) -> float:
        """The share of budget at which an error is over about 10%: a mistake, and no rounding."""
        return max(0.01 / self.unit, 2.5)

    @property
    def accumulator(self) -> "Format":
        """The narrowest format in which a sound kernel keeps its sums."""
        return FORMATS["float32"] if self.precision < 24 else self

    def nearest(self, values: ArrayLike) -> Array:
        """Rounded to this format, but kept in float64. It is far quicker than a cast to 16 bits."""
        array = np.asarray(values, np.float64)
        if self.name in ("float64", "float32"):
            return wide(array.astype(self.dtype))
        step = np.maximum(np.frexp(array)[1], math.frexp(self.tiny)[1]) - self.precision
        rounded = np.ldexp(np.rint(np.ldexp(array, -step)), step)
        return np.asarray(np.where(np.abs(rounded) > self.largest, rounded * np.inf, rounded))

    def round(self, values: ArrayLike) -> Array:
        """Round to nearest. A plain cast to bfloat16 would round twice, through float32."""
        array = np.asarray(values)
        with np.errstate(all="ignore"):
            if self.top:
                array = wide(array).clip(-self.top, self.top)
            if self.precision <= 8 and array.dtype == np.float64:
                array = self.nearest(array)
            return array.astype(self.dtype, copy=False)

    def saturate(self, values: Array, bound: float | None = None) -> Array:
        """Cast, holding finite values within ±bound. NaN stays, and any infinity that it has."""
        bound = self.largest if bound is None else self.at_most(bound)
        with np.errstate(all="ignore"):
            if not -bound <= values.min() <= values.max() <= bound:
                values = np.where(np.isinf(values), values, np.clip(values, -bound, bound))
            return self.round(values) if self.top else values.astype(self.dtype)

    def at_most(self, bound: float) -> float:
        """The greatest finite value that does not exceed a positive bound."""
        step = max(math.ldexp(self.unit, math.frexp(min(bound, self.largest))[1]), self.smallest)
        return min(bound, self.largest) // step * step

    def shortest(self, value: float) -> str:
        """The fewest decimal digits that round back to this value."""
        if not math.isfinite(value):
            return str(value)
        near = [float(f"{value:.{digits}g}") for digits in range(1, 18)]
        best = near[int((self.round(near).astype(np.float64) == value).argmax())]
        if abs(best) >= 1e6:
            return np.format_float_scientific(best, trim="-", exp_digits=1).replace("+", "")
        return repr(best).removesuffix(".0")


@dataclass(frozen=True)
class Levels(Format):
    """Whole numbers of 8 bits. The search holds them as float32, and a kernel gets integers."""

    lowest: int = 0

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("float32")

    @property
    def accumulator(self) -> Format:
        return FORMATS["float32"]

    def round(self, values: ArrayLike) -> Array:
        """Without a sign, a negative value is mirrored, so that a row keeps its gaps."""
        whole = np.rint(np.nan_to_num(values if self.lowest else np.abs(values)))
        return np.asarray(whole.clip(self.lowest, self.largest) + 0.0, self.dtype)


FORMATS = {
    "float64": Format("float64", 53, 1023),
    "float32": Format("float32", 24, 127),
    "float16": Format("float16", 11, 15),
    "bfloat16": Format("bfloat16", 8, 127),
    "float8_e4m3fn": Format("float8_e4m3fn", 4, 7, top=448),
    "float8_e5m2": Format("float8_e5m2", 3, 15),
}
USUAL_DTYPES = ("float64", "float32", "float16", "bfloat16")
LEVELS = {"int8": Levels("int8", 24, 127, 127, -128), "uint8": Levels("uint8", 24, 127, 255, 0)}
DTYPES = FORMATS | LEVELS  # that a kernel can be tested in
TF32 = Format("tf32", 11, 127)
# What the operands of a matrix product may be cut to.
OPERANDS = {each.name: each for each in (TF32, FORMATS["float8_e4m3fn"], FORMATS["float8_e5m2"])}


def format_of(dtype: DTypeLike) -> Format:
    """The format for a name, a NumPy type or a framework's dtype."""
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype)
    return DTYPES[choose("dtype", name.removeprefix("torch."), DTYPES)]


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or array.dtype.type.__name__ in FORMATS


def bits(array: Array) -> Array:
    """The same memory, as unsigned integers."""
    return array.view(f"u{array.itemsize}")


def wide(array: Array) -> Array:
    """A float64 copy, which holds every format exactly."""
    return array.astype(np.float64)


def row_sizes(array: Array) -> Array:
    """The largest size along the last axis, which is kept. A vector has one value for each row."""
    sizes = np.abs(wide(array))
    return np.asarray(sizes.max(axis=-1, keepdims=True) if array.ndim > 1 else sizes)


def runs(array: Array) -> tuple[Array, Array]:
    """Along the first axis: each entry that differs from the one before, and how long it lasts."""
    patterns = bits(array).reshape(len(array), -1)
    starts = np.flatnonzero(np.r_[True, (patterns[1:] != patterns[:-1]).any(axis=1)])
    return array[starts], np.diff(starts, append=len(array))


def count_runs(array: Array) -> int:
    """How many stretches of equal values it has, in row order."""
    flat = bits(array).ravel()
    return int(np.count_nonzero(flat[1:] != flat[:-1])) + 1


def floats_as(array: Array, dtype: DTypeLike) -> Array:
    """Integers stay as they are, and complex values get parts of this dtype."""
    if array.dtype == dtype or array.dtype.kind in "iub":
        return array
    return array.astype(np.result_type(dtype, 1j) if array.dtype.kind == "c" else dtype)


def collapsed(array: Array) -> tuple[Array, list[list[int]]]:
    """The array without entries that repeat the one before, and each axis's counts of them."""
    counts = []
    for axis in range(array.ndim):
        entries, lengths = runs(np.moveaxis(array, axis, 0))
        array = np.moveaxis(entries, 0, axis)
        counts.append(lengths.tolist())
    return array, counts
