"""Hold a result to the spread of imagined sound kernels, running no more of those than it takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..budgets.bounded import Bounded
from ..budgets.precision import Precision, underflow_allowance
from ..core.dtypes import Array, floats_as
from ..references.noise import Noise
from .expectation import Expectation, SpecialRows, as_table, beyond

# A value fails if it is this many times further off than in the worst imagined kernel. After 48
# of those, that is about ten standard deviations.
MARGIN = 4.0
# A loud run has that margin in its roundings already. A third more lets its own outcomes pass.
LOUD_DISCOUNT = 3.0
# A factor common to all values is one number, and so needs fewer standard deviations.
FACTOR_MARGIN = 5.3
FEWEST_POOLED = 8  # values in a line, for their noise to say something of each other's
POOLED_RUNS = 16  # from here on, each value has had enough runs of its own
LARGEST = float(np.finfo(np.float64).max)


@dataclass(frozen=True)
class Effort:
    # By the number of runs so far: how many times its margin a common factor must be, for its
    # failure to be beyond doubt. One value, among so many, must be the square of that.
    stages: Mapping[int, float]
    first_seed: int = 0
    factor_margin: float = FACTOR_MARGIN
    # Units of float32, or float64, by which any result may be off, beside its last place. Within
    # that, no run is needed. This many hold a fast exp and division at their worst, and a sum.
    floor_units: int = 32
    has_domain: bool = False  # where every kernel would overflow, it is free

    @property
    def runs(self) -> int:
        return max(self.stages)


NEVER = math.inf
ONE_TEST = Effort({0: NEVER, 1: NEVER, 2: 200, 4: 8, 8: 3, 16: 1.6, 32: 1.2, 48: 1})
# A search tries so many inputs that its factor needs a wider margin. Its failures count only once
# fresh runs have confirmed them, since it seeks out inputs on which a few runs show little noise.
# Its shortest rows have so little noise that a lower floor shows an epsilon of 1e-6.
SCREENING = Effort(
    {0: NEVER, 1: NEVER, 2: 10, 4: 3, 8: 1.7, 16: 1},
    factor_margin=8,
    floor_units=8,
    has_domain=True,
)
CONFIRMING = Effort({64: 1}, first_seed=1000, factor_margin=8, floor_units=8, has_domain=True)
# Where few inputs are tried and none is sought out, the runs may stop as soon as one test's do.
CONFIRMING_FEW = replace(CONFIRMING, stages={2: 200, 4: 8, 8: 3, 16: 1.6, 32: 1.2, 64: 1})


class Values:
    """One output of floats, against its true values."""

    def __init__(
        self,
        got: Array,
        true: Array,
        precision: Precision,
        common_factor: bool,
        floor_units: int = 0,
    ) -> None:
        output, steps = precision.output, precision.steps
        got = output.with_overflows(got, true)
        self.got, self.true, self.tests_factor = got, true, common_factor
        # A float8 product can turn which key wins, and one such row would look like a factor.
        self._loudest = MARGIN if precision.cuts_to_float8 else math.inf
        self.size, self.error = np.abs(true), np.asarray(got - true)
        self.free = np.zeros(true.shape, bool)  # where any result is right
        if not np.isfinite(self.error.sum()):
            self._settle_nonfinite(output.largest)
        self._least_share = 2 * max(output.unit, steps.unit) + floor_units * precision.sums.unit
        self._last_rounding = output.unit if output.unit > steps.unit else 0.0
        self._underflow = underflow_allowance(output)
        self.floor = np.asarray(self.size * self._least_share + self._underflow)
        self.budget, self.runs = self.floor, 0
        self.promised: Array | float = precision.promised(true) if precision.accuracy else 0.0
        if precision.accuracy:  # only what is beyond the promise counts as an error
            self.error = beyond(self.error, self.promised)
        self._worst = np.zeros(true.shape)  # of the runs' errors
        self.unbounded: Array = np.zeros((), bool)  # where a run lost a finite value
        self._scale = self._signal = np.zeros(0)  # of each value, in the test of a factor
        self._factors: list[float] = []  # the runs'
        self.factor, self.factor_spread, self.factor_limit = 0.0, 0.0, math.inf

    @classmethod
    def within(cls, got: Array, bounded: Bounded, precision: Precision) -> "Values":
        """Against a formula's derived budget, in place of any noise."""
        claim = bounded.as_result(precision)
        values = cls(got, claim.value.rough.reshape(got.shape), precision, common_factor=False)
        measure = Expectation(claim, SpecialRows(), precision).measure(as_table(got))
        budget, used = measure.budget.reshape(got.shape), measure.used.reshape(got.shape)
        values.budget, values.runs = np.minimum(budget - values.promised, LARGEST), 1
        lost = np.isnan(got) & np.isfinite(values.true)
        values.excuse(np.isinf(budget) & ~lost)
        # A row-shape check may hold a value to less than its own budget.
        tighter = (used > 0) & np.isfinite(used)
        values.error = np.where(tighter, measure.error.reshape(got.shape), values.error)
        values.promised = np.where(tighter, 0, values.promised)
        values.budget = np.where(tighter, values.error / used, values.budget)
        return values

    def _settle_nonfinite(self, largest: float) -> None:
        """An infinity is as good as the largest value, where the truth is near or past that."""
        got, true = self.got, self.true
        short = np.maximum(largest - np.sign(got) * true, 0)
        error = np.where(np.isinf(got) & np.isfinite(true), short, self.error)
        self.free = np.asarray(np.isnan(true))
        self.error = np.where(
            (got == true) | self.free, 0, np.where(np.isnan(error), np.inf, error)
        )
        self.size = np.where(np.isfinite(true), self.size, 0)

    def excuse(self, outside: Array) -> None:
        self.free = self.free | outside
        self.error = np.where(outside, 0, self.error)

    def add(self, run: Array, loud: bool) -> None:
        off = np.asarray(run - self.true)
        if not np.isfinite(off.sum()):
            # An infinity that rounding can change, as in 0 × inf, is no more true than NaN.
            self.excuse(np.isinf(self.true) & (run != self.true))
            lost = ~np.isfinite(off)
            self.unbounded = self.unbounded | (lost & np.isfinite(self.true))
            off = np.where(lost, 0, off)
        np.maximum(self._worst, np.abs(off) / (LOUD_DISCOUNT if loud else 1), out=self._worst)
        self.runs += 1
        if self.tests_factor and not loud:
            if not self._factors:
                self._scale = np.maximum(self._noise(), self.floor / MARGIN).ravel()
                self._signal = np.copysign(self.size, self.true).ravel() / self._scale
                self._signal /= max(_dot(self._signal, self._signal), 1e-300)
            self._factors.append(self._common_factor(off))

    def _common_factor(self, errors: Array) -> float:
        """By least squares, with each value weighed by its own noise."""
        scaled = errors.ravel() / self._scale
        return _dot(scaled.clip(-self._loudest, self._loudest, out=scaled), self._signal)

    def _noise(self) -> Array:
        """In a few runs, some value is always nearly right by chance. Like values show that."""
        worst = self._worst
        if self.runs >= POOLED_RUNS:
            # Noise of under one subnormal step is rounded away, but needs its margin too.
            return np.maximum(self._with_long_tails(worst), (self.size > 0) * self._underflow / 2)
        if worst.size < FEWEST_POOLED:
            return worst
        own = np.maximum(worst, self.floor / MARGIN / 2)
        # The typical worst of few runs is small, and is brought up to about a standard deviation.
        typical = _of_like_values(own, self.size) * (1 + 1.2 / self.runs**2)
        return np.asarray(np.clip(typical, own, own * 2 ** (20 / self.runs)))

    def _with_long_tails(self, worst: Array) -> Array:
        """A value that a run has multiplied, as an exp does, may be multiplied by as much again.

        One that is near 0 by cancellation may not, so the worst of its row is the limit.
        """
        multiplied = (worst > self.size) & (self.size > 0)
        if not multiplied.any() or not worst.ndim:
            return worst
        again = np.minimum(worst * (worst / self.size), worst.max(axis=-1, keepdims=True))
        return np.where(multiplied, again, worst)

    def weigh(self, effort: Effort) -> None:
        if self.runs:
            noise = MARGIN * self._noise()
            if self._last_rounding:
                noise += self._last_rounding * self.size + self._underflow
            self.budget = np.asarray(noise.clip(self.floor, LARGEST))
            if self.unbounded.any():
                self.budget = np.where(self.unbounded, LARGEST, self.budget)
                if effort.has_domain:
                    self.excuse(self.unbounded)
        if self._factors:
            # A spread from few runs may be too wide, so it passes only what is well within it.
            count = len(self._factors)
            margin = effort.factor_margin * count / (count + 2)
            self.factor_spread = math.hypot(*self._factors) / math.sqrt(count)
            limit = margin * self.factor_spread + self._last_rounding
            self.factor_limit = max(limit, self._least_share)
            errors = np.where(np.isinf(self.error) | self.unbounded, 0, self.error)
            self.factor = self._common_factor(errors)

    @property
    def used(self) -> Array:
        """Each value's share of its budget."""
        return np.asarray(np.abs(self.error) / self.budget)

    @property
    def well_sampled(self) -> Array:
        """The values of which a few runs tell enough: those have erred, and kept some digit.

        Two near terms often round to the same number, so a few exact runs may all be luck.
        """
        return np.asarray((self._worst > 0) & (self._worst < self.size))

    @property
    def factor_used(self) -> float:
        return float(np.nan_to_num(abs(self.factor) / self.factor_limit))

    def foresee(self) -> None:
        """After an early pass, widen the limits to about what all the runs would have made them."""
        if self.runs < POOLED_RUNS and max(self.used.max(), self.factor_used) <= 1:
            growth = 1 + 1.3 / math.sqrt(max(self.runs, 1))  # of the worst of normal values
            self.budget = np.minimum(self.budget * growth, LARGEST)
            self.factor_limit *= growth

    @property
    def clearest(self) -> int:
        """The place of the value in which a common factor shows best."""
        return int(np.abs(self._signal).argmax())


