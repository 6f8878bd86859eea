"""A user's reference, as a formula for whatever arguments it is given."""

import hashlib
import importlib.util
import math
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..core.dtypes import FORMATS, Array, Format, wide
from ..core.errors import UsageError, describe
from ..core.naming import dtype_name
from ..core.signatures import Shape
from ..formula import Bounded, Traced
from ..formula.bounded import Arithmetic
from ..formula.evaluation import Evaluation, Task, piece_size, plan, size
from ..formula.precision import Precision
from ..formula.reverse import gradient
from ..formula.traced import Argument, OtherLibraryError, Region, slices, stored, whole
from ..implementations.adapters.inference import packages_used
from ..implementations.outputs import as_array
from ..oracle.plain import Plain

TRACES_KEPT = 32
UNTRACED = {"numpy", "scipy", "jax"}
# A float64 run must be within the budget of this format: far tighter than float32's, and far
# looser than what float64 does to an unstable formula.
AGREEMENT = Format("float64", 40, 127)


class RefusedError(UsageError):
    """The reference itself raised an exception."""


# Of the errors that each library's arrays met, the one that says most comes first.
TELLING = {UsageError: 0, RefusedError: 1, OtherLibraryError: 2}


def holds_floats(argument: Any) -> bool:
    """Raises UsageError for an array of any other kind than floats, integers or booleans."""
    name = dtype_name(argument)
    if name not in FORMATS and not re.fullmatch(r"|bool|u?int(8|16|32|64)", name):
        raise UsageError(
            f"An array holds {name}; softfuzz takes {', '.join(FORMATS)} and integers."
        )
    return name in FORMATS


@dataclass(frozen=True, eq=False)
class Trace:
    outputs: Sequence[Traced]

    @cached_property
    def _wanted(self) -> list[tuple[Traced, Region]]:
        return [(each, whole(each.shape)) for each in self.outputs]

    @cached_property
    def tasks(self) -> list[Task]:
        return plan(self._wanted)

    @property
    def shapes(self) -> list[Shape]:
        return [each.shape for each in self.outputs]

    @property
    def work(self) -> int:
        """The values that its steps compute."""
        return sum(
            size(task.region) for task in self.tasks if task.array.kind not in ("leaf", "move")
        )

    @property
    def widest(self) -> Shape:
        """The shape of its largest array."""
        return max((task.array.shape for task in self.tasks), key=math.prod)

    def pieces(
        self, at: int, arithmetic: Arithmetic, arguments: Sequence[Any]
    ) -> Iterator[tuple[Region, Bounded]]:
        """One output, with no more than a piece of any argument off its device at a time."""

        def read(position: int, region: Region) -> Bounded:
            return stored(arithmetic, as_array(arguments[position][slices(region)]))

        output = self.outputs[at]
        if math.prod(output.shape):
            evaluation = Evaluation(arithmetic, read, piece_size(self.tasks))
            yield from evaluation.pieces(output, whole(output.shape))

    def evaluate(self, arithmetic: Arithmetic, floats: Mapping[int, Bounded]) -> list[Bounded]:
        """The floating-point arguments go by their positions."""

        def read(position: int, region: Region) -> Bounded:
            x = floats[position]
            return x if region == whole(x.shape) else x[slices(region)]

        keys = [(array.serial, region) for array, region in self._wanted]
        return Evaluation(arithmetic, read).run(self.tasks, keys)

    def gradients(
        self,
        arithmetic: Arithmetic,
        floats: Mapping[int, Bounded],
        by: Sequence[int],
        cotangents: Sequence[Bounded],
    ) -> list[Bounded]:
        leaves = {position: floats[position].tracking() for position in by}
        outputs = self.evaluate(arithmetic, {**floats, **leaves})
        weights = []
        for output, g in zip(outputs, cotangents, strict=True):
            # What is outside the domain has no gradient to enforce either.
            outside = np.isinf(output.slack) | np.isnan(output.value.rough)
            g = g.reshape(output.shape)
            weights.append(g.allowing(np.where(outside, np.inf, 0)) if outside.any() else g)
        return gradient(outputs, weights, list(leaves.values()))


