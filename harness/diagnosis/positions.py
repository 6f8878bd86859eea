"""Mistakes of indexing, such as unwritten rows. They predict that it matters where a value is."""

import itertools

import numpy as np

from ..core.dtypes import Array
from ..inputs.case import Case
from ..search.trial import Trial
from ..shrinking.limited_tester import LimitedTester
from .probes import holding
from .triggers import passes_at

WITH_A_TAIL = 259  # entries: some whole blocks of any usual size, and a few more
NEGLIGIBLE = -30.0  # a logit that adds nothing to the sum, yet is no mask
SETTLED = 0.9  # of the positions are wrong both times or neither; the rest may be right by luck


def safe_size(tester: LimitedTester, case: Case, axis: str) -> int | None:
    """Another size along the axis at which the case passes, as round a one as can be found."""
    size = case.sizes.get(axis, 1)
    sizes = (other for other in (8, 64, 1024, size - 1, 4096) if 1 < other != size)
    return next((other for other in sizes if passes_at(tester, case, axis, other)), None)


def misplaced(tester: LimitedTester, case: Case) -> str:
    """How the kernel mistakes positions at the size of this case, if it does."""
    for axis, name in (("rows", "rows"), ("n", "columns")):
        # A short case may be all tail.
        for size in dict.fromkeys((case.sizes[axis], max(case.sizes[axis], WITH_A_TAIL))):
            if not tester.holds(*{"rows": case.rows, "n": case.n, axis: size}.values()):
                continue
            sized = tester.space.fit(case.resize(axis, size))
            if sized.sizes[axis] == 1:
                continue
            first = _first_spoilt(tester, sized, axis)
            if first is not None:
                return f"{name} from {first} on, of {sized.sizes[axis]}, are unwritten or misplaced"
            if axis == "n" and _depends_on_place(tester, sized):
                return "some columns are not counted as the others are"
    return ""


def _run(tester: LimitedTester, case: Case, x: Array) -> Trial:
    return tester.attempt(
        tester.space.fit(holding(tester.space, case, x, np.random.default_rng(0)))
    )


def _first_spoilt(tester: LimitedTester, case: Case, axis: str) -> int | None:
    """If the same outputs are far off on any ordinary logits, and others are right: the first."""
    op, rng = tester.space.op, np.random.default_rng(0)
    axes = next(iter(op.signature.returns.values()))
    if axis not in axes:
        return None
    spoilt = []
    for _ in range(2):
        trial = _run(tester, case, 2 * rng.standard_normal(op.view.table(case).shape))
        if trial.measure is None or not trial.wrong:
            return None
        shape = trial.outcome.values[0].shape
        used = (trial.measure.error / trial.measure.budget).ravel()[: np.prod(shape)].reshape(shape)
        spoilt.append(np.moveaxis(used, axes.index(axis), 0).reshape(case.sizes[axis], -1).max(1))
    worst, least = np.maximum(*spoilt), np.minimum(*spoilt)
    always, never = least > 1, worst <= 1
    far = worst.max() > tester.space.format.gross
    # If only the first is right, the others may take a value of its own, with no block involved.
    bounded = always.any() and never.sum() > 1
    if far and bounded and (always | never).mean() > SETTLED:
        return int(always.argmax())
    return None


def _depends_on_place(tester: LimitedTester, case: Case) -> bool:
    """Whether a row with its mass in two columns is far off or not, by which those are."""
    shape = tester.space.op.view.table(case).shape
    n, far = shape[1], set()
    for higher, lower in itertools.permutations(sorted({0, 1, n // 2, n - 1}), 2):
        x = np.full(shape, NEGLIGIBLE)
        x[:, higher], x[:, lower] = 1, 0
        trial = _run(tester, case, x)
        if trial.measure is not None:
            far.add(trial.wrong > tester.space.format.gross)
        if len(far) == 2:
            return True
    return False