def _dot(a: Array, b: Array) -> float:
    """Not through BLAS, whose idle threads would spin against those of the reference's library."""
    return float(np.einsum("i,i", a, b))


def _of_like_values(noise: Array, sizes: Array) -> Array:
    """A geometric mean over the values of the same binade, row and column."""
    logs = np.log2(noise).astype(np.float32).reshape(-1, noise.shape[-1])
    binades = np.frexp(sizes)[1].reshape(logs.shape) + 1100
    binades[sizes.reshape(logs.shape) == 0] = 0
    counts = np.bincount(binades.ravel())
    means = (np.bincount(binades.ravel(), logs.ravel()) / counts).astype(np.float32)
    residuals = logs - means[binades]
    for axis in (1, 0):
        if logs.shape[axis] >= FEWEST_POOLED:
            residuals -= residuals.mean(axis, keepdims=True)
    return np.asarray(noise * np.exp2(-residuals.clip(-100, 100)).reshape(noise.shape))


class Choices(Values):
    """An output of integers, each of which must be the true one, or one that some run gave."""

    # With this many outcomes at one place, as in a wide tie, the runs may not have shown them all.
    MOST_OUTCOMES = 3

    def __init__(
        self,
        got: Array,
        true: Array,
        precision: Precision,
        common_factor: bool,
        floor_units: int = 0,
    ) -> None:
        super().__init__(got.astype(np.float64), true.astype(np.float64), precision, False)
        self.error = np.where(got != true, np.maximum(np.abs(self.error), 1), 0.0)
        self.budget, self._outcomes = np.full(true.shape, 0.5), [true]

    def add(self, run: Array, loud: bool) -> None:
        self.runs += 1
        self._outcomes.append(run)
        self.error = np.where(self.got == run, 0, self.error)

    def weigh(self, effort: Effort) -> None:
        if self.runs and self.error.any():
            changes = np.diff(np.sort(np.array(self._outcomes, np.int64), 0), axis=0) != 0
            self.excuse(changes.sum(0) >= self.MOST_OUTCOMES - 1)


