"""Fresh inputs where a failure is: at its length, with its rows and in its layout."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.dtypes import Array, wide
from ..inputs.case import Case
from ..judging.expectation import Measure
from ..ops.op import Op
from ..search.magnitudes import Magnitudes, largest_finite
from ..search.space import Space
from ..search.trial import Trial
from .interventions import peaks
from .rounding import plain_sides
from .workbench import Workbench

SEED = 14
MOST_ELEMENTS, FEWEST = 2**19, 14  # in all the probes of one failure; but never fewer probes
TELLING_LENGTH = 3  # one or two logits leave many mistakes alike
# Past exp's range in each dtype, past each dtype's digits, and past the usual floors and clips.
OFFSETS = (190, -190, 14, -20, 800, -800, 100, -110, 400, 6e4, -6e4, 1e7, -1e10, 1e18, -1e31, 1e300)
GAPS = (120, 12, 40, 800, 20, 75, 1e5)
LONG = 4099  # a sum in 16 bits has stalled by this length


@dataclass(frozen=True)
class Probes:
    failure: Trial
    near: list[Trial]  # changes to the failing logits
    others: list[Trial]  # at the same shape
    long: list[Trial]  # the kernel may take another path on these

    @cached_property
    def at_shape(self) -> list[Trial]:
        return [*self.near, *self.others]


def run_probes(bench: Workbench, trial: Trial, kind: str, fit: Callable[[Case], Case]) -> Probes:
    space, rng = bench.space, np.random.default_rng(SEED)
    if trial.case.n < TELLING_LENGTH:
        longer = trial.case.resize("n", TELLING_LENGTH)
        if space.op.view.hides_later_keys:
            longer = longer.resize("rows", max(longer.rows, TELLING_LENGTH))
        if kind in (tried := bench.attempt(fit(longer))).faults:
            trial = tried
    case = trial.case
    x = space.op.view.table(case)
    count = max(FEWEST, MOST_ELEMENTS // max(x.size, case.size // 4))
    tried_already = {_key(case)}

    def run(cases: Iterator[Case], most: int) -> list[Trial]:
        trials: list[Trial] = []
        for fitted in map(fit, cases):
            if len(trials) == most:
                break
            if (key := _key(fitted)) not in tried_already:
                tried_already.add(key)
                trials.append(bench.attempt(fitted))
        return [each for each in trials if each.measure]

    near = run((space.with_logits(case, each) for each in _near(space, case, rng)), count // 3)
    tables = (np.broadcast_to(row, x.shape) for row in _rows(x.shape[1], rng))
    others = run((holding(space, case, each, rng) for each in tables), count - len(near))
    return Probes(trial, near, others, run(_long(bench, case, rng), 2))


def holding(space: Space, case: Case, x: Array, rng: np.random.Generator) -> Case:
    """With plain values in the other arguments, but cotangents that no sum gets exactly."""
    case = plain_sides(space, space.with_logits(case, x))
    for name in space.op.signature.cotangents:
        uneven = wide(case[name]) * rng.uniform(0.7, 1, case[name].shape)
        case = case.with_arrays(**{name: space.format.round(uneven)})
    return case


def _key(case: Case) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in case.arguments))


def _near(space: Space, case: Case, rng: np.random.Generator) -> Iterator[Array]:
    x, top = space.op.view.table(case), peaks(space, case)
    for factor, step in ((1.25, 1), (1.04, -0.5), (2, 3), (1.02, 2), (5, -2)):
        yield x + step
        yield x * factor
        yield x * factor + rng.standard_normal(x.shape) / 4
    yield x - top
    yield x[:, ::-1]


def _rows(n: int, rng: np.random.Generator) -> Iterator[Array]:
    """Each kind of row comes early, as a long one leaves room for few."""

    def put(row: Array, column: int, value: float) -> Array:
        return np.where(np.arange(n) == column % n, value, row)

    yield np.zeros(n)
    for turn, offset in enumerate(OFFSETS):
        noise = rng.standard_normal(n)
        yield offset + noise
        if turn < len(GAPS):
            yield 2 * noise - (math.log(n) + 3 if turn % 2 else 0)
            yield put(noise, -1, GAPS[turn])
            yield put(noise, -1, -GAPS[turn])
            yield put(noise, n // 2 if turn % 2 else 0, GAPS[turn])
        if turn % 3 == 0:
            yield np.full(n, float(offset))


def _long(bench: Workbench, case: Case, rng: np.random.Generator) -> Iterator[Case]:
    space = bench.space
    n = space.n.nearest(min(max(LONG, 2 * case.n + 1), space.longest))
    if space.op.signature.by_rows and case.rows * n <= MOST_ELEMENTS // 2:
        longer = case.resize("n", n)
        for spread in (0, 0.5):
            x = spread * rng.standard_normal((case.rows, n))
            yield plain_sides(space, space.with_logits(longer, x))


def is_realistic(op: Op, case: Case) -> bool:
    """Masks are; NaN and +inf are not."""
    return bool(Magnitudes.of(op, case).realistic.all() and op.visible(case).max() < np.inf)


def largest_error(op: Op, case: Case, measure: Measure) -> float:
    """Absolute; for each unit of the other arguments, if the results grow with those."""
    error = float(measure.error[np.isfinite(measure.budget)].max(initial=0))
    if (scale := Magnitudes.of(op, case).scale) is None:
        return error
    return error / float(max(scale.max(), largest_finite(measure.true).max()))