class Reference:
    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call
        self.in_pytorch: bool | None = None  # known after the first trace
        self._traces: dict[Hashable, Trace] = {}

    def traced(self, arguments: Sequence[Any]) -> Trace:
        """Only the shapes and dtypes of the floats matter. Integers become part of the trace."""
        given = [
            as_array(each) if dtype_name(each) and not holds_floats(each) else each
            for each in arguments
        ]
        key = tuple(map(_identity, given))
        if key not in self._traces:
            if len(self._traces) == TRACES_KEPT:
                del self._traces[next(iter(self._traces))]
            self._traces[key] = Trace(self._outputs(given))
        return self._traces[key]

    def _outputs(self, arguments: Sequence[Any]) -> Sequence[Traced]:
        """The first time, find out whose arrays it takes."""
        libraries = [self.in_pytorch]
        if self.in_pytorch is None:
            libraries = [True, False] if "torch" in sys.modules else [False]
            if libraries == [False] and importlib.util.find_spec("torch"):
                libraries.append(True)
        errors: list[UsageError] = []
        for in_pytorch in libraries:
            try:
                outputs = self._run(arguments, bool(in_pytorch))
            except UsageError as error:
                errors.append(error)
                if not in_pytorch and not isinstance(error, OtherLibraryError):
                    break
            else:
                self.in_pytorch = in_pytorch
                return outputs
        best = min(errors, key=lambda error: TELLING.get(type(error), 0))
        used = packages_used(getattr(self.call, "func", self.call))
        if type(best) is not UsageError and used & UNTRACED and not used & {"torch", "softfuzz"}:
            raise UsageError(
                f"The reference uses {min(used & UNTRACED)}, whose steps cannot be followed. Write "
                f"it in PyTorch, or with softfuzz.formula. {errors[-1]}"
            )
        raise best

    def _run(self, arguments: Sequence[Any], in_pytorch: bool) -> Sequence[Traced]:
        given = [
            Argument(position, tuple(each.shape)) if holds_floats(each) else each
            for position, each in enumerate(arguments)
        ]
        try:
            if in_pytorch:
                from . import pytorch

                outputs = pytorch.trace(self.call, given, list(map(dtype_name, arguments)))
            else:
                outputs = _formula_outputs(self.call(*map(_copy, given)))
        except UsageError:
            raise
        except Exception as error:
            raise RefusedError(
                f"The reference raised {describe(error)}\nIts arguments: {_described(arguments)}."
            ) from error
        if not any(each.varies for each in outputs):
            raise UsageError("The reference's result does not depend on its float arguments.")
        return outputs

    def verify(self, arguments: Sequence[Any], by: Sequence[int] = ()) -> None:
        """Refuse a PyTorch reference whose own float64 result is not the trace's.

        With `by`, compare the gradients by the arguments at those positions instead.
        """
        arrays = [as_array(each) if dtype_name(each) else each for each in arguments]
        arrays = [wide(each) if holds_floats(each) else each for each in arrays]
        trace = self.traced(arrays)
        if not self.in_pytorch:
            return
        from . import pytorch

        rng = np.random.default_rng(0)
        cotangents = [rng.uniform(1, 2, shape) for shape in trace.shapes] if by else []
        try:
            own = pytorch.in_float64(self.call, arrays, by, cotangents)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"The reference raised {describe(error)}\nIt was run in float64, to check the "
                f"trace of it. Its arguments: {_described(arrays)}."
            ) from error
        arithmetic = Arithmetic(Plain, Precision.of(AGREEMENT), backward=bool(by), ieee=True)
        with np.errstate(all="ignore"):
            if by:
                floats = {at: arithmetic.exact(x) for at, x in enumerate(arrays) if holds_floats(x)}
                weights = list(map(arithmetic.exact, cotangents))
                derived = trace.gradients(arithmetic, floats, by, weights)
                for got, bounded in zip(own, derived, strict=True):
                    _compare("gradient", got, bounded)
                return
            if (shapes := [each.shape for each in own]) != trace.shapes:
                raise _differing(f"result has shapes {shapes} where its trace has {trace.shapes}")
            for at, got in enumerate(own):
                for region, piece in trace.pieces(at, arithmetic, arrays):
                    _compare("result", np.asarray(got[slices(region)]), piece)


def _compare(what: str, own: Array, derived: Bounded) -> None:
    true = derived.value.rough
    allowed = derived.slack + AGREEMENT.unit * derived.size + AGREEMENT.tiny
    # A NaN of its own is the reference's instability, which the search is there to find.
    differs = (np.abs(own - true) > allowed) & np.isfinite(own)
    if differs.any():
        got, expected = own[differs][0], true[differs][0]
        raise _differing(f"{what} is {got:.15g} where its trace gives {expected:.15g}")


def _differing(problem: str) -> UsageError:
    return UsageError(
        f"The reference's own float64 {problem}, so no budget can be derived from it. It may be "
        "random, keep state between calls, or have a backward pass of its own. If not, this is a "
        "fault in softfuzz: please report it."
    )


def _formula_outputs(result: Any) -> list[Traced]:
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    for each in outputs:
        if not isinstance(each, Traced):
            raise OtherLibraryError(f"The reference returns {type(each).__name__}, not an array.")
    return outputs


def _copy(argument: Any) -> Any:
    return argument.copy() if isinstance(argument, np.ndarray) else argument


def _identity(argument: Any) -> Hashable:
    if not dtype_name(argument):
        return id(argument)
    values = (
        None
        if holds_floats(argument)
        else hashlib.sha256(np.ascontiguousarray(argument).data).digest()
    )
    return dtype_name(argument), tuple(argument.shape), values


def _described(arguments: Sequence[Any]) -> str:
    return ", ".join(
        f"{dtype_name(each)} {tuple(each.shape)}" if dtype_name(each) else repr(each)
        for each in arguments
    )
