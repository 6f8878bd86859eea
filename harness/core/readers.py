"""Read an option's value, whether it came as text, from TOML or from Python.

A reader raises TypeError or ValueError for a value that breaks its rule.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from .errors import UsageError, choose
from .naming import Named, dtype_name, label_of, outline_text

Parameter = int | float | str
Bounds = tuple[str, float, float]  # an argument's name, and its least and greatest values
MOST_TIMED = 2**27  # logits; making them takes several float64 copies


@dataclass(frozen=True)
class Reader:
    read: Callable[[Any], Any]
    rule: str  # what a value must be

    def __call__(self, name: str, value: Any) -> Any:
        try:
            return self.read(value)
        except UsageError:
            raise
        except (TypeError, ValueError, OverflowError):
            raise UsageError(f"{name} is {value!r}; it must be {self.rule}.") from None


def of_type(kind: type, rule: str) -> Reader:
    def read(value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError
        return value

    return Reader(read, rule)


def one_of(what: str, choices: Iterable[str]) -> Reader:
    return Reader(lambda value: choose(what, value, choices), f"a {what}")


def each(reader: Reader) -> Reader:
    """One value, a sequence of them, or text with commas between them."""

    def read(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [item.strip() for item in value.split(",")]
        items = list(value) if isinstance(value, list | tuple | range) else [value]
        if not items:
            raise ValueError
        return tuple(dict.fromkeys(map(reader.read, items)))

    return Reader(read, f"{reader.rule}, or several")


def whole_number(low: float = -math.inf, high: float = math.inf) -> Reader:
    def read(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral | str):
            raise TypeError
        if not low <= int(value) <= high:
            raise ValueError
        return int(value)

    if high < math.inf:
        return Reader(read, f"a whole number from {low} to {high}")
    return Reader(read, "a whole number" + (f", {low} or more" if low > -math.inf else ""))


def number(allows: Callable[[float], bool], rule: str) -> Reader:
    def read(value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real | str):
            raise TypeError
        if not (math.isfinite(float(value)) and allows(float(value))):
            raise ValueError
        return float(value)

    return Reader(read, rule)


def _seconds(value: Any) -> float:
    unit = 1
    if isinstance(value, str) and (match := re.fullmatch(r"(.+)([smh])", value)):
        value, unit = match[1], {"s": 1, "m": 60, "h": 3600}[match[2]]
    return float(POSITIVE.read(value)) * unit


def _shape(value: Any) -> tuple[int, ...]:
    sizes = value.lower().replace("×", "x").split("x") if isinstance(value, str) else value
    shape = tuple(map(whole_number(1).read, sizes))
    if len(shape) not in (2, 4) or math.prod(shape) > MOST_TIMED:
        raise ValueError
    return shape


def _dtype(value: Any) -> str:
    from .dtypes import format_of  # only here, since --help has no use for NumPy

    return format_of(value).name


def _assignments(value: Any) -> tuple[tuple[str, Parameter], ...]:
    """A mapping, or NAME=VALUE texts. The op that they are for checks the values."""
    if not isinstance(value, Mapping):
        items = [value] if isinstance(value, str) else value
        pairs: list[Any] = [item.split("=", 1) if isinstance(item, str) else item for item in items]
        value = dict(pairs)
    return tuple(sorted((str(name).strip(), _plain(item)) for name, item in value.items()))


def _ranges(value: Any) -> tuple[Bounds, ...]:
    """A mapping of names to pairs, or NAME=LOW:HIGH texts."""
    items = [value] if isinstance(value, str) else value
    if isinstance(value, Mapping):
        items = [f"{name}={x}" if isinstance(x, str) else (name, *x) for name, x in value.items()]
    triples = (re.split("[=:]", item) if isinstance(item, str) else item for item in items)
    ranges = sorted((str(name).strip(), float(low), float(high)) for name, low, high in triples)
    if not all(low <= high for _, low, high in ranges):
        raise ValueError
    return tuple(ranges)


def _plain(value: Any) -> Parameter:
    if not isinstance(value, Real | str):
        raise TypeError
    if isinstance(value, str | bool):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def _reference(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not callable(value):
        raise TypeError
    return Named(label_of(value), value)


def _examples(value: Any) -> str:
    if isinstance(value, str):
        return value
    if callable(value):
        return Named(label_of(value), value)
    examples = (value,) if dtype_name(value) else value
    if not isinstance(examples, tuple | list):
        raise TypeError
    try:
        return Named(outline_text(examples), tuple(examples))
    except ValueError as error:
        raise UsageError(
            f"An example argument is an array, or a plain value such as a number, not {error}. "
            "Bind any other to the kernel and the reference with functools.partial."
        ) from None


SWITCH = of_type(bool, "true or false")
TEXT = of_type(str, "text")
PATH = Reader(os.fspath, "the path of a file")
POSITIVE = number(lambda value: value > 0, "a finite number above 0")
DURATION = Reader(_seconds, "a duration such as 30, 90s, 10m or 2h")
SHAPE = Reader(
    _shape,
    f"ROWSxLENGTH, such as 64x32000, or BATCHxHEADSxQUERIESxKEYS; {MOST_TIMED:,} logits at most",
)
DTYPE = Reader(_dtype, "a dtype")
REFERENCE = Reader(_reference, "a function, a module, or a name such as file.py:function")
EXAMPLES = Reader(
    _examples,
    "a tuple of example arguments, a function that returns one, or a name such as file.py:function",
)
RANGES = Reader(_ranges, "NAME=LOW:HIGH, or a mapping of names to such pairs, the lower first")
ASSIGNMENTS = Reader(_assignments, "NAME=VALUE, or a mapping of names to numbers or words")