def real_parts(array: Array) -> Array:
    """Complex values get one more axis, for their two parts."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def judged(
    noise: Noise,
    results: Sequence[Array | None],
    precisions: Sequence[Precision],
    effort: Effort,
    common_factor: bool = True,
) -> dict[int, Values]:
    """For each output of the reference that has a result. Use under `np.errstate(all="ignore")`."""
    outputs = {
        at: (Choices if true.dtype.kind in "iub" else Values)(
            real_parts(floats_as(got, np.float64)),
            real_parts(true),
            precision,
            common_factor,
            effort.floor_units,
        )
        for at, (got, true, precision) in enumerate(
            zip(results, noise.true, precisions, strict=True)
        )
        if got is not None
    }
    doubted = {at: output for at, output in outputs.items() if output.true.size}
    runs, excused = 0, not effort.has_domain
    for stage, beyond_doubt in effort.stages.items():
        for seed in range(effort.first_seed + runs, effort.first_seed + stage):
            run = noise.stray(seed)
            for at, output in doubted.items():
                output.add(real_parts(run[at]), noise.is_loud(seed))
        runs = stage
        for output in doubted.values():
            output.weigh(effort)
        if runs and not excused and any(output.used.max() > 1 for output in doubted.values()):
            excused, outside = True, noise.overflowing()
            for at, output in doubted.items():
                output.excuse(outside[at])
                output.weigh(effort)
        doubted = {
            at: output
            for at, output in doubted.items()
            if _in_doubt(output, effort, beyond_doubt, noise.has_choices)
        }
        if not doubted:
            break
    return outputs


def _in_doubt(output: Values, effort: Effort, beyond_doubt: float, has_choices: bool) -> bool:
    used = output.used
    worst = float(used.max())
    if max(worst, output.factor_used) <= 1:
        # One run says little of few values, whose noise can't be pooled.
        return output.runs == 1 and used.size < FEWEST_POOLED**2
    if worst == math.inf and output.runs > 1:  # a lost value, which no noise explains
        return False
    # A jump that no run has shown yet can explain any error, but only in a few values.
    if has_choices and np.count_nonzero(used > 1) < max(used.size / 2, 8):
        return True
    if output.runs < POOLED_RUNS:
        worst = float(used.max(where=output.well_sampled, initial=0))
    # Few runs may show too small a spread, so a factor has to be far past the last place as well.
    limit = max(effort.factor_margin * output.factor_spread, output.factor_limit)
    return worst < beyond_doubt**2 and abs(output.factor) <= beyond_doubt * limit
