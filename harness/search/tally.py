"""Error statistics by regime and row length, in memory that does not grow with the effort."""

import numpy as np

from ..core.dtypes import Array, Format
from ..core.records import REALISTIC, Group, Statistics
from ..judging.expectation import Measure
from .magnitudes import Magnitudes, largest_finite

# ULP errors are counted in bins of 1/16 of a binade, from 2**-12 up: the top bits of the float.
BIN_SHIFT = 48
FIRST_BIN = int(np.float64(2.0**-12).view(np.int64)) >> BIN_SHIFT
BINS = 1024
SAMPLED_COLUMNS = 256  # of a generated row, for the median and 99th percentile
SIZES = 2.0 ** np.arange(31)  # bins of the size of a row's logits; the last is open
_ROWS, _NONFINITE = range(2)
_ULP, _USED, _ABSOLUTE, _RELATIVE = range(4)


class Tally:
    def __init__(self, format: Format, sampled: bool) -> None:
        self.format, self.sampled = format, sampled
        self.groups: dict[tuple[str, int], int] = {}
        self.counts = np.zeros((2, 2048), np.int64)
        self.worst = np.zeros((4, 2048))
        self.histograms = np.zeros((2048, BINS), np.int64)
        self.by_size = np.full(len(SIZES), -1.0)
        self.realistic_error: float | None = None  # until a realistic row is judged
        self.judged = self.nan = self.inf = self.lost = 0  # values
        self.outside = 0  # ordinary rows on which the formula leaves every output free
        self.telling = False  # an output of zeros would have failed somewhere
        self.zero = True  # or every true value was 0

    def group(self, regime: str, n: int) -> int:
        index = self.groups.setdefault((regime, n), len(self.groups))
        if index == len(self.histograms):
            self.counts = np.pad(self.counts, ((0, 0), (0, index)))
            self.worst = np.pad(self.worst, ((0, 0), (0, index)))
            self.histograms = np.pad(self.histograms, ((0, index), (0, 0)))
        return index

    def add(self, measure: Measure, magnitudes: Magnitudes, groups: Array, rows_each: int) -> Array:
        """Count a table whose rows belong to these groups. Returns each row's share of budget."""
        kept = slice(len(groups))  # rows that only fill a fixed shape are not counted
        ulps, error, true = measure.ulps[kept], measure.error[kept], measure.true[kept]
        used, worst_ulps = measure.used[kept].max(axis=1), ulps.max(axis=1)
        worst_error, size = error.max(axis=1), np.abs(true)
        if len(groups):
            self._count_by_size(measure, magnitudes[kept], worst_error, size)
        np.add.at(self.counts[_ROWS], groups, rows_each)
        self.judged += error.size

        self._count_freedom(measure, kept, rows_each)

        weight = max(1, ulps.shape[1] // SAMPLED_COLUMNS) if self.sampled else 1
        sample = ulps[:, ::weight]
        bins = ((sample.view(np.int64) >> BIN_SHIFT) - FIRST_BIN).clip(0, BINS - 1)
        bins += BINS * groups[:, None]
        if used.max(initial=0) > 1:
            self._count_losses(measure, groups, rows_each)
        if not np.isfinite(worst_ulps).all():
            bins = bins[np.isfinite(sample)]
            ulps, error = (np.where(np.isfinite(table), table, 0) for table in (ulps, error))
            worst_ulps, worst_error = ulps.max(axis=1), error.max(axis=1)
        np.add.at(self.histograms.reshape(-1), bins.ravel("K"), weight)

        size.clip(self.format.tiny, np.inf, out=size)
        with np.errstate(all="ignore"):
            relative = np.fmax.reduce(np.divide(error, size, out=size), axis=1, initial=0)
        for table, values in zip(
            self.worst, (worst_ulps, used, worst_error, relative), strict=True
        ):
            np.maximum.at(table, groups, values)
        return np.asarray(used)

    def _count_by_size(
        self, measure: Measure, magnitudes: Magnitudes, error: Array, true_sizes: Array
    ) -> None:
        """`error` is each row's largest, and is set against the row's largest result, or 1.

        A tiny probability's own ULP error would follow its gap to the maximum, at any size.
        """
        kept = slice(len(error))
        if (budget := measure.budget[kept]).max() == np.inf:  # a free output has no error
            error = np.where(budget == np.inf, 0, measure.error[kept]).max(axis=1)
        scale: Array | float = 1.0 if magnitudes.scale is None else magnitudes.scale
        if not true_sizes.max() <= 1:
            scale = np.maximum(largest_finite(true_sizes), scale)
        with np.errstate(over="ignore"):
            ulps = error / np.ldexp(self.format.unit, np.frexp(scale)[1])

        realistic = magnitudes.realistic
        if magnitudes.scale is not None:  # small logits are not to blame for what huge values do
            ulps[~realistic & (magnitudes.logit <= REALISTIC)] = -1
        if (special := measure.special[kept, 0]).any():
            ulps[special] = -1
            # A fully masked row is realistic; one with NaN or +inf is not.
            realistic = realistic & (~special | (measure.peak[kept, 0] == -np.inf))
        np.maximum.at(self.by_size, SIZES[:-1].searchsorted(magnitudes.logit), ulps)
        errors = (error if magnitudes.scale is None else error / scale)[realistic]
        if errors.size:
            self.realistic_error = max(float(errors.max()), self.realistic_error or 0.0)

    def _count_freedom(self, measure: Measure, kept: slice, rows_each: int) -> None:
        budget = measure.budget[kept]
        maybe = np.flatnonzero((budget[:, 0] == np.inf) & ~measure.special[kept, 0])
        self.outside += rows_each * int((budget[maybe] == np.inf).all(axis=1).sum())
        if not self.telling:
            self.telling = bool((np.abs(measure.true[kept]) > budget).any())
            self.zero &= bool(((measure.true[kept] == 0) | measure.special[kept]).all())

    def _count_losses(self, measure: Measure, groups: Array, rows_each: int) -> None:
        kept = slice(len(groups))
        got = measure.got[kept]
        failed = (measure.used[kept] > 1) & np.isfinite(measure.true[kept])
        nan, inf = failed & np.isnan(got), failed & np.isinf(got)
        self.nan += int(np.count_nonzero(nan))
        self.inf += int(np.count_nonzero(inf))
        self.lost += int(np.count_nonzero(failed & (got == 0)))
        np.add.at(self.counts[_NONFINITE], groups, (nan | inf).any(axis=1) * rows_each)

    def summarise(self) -> tuple[Statistics, tuple[Group, ...]]:
        """The whole, and each group."""
        if not self.groups:
            return Statistics(), ()
        count, lengths = len(self.groups), np.array([n for _, n in self.groups])
        counts = np.vstack([self.counts[:, :count], self.counts[_ROWS, :count] * lengths])
        worst, histograms = self.worst[:, :count], self.histograms[:count]
        (whole,) = _statistics(
            counts.sum(1, keepdims=True), worst.max(1, keepdims=True), histograms.sum(0)[None]
        )
        each = zip(self.groups, _statistics(counts, worst, histograms), strict=True)
        return whole, tuple(Group(*key, found) for key, found in sorted(each, key=lambda e: e[0]))

    def sizes(self) -> tuple[tuple[float, float], ...]:
        pairs = zip(SIZES.tolist(), self.by_size.tolist(), strict=True)
        return tuple(pair for pair in pairs if pair[1] >= 0)


def _statistics(counts: Array, worst: Array, histograms: Array) -> list[Statistics]:
    running = histograms.cumsum(axis=1)
    any_finite = np.where(running[:, -1] > 0, 1, np.nan)

    def quantile(share: float) -> Array:
        bins = (running >= share * running[:, -1:]).argmax(axis=1)
        middle = (((bins + FIRST_BIN) << BIN_SHIFT) + 2 ** (BIN_SHIFT - 1)).view(np.float64)
        return np.asarray(np.minimum(middle * (bins > 0), worst[_ULP]) * any_finite)

    errors = (worst[_ULP] * any_finite, quantile(0.99), quantile(0.5), worst[_USED])
    columns = (*counts, *errors, *(worst[[_ABSOLUTE, _RELATIVE]] * any_finite))
    return [Statistics(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
