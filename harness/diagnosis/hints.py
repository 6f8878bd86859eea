"""Recognise a kernel that is sound, but computes the op with other parameters, or another op."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..blame.changes import SHORTEST_CONSTANT
from ..blame.fitting import least_squares
from ..core.dtypes import Array
from ..core.errors import UsageError
from ..judging.judge import Judge
from ..ops import OPS
from ..ops.op import Op
from ..search.trial import Trial
from .probes import Probes

# The parameters that are fitted, each with values to start from.
STARTS = {
    "temperature": (0.05, 0.3, 0.8, 1.3, 3.0, 20.0),
    "scale": (0.01, 0.05, 0.15, 0.5, 1.5),
    "softcap": (3.0, 20.0, 100.0),
    "label_smoothing": (0.1,),
    "z_loss": (1e-4, 1e-2),
}
FITTED_ON, FEWEST_WRONG = 4, 3  # probes
CLOSER = 4  # times, than to the op as it was given
MODERATE = 60.0  # on logits up to this, a kernel is unlikely to have a second fault


def other_options(judge: Judge, probes: Probes) -> tuple[str, ...]:
    """The options under which the kernel is right on all probes of moderate size."""
    op = judge.op
    if not op.is_built_in:
        return ()
    trials = [
        each for each in (probes.failure, *probes.near, *probes.others) if _moderate(op, each)
    ]
    wrong = [each for each in trials if each.wrong]
    if len(wrong) < FEWEST_WRONG:
        return ()

    error = max(each.measure.error.max() for each in wrong if each.measure)

    def fits(other: Op | None) -> bool:
        """A wider budget alone does not make it fit."""
        if other is None:
            return False
        strict = replace(judge, op=other)
        measures = (strict.measure(each.case, each.outcome.values, "screen") for each in trials)
        return all(each.used.max() <= 1 and each.error.max() <= error / CLOSER for each in measures)

    for other in _siblings(op):
        if fits(other):
            return (f"--op {other.name}",)
    for params in _masks(op, probes.failure):
        if fits(_given(op, params)):
            return _options(params)
    for name in (name for name in ("label_smoothing", "z_loss") if op.params.get(name)):
        if fits(_given(op, {name: 0.0})):
            return _options({name: 0})
    for name in (name for name in STARTS if name in op.defaults):
        present = op.values[name]
        if name == "scale" and not present:
            present = probes.failure.case.sizes["d"] ** -0.5
        value = _fitted(judge, name, wrong[-FITTED_ON:])
        # So small a difference is a short constant, and not another function.
        slight = value and present and abs(value / present - 1) < SHORTEST_CONSTANT
        if value and not slight and fits(_given(op, {name: value})):
            return _options({name: value})
    return ()


def _options(params: dict[str, Any]) -> tuple[str, ...]:
    pairs = params.items()
    return tuple(
        "--causal" if name == "causal" else f"--param {name}={each}" for name, each in pairs
    )


def _moderate(op: Op, trial: Trial) -> bool:
    return bool((np.abs(op.view.table(trial.case)) <= MODERATE).all())


def _given(op: Op, params: dict[str, Any]) -> Op | None:
    try:
        return op.given({**op.params, **params})
    except UsageError:
        return None


def _siblings(op: Op) -> Iterator[Op]:
    """The other ops with the same arguments and shapes."""
    own = op.signature
    for other in OPS.values():
        shapes = [*other.signature.returns.values()]
        alike = other.signature.takes == own.takes and shapes == [*own.returns.values()]
        if alike and other.name != op.name and op.params.keys() <= other.defaults.keys():
            yield other.given(op.params)


def _masks(op: Op, failure: Trial) -> Iterator[dict[str, Any]]:
    """The other causal masks. A shrunk case has one key more than a window that it exceeds."""
    if "causal" not in op.defaults:
        return
    causal = {} if op.params.get("causal") else {"causal": True}
    if causal:
        yield causal
    for align in ("top-left", "bottom-right"):
        yield causal | {"align": align}
    for window in (max(failure.case.rows, failure.case.n) - 1, op.params.get("window", 0) + 1):
        if window > 1 and not causal:
            yield {"window": window}


def _fitted(judge: Judge, name: str, trials: Sequence[Trial]) -> float | None:
    def misses(value: float) -> Array:
        if not (op := _given(judge.op, {name: value})):
            return np.array([np.nan])
        other = replace(judge, op=op)
        measures = (other.measure(each.case, each.outcome.values, "screen") for each in trials)
        return np.concatenate([(each.true - each.got).ravel() for each in measures])

    value = least_squares(misses, STARTS[name], judge.format)
    return value if value and min(STARTS[name]) / 1000 < value < max(STARTS[name]) * 1000 else None
