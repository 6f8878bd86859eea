"""Hold a result to the spread of imagined sound kernels.

The rule: a value may be off by a floor, or by `MARGIN` times its worst error in any run. That
only grows, so a result passes as soon as all its values fit, and fails after the last run.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..budgets.precision import Precision, underflow_allowance
from ..core import arrays
from ..core.arrays import AnyArray, as_float64, namespace, numbers, possibly_not_finite
from ..core.program import Opaque, Program
from ..noise.opaque import OpaqueNoise
from ..noise.rounding import QUICK_RUNS
from ..noise.runs import Noise, ProgramNoise
from .errors import Errors, beyond, signed_errors

MARGIN = 4.0  # after 48 runs, that is about ten standard deviations
# A loud run has that margin in its roundings already. A third more lets its own outcomes pass.
LOUD_DISCOUNT = 3.0
# The geometric mean of a few runs' worst errors, times this, is under the worst of all the runs.
POOLED_FACTOR = 1.5
FAR = MARGIN**2  # times a value's noise. That is over twice its floor, so a factor can show.
FEWEST_POOLED = 8  # values in a line, for their noise to say something of each other's
LARGEST = sys.float_info.max  # the budget of a value that a run has lost


@dataclass(frozen=True)
class Schedule:
    runs: int
    # From this run on it may fail early, on an error of (runs / runs so far)² budgets.
    gives_up_from: int
    first_seed: int = 0
    factor_margin: float = 5.3  # standard deviations; one number needs fewer than many values do
    # Units of float32, or float64, by which any result may be off, beside its last place. Within
    # that, no run is needed. This many hold a fast exp and division at their worst, and a sum.
    floor_units: int = 32
    has_domain: bool = False  # where every kernel would overflow, it is free
    fewest_runs: int = 0

    @property
    def stages(self) -> list[int]:
        """The numbers of runs after which a result is looked at."""
        return [0, *(2**power for power in range((self.runs - 1).bit_length())), self.runs]


# Some rules apply only after the quick runs, so those alone can fail nothing.
ONE_TEST = Schedule(runs=48, gives_up_from=2 * QUICK_RUNS)
# A search tries so many inputs that its factor needs a wider margin. Its shortest rows have so
# little noise that a lower floor shows an epsilon of 1e-6.
SCREENING = Schedule(runs=16, gives_up_from=2, factor_margin=8, floor_units=8, has_domain=True)
# It seeks out inputs on which a few runs show little noise, so fresh runs must confirm a failure.
CONFIRMING = replace(SCREENING, runs=64, gives_up_from=64, first_seed=1000)


def noise_of(record: Program | Opaque, precision: Precision) -> Noise:
    if isinstance(record, Opaque):
        return OpaqueNoise(record, precision)
    return ProgramNoise(record, precision)


class CommonFactor:
    """The factor by which all of a result's values are off together, less 1."""

    def __init__(self, true: AnyArray, scale: AnyArray) -> None:
        """It is fitted by least squares, with each value's error in units of its `scale`."""
        self._scale, self._signal = scale, true / scale
        self._signal /= (self._signal * self._signal).sum().clip(min=1e-300)
        self.of_runs: list[AnyArray] = []

    def of(self, errors: AnyArray) -> AnyArray:
        """A turned choice moves a few values far, which must not look like a factor."""
        return ((errors / self._scale).clip(-FAR, FAR) * self._signal).sum()

    def spread(self) -> AnyArray:
        return (sum(each * each for each in self.of_runs) / len(self.of_runs)) ** 0.5


