"""Fresh inputs where a failure is: at its length, with its rows and in its layout."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ..blame.observation import Observation
from ..budgets.precision import Precision
from ..core.dtypes import FORMATS, Array, wide
from ..core.program import Program
from ..inputs.case import Case
from ..inputs.draw import Draw
from ..search.ordinary import redrawn
from ..search.space import Space
from ..search.trial import Trial
from ..shrinking import shapes
from ..shrinking.interventions import peaks, plain_sides
from ..shrinking.limited_tester import LimitedTester

SEED = 14
MOST_ELEMENTS, FEWEST, MOST = 2**19, 14, 48  # in all the probes of one failure; and their number
TELLING_LENGTH, TELLING_AXIS = 3, 8  # one or two logits leave many mistakes alike
# Past exp's range in each dtype, past each dtype's digits, and past the usual floors and clips.
OFFSETS = (190, -190, 14, -20, 800, -800, 100, -110, 400, 6e4, -6e4, 1e7, -1e10, 1e18, -1e31, 1e300)
GAPS = (120, 12, 40, 800, 20, 75, 1e5)
NUDGES = ((1.25, 1), (1.04, -0.5), (0.3, 0), (2, 3), (1.02, 2))  # a factor, and a step
LONG = 4099  # a sum in 16 bits has stalled by this length


@dataclass(frozen=True)
class Probes:
    failure: Trial
    near: list[Trial]  # changes to the failing values
    others: list[Trial]  # at the same shape
    far: list[Trial]  # at larger ones, where the kernel may take another path


def run_probes(
    tester: LimitedTester, trial: Trial, kind: str, unshrunk: Trial, fit: Callable[[Case], Case]
) -> Probes:
    space, rng = tester.space, np.random.default_rng(SEED)
    if space.op.logits and trial.case.n < TELLING_LENGTH:
        longer = trial.case.resize("n", TELLING_LENGTH)
        if space.op.view.hides_later_keys:
            longer = longer.resize("rows", max(longer.rows, TELLING_LENGTH))
        if kind in (tried := tester.attempt(fit(longer))).faults:
            trial = tried
    case, tried_already = trial.case, {_key(trial.case)}
    count = min(MOST, max(FEWEST, MOST_ELEMENTS // max(case.rows * case.n, case.size // 4)))

    def run(cases: Iterable[Case], most: int) -> list[Trial]:
        trials: list[Trial] = []
        for fitted in map(fit, cases):
            if len(trials) == most:
                break
            if (key := _key(fitted)) not in tried_already:
                tried_already.add(key)
                trials.append(tester.attempt(fitted))
        return [each for each in trials if each.measure]

    if not space.op.logits:
        larger = _telling(tester, unshrunk.case, case)
        others: Iterable[Case] = (
            redrawn(space, larger, way, rng) for way in space.op.inputs.samplers
        )
        offsets = (_offset(redrawn(space, larger, "ordinary", rng), by) for by in OFFSETS[:6])
        others = itertools.chain(offsets, others)
        far = (redrawn(space, larger, "ordinary", rng) for _ in range(3))
        return Probes(trial, run(_nudged(case, rng), 6), run(others, count // 2), run(far, 3))
    # New logits take the place of the arguments that they are computed from, so those are nudged.
    near = [] if space.op.signature.by_rows else run(_nudged(case, rng), count // 8)
    moved = (space.with_logits(case, each) for each in _near(space, case, rng))
    near += run(moved, count // 3 - len(near))
    shape = space.op.view.table(case).shape
    tables = (np.broadcast_to(row, shape) for row in _rows(shape[1], rng))
    others = (holding(space, case, each, rng) for each in tables)
    return Probes(trial, near, run(others, count - len(near)), run(_far(space, case, rng), 6))


def holding(space: Space, case: Case, x: Array, rng: np.random.Generator) -> Case:
    """With plain values in the other arguments, but cotangents that no sum gets exactly."""
    case = plain_sides(space, space.with_logits(case, x))
    for name in space.op.signature.cotangents:
        uneven = wide(case[name]) * rng.uniform(0.7, 1, case[name].shape)
        case = case.with_arrays(**{name: space.format.round(uneven)})
    return case


def _key(case: Case) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in case.arguments))


def _telling(tester: LimitedTester, whole: Case, shrunk: Case) -> Case:
    """Under --like, shapes that are small, but not so small that many steps do nothing."""
    accepts = shapes.acceptance(tester, whole)
    for axis, length in whole.sizes.items():
        if (kept := max(shrunk.sizes[axis], TELLING_AXIS)) < length:
            cut = tester.space.fit(shapes.cut(whole, axis, np.arange(kept)))
            whole = cut if accepts(cut) else whole
    return whole


def _offset(case: Case, by: float) -> Case:
    logits = {name: case[name] for name, role in case.roles.items() if role.limited}
    return case.with_arrays(**{name: (wide(x) + by).astype(x.dtype) for name, x in logits.items()})


def _nudged(case: Case, rng: np.random.Generator) -> Iterator[Case]:
    free = {
        name: case[name] for name, role in case.roles.items() if role.free and role.holds_floats
    }
    for factor in (1.25, 1.04, 1.5, 1.02, 0.9, 2):
        noises = (factor + rng.standard_normal(each.shape) / 64 for each in free.values())
        pairs = zip(free.items(), noises, strict=True)
        yield case.with_arrays(
            **{name: FORMATS[x.dtype.name].saturate(wide(x) * by) for (name, x), by in pairs}
        )


def _near(space: Space, case: Case, rng: np.random.Generator) -> Iterator[Array]:
    x = space.op.view.table(case)
    for factor, step in NUDGES:
        yield from (x + step, x * factor, x * factor + rng.standard_normal(x.shape) / 4)
    yield from (x - peaks(space, case), x[:, ::-1])


def _rows(n: int, rng: np.random.Generator) -> Iterator[Array]:
    """Each kind of row comes early, as a long one leaves room for few."""
    yield np.zeros(n)
    for turn, offset in enumerate(OFFSETS):
        noise = rng.standard_normal(n)
        yield offset + noise
        if turn < len(GAPS):
            yield 2 * noise - (math.log(n) + 3 if turn % 2 else 0)
            for column, sign in ((n - 1, 1), (n - 1, -1), (n // 2 * (turn % 2), 1))[
                : 3 - turn // 4
            ]:
                yield np.where(np.arange(n) == column, sign * GAPS[turn], noise)
        if turn % 3 == 0:
            yield np.full(n, float(offset))


def _far(space: Space, case: Case, rng: np.random.Generator) -> Iterator[Case]:
    """A little longer; a few rows with random values in every argument; and long rows."""
    rows, n = max(case.rows, 5), max(case.n, 7)
    yield case.resize("n", case.n + 5)
    for spread in (1.0, 3.0, 10.0) if rows * n < LONG else ():
        x = space.logits(spread * rng.standard_normal((rows, n)))
        drawn = space.op.drawn(Draw(rng, space.format, rows, n), x)
        yield redrawn(space, drawn, "ordinary", rng) if spread < 10 else drawn
    n = space.n.nearest(min(max(LONG, 2 * case.n + 1), space.longest))
    if space.op.signature.by_rows and case.rows * n <= MOST_ELEMENTS // 2:
        for spread in (0, 0.5):
            x = spread * rng.standard_normal((case.rows, n))
            yield plain_sides(space, space.with_logits(case.resize("n", n), x))


def observed(space: Space, trial: Trial) -> Observation | None:
    """None if the kernel gave no values, or the reference can only be called."""
    if trial.measure is None or not (trial.wrong or np.isfinite(trial.measure.budget).any()):
        return None
    record = space.op.expect.record(space.op, Precision.of(space.format), trial.case)
    if not isinstance(record, Program):
        return None
    formats = [FORMATS.get(each.dtype.name) for each in trial.outcome.values]
    tables = trial.measure.got, trial.measure.true, trial.measure.budget
    got, true, budget = (each.ravel() for each in tables)
    return Observation(record.in_numpy(), formats, got, true, budget, trial.wrong)
