"""Let a formula's steps also make a program, which runs without any budget."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from ..core import program
from ..core.origins import origin_of
from ..core.program import Kind, Step
from . import bounded

if TYPE_CHECKING:
    from .bounded import Bounded

Rule = TypeVar("Rule", bound=Callable[..., "Bounded"])
# Takes a rule's arguments, with a step in the place of each array of the formula.
MakeStep = Callable[..., Step]
DTYPE = "float64"  # a formula has no casts, so no step is written narrower than its kernel
_FOLDER = os.path.dirname(__file__)
_REVERSE = os.path.join(_FOLDER, "reverse.py")
_VOCABULARY = os.path.join(os.path.dirname(_FOLDER), "formula.py")


def recorded(make: MakeStep) -> Callable[[Rule], Rule]:
    """While recording, the rule itself runs only if its values or its gradient are asked for."""

    def decorate(rule: Rule) -> Rule:
        @functools.wraps(rule)
        def apply(*given: Any, **options: Any) -> Bounded:
            arrays = [each for each in given if isinstance(each, bounded.Bounded)]
            if not arrays[0].arithmetic.recording:
                return rule(*given, **options)
            step = make(
                *(x.step if isinstance(x, bounded.Bounded) else x for x in given), **options
            )
            _stamp(step)
            if any(each.tracked for each in arrays):
                result = rule(*given, **options)
            else:
                result = bounded.Bounded(
                    arrays[0].arithmetic, step.shape, lambda: rule(*given, **options).parts
                )
            result.step = step
            return result

        return cast(Rule, apply)

    return decorate


def _stamp(step: Step) -> None:
    """With the formula's expression. A step of a gradient is stamped by `reverse.gradient`."""
    frame: Any = sys._getframe()
    while (file := frame.f_code.co_filename).startswith((_FOLDER, _VOCABULARY)):
        if file == _REVERSE:
            return
        frame = frame.f_back
    program.stamp(step, origin_of(file, frame.f_code, frame.f_lasti))


def pointwise(name: str, kind: Kind, function: Callable[..., Any]) -> Callable[[Rule], Rule]:
    return recorded(lambda *steps: program.pointwise(name, kind, function, steps, DTYPE))


def on_rows(name: str, kind: Kind, function: Callable[..., Any], reduces: bool = False) -> MakeStep:
    """A step along the last axis. If it `reduces` that, the axis is dropped."""

    def make(*steps: Step) -> Step:
        step = program.along(name, kind, function, steps, [-1], DTYPE, reduces)
        return program.reshaped(step, step.shape[:-1]) if reduces else step

    return make


def moved(x: Step, move: Callable[..., Any], back: Any = None) -> Step:
    shape = np.shape(move(np.empty(x.shape, [])))
    return Step("move", Kind.VIEW, move, [x], shape, x.dtype)


def taken(x: Step, labels: Any) -> Step:
    columns = program.given(np.broadcast_to(labels, x.shape[:-1])[..., None])
    pick = functools.partial(np.take_along_axis, axis=-1)
    step = Step("take", Kind.MOVE, pick, [x, columns], columns.shape, x.dtype, across=(-1,))
    return program.reshaped(step, x.shape[:-1])
