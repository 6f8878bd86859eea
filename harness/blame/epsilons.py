"""Changes to an epsilon that the reference has itself, as a norm does."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core.dtypes import Array
from ..core.program import Kind, Step, viewed
from .changes import Change, Function, instead

CAUSE = "epsilon-or-clip"
LARGEST = 0.01  # a larger constant, such as the 1 in a sigmoid, is no epsilon
MOST_SHARE = 1e-3  # of an ordinary value, by which another epsilon may move it
STARTS = 1e-7, 1e-3, 0.1, 10, 1e3, 1e7  # of a fit of the factor by which one is off


def is_a_norm(step: Step) -> bool:
    """One operator, such as a layer norm, with an epsilon inside."""
    return step.kind is Kind.COMPOSITE and "_norm" in step.name and "linalg" not in step.name


def has_one(step: Step, operands: Sequence[Array]) -> bool:
    """Whether it makes a small constant of 0, by a sum or a floor."""
    if step.name not in ("add", "clamp", "clamp_min", "maximum"):
        return False
    if sum(each.varies for each in step.operands) != 1:
        return False
    zeroed = (
        np.zeros_like(x) if y.varies else x for x, y in zip(operands, step.operands, strict=True)
    )
    return bool(0 < np.max(step.function(*zeroed)) <= LARGEST)


def _place_of_the_value(step: Step) -> int:
    return next((at for at, each in enumerate(step.operands) if each.varies), 0)


def left_out(step: Step) -> Change:
    at = _place_of_the_value(step)
    return Change(CAUSE, "the epsilon in {} were left out", instead(lambda *terms: terms[at]))


def misplacements(step: Step, readers: set[str]) -> Iterator[Change]:
    """Of the sum of a value and an epsilon. The value is a variance, or the root of one."""
    at = _place_of_the_value(step)

    def after_the_root(*terms: Array) -> Array:
        return np.asarray((np.sqrt(terms[at]) + terms[1 - at]) ** 2)

    def under_the_root(*terms: Array) -> Array:
        return np.asarray(np.sqrt(terms[at] ** 2 + terms[1 - at]))

    if viewed(step.operands[at]).name in ("sqrt", "std", "linalg_vector_norm"):
        yield Change(CAUSE, "the epsilon in {} were added under the root", instead(under_the_root))
    elif readers & {"sqrt", "rsqrt", "pow"}:
        yield Change(CAUSE, "the epsilon in {} were added after the root", instead(after_the_root))


def resized(step: Step, times: float) -> Change:
    """To a step, a larger epsilon is as a smaller value is."""
    at = _place_of_the_value(step)

    def changed(function: Function, *operands: Array) -> Any:
        scaled = list(operands)
        if is_a_norm(step):
            scaled[at] = operands[at] / math.sqrt(times)
            return function(*scaled)
        scaled[at] = operands[at] / times
        return function(*scaled) * times

    mistake = f"the epsilon in {{}} were multiplied by about {times:.2g}"
    return Change(CAUSE, mistake, lambda function: functools.partial(changed, function))


def stays_small(step: Step, operands: Sequence[Array], change: Change) -> bool:
    """One that moves values of ordinary size too could pass for any other mistake."""
    given, at = list(operands), _place_of_the_value(step)
    given[at] = np.random.default_rng(0).uniform(1, 4, given[at].shape)
    before, after = step.function(*given), change.edit(step.function)(*given)
    return bool(np.abs(after - before).max() <= MOST_SHARE * np.abs(before).max())
