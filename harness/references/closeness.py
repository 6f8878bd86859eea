"""`softfuzz.assert_close`: one result against its reference, on a test's own inputs."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..core.dtypes import FORMATS, Format, wide
from ..core.errors import UsageError
from ..core.naming import dtype_name
from ..core.settings import parse_settings
from ..formula import Bounded, Traced
from ..formula.bounded import Arithmetic
from ..formula.precision import Precision
from ..formula.traced import Region, shape_of, slices
from ..implementations.kernel import Target
from ..implementations.outputs import as_array
from ..judging.expectation import Expectation, SpecialRows, fast_tier
from .loading import load_reference
from .reference import Reference, holds_floats

# The reference's own float64 run cannot go in pieces, so larger arguments are cut down for it.
LARGEST_VERIFIED = 2**21
CUT_LENGTH, CUT_HEIGHTS = 64, (2, 8, 32)


def assert_close(
    got: Any,
    reference: Target,
    *arguments: Any,
    params: Mapping[str, Any] | None = None,
    grade: str = "stable",
    inside: DTypeLike | None = None,
) -> None:
    """Raise AssertionError unless `got` is what a sound kernel may give for the reference.

    For `torch.testing.assert_close(got, reference(*arguments))`, write
    `softfuzz.assert_close(got, reference, *arguments)`. The tolerance is derived from the
    reference's steps, in the narrowest dtype among `got` and the arguments. `params` are keywords
    for the reference or its constructor.
    """
    __tracebackhide__ = True
    settings = parse_settings({"grade": grade, "inside": inside})
    if settings.grade == "accurate":
        raise UsageError("A reference has no accurate grade; use the stable one.")
    loaded, taken = load_reference(reference, params or {})
    if unknown := [name for name in params or () if name not in taken]:
        raise UsageError(f"The reference has no keyword {unknown[0]}.")
    if not any(map(holds_floats, arguments)):
        raise UsageError("Pass the reference's arguments after it; at least one must hold floats.")
    trace = loaded.traced(arguments)
    corner = _small_corner(loaded, arguments) if loaded.in_pytorch else None
    if corner:
        loaded.verify(corner)
    results = _results(got, trace.outputs)

    floats = [FORMATS[dtype_name(each)] for each in (*arguments, *results) if holds_floats(each)]
    format = min(floats, key=lambda each: each.precision)
    precision = Precision.of(format, settings.grade, settings.inside)
    tallies = []
    for at, (result, output) in enumerate(zip(results, trace.outputs, strict=True)):
        wider = FORMATS[dtype_name(result)].precision >= precision.steps.precision
        held = replace(precision, output=precision.steps) if wider else precision
        tally = _Tally(f"got[{at}]" if results[1:] else "got", math.prod(output.shape), format)
        with np.errstate(all="ignore"):
            arithmetic = Arithmetic(fast_tier(format), held, ieee=True)
            for region, piece in trace.pieces(at, arithmetic, arguments):
                tally.add(region, piece, as_array(result[slices(region)]))
        tallies.append(tally)
    if problems := _problems(tallies):
        # A trace that the kernel agrees with needs no other witness, which would not fit in pieces.
        if loaded.in_pytorch and not corner:
            loaded.verify(arguments)
        raise AssertionError("\n".join(problems))
    for tally in tallies:
        if tally.untested:
            warnings.warn(tally.left_untested(), stacklevel=2)


def _results(got: Any, outputs: Sequence[Traced]) -> list[Any]:
    __tracebackhide__ = True
    several = list(got.values()) if isinstance(got, Mapping) else got
    results = several if isinstance(several, tuple | list) else [got]
    results = [
        each if dtype_name(each) else np.asarray(each) for each in results if each is not None
    ]
    if len(results) != len(outputs):
        raise AssertionError(f"Got {len(results)} results; the reference returns {len(outputs)}.")
    for result, output in zip(results, outputs, strict=True):
        if not holds_floats(result):
            raise AssertionError(f"Got {dtype_name(result)} values; the reference returns floats.")
        if tuple(result.shape) != output.shape:
            shape = tuple(result.shape)
            raise AssertionError(f"Got shape {shape}; the reference returns {output.shape}.")
    return results


def _small_corner(reference: Reference, arguments: Sequence[Any]) -> Sequence[Any] | None:
    """The arguments, cut down for a float64 run. None if the reference takes no smaller ones."""
    shapes = [tuple(each.shape) for each in arguments if dtype_name(each)]
    every = {length for shape in shapes for length in shape}
    leading = {length for shape in shapes for length in shape[:-1]}
    cuts = [((), 0), (every, CUT_LENGTH)]
    cuts += itertools.product((leading, shapes[0][:1]), CUT_HEIGHTS)
    for cut, most in cuts:
        lengths = {length: min(length, most) for length in cut}
        corner = [_corner(each, lengths, most == CUT_LENGTH) for each in arguments]
        with contextlib.suppress(UsageError):
            if math.prod(reference.traced(corner).widest) <= LARGEST_VERIFIED:
                return corner
    return None


def _corner(argument: Any, lengths: Mapping[int, int], rows_are_cut: bool) -> Any:
    if not dtype_name(argument):
        return argument
    corner = argument[tuple(slice(lengths.get(length)) for length in argument.shape)]
    if rows_are_cut and "int" in dtype_name(argument):  # labels must still fit
        labels = as_array(corner)
        return np.where(labels > 0, labels % CUT_LENGTH, labels)
    return corner if argument.shape else argument


class _NoSpecialRows(SpecialRows):
    """A reference has no one table of logits, so its formula alone says where a kernel is free."""

    def __init__(self) -> None:
        self.found, self.peak = np.zeros((1, 1), bool), np.zeros((1, 1))


@dataclass(frozen=True)
class _Element:
    used: float
    index: tuple[int, ...] = ()
    got: float = math.nan
    true: float = math.nan
    allowed: float = math.nan


@dataclass
class _Tally:
    """One output, as its pieces come in."""

    name: str
    size: int
    format: Format
    wrong: int = 0
    untested: int = 0
    worst: _Element = _Element(-1.0)
    rejects_zeros: bool = False
    largest: _Element = _Element(0.0, true=0.0)  # the true value that is furthest from 0

    def add(self, region: Region, piece: Bounded, got: Any) -> None:
        expectation = Expectation(piece.as_result(), _NoSpecialRows(), piece.precision)
        measure = expectation.measure(wide(got).reshape(expectation.true.shape))
        tested = np.isfinite(measure.budget)

        def element(at: np.intp) -> _Element:
            within = np.unravel_index(at, shape_of(region))
            index = tuple(span[step] for span, step in zip(region, within, strict=True))
            tables = (measure.used, measure.got, measure.true, measure.budget)
            used, got, true, allowed = (float(table.flat[at]) for table in tables)
            return _Element(used, index, got, true, allowed)

        self.wrong += int(np.count_nonzero(measure.used > 1))
        self.untested += tested.size - int(np.count_nonzero(tested))
        self.worst = max(self.worst, element(measure.used.argmax()), key=lambda each: each.used)
        if not self.rejects_zeros and tested.any():
            largest = element(np.where(tested, np.abs(measure.true), -1).argmax())
            self.largest = max(self.largest, largest, key=lambda each: abs(each.true))
            self.rejects_zeros = bool((np.abs(measure.true) > measure.budget).any())

    def failure(self) -> str:
        worst = self.worst
        place = f"{self.name}[{', '.join(map(str, worst.index))}]".removesuffix("[]")
        lines = [
            f"{self.wrong} of {self.size} values are further from the reference than a sound "
            f"{self.format.name} kernel can be. The worst:",
            f"  {place} is {worst.got:.9g}",
            f"  true value: {worst.true:.9g}",
            f"  allowed error: {worst.allowed:.3g}",
        ]
        error = abs(worst.got - worst.true)
        if error <= worst.allowed:
            lines[-1] += f", most of it only if the whole row shares it; this one is {error:.3g}"
        elif math.isfinite(worst.used):
            lines[-1] += f"; this one is {error:.3g}"
        return "\n".join(lines)

    def left_untested(self) -> str:
        return (
            f"{self.untested} of the {self.size} values of {self.name} were not tested: there the "
            "reference is NaN, or one of its steps may overflow or lose every digit."
        )

    def cannot_tell(self) -> str:
        start = f"These inputs can't tell: zeros in place of {self.name} would have passed too."
        if self.untested == self.size:
            return f"{start} {self.left_untested()} Use finite inputs of a moderate size."
        if self.largest.true == 0:
            return f"{start} Every true value is 0. Use inputs for which the result is not."
        return (
            f"{start} The largest true value is {self.largest.true:.3g}, and a sound "
            f"{self.format.name} kernel may be off by {self.largest.allowed:.3g} there. What "
            "would tell: shorter sums, inputs in which a few terms dominate, a wider dtype, "
            'inside="float32" if the kernel works in it, or softfuzz.check(kernel, reference=..., '
            "like=arguments), which looks for such inputs."
        )


def _problems(tallies: Sequence[_Tally]) -> list[str]:
    if failures := [tally.failure() for tally in tallies if tally.wrong]:
        return failures
    silent = [tally for tally in tallies if not tally.rejects_zeros]
    if len(silent) < len(tallies):  # beside another result, one may truly be zero
        silent = [tally for tally in silent if tally.untested or tally.largest.true != 0]
    return [tally.cannot_tell() for tally in silent]
