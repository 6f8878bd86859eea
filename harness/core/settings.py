"""The options of a run. The command line, the config file and the API all take them from here."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol

from . import readers
from .errors import UsageError, choose
from .keywords import Declared
from .naming import Target
from .readers import (
    DURATION,
    PATH,
    SWITCH,
    TEXT,
    Bounds,
    Parameter,
    Reader,
    each,
    one_of,
    whole_number,
)

GRADES = ("fused", "stable", "accurate")
CHECK_DTYPES = ("float32", "float64")
FRAMEWORKS = ("numpy", "torch", "jax")
# The judge holds some thirty float64 copies of one row, so its memory grows with the length.
LONGEST_ROW = 2**21
LOOSEST = 0.25  # accuracy; past it, the check would say little

SHAPING = ("n", "min_n", "max_n", "max_rows", "square", "rowwise", "inputs")

WHAT, HOW, LIMITS, SEARCH = "What it computes", "How it is called", "Limits", "Search"
FILES = "Files and jobs"


class _LibraryDType(Protocol):
    @property
    def itemsize(self) -> int: ...


DType = str | type | _LibraryDType
Duration = float | str
File = str | os.PathLike[str]


@dataclass(frozen=True)
class Option:
    topic: str
    reader: Reader
    placeholder: str | None  # None for a switch
    help: str


def _option(default: Any, topic: str, reader: Reader, placeholder: str, help: str) -> Any:
    return field(default=default, metadata={"option": Option(topic, reader, placeholder, help)})


def _switch(topic: str, help: str, default: bool | None = False) -> Any:
    return field(default=default, metadata={"option": Option(topic, SWITCH, None, help)})


def _inside(dtype: Any) -> str:
    from .dtypes import OPERANDS  # only here, since --help has no use for NumPy

    name = dtype if isinstance(dtype, str) else readers.DTYPE.read(dtype)
    return choose("--inside", name, ["float32", *OPERANDS])


_LENGTH = whole_number(1, LONGEST_ROW)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Make one with `parse_settings`, which reads and checks what a user gave."""

    op: Declared[tuple[str, ...], str | Sequence[str]] = _option(
        ("softmax",), WHAT, each(TEXT), "OP[,OP]", "See `softfuzz list`.  [default: softmax]"
    )
    params: Declared[tuple[tuple[str, Parameter], ...], Mapping[str, Parameter]] = _option(
        (), WHAT, readers.ASSIGNMENTS, "NAME=VALUE", "A parameter of the op; repeat it for several."
    )
    causal: Declared[bool, bool] = _switch(WHAT, "Attention is causal.")
    reference: Declared[str | None, Target] = _option(
        None,
        WHAT,
        readers.REFERENCE,
        "TARGET",
        "A PyTorch function or module, or a softfuzz.formula function, in place of the op's own.",
    )
    like: Declared[str | None, Any] = _option(
        None,
        WHAT,
        readers.EXAMPLES,
        "TARGET",
        "Example arguments, or file.py:function that returns them. Their shapes are kept.",
    )
    task: Declared[str | None, File] = _option(
        None, WHAT, PATH, "FILE", "A KernelBench problem, or a folder of them, as the reference."
    )
    grad: Declared[bool, bool] = _switch(WHAT, "Also check the gradient, through autograd.")
    invariant: Declared[bool, bool] = _switch(
        WHAT, "A row's bits are the same whatever its batch, its place in that, or the call."
    )
    dtype: Declared[tuple[str, ...], DType | Sequence[DType]] = _option(
        (),
        WHAT,
        each(readers.DTYPE),
        "D[,D]",
        "float64, float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, int8 or uint8.  "
        "[default: float32,float64 in check, the first four in compare, float32 in explain; "
        "with --like, the examples' own]",
    )
    grade: Declared[str, str] = _option(
        "stable",
        WHAT,
        one_of("grade", GRADES),
        "GRADE",
        "stable; fused, whose error may grow with the logits; or accurate, for tiny results too."
        "  [default: stable]",
    )
    inside: Declared[str | None, DType] = _option(
        None,
        WHAT,
        Reader(_inside, "float32, tf32, float8_e4m3fn or float8_e5m2"),
        "DTYPE",
        "float32: every step is in that at least, and only the result is rounded. tf32, "
        "float8_e4m3fn or float8_e5m2: likewise, but a matrix product's operands may be cut to it.",
    )
    accuracy: Declared[float | None, float] = _option(
        None,
        WHAT,
        readers.number(lambda share: 0 < share <= LOOSEST, f"a number above 0, up to {LOOSEST}"),
        "SHARE",
        "It is approximate on purpose: a result may be off by this share, a log by this amount.",
    )

    framework: Declared[str | None, str] = _option(
        None,
        HOW,
        one_of("framework", FRAMEWORKS),
        "NAME",
        "numpy, torch or jax.  [default: inferred]",
    )
    device: Declared[str | None, object] = _option(
        None, HOW, Reader(str, "a device"), "DEV", "Where a torch or jax target runs, such as cuda."
    )
    axis: Declared[int, int] = _option(
        -1,
        HOW,
        whole_number(),
        "N",
        "0 reduces along the first axis; with --like, any may.  [default: -1]",
    )
    rowwise: Declared[bool, bool] = _switch(HOW, "The function takes one row at a time.")
    call: Declared[str | None, str] = _option(
        None, HOW, TEXT, "EXPR", "How to call a C or C++ function, such as 'f(out, x, rows, n)'."
    )
    cflags: Declared[str, str] = _option(
        "", HOW, TEXT, "FLAGS", "Compiler flags for a C or C++ file."
    )
    timeout: Declared[float, Duration] = _option(
        60.0, HOW, DURATION, "SECONDS", "A longer call is a hang.  [default: 60]"
    )

    max_abs: Declared[float | None, float] = _option(
        None, LIMITS, readers.POSITIVE, "X", "No finite logit is larger than this."
    )
    max_n: Declared[int | None, int] = _option(
        None, LIMITS, _LENGTH, "N", "No row is longer than this."
    )
    min_n: Declared[int | None, int] = _option(
        None, LIMITS, _LENGTH, "N", "No row is shorter than this."
    )
    n: Declared[tuple[int, ...], int | Sequence[int] | str] = _option(
        (), LIMITS, each(_LENGTH), "N[,N]", "Rows have these lengths only."
    )
    max_rows: Declared[int | None, int] = _option(
        None, LIMITS, whole_number(1), "N", "No batch is taller. It also cuts a task's own."
    )
    range: Declared[tuple[Bounds, ...], Mapping[str, tuple[float, float]]] = _option(
        (),
        LIMITS,
        readers.RANGES,
        "NAME=LOW:HIGH",
        "Bounds one argument of --like or --task, as in g=-inf:0; repeat it for several.",
    )
    square: Declared[bool, bool] = _switch(LIMITS, "Attention has as many queries as keys.")
    no_masks: Declared[bool, bool] = _switch(LIMITS, "No logit is -inf.")
    no_nan: Declared[bool, bool] = _switch(LIMITS, "No logit is NaN or +inf.")
    in_place: Declared[bool, bool] = _switch(LIMITS, "The kernel may overwrite its arguments.")
    quick: Declared[bool, bool] = _switch(LIMITS, "A small, fixed search, for slow kernels.")

    seed: Declared[int, int] = _option(
        0, SEARCH, whole_number(0), "N", "One seed gives one result.  [default: 0]"
    )
    effort: Declared[int, int] = _option(
        1, SEARCH, whole_number(1), "N", "Rounds of search.  [default: 1]"
    )
    time: Declared[float | None, Duration] = _option(
        None, SEARCH, DURATION, "10m", "Search for this long in all."
    )
    large: Declared[bool | None, bool] = _switch(
        SEARCH, "One call with over 2^31 values.  [default: on a GPU with the room]", None
    )
    inputs: Declared[str | None, File] = _option(
        None,
        SEARCH,
        PATH,
        "FILE",
        "Judge these logits only: .npy, .npz, .safetensors, .pt or .csv.",
    )

    def flags(self, names: Iterable[str]) -> list[str]:
        """Those of the named settings that are not at their default, as options."""
        shown = []
        for name in names:
            value = getattr(self, name)
            if name == "params":
                shown += [f"{flag(name)} {key}={item}" for key, item in value]
            elif name == "range":
                shown += [f"{flag(name)} {key}={low:g}:{high:g}" for key, low, high in value]
            elif value != getattr(Settings, name):
                text = ",".join(map(str, value)) if isinstance(value, tuple) else value
                shown.append(flag(name) if value is True else f"{flag(name)} {text}")
        return shown

    @property
    def limits(self) -> list[str]:
        return self.flags(name for name, option in OPTIONS.items() if option.topic == LIMITS)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RunOptions(Settings):
    """With those that belong to a whole run, and not to a cell."""

    jobs: Declared[int, int] = _option(
        1, FILES, TEXT, "N", "Cells to run at once.  [default: 1; in compare, up to 4]"
    )
    out: Declared[File | None, File] = _option(None, FILES, PATH, "DIR", "The report's folder.")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CompareOptions(RunOptions):
    bench: Declared[tuple[int, ...], str | Sequence[int]] = _option(
        (),
        SEARCH,
        readers.SHAPE,
        "SHAPE",
        "Time the kernels at this shape.  [default: 64x4096; for attention, 1x4x128x128]",
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CheckOptions(RunOptions):
    name: Declared[str | None, str] = _option(
        None, FILES, TEXT, "NAME", "The kernel's label in reports and in the baseline."
    )
    baseline: Declared[File | None, File] = _option(
        None, FILES, PATH, "FILE", "Known faults, which do not fail the check."
    )
    update_baseline: Declared[bool, bool] = _switch(
        FILES, "Record the faults found in the baseline."
    )


def options_of(record: type[Settings]) -> dict[str, Option]:
    return {each.name: each.metadata["option"] for each in fields(record)}


OPTIONS = options_of(Settings)


def flag(name: str) -> str:
    """An option as the command line spells it, where each --param gives one of `params`."""
    return "--param" if name == "params" else "--" + name.replace("_", "-")


def parse_settings(options: Mapping[str, Any]) -> Settings:
    """Settings from command-line strings, TOML values or Python keywords. None means default."""
    known = {choose("option", name, OPTIONS): value for name, value in options.items()}
    settings = Settings(
        **{
            name: OPTIONS[name].reader(flag(name), value)
            for name, value in known.items()
            if value is not None
        }
    )
    if not settings.like:  # the logits are then a table
        if not -2 <= settings.axis <= 1:
            raise UsageError(
                f"--axis is {settings.axis}; it must be 0, or the last axis (1 or -1). For arrays "
                "of more axes, give an example with --like."
            )
        settings = replace(settings, axis=-(settings.axis % 2))
    _check_together(settings)
    return settings


def parse_jobs(jobs: object) -> int:
    return int(whole_number(1)("--jobs", jobs))


def parse_bench(bench: object) -> tuple[int, ...]:
    return tuple(readers.SHAPE("--bench", bench)) if bench not in (None, ()) else ()


def _check_together(settings: Settings) -> None:
    from .dtypes import LEVELS, USUAL_DTYPES

    if settings.task:
        own = ["op", "params", "causal", "reference", "like", "axis", "framework", *SHAPING]
        if clash := settings.flags(name for name in own if name != "max_rows"):
            raise UsageError(f"--task says what is computed, so {clash[0]} cannot apply.")
        if settings.dtype[1:] or not set(settings.dtype) <= set(USUAL_DTYPES):
            raise UsageError(f"--task takes one --dtype, of {', '.join(USUAL_DTYPES)}.")
    if (settings.reference or settings.task) and settings.grade == "accurate":
        raise UsageError("A reference has no accurate grade; use --grade stable.")
    others = settings.flags(["reference", "like", "grad", "inside", "inputs"])
    if LEVELS.keys() & settings.dtype and (clash := [*settings.dtype[1:], *others]):
        raise UsageError(f"A quantised dtype is checked by itself, so {clash[0]} cannot apply.")
    if settings.reference and settings.op[1:]:
        raise UsageError("A reference stands for one op, but --op names several.")
    if settings.like and (shaping := settings.flags(SHAPING)):
        raise UsageError(f"--like fixes the shapes, so {shaping[0]} cannot apply; drop one.")
    if settings.range and not (settings.like or settings.task):
        raise UsageError(
            "--range bounds an argument of --like or --task. For logits, use --max-abs."
        )
    if settings.max_n and settings.n and max(settings.n) > settings.max_n:
        raise UsageError(f"--n {max(settings.n)} is above --max-n {settings.max_n}; drop one.")
    if settings.min_n and settings.min_n > min((*settings.n, settings.max_n or LONGEST_ROW)):
        raise UsageError(f"--min-n {settings.min_n} is above --n or --max-n; drop one.")
    if settings.axis == 0 and settings.rowwise:
        raise UsageError("--rowwise passes one row at a time, so --axis 0 means nothing; drop one.")
