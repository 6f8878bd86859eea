"""The noise test on an op's case, with its outcome as the tables that derived budgets give."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..budgets.bounded import Claim
from ..budgets.precision import Precision
from ..core.arrays import as_array, as_table
from ..core.dtypes import Array, wide
from ..core.program import Kind, Opaque, Program
from ..inputs.case import Case
from ..noise.rounding import QUICK_RUNS
from ..noise.runs import Noise
from ..ops.op import Op
from ..oracle.plain import Plain
from .approximate import for_outputs, for_steps
from .expectation import Expectation, Measure, SpecialRows, widened
from .noise_test import CONFIRMING, SCREENING, FloatTest, judged, noise_of

# A derived budget of this share of a result lets through what the noise test would see.
LOOSE = 0.05


def too_loose(precision: Precision, true: Array, budget: Array) -> bool:
    """A worst-case bound grows with each term of a product, which tells only in few bits."""
    if precision.inputs == precision.sums and not precision.operands:
        return False
    if precision.cuts_to_float8:  # whose noise, through an exp, has tails too long to sample
        return False
    judged = np.isfinite(true + budget)
    return bool(budget.sum(where=judged) > LOOSE * np.abs(true).sum(where=judged))


def tighten(derived: Measure, noisy: Measure) -> None:
    """Hold each value inside the formula's domain to the noise test as well."""
    sharper = (
        (noisy.used > np.maximum(derived.used, 1))
        & np.isfinite(derived.budget)
        & np.isfinite(derived.got)
    )
    np.copyto(derived.used, noisy.used, where=sharper)
    np.copyto(derived.budget, noisy.budget, where=sharper)


class ByNoise:
    """One case, whose record and true values several kernels may share."""

    def __init__(self, op: Op, case: Case, confirms: bool) -> None:
        self.op, self.case = op, case
        # Where few inputs are tried and none is sought out, it may give up as one test does.
        few = replace(CONFIRMING, gives_up_from=QUICK_RUNS)
        self.confirming = few if op.inputs.costly else CONFIRMING
        self.schedule = self.confirming if confirms else SCREENING
        self._record: Program | Opaque | None = None
        self._noise: Noise | None = None

    def _recorded(self, precision: Precision) -> Program | Opaque:
        self._record = self._record or self.op.expect.record(self.op, precision, self.case)
        return self._record

    def multiplies(self, precision: Precision) -> bool:
        if all(
            len(role.axes) < 2 or role.limited or not role.holds_floats
            for role in self.op.roles.values()
        ):
            return False  # it has no matrices but its logits
        record = self._recorded(precision)
        return isinstance(record, Program) and record.has(Kind.PRODUCT)

    def measures(self, precision: Precision, values: Sequence[Array], vets: bool) -> list[Measure]:
        """One for each output. If it `vets`, a failure stands only if fresh runs confirm it."""
        rows = SpecialRows(self.op, widened(self.case))
        self._noise = self._noise or noise_of(
            self._recorded(precision), for_steps(precision, self._recorded(precision))
        )
        pairs = zip(values, self._noise.true, strict=True)
        results = [value.reshape(tuple(true.shape)) for value, true in pairs]
        # A row that stands alone must get the same verdict in any batch, so it shares no factor.
        precisions = for_outputs(precision, self._recorded(precision))
        given = self._noise, results, precisions
        tests = judged(*given, self.schedule, self.op.pooled)
        if vets and not all(test.fits for test in tests):
            tests = judged(*given, self.confirming, self.op.pooled)
        flushed = self._flushed(precision)
        judged_in = zip(tests, precisions, strict=True)
        return [_measure(test, rows, own, flushed) for test, own in judged_in]

    def _flushed(self, precision: Precision) -> Array | float:
        """A kernel may flush a tiny slope to 0 before it meets a large cotangent.

        The reference may take them in the other order, and lose nothing.
        """
        sizes = [np.abs(wide(self.case[name])) for name in self.op.signature.cotangents]
        if not sizes:
            return 0.0
        if self.op.pooled:
            return precision.sum_floor * max(float(each.sum()) for each in sizes)
        return np.asarray(precision.sum_floor * as_table(sizes[0]).sum(axis=1, keepdims=True))


def _measure(
    test: FloatTest, rows: SpecialRows, precision: Precision, flushed: Array | float
) -> Measure:
    errors = test.errors()
    got, true, budget = (as_table(as_array(x)) for x in (errors.got, errors.true, errors.budget))
    if precision.accuracy:  # which the expectation adds again
        budget = budget - precision.promised(true)
    measure = Expectation(Claim(Plain(true), budget + flushed), rows, precision).measure(got)
    if test.factor_share > measure.used.max() and not measure.special.any():
        clearest = np.nan_to_num(np.abs(true) / budget, posinf=0).argmax()
        measure.used.flat[clearest] = test.factor_share
    return measure
