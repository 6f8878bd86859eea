"""The options of a run, checked once, wherever they came from."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from .dtypes import format_of
from .errors import UsageError, choose
from .signatures import SIGNATURES

GRADES = ("stable", "accurate")
CHECK_DTYPES = ("float32", "float64")
FRAMEWORKS = ("numpy", "torch", "jax")
# The judge holds some thirty float64 copies of one row, so its memory grows with the length.
LONGEST_ROW = 2**21


@dataclass(frozen=True)
class Settings:
    op: tuple[str, ...] = ("softmax",)
    dtype: tuple[str, ...] = ()  # empty: the command's default, or what the target declares
    grade: str = "stable"
    seed: int = 0
    effort: int = 1
    time: float | None = None
    inputs: str | None = None
    # How the target is called.
    framework: str | None = None
    device: str | None = None
    axis: int = -1
    grad: bool = False
    rowwise: bool = False
    causal: bool = False
    cflags: str = ""
    timeout: float = 60.0
    # Declared limits.
    max_abs: float | None = None
    max_n: int | None = None
    n: tuple[int, ...] = ()
    no_masks: bool = False
    no_nan: bool = False
    in_place: bool = False

    @property
    def ops(self) -> tuple[str, ...]:
        """The ops asked for, with their gradients under `grad`."""
        gradients = (SIGNATURES[op].gradient for op in self.op if self.grad)
        return tuple(dict.fromkeys((*self.op, *filter(None, gradients))))

    def flags(self, names: Iterable[str]) -> list[str]:
        """Those of the named settings that are not at their default, as options."""
        shown = []
        for name in names:
            value = getattr(self, name)
            if value != getattr(Settings, name):
                text = ",".join(map(str, value)) if isinstance(value, tuple) else value
                shown.append(flag(name) if value is True else f"{flag(name)} {text}")
        return shown

    @property
    def limits(self) -> list[str]:
        return self.flags(("max_abs", "max_n", "n", "no_masks", "no_nan", "in_place"))


OPTIONS = tuple(field.name for field in fields(Settings))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_settings(options: Mapping[str, Any]) -> Settings:
    """Settings from command-line strings, TOML values or Python keywords. None means default."""
    values = {}
    for name, value in options.items():
        read, rule = _READERS[choose("option", name, OPTIONS)]
        try:
            if value is not None:
                values[name] = read(value)
        except UsageError:
            raise
        except (TypeError, ValueError):
            raise UsageError(f"{flag(name)} is {value!r}; it must be {rule}.") from None
    settings = Settings(**values)
    _check_together(settings)
    return settings


def parse_jobs(jobs: object) -> int:
    try:
        return _whole_number(1)(jobs)
    except (TypeError, ValueError):
        raise UsageError(f"--jobs is {jobs!r}; it must be a whole number, 1 or more.") from None


def _check_together(settings: Settings) -> None:
    if settings.max_n and settings.n and max(settings.n) > settings.max_n:
        raise UsageError(f"--n {max(settings.n)} is above --max-n {settings.max_n}; drop one.")
    if settings.causal and "attention" not in settings.op:
        raise UsageError("--causal applies to attention; pass --op attention.")
    if settings.axis == 0 and settings.rowwise:
        raise UsageError("--rowwise passes one row at a time, so --axis 0 means nothing; drop one.")
    signatures = [SIGNATURES[op] for op in settings.op]
    if settings.grad and not any(op.gradient or op.forward for op in signatures):
        ops = ", ".join(op.name for op in SIGNATURES.values() if op.gradient)
        raise UsageError(f"--grad applies to these ops only: {ops}.")
    for op in signatures:
        if not op.by_rows and (settings.axis == 0 or settings.rowwise):
            raise UsageError(f"--axis 0 and --rowwise do not apply to {op.name}.")
        if settings.rowwise and not all(op.returns.values()):
            raise UsageError(f"--rowwise does not apply to {op.name}, which takes a whole batch.")


def _each(read: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def read_all(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [item.strip() for item in value.split(",")]
        items = list(value) if isinstance(value, list | tuple | range) else [value]
        if not items:
            raise ValueError
        return tuple(dict.fromkeys(map(read, items)))

    return read_all


def _whole_number(low: int, high: float = math.inf) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral | str):
            raise TypeError
        if not low <= int(value) <= high:
            raise ValueError
        return int(value)

    return read


def _positive(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | str):
        raise TypeError
    if not 0 < float(value) < math.inf:
        raise ValueError
    return float(value)


def _seconds(value: Any) -> float:
    if isinstance(value, str) and (match := re.fullmatch(r"(.+)([smh])", value)):
        return _positive(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]]
    return _positive(value)


def _of_type(kind: type) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError
        return value

    return read


_Reader = tuple[Callable[[Any], Any], str]  # and the rule that it holds a value to
_SWITCH: _Reader = (_of_type(bool), "true or false")
_DURATION = (_seconds, "a duration such as 30, 90s, 10m or 2h")
_READERS: dict[str, _Reader] = {
    "op": (_each(lambda op: choose("op", op, SIGNATURES)), "one op or more"),
    "dtype": (_each(lambda dtype: format_of(dtype).name), "one dtype or more"),
    "grade": (lambda grade: choose("grade", grade, GRADES), "a grade"),
    "seed": (_whole_number(0), "a whole number, 0 or more"),
    "effort": (_whole_number(1), "a whole number, 1 or more"),
    "time": _DURATION,
    "inputs": (os.fspath, "the path of a file"),
    "framework": (lambda name: choose("framework", name, FRAMEWORKS), "a framework"),
    "device": (str, "a device"),
    "axis": (lambda axis: -(_whole_number(-2, 1)(axis) % 2), "0, or the last axis (1 or -1)"),
    "cflags": (_of_type(str), "a string of compiler flags"),
    "timeout": _DURATION,
    "max_abs": (_positive, "a finite number above 0"),
    "max_n": (_whole_number(1, LONGEST_ROW), f"a length from 1 to {LONGEST_ROW}"),
    "n": (_each(_whole_number(1, LONGEST_ROW)), f"one length or more, from 1 to {LONGEST_ROW}"),
    **dict.fromkeys(("grad", "rowwise", "causal", "no_masks", "no_nan", "in_place"), _SWITCH),
}
