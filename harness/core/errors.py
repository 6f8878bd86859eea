"""The exceptions that softfuzz raises on purpose."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class SoftfuzzError(Exception):
    """The root of softfuzz's exceptions. Its message is written for the user."""


class UsageError(SoftfuzzError, ValueError):
    """A target, option or file that cannot be used."""


class RefusedError(UsageError):
    """A reference raised an exception on the arguments that it was given."""


class UnsupportedError(SoftfuzzError):
    """A target has no such op or dtype, so that cell is untested."""


class InapplicableError(UnsupportedError):
    """A cell that nobody asked for by name does not apply to a target, and is left out."""


class OutOfTimeError(SoftfuzzError):
    """--time ran out during a call."""


def choose(what: str, name: object, choices: Iterable[str]) -> str:
    """Return `name` if it is one of `choices`, or raise an error that suggests the nearest."""
    known = list(choices)
    if name in known:
        return str(name)
    near = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    raise UsageError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(known)}.")


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"This needs {module}, which cannot be imported ({error}). Install it with "
            f'`pip install {module}`, or with `pip install ".[{extra}]"` in a clone of softfuzz.'
        ) from None


def describe(error: BaseException) -> str:
    """An exception's type and the start of its message."""
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be printed)"
    return f"{type(error).__name__}: {message}".removesuffix(": ")[:600]
