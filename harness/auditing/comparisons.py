"""One call of a test's own comparison, which can be made again with a wrong result."""

import bisect
import contextlib
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.arrays import is_tensor
from ..core.dtypes import FORMATS
from ..core.naming import dtype_name, parameters_of
from ..core.nesting import leaves, with_leaves
from ..core.origins import Origin, is_the_users
from ..references.lookup import seeded

ERRORS = [float(f"{10 ** (tenths / 10):.2g}") for tenths in range(-160, 31)]
_EXPECTED = re.compile(
    r"(?i)(?<![a-z])(ref|expect|desired|gold|baseline|eager|naive|want|torch_|hf_)|_torch"
)


@dataclass(frozen=True)
class Compared:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    origin: Origin

    def pairs(self) -> list[tuple[Any, Any]]:
        """Of arrays of floats, each with what it is held to, unless that is a literal 0."""
        given = [*self.args, *self.kwargs.values()]
        first = next((at for at, x in enumerate(given) if any(map(_is_floats, leaves(x)))), None)
        if first is None:
            return []
        arrays = [x for x in given[first + 1 :] if any(map(dtype_name, leaves(x)))]
        one, other = (given[first], arrays[0]) if arrays else given[:2]
        if len(leaves(one)) != len(leaves(other)):  # a list of numbers stands for an array
            return [(one, other)] if _is_floats(one) or _is_floats(other) else []
        pairs = zip(leaves(one), leaves(other), strict=True)
        return [pair for pair in pairs if any(map(_is_floats, pair))]

    def expects_the_first(self) -> bool:
        """As the function's parameters are named, or else as the test names its arguments."""
        declared = [each.name for each in parameters_of(self.function) or ()]
        names = declared if self.args else list(self.kwargs)
        written = self.origin.expression.partition("(")[2].split(",")
        for words in (written, names):
            marked = [at for at, word in enumerate(words[:2]) if _EXPECTED.search(word)]
            if len(marked) == 1:
                return marked == [0]
        return False

    def passes(self, got: Any, wrong: Any) -> bool:
        """With `wrong` in the place of `got`. It prints nothing, and draws no random number."""
        waiting = [wrong]  # an array may be compared with itself

        def swapped(x: Any) -> Any:
            return waiting.pop() if x is got and waiting else x

        (args, kwargs), nowhere = with_leaves(swapped, [self.args, self.kwargs]), io.StringIO()
        is_a_helper = is_the_users(getattr(self.function, "__globals__", {}).get("__file__", "<"))
        streams = seeded() if is_a_helper else contextlib.nullcontext()
        with contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere), streams:
            try:
                return not is_false(self.function(*args, **kwargs))
            except BaseException as error:  # pytest.fail raises no Exception
                if isinstance(error, KeyboardInterrupt):
                    raise
                return False

    def least_error_seen(self, got: Any, so_far: float) -> float:
        """The least factor, less 1, that fails it; or `so_far`, if that fails it too."""

        def fails(error: float) -> bool:
            wrong = got * (1 + error)
            return not self.passes(got, wrong if is_tensor(got) else wrong.astype(got.dtype))

        if so_far == math.inf or (so_far and fails(so_far)):
            return so_far
        return [*ERRORS, math.inf][bisect.bisect_left(ERRORS, True, key=fails)]


def is_false(outcome: Any) -> bool:
    return outcome is False or (dtype_name(outcome) == "bool" and not outcome.all())


def _is_floats(x: Any) -> bool:
    return dtype_name(x) in FORMATS
