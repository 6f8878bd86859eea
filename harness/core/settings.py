"""The options of a run. The command line, the config file and the API all take them from here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from . import readers
from .errors import UsageError, choose
from .readers import DURATION, PATH, SWITCH, TEXT, Parameter, Reader, each, one_of, whole_number

GRADES = ("fused", "stable", "accurate")
CHECK_DTYPES = ("float32", "float64")
FRAMEWORKS = ("numpy", "torch", "jax")
# The judge holds some thirty float64 copies of one row, so its memory grows with the length.
LONGEST_ROW = 2**21

WHAT, HOW, LIMITS, SEARCH = "What it computes", "How it is called", "Limits", "Search"


@dataclass(frozen=True)
class Option:
    topic: str
    reader: Reader
    placeholder: str | None  # None for a switch
    help: str


def _option(default: Any, topic: str, reader: Reader, placeholder: str, help: str) -> Any:
    return field(default=default, metadata={"option": Option(topic, reader, placeholder, help)})


def _switch(topic: str, help: str) -> Any:
    return field(default=False, metadata={"option": Option(topic, SWITCH, None, help)})


_LENGTH = whole_number(1, LONGEST_ROW)
_AXIS = Reader(lambda axis: -(whole_number(-2, 1).read(axis) % 2), "0, or the last axis (1 or -1)")


@dataclass(frozen=True)
class Settings:
    op: tuple[str, ...] = _option(
        ("softmax",), WHAT, each(TEXT), "OP[,OP]", "See `softfuzz list`.  [default: softmax]"
    )
    params: tuple[tuple[str, Parameter], ...] = _option(
        (), WHAT, readers.ASSIGNMENTS, "NAME=VALUE", "A parameter of the op; repeat it for several."
    )
    causal: bool = _switch(WHAT, "Attention is causal.")
    reference: str | None = _option(
        None, WHAT, TEXT, "TARGET", "A PyTorch or softfuzz.formula function, in place of the op's."
    )
    grad: bool = _switch(WHAT, "Also check the gradient, through autograd.")
    dtype: tuple[str, ...] = _option(
        (),
        WHAT,
        each(readers.DTYPE),
        "D[,D]",
        "float64, float32, float16 or bfloat16.  [default: float32,float64 in check, all four in "
        "compare, float32 in explain]",
    )
    grade: str = _option(
        "stable",
        WHAT,
        one_of("grade", GRADES),
        "GRADE",
        "stable; fused, whose error may grow with the logits; or accurate, for tiny results too."
        "  [default: stable]",
    )
    inside: str | None = _option(
        None,
        WHAT,
        Reader(lambda dtype: choose("--inside", readers.DTYPE.read(dtype), ["float32"]), "float32"),
        "float32",
        "Every step is in float32 at least; only the result is rounded.",
    )

    framework: str | None = _option(
        None,
        HOW,
        one_of("framework", FRAMEWORKS),
        "NAME",
        "numpy, torch or jax.  [default: inferred]",
    )
    device: str | None = _option(
        None, HOW, Reader(str, "a device"), "DEV", "Where a torch or jax target runs, such as cuda."
    )
    axis: int = _option(-1, HOW, _AXIS, "N", "0 reduces along the first axis.  [default: -1]")
    rowwise: bool = _switch(HOW, "The function takes one row at a time.")
    call: str | None = _option(
        None, HOW, TEXT, "EXPR", "How to call a C or C++ function, such as 'f(out, x, rows, n)'."
    )
    cflags: str = _option("", HOW, TEXT, "FLAGS", "Compiler flags for a C or C++ file.")
    timeout: float = _option(
        60.0, HOW, DURATION, "SECONDS", "A longer call is a hang.  [default: 60]"
    )

    max_abs: float | None = _option(
        None, LIMITS, readers.POSITIVE, "X", "No finite logit is larger than this."
    )
    max_n: int | None = _option(None, LIMITS, _LENGTH, "N", "No row is longer than this.")
    n: tuple[int, ...] = _option(
        (), LIMITS, each(_LENGTH), "N[,N]", "Rows have these lengths only."
    )
    max_rows: int | None = _option(None, LIMITS, whole_number(1), "N", "No batch is taller.")
    square: bool = _switch(LIMITS, "Attention has as many queries as keys.")
    no_masks: bool = _switch(LIMITS, "No logit is -inf.")
    no_nan: bool = _switch(LIMITS, "No logit is NaN or +inf.")
    in_place: bool = _switch(LIMITS, "The kernel may overwrite its arguments.")
    quick: bool = _switch(LIMITS, "A small, fixed search, for slow kernels.")

    seed: int = _option(0, SEARCH, whole_number(0), "N", "One seed gives one result.  [default: 0]")
    effort: int = _option(1, SEARCH, whole_number(1), "N", "Rounds of search.  [default: 1]")
    time: float | None = _option(None, SEARCH, DURATION, "10m", "Search for this long in all.")
    inputs: str | None = _option(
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
            elif value != getattr(Settings, name):
                text = ",".join(map(str, value)) if isinstance(value, tuple) else value
                shown.append(flag(name) if value is True else f"{flag(name)} {text}")
        return shown

    @property
    def limits(self) -> list[str]:
        return self.flags(name for name, option in OPTIONS.items() if option.topic == LIMITS)


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Settings)}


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
    _check_together(settings)
    return settings


def parse_jobs(jobs: object) -> int:
    return int(whole_number(1)("--jobs", jobs))


def _check_together(settings: Settings) -> None:
    if settings.max_n and settings.n and max(settings.n) > settings.max_n:
        raise UsageError(f"--n {max(settings.n)} is above --max-n {settings.max_n}; drop one.")
    if settings.axis == 0 and settings.rowwise:
        raise UsageError("--rowwise passes one row at a time, so --axis 0 means nothing; drop one.")
