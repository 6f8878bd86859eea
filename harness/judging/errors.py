"""The one measure of a result: an error and an allowance for each of its values."""

import math
from dataclasses import dataclass

from ..core.arrays import AnyArray, namespace


@dataclass(frozen=True)
class Errors:
    """Arrays of one shape, in float64, on the result's own device."""

    got: AnyArray
    true: AnyArray
    error: AnyArray  # its size
    budget: AnyArray  # infinite where any result is right
    used: AnyArray  # the share of the budget; over 1 is a failure


def signed_errors(got: AnyArray, true: AnyArray, largest: float) -> AnyArray:
    """Of values that need not be finite. One that is lost is infinitely far off.

    An infinity is as good as the dtype's `largest` value, where the truth is near or past that.
    """
    xp = namespace(true)
    short = (largest - xp.sign(got) * true).clip(min=0)
    errors = xp.where(xp.isinf(got) & xp.isfinite(true), short, got - true)
    agree = (got == true) | (xp.isnan(got) & xp.isnan(true))
    return xp.where(agree, 0.0, xp.where(xp.isnan(errors), math.inf, errors))


def beyond(errors: AnyArray, allowed: AnyArray) -> AnyArray:
    """What is left of signed errors."""
    return errors - errors.clip(-allowed, allowed)
