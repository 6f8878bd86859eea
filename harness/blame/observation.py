"""A kernel's results on one input, beside the program that says what they should be."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import Array, Format, floats_as
from ..core.origins import Origin
from ..core.program import Evaluate, Kind, Program, Step
from ..reports.causes import behaviour, remedy

STEP_OVERHEAD = 250  # the values that NumPy works out in the time that it takes to be called
COMPARING = 4  # steps that it takes to compare a prediction
_OWN_FILES = os.path.dirname(os.path.dirname(__file__))


class StepName(NamedTuple):
    """Names a step in the programs of all inputs. A loop's turns share one site."""

    origin: Origin
    name: str
    number: int  # among the steps of this name in that expression; an argument's place

    @property
    def expression(self) -> str:
        text = self.origin.expression
        return text.replace("f.", "") if self.is_built_in else text

    @property
    def is_built_in(self) -> bool:
        return self.origin.file.startswith(_OWN_FILES)


def repeats(step: Step) -> bool:
    """Whether it lays copies of its operand side by side, as for grouped heads."""
    return (
        step.name == "reshape"
        and step.varies
        and step.operands[0].name == "expand"
        and step.size > step.operands[0].operands[0].size
    )


@dataclass(frozen=True)
class Suspect:
    """One mistake, at some sites."""

    cause: str
    mistake: str  # completes "as if"
    sites: frozenset[StepName]
    evaluate: Evaluate  # of the steps at those sites. An argument is its own operand.
    site: StepName | None = None  # the one to show
    # The share of the probes on which it may predict just the size of an error, as for rounding.
    noise: float = 0.0
    misread: tuple[int, StepName] | None = (
        None  # an operand's number, and what is read in its place
    )
    has_softmax: bool = True  # the program has

    def in_words(self) -> dict[str, Any]:
        """The fields of a finding. A step is named only if its values were predicted."""
        site = None if self.noise else self.site
        step = site.expression if site else ""
        line = site.origin.place if site and not site.is_built_in else ""
        gradient = "the gradient of " if site and site.origin.backward else ""
        return {
            "cause": self.cause,
            "mistake": behaviour(self.mistake, line, by_size=bool(self.noise)),
            "remedy": remedy(
                self.cause, self.mistake, step and f"{gradient}`{step}`", self.has_softmax
            ),
            "step": step,
            "line": line,
        }


@dataclass(eq=False)
class Observation:
    """Its arrays are flat, and hold the outputs one after another."""

    program: Program
    formats: Sequence[Format | None]  # of the kernel's outputs; None for integers
    got: Array
    true: Array
    budget: Array
    wrong: float  # the largest share of budget, if that is a failure; otherwise 0
    work: int = 0  # the values that its predictions have computed

    @cached_property
    def sites(self) -> dict[Step, StepName]:
        """Of the steps that compute floats or repeat them, and of the arguments."""
        sites, seen, last = {}, Counter[str](), None
        for step in self.program.steps:
            if step.argument is not None and (step.varies or "int" in step.dtype):
                sites[step] = StepName(Origin(), "argument", step.argument)
            elif step.holds_floats and (step.kind not in (Kind.GIVEN, Kind.VIEW) or repeats(step)):
                seen, last = seen if step.origin == last else Counter(), step.origin
                sites[step] = StepName(step.origin or Origin(), step.name, seen[step.name])
                seen[step.name] += 1
        return sites

    @cached_property
    def exact(self) -> dict[Step, Array]:
        arrays: dict[Step, Array] = {}
        for step in self.program.steps:
            result = step.function(*(arrays[each] for each in step.operands))
            arrays[step] = floats_as(np.asarray(result), np.float64)
        return arrays

    @cached_property
    def errors(self) -> Array:
        return self.errors_of(self.got)

    def predicted(self, suspect: Suspect, stored: bool = True) -> Array:
        """What a kernel with this mistake would give. Only the steps that it reaches are run."""
        arrays, changed, latest = dict(self.exact), set[Step](), dict[StepName | None, Step]()
        for step in self.program.steps:
            at_fault, latest[site] = (site := self.sites.get(step)) in suspect.sites, step
            if at_fault or not changed.isdisjoint(step.operands):
                given = [arrays[each] for each in step.operands or [step]]
                try:
                    if at_fault and suspect.misread:
                        at, other = suspect.misread
                        given[at] = arrays[latest[other]].reshape(given[at].shape)
                    result = suspect.evaluate(step, given) if at_fault else step.function(*given)
                    if step.kind is Kind.SOFTMAX:  # a logit that has overflowed spoils its row
                        result = np.where(given[0].max(-1, keepdims=True) == np.inf, np.nan, result)
                    arrays[step] = floats_as(np.reshape(result, step.shape), np.float64)
                except (ValueError, LookupError):  # the change makes no sense for these shapes
                    return self.true
                changed.add(step)
                self.work += step.size + STEP_OVERHEAD
        values = self._flat(arrays)
        self.work += COMPARING * len(values)
        # Where it changes nothing, the true value is better than float64's.
        values = np.where(values == self._unchanged, self.true, values)
        return self._stored(values) if stored else values

    def apart(self, first: Array, second: Array) -> Array:
        """In budgets, for each output. A value that is lost is infinitely far from any other."""
        equal = (first == second) | (np.isnan(first) & np.isnan(second)) | np.isinf(self.budget)
        distance = np.abs(first - second) / self.budget
        return np.where(equal, 0, np.where(np.isnan(distance), np.inf, distance))

    def errors_of(self, values: Array) -> Array:
        return np.where(values == self._stored_truth, 0, self.apart(values, self.true))

    @cached_property
    def _unchanged(self) -> Array:
        return self._flat(self.exact)

    @cached_property
    def _stored_truth(self) -> Array:
        return self._stored(self.true)

    def _flat(self, arrays: dict[Step, Array]) -> Array:
        return np.concatenate([arrays[each].ravel() for each in self.program.outputs], dtype=float)

    def _stored(self, values: Array) -> Array:
        stored, start = values.copy(), 0
        for output, format in zip(self.program.outputs, self.formats, strict=True):
            span = slice(start, start := start + output.size)
            stored[span] = format.nearest(values[span]) if format else values[span]
        return stored
