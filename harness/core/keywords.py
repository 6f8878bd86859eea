"""Show the options as the keywords of a function, to a type checker and to `help`."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

from .naming import Target

Targets = Mapping[str, Target] | Sequence[Target] | Target | None
Held = TypeVar("Held")
Given = TypeVar("Given")
Result = TypeVar("Result", covariant=True)
Keywords = ParamSpec("Keywords")


class Declared(Generic[Held, Given]):
    """The type of a field of options: what it holds once read, and what a user may pass for it.

    A type checker takes it for a descriptor, and so gives the constructor the second type.
    """

    if typing.TYPE_CHECKING:

        def __get__(self, instance: object, owner: type) -> Held: ...

        def __set__(self, instance: object, value: Given | None) -> None: ...


class WithOptions(Protocol[Keywords, Result]):
    def __call__(
        self, target: Target, *args: Keywords.args, **options: Keywords.kwargs
    ) -> Result: ...


class WithOptionsForSeveral(Protocol[Keywords, Result]):
    def __call__(
        self, targets: Targets = ..., *args: Keywords.args, **options: Keywords.kwargs
    ) -> Result: ...


def _show(options: Any, function: Any) -> Any:
    signature = inspect.signature(function)
    first, *_ = signature.parameters.values()
    keywords = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=typing.get_args(field.type)[1],
        )
        for field in fields(options)
    ]
    function.__signature__ = signature.replace(parameters=[first, *keywords])
    described = (f"{field.name}: {field.metadata['option'].help}" for field in fields(options))
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *described])
    return function


def taking(
    options: Callable[Keywords, object],
) -> Callable[[Callable[..., Result]], WithOptions[Keywords, Result]]:
    """For a function of a target and `**options`, which are the fields of this dataclass."""
    return lambda function: _show(options, function)


def taking_for_several(
    options: Callable[Keywords, object],
) -> Callable[[Callable[..., Result]], WithOptionsForSeveral[Keywords, Result]]:
    return lambda function: _show(options, function)
