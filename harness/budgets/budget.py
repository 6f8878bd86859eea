"""The error that a sound softmax may make. docs/derivation.md has each term and symbol."""

import sys
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..core.arrays import row_sums
from ..core.dtypes import Floats
from ..oracle.rows import Rows
from .precision import Precision, underflow_allowance

# Past this gap a probability is zero in every dtype, whatever the error in its exponent.
DEAD_GAP = 850.0
# However far its logits move, a probability is off by 1 at most; and budgets are doubled.
WORST_PROBABILITY = 2.0


def _expm1(small: Floats) -> Floats:
    """Two terms are plenty for a budget, and far quicker."""
    return small * (1 + 0.5 * small) if small.max() < 2.0**-9 else np.expm1(small)


class Budget:
    def __init__(self, rows: Rows, precision: Precision, moves: Floats | None = None) -> None:
        """`moves` is the error of each logit, if they were computed."""
        self.rows, self.precision, self.moves = rows, precision, moves
        self.stable = precision.grade != "accurate"
        # Computed logits lose digits with their size already, so a float32 logsumexp may too.
        self.fused = precision.grade == "fused" or moves is not None
        self.unit = precision.steps.unit  # u
        self.sum_unit = precision.sums.unit  # ua
        self.work_unit = precision.work_unit  # uw
        self.floor = precision.floor  # F
        self.sum_floor = precision.sum_floor  # Fa
        self.call = precision.call  # ε
        self.last = 2 * self.unit + 2 * self.work_unit  # R: the last operation and rounding
        self.fast_log = precision.fast_log  # λ
        others = rows.others.rough
        self.top_p: Floats = 1 / (1 + others)
        self.q: Floats = others * self.top_p
        self.log_sum: Floats = np.log1p(others)  # L

    @cached_property
    def accurate(self) -> "Budget":
        return Budget(self.rows, replace(self.precision, grade="accurate"))

    @property
    def p(self) -> Floats:
        return self.rows.p.rough

    @cached_property
    def _slip(self) -> Floats:
        """How far the rounding of x − max moves each exponent: θ less ε."""
        slip = self.rows.gap.rough.clip(0, DEAD_GAP)
        slip *= self.precision.slip
        return slip

    @cached_property
    def _first_order_drift(self) -> Floats:
        return self.p * self._slip

    @cached_property
    def _drift(self) -> Floats:
        """p·expm1(slip). Only a 16-bit slip is large enough to need more than the first order."""
        if self.work_unit == self.sum_unit:
            return self._first_order_drift
        growth: Floats = np.exp(self._slip.astype(np.float32))
        return self.p * (growth - 1)

    @cached_property
    def normaliser(self) -> Floats:
        """ρ: the relative error of the sum of exponentials."""
        q = self.q
        exponentials: Floats = row_sums(self._first_order_drift) + self.call * q
        rounding = self.sum_unit if self.stable else self.sum_unit * q
        # The maximum is no addend, so take its share out again.
        added = row_sums(self.p.clip(0, rounding)) - np.minimum(self.top_p, rounding)
        summing = self.precision.pairwise(2 * np.abs(added), q, self.p.shape[1])
        return exponentials + (summing + self.call if self.stable else summing)

    def _scaled(self, relative: Floats, scale: Floats | float = 1.0) -> Floats:
        """scale·p·expm1(θ + relative), but for the maximum, whose θ is 0."""
        shared = _expm1(relative + self.call) * scale
        error: Floats = self._drift * (shared + scale)
        error += self.p * shared
        return error

    def probability(self, extra: Floats | float = 0.0) -> Floats:
        relative = self.normaliser + (self.last + extra)
        if self.fused:
            return self.grown(self._slip + (relative + self.call + self.absorbed) + self.reach)
        error = self._scaled(relative)
        self.rows.top.set(error, self.top_p * _expm1(relative))
        return error

    @cached_property
    def _through_a_log(self) -> Floats:
        return self.precision.slip * self.log_sum + self.fast_log

    @cached_property
    def inner_probability(self) -> Floats:
        """Inside a formula, p may be formed as exp(log p)."""
        return np.minimum(self.probability(self._through_a_log), WORST_PROBABILITY)

    @cached_property
    def saved_probability(self) -> Floats:
        """e: a backward pass may also compute its logits afresh, and use a saved logsumexp."""
        return self.probability(self._through_a_log + (0 if self.moves is None else self.moves))

    @cached_property
    def absorbed(self) -> Floats | float:
        """What is lost by adding the maximum to log(sum) in the accumulator."""
        if not self.fused:
            return 0.0
        return np.asarray(4 * self.sum_unit * (np.abs(self.rows.peak.rough) + self.log_sum))

    @cached_property
    def reach(self) -> Floats | float:
        """How far each log p moves when its own logit moves one way, and all others the other."""
        if self.moves is None:
            return 0.0
        moves, grown = self.moves, self.grown(self.moves)
        total = row_sums(grown)
        # Taking an entry's own share out of a huge total would take the rest with it.
        others = total - np.where(total < 1, grown - self.p * np.expm1(-moves), 0)
        reach: Floats = moves + np.minimum(np.log1p(others), moves.max(axis=-1, keepdims=True))
        against_top = moves + self.rows.top.of(moves)
        self.rows.top.set(against_top, 0)
        self.rows.top.set(reach, self.spread(against_top))
        return reach

    @cached_property
    def lost(self) -> Floats | float:
        """The mass that underflow can take from q, which only the accurate grade would notice."""
        if self.stable:
            return 0.0
        lost = np.minimum(self.sum_floor, 2 * self.p)
        self.rows.top.set(lost, 0)
        return np.asarray(row_sums(lost))

    @cached_property
    def rest(self) -> Floats:
        """The error of q, when it is formed from the other terms."""
        return self.normaliser + self.last * self.q + self.lost

    @cached_property
    def log_total(self) -> Floats:
        fixed = self.fast_log + self.floor + self.lost
        return self.normaliser + self.call * self.log_sum + fixed

    def rounded(self, values: Floats) -> Floats:
        """R times values that are not negative; an infinity counts as the largest float."""
        return np.asarray(self.last * values.clip(0, sys.float_info.max))

    def surprisal(self, values: Floats, reach: Floats | float) -> Floats:
        error = self.rounded(values)
        error += self.log_total + self.absorbed
        return error + reach * (1 + self.last) if self.fused else error

    @property
    def _last_of_result(self) -> float:
        return 2 * self.precision.output.unit + 2 * self.work_unit

    def probability_shape(self, error: Floats) -> Floats:
        """The share of budget used once the normaliser's error, common to the row, is removed."""
        top_p, floor = self.top_p, underflow_allowance(self.precision.output)
        common = self.rows.top.of(error) / top_p
        logged = 4 * self.sum_unit * self.log_sum  # p may be formed as exp(log p)
        rounding = self.call + 2 * self._last_of_result
        allowed = self._scaled(floor / ((1 + common) * top_p) + (logged + rounding), 1 + common)
        allowed += floor
        residual: Floats = self.p * common
        residual -= error
        np.abs(residual, out=residual)
        residual /= allowed
        return residual

    def log_shape(self, error: Floats) -> Floats:
        """The same for log-probabilities, where the common error is a term."""
        common, last = self.rows.top.of(error), self._last_of_result
        allowed = last * self.rows.gap.rough.clip(0, sys.float_info.max)
        allowed += 2 * last * np.abs(common - self.log_sum)
        allowed += 2 * underflow_allowance(self.precision.output)
        return np.asarray(np.abs(error - common) / allowed)

    def spread(self, moves: Floats) -> Floats:
        """The most that the log of the normaliser grows when each score moves this far."""
        growth = np.log1p(row_sums(self.grown(moves)))
        return np.asarray(np.minimum(growth, moves.max(axis=-1, keepdims=True)))

    def grown(self, moves: Floats) -> Floats:
        """p·expm1(moves), with no 0 × inf."""
        return np.asarray(np.exp(moves - self.rows.surprisal.rough) * -np.expm1(-moves))