class FloatTest:
    """One output of floats, against its true values and the runs so far."""

    def __init__(
        self, got: AnyArray, true: AnyArray, precision: Precision, schedule: Schedule, pooled: bool
    ) -> None:
        """If it is `pooled`, its values are also tested for a common factor."""
        output, steps, self.xp = precision.output, precision.steps, namespace(true)
        self.got, self.true = precision.with_overflows(got, true), true
        self.schedule, self.pooled, self.runs = schedule, pooled, 0
        self.error, self.finite = self.got - true, true
        self.free = self.unbounded = None  # where any result is right; where a run lost a value
        if possibly_not_finite(self.error):
            self.error = signed_errors(self.got, true, output.largest)
            self.finite = self.xp.where(self.xp.isfinite(true), true, 0.0)
            self.excuse(self.xp.isnan(true))
        self.promised = precision.promised(true) if precision.accuracy else None
        if self.promised is not None:  # only what is beyond the promise counts as an error
            self.error = beyond(self.error, self.promised)
        self.size = abs(self.finite)
        units = schedule.floor_units * precision.sums.unit
        self.least_share = 2 * max(output.unit, steps.unit) + units
        self._last_rounding = output.unit if output.unit > steps.unit else 0.0
        self._underflow = underflow_allowance(output)
        self.budget = self.floor = self.size * self.least_share
        self.floor += self._underflow
        self.worst: AnyArray = None  # of the runs' errors
        self._common: CommonFactor | None = None
        # As `weigh` has found them. A share is that of the worst value, in budgets.
        self.share = self.factor = self.factor_spread = 0.0
        self.factor_limit = math.inf

    def excuse(self, outside: AnyArray) -> None:
        self.free = outside if self.free is None else self.free | outside
        self.error = self.xp.where(outside, 0.0, self.error)

    def add(self, run: AnyArray, loud: bool) -> None:
        xp, off = self.xp, run - self.true
        if possibly_not_finite(off):
            # An infinity that rounding can change, as in 0 × inf, is no more true than NaN.
            self.excuse(xp.isinf(self.true) & (run != self.true))
            lost = ~xp.isfinite(off)
            off, lost = xp.where(lost, 0.0, off), lost & xp.isfinite(self.true)
            self.unbounded = lost if self.unbounded is None else self.unbounded | lost
            if self.schedule.has_domain:
                self.excuse(lost)
        sizes = abs(off) / LOUD_DISCOUNT if loud else abs(off)
        self.worst = sizes if self.worst is None else xp.maximum(self.worst, sizes)
        self.runs += 1
        self._noise = self._pooled_noise() if self.runs == 1 else None
        if self.pooled and not loud:
            self._common = self._common or CommonFactor(self.finite, self._noise)
            self._common.of_runs.append(self._common.of(off))

    def _pooled_noise(self) -> AnyArray:
        """In a few runs, some value is always nearly right by chance. Like values show that."""
        own = self.xp.maximum(self.worst, self.floor / (2 * MARGIN))
        if math.prod(own.shape) < FEWEST_POOLED:
            return own
        return self.xp.maximum(own, POOLED_FACTOR * _of_like_values(own, self.size))

    def _with_long_tails(self) -> AnyArray:
        """A value that a run has multiplied, as an exp does, may be multiplied by as much again.

        One that is near 0 by cancellation may not, so the worst of its row is the limit.
        """
        xp, worst, nonzero = self.xp, self.worst, self.size > 0
        again = xp.minimum(worst * (worst / self.size), arrays.row_maxima(worst))
        worst = xp.where(nonzero & (worst > self.size), again, worst)
        # Noise of under one subnormal step is rounded away, but needs its margin too.
        return xp.where(nonzero, worst.clip(min=self._underflow / 2), worst)

    def weigh(self) -> None:
        """Bring the budgets up to date with the runs, and see how the result stands."""
        xp = self.xp
        if self.runs:
            noise = self._noise
            if noise is None:
                noise = self._pooled_noise() if self.runs <= QUICK_RUNS else self._with_long_tails()
            noise = MARGIN * noise
            if self._last_rounding:
                noise += self._last_rounding * self.size + self._underflow
            self.budget = xp.maximum(noise, self.floor).clip(max=LARGEST)
            if self.unbounded is not None:
                self.budget = xp.where(self.unbounded, LARGEST, self.budget)
        self.distance = abs(self.error)
        self.used = self.distance / self.budget
        if not self._common:
            (self.share,) = numbers(self.used.max())
            return
        errors = self.error if self.unbounded is None else xp.where(self.unbounded, 0.0, self.error)
        figures = numbers(self.used.max(), self._common.of(errors), self._common.spread())
        self.share, self.factor, self.factor_spread = figures
        # A spread from few runs may be too wide, so it passes only what is well within it.
        count = len(self._common.of_runs)
        limit = self.schedule.factor_margin * count / (count + 2) * self.factor_spread
        self.factor_limit = max(limit + self._last_rounding, self.least_share)

    @property
    def factor_share(self) -> float:
        return abs(self.factor) / self.factor_limit if math.isfinite(self.factor) else 0.0

    @property
    def fits(self) -> bool:
        return self.share <= 1 and self.factor_share <= 1

    def is_hopeless(self, has_choices: bool) -> bool:
        """Whether no later run could explain it."""
        if self.runs < self.schedule.gives_up_from:
            return False
        if self.share == math.inf:  # a lost value, which no noise explains
            return True
        # Two near terms often round to the same number, so a few exact runs may all be luck.
        telling = (self.worst > 0) & (self.worst < self.size)
        wrong, share = numbers((self.used > 1).sum(), (self.used * telling).max())
        # A jump that no run has shown yet can explain any error, but only in a few values.
        if has_choices and wrong < max(math.prod(self.used.shape) / 2, 8):
            return False
        times = self.schedule.runs / self.runs
        limit = max(self.schedule.factor_margin * self.factor_spread, self.factor_limit)
        return share > times**2 or abs(self.factor) > times * limit

    def errors(self) -> Errors:
        budget = self.budget if self.promised is None else self.budget + self.promised
        budget = budget if self.free is None else self.xp.where(self.free, math.inf, budget)
        return Errors(self.got, self.true, self.distance, budget, self.used)


