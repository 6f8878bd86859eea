"""Names for the Python objects that a run is given, by which it stores and reloads them."""

import ast
import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

Target = str | Callable[..., Any]


def name_of(target: Target) -> str:
    """A name that is the same in every run, as baselines need."""
    if isinstance(target, str):
        return target
    while isinstance(target, functools.partial):
        target = target.func
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}"


def target_of(target: Target) -> str | None:
    """A string that loads this target again, if there is one."""
    if isinstance(target, str):
        return target
    module = sys.modules.get(getattr(target, "__module__", None) or "")
    name = getattr(target, "__name__", "")
    if module is None or getattr(module, name, None) is not target:
        return None
    file = getattr(module, "__file__", None) or ""
    installed = "site-packages" in Path(file).parts
    if file.endswith(".py") and not installed and not module.__package__:
        return f"{os.path.relpath(file)}:{name}"
    return None if module.__name__ == "__main__" else f"{module.__name__}:{name}"


def label_of(function: Callable[..., Any]) -> str:
    """The string that loads it again; failing that, its name in angle brackets."""
    return target_of(function) or f"<{name_of(function)}>"


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """None if it has no signature, as PyTorch's compiled functions have none."""
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def keywords_text(keywords: Mapping[str, Any]) -> str:
    """As they follow a call's other arguments."""
    return "".join(f", {name}={literal(value)}" for name, value in keywords.items())


def is_unnamed(label: str) -> bool:
    return label.startswith("<")


class Named(str):
    """A setting's text, with the object that it stands for. Files and children get the text."""

    value: Any

    def __new__(cls, text: str, value: Any) -> Self:
        named = super().__new__(cls, text)
        named.value = value
        return named

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def dtype_name(argument: Any) -> str:
    """Of an array of any library. Empty for anything else, a NumPy scalar included."""
    numpy = sys.modules.get("numpy")
    if not hasattr(argument, "shape") or (numpy and isinstance(argument, numpy.generic)):
        return ""
    return str(getattr(argument, "dtype", "")).removeprefix("torch.")


@dataclass(frozen=True)
class Outline:
    """An array without its values."""

    dtype: str
    shape: tuple[int, ...]
    requires_grad: bool = False


def literal(value: Any) -> str:
    """Python for an argument that is no array. Raises ValueError if there is no plain one."""
    value = value.item() if type(value).__module__ == "numpy" else value
    text = repr(value)
    if type(value).__name__ != "dtype" or not text.startswith("torch."):
        text = text.replace("inf", "1e999") if isinstance(value, float) else text
        try:
            ast.literal_eval(text)
        except (SyntaxError, ValueError):
            raise ValueError(text) from None
    return text


def outline_text(examples: Sequence[Any]) -> str:
    """Such as `(float32[4, 7].grad, int64[4], 0.1)`."""

    def text(example: Any) -> str:
        if not dtype_name(example):
            return literal(example)
        grad = ".grad" if getattr(example, "requires_grad", False) else ""
        return f"{dtype_name(example)}[{', '.join(map(str, example.shape)) or '()'}]{grad}"

    return f"({', '.join(map(text, examples))})"


def is_outline(text: str) -> bool:
    return text.startswith("(") and text.endswith(")")


def read_outline(text: str) -> list[Any]:
    """The reverse of `outline_text`, which runs nothing. Raises ValueError for other text."""

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Attribute(value=ast.Subscript() as array, attr="grad"):
                return Outline(read(array).dtype, read(array).shape, requires_grad=True)
            case ast.Subscript(value=ast.Name(id=dtype), slice=sizes):
                shape = ast.literal_eval(sizes)
                return Outline(dtype, tuple(map(int, shape if type(shape) is tuple else [shape])))
            case ast.Attribute(value=ast.Name(id="torch"), attr=name):
                torch = __import__("torch")
                if isinstance(getattr(torch, name, None), torch.dtype):
                    return getattr(torch, name)
        return ast.literal_eval(node)

    try:
        listed = ast.parse(f"[{text[1:-1]}]", mode="eval").body
        return [read(node) for node in listed.elts]  # type: ignore[attr-defined]
    except (SyntaxError, TypeError, AttributeError):
        raise ValueError(text) from None
