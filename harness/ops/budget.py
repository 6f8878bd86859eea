"""The error that a sound kernel may make. docs/budget.md gives the formulas, with these symbols."""

import math
import sys
from functools import cached_property

import numpy as np

from ..core.dtypes import Floats, Format
from ..oracle.rows import Rows

# Past this gap a probability is zero in every dtype, whatever the error in its exponent.
DEAD_GAP = 850.0


def row_sum(values: Floats) -> Floats:
    total: Floats = values.sum(axis=-1, keepdims=True)
    return total


def _expm1(small: Floats) -> Floats:
    """Two terms are plenty for a budget, and far quicker."""
    return small * (1 + 0.5 * small) if small.max() < 2.0**-9 else np.expm1(small)


def underflow_allowance(format: Format) -> float:
    """Flush-to-zero passes, except in float16, whose subnormals carry real mass."""
    return 2 * (format.smallest if format.name == "float16" else format.tiny)


class Budget:
    def __init__(self, rows: Rows, format: Format, grade: str) -> None:
        self.rows, self.format = rows, format
        self.stable = grade == "stable"
        self.unit = format.unit  # u
        self.sum_unit = format.accumulator.unit  # ua
        self.work_unit = self.unit if self.stable else self.sum_unit  # uw
        self.floor = underflow_allowance(format)  # F
        self.sum_floor = underflow_allowance(format.accumulator)  # Fa
        self.call = 2 * self.work_unit + 4 * self.sum_unit  # ε: one exp or log
        self.last = 2 * self.unit + 2 * self.work_unit  # R: the last operation and rounding
        self.fast_log = 6 * self.sum_unit if self.stable else 0.0  # λ
        others = rows.others.rough
        self.top_p: Floats = 1 / (1 + others)
        self.q: Floats = others * self.top_p
        self.log_sum: Floats = np.log1p(others)  # L

    @cached_property
    def accurate(self) -> "Budget":
        return Budget(self.rows, self.format, "accurate")

    @property
    def p(self) -> Floats:
        return self.rows.p.rough

    @cached_property
    def _slip(self) -> Floats:
        """How far the rounding of x − max moves each exponent: θ less ε."""
        slip = self.rows.gap.rough.clip(0, DEAD_GAP)
        slip *= 4 * self.work_unit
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

    def summing(self, terms: Floats, total: Floats | None = None) -> Floats:
        """E: an addition loses no more than one rounding of the total, nor than its addend."""
        total = row_sum(terms) if total is None else total
        return self._pairwise(2 * row_sum(np.minimum(terms, self.sum_unit * total)), total, terms)

    def _pairwise(self, error: Floats, total: Floats, terms: Floats) -> Floats:
        if self.stable:
            return error
        return error.clip(0, (16 + math.log2(terms.shape[-1])) * self.sum_unit * total)

    @cached_property
    def normaliser(self) -> Floats:
        """ρ: the relative error of the sum of exponentials."""
        q = self.q
        exponentials: Floats = row_sum(self._first_order_drift) + self.call * q
        rounding = self.sum_unit if self.stable else self.sum_unit * q
        # The maximum is no addend, so take its share out again.
        added = row_sum(self.p.clip(0, rounding)) - np.minimum(self.top_p, rounding)
        summing = self._pairwise(2 * np.abs(added), q, self.p)
        return exponentials + (summing + self.call * self.stable)

    def _scaled(self, relative: Floats, scale: Floats | float = 1.0) -> Floats:
        """scale·p·expm1(θ + relative), but for the maximum, whose θ is 0."""
        shared = _expm1(relative + self.call) * scale
        error: Floats = self._drift * (shared + scale)
        error += self.p * shared
        return error

    def probability(self, extra: Floats | float = 0.0) -> Floats:
        relative = self.normaliser + (self.last + extra)
        error = self._scaled(relative)
        self.rows.top.set(error, self.top_p * _expm1(relative))
        return error

    @cached_property
    def saved_probability(self) -> Floats:
        """e: inside a gradient, p may be rebuilt from a saved log p."""
        return self.probability(4 * self.work_unit * self.log_sum + self.fast_log)

    @cached_property
    def lost(self) -> Floats | float:
        """The mass that underflow can take from q, which only the accurate grade would notice."""
        if self.stable:
            return 0.0
        lost = np.minimum(self.sum_floor, 2 * self.p)
        self.rows.top.set(lost, 0)
        return row_sum(lost)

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

    def surprisal(self, values: Floats) -> Floats:
        error = self.rounded(values)
        error += self.log_total
        return error

    def probability_shape(self, error: Floats) -> Floats:
        """The share of budget used once the normaliser's error, common to the row, is removed."""
        top_p = self.top_p
        common = self.rows.top.of(error) / top_p
        logged = 4 * self.sum_unit * self.log_sum  # p may be formed as exp(log p)
        relative = self.floor / ((1 + common) * top_p) + (logged + (self.call + 2 * self.last))
        allowed = self._scaled(relative, 1 + common)
        allowed += self.floor
        residual: Floats = self.p * common
        residual -= error
        np.abs(residual, out=residual)
        residual /= allowed
        return residual

    def log_shape(self, error: Floats) -> Floats:
        """The same for log-probabilities, where the common error is a term."""
        common = self.rows.top.of(error)
        allowed = self.rounded(self.rows.gap.rough)
        allowed += 2 * self.last * np.abs(common - self.log_sum) + 2 * self.floor
        return np.asarray(np.abs(error - common) / allowed)

    def spread(self, moves: Floats) -> Floats:
        """The most that the log of the normaliser grows when each score moves this far."""
        growth = np.log1p(row_sum(self.grown(moves)))
        return np.asarray(np.minimum(growth, moves.max(axis=-1, keepdims=True)))

    def grown(self, moves: Floats) -> Floats:
        """p·expm1(moves), with no 0 × inf."""
        return np.asarray(np.exp(moves - self.rows.surprisal.rough) * -np.expm1(-moves))