def _of_like_values(noise: AnyArray, sizes: AnyArray) -> AnyArray:
    """A geometric mean over the values of the same binade, row and column."""
    xp, shape = namespace(noise), (-1, noise.shape[-1])
    logs, binades = xp.log(noise).reshape(shape), arrays.exponents(sizes).reshape(shape)
    counts = arrays.group_sums(binades, xp.ones_like(logs), 2048)
    residuals = logs - xp.take(
        arrays.group_sums(binades, logs, 2048) / counts, binades.ravel(), axis=0
    ).reshape(shape)
    for axis in (1, 0):
        if logs.shape[axis] >= FEWEST_POOLED:
            residuals -= residuals.mean(axis=axis, keepdims=True)
    return xp.exp(logs - residuals).reshape(noise.shape)


class IntegerTest(FloatTest):
    """Each value must be the true one, or one that some run gave."""

    def __init__(
        self, got: AnyArray, true: AnyArray, precision: Precision, schedule: Schedule
    ) -> None:
        precision = replace(precision, accuracy=0.0, output=precision.sums)
        super().__init__(as_float64(got), as_float64(true), precision, schedule, pooled=False)
        self.error = as_float64(got != true)
        self.budget, self._other = self.xp.full_like(self.error, 0.5), self.true

    def add(self, run: AnyArray, loud: bool) -> None:
        run, turned_before = as_float64(run), self._other != self.true
        self.runs += 1
        self.error = self.xp.where(self.got == run, 0.0, self.error)
        # With three outcomes at one place, as in a wide tie, the runs may not have shown them all.
        self.excuse(turned_before & (run != self._other) & (run != self.true))
        self._other = self.xp.where(turned_before, self._other, run)

    def weigh(self) -> None:
        self.distance, self.used = self.error, self.error / self.budget
        (self.share,) = numbers(self.used.max())

    def is_hopeless(self, has_choices: bool) -> bool:
        return False

    def errors(self) -> Errors:
        """One that rounding could have given is as true as any."""
        errors = super().errors()
        return replace(errors, true=self.xp.where(self.error == 0, self.got, self.true))


def real_parts(x: AnyArray) -> AnyArray:
    """Complex values get one more axis, for their two parts; and a single value gets one axis."""
    x = namespace(x).stack([x.real, x.imag], axis=-1) if arrays.is_complex(x) else x
    return x if x.ndim else x.reshape(1)


def judged(
    noise: Noise,
    results: Sequence[AnyArray],
    precisions: Sequence[Precision],
    schedule: Schedule,
    pooled: bool = True,
) -> list[FloatTest]:
    """For each output of the reference. Use under `plain_arithmetic`."""
    tests = []
    for got, true, precision in zip(results, noise.true, precisions, strict=True):
        got = real_parts(arrays.floats_in(arrays.beside(true, got), "float64"))
        true = real_parts(true)
        if arrays.holds_floats(true):
            tests.append(FloatTest(got, true, precision, schedule, pooled))
        else:
            tests.append(IntegerTest(got, true, precision, schedule))
    doubted, runs, excused = dict(enumerate(tests)), 0, not schedule.has_domain
    for stage in schedule.stages:
        for seed in range(schedule.first_seed + runs, schedule.first_seed + stage):
            run = noise.stray(seed)
            for at, test in doubted.items():
                test.add(real_parts(run[at]), noise.is_loud(seed))
        runs = stage
        for test in doubted.values():
            test.weigh()
        if runs and not excused and any(test.share > 1 for test in doubted.values()):
            excused, outside = True, noise.overflowing()
            for at, test in doubted.items():
                if outside[at].shape == test.true.shape or not outside[at].ndim:
                    test.excuse(real_parts(outside[at]))
                test.weigh()
        doubted = {
            at: test
            for at, test in doubted.items()
            if (not test.fits or runs < schedule.fewest_runs)
            and not test.is_hopeless(noise.has_choices)
        }
        if not doubted:
            break
    return tests
