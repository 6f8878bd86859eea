"""From the names or objects in the settings to a reference and its example arguments."""

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.dtypes import FORMATS, Array
from ..core.errors import UsageError, describe
from ..core.naming import Named, Outline, Target, is_outline, read_outline
from ..core.readers import EXAMPLES
from ..implementations.adapters.python_functions import instance, seeded_torch, taken_keywords
from ..implementations.loading import load_function


def function_of(reference: Target) -> Any:
    if isinstance(reference, Named):
        return reference.value
    if isinstance(reference, str):
        return load_function(reference)
    if not callable(reference):
        raise UsageError(
            f"The reference is a {type(reference).__name__}. Pass the function itself, and not its "
            "result, as in assert_close(got, reference, *arguments)."
        )
    return reference


def load_reference(
    reference: Target, offered: Mapping[str, Any]
) -> tuple[Callable[..., Any], set[str]]:
    """With the names of the offered keywords that it, or its constructor, takes."""
    function, taken = function_of(reference), {}
    if inspect.isclass(function):
        taken = taken_keywords(function, offered)
        function, _ = instance(function, offered)
    keywords = taken_keywords(function, offered)
    return functools.partial(function, **keywords), {*taken, *keywords}


def load_examples(like: str) -> tuple[Any, ...]:
    """Examples from a saved run are only outlines, with no values."""
    if isinstance(like, Named) and not callable(like.value):
        return like.value  # type: ignore[no-any-return]
    if is_outline(like):
        try:
            return tuple(read_outline(like))
        except ValueError:
            raise UsageError(f"--like {like!r} does not describe arguments.") from None
    function = function_of(like)
    try:
        with seeded():
            examples = function()
    except Exception as error:
        raise UsageError(
            f"{like} must return example arguments; it raised {describe(error)}"
        ) from None
    if isinstance(examples, str):
        raise UsageError(f"{like} must return example arguments, not text.")
    return load_examples(EXAMPLES(f"The result of {like}", examples))


def with_integers(outline: str, arguments: Sequence[Array]) -> Named:
    """A saved run's examples, with the integers and masks that one of its findings has."""
    examples = list(load_examples(outline))
    places = [at for at, each in enumerate(examples) if isinstance(each, Outline)]
    for at, array in zip(places, arguments, strict=False):
        if examples[at].dtype == array.dtype.name not in FORMATS:
            examples[at] = np.resize(array, examples[at].shape)  # the finding's may be shrunk
    return Named(outline, tuple(examples))


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Examples are often random, but one seed must give one result, in every process."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with seeded_torch() if "torch" in sys.modules else contextlib.nullcontext():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
