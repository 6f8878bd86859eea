"""A linear classifier: the mean cross-entropy of X·W, and its gradient in W."""

from dataclasses import replace

import numpy as np

from .. import formula as f
from ..budgets.bounded import Bounded
from ..budgets.family import negative_log_likelihood
from ..budgets.reverse import gradient
from ..core.dtypes import Array, Format, wide
from ..inputs.case import Case
from ..inputs.draw import Draw
from ..inputs.roles import DenseValues, Labels, Style
from ..inputs.source import Arrays, Sizes
from .op import op
from .views import LogitView

LARGEST_PRODUCT = 2**14  # multiplications in one X·W
SAMPLE_COUNTS = (1, 2, 33, 4, 2049, 16, 257)
PIXELS, DIGITS = 785, 9  # one swept shape has about the features and classes of MNIST
_FEATURES: tuple[Style, ...] = (
    lambda draw: draw.put(0.0, draw.position(), 1.0),
    lambda draw: np.rint(2 * draw.noise()),
    Draw.noise,
    lambda draw: draw.rng.integers(256, size=(draw.rows, draw.n)),
    lambda draw: draw.full(np.abs(draw.noise()[0])),  # one sample, repeated
)


class _Products(LogitView):
    """The rows of W are the search's rows of logits, and each sample in X picks or mixes them."""

    def table(self, case: Case) -> Array:
        return np.asarray(wide(case["X"]) @ wide(case["W"]))

    def holding(self, x: Array, sizes: Sizes) -> Arrays:
        return {"X": np.eye(len(x), dtype=x.dtype), "W": x}

    def replaced(self, format: Format, case: Case, x: Array) -> Case:
        """Samples with equal logits share a row of W."""
        distinct, which = np.unique(x, axis=0, return_inverse=True)
        picks = which.reshape(-1, 1) == np.arange(len(distinct))
        return case.with_arrays(X=picks.astype(format.dtype), W=format.saturate(distinct))


def _with_samples(draw: Draw, x: Array) -> Arrays:
    # The count depends on the shape alone, to keep the number of distinct shapes low.
    samples = SAMPLE_COUNTS[sum(x.shape) % len(SAMPLE_COUNTS)]
    samples = min(samples, max(2, LARGEST_PRODUCT // x.size))
    style = _FEATURES[draw.rng.integers(len(_FEATURES))]
    features = np.asarray(style(replace(draw, rows=samples, n=len(x))), np.float64)
    return {"X": draw.format.round(features), "W": x}


def _with_logits_in_range(format: Format, case: Case, max_abs: float | None) -> Case:
    limit = min(format.largest / 4, format.accumulator.largest / 16 / case.rows)
    reach = max(1.0, np.abs(wide(case["X"])).sum(axis=1).max())
    bound = min(limit, max_abs or limit) / reach
    return case.with_arrays(W=format.saturate(wide(case["W"]), bound))


def _features(rows: int, n: int) -> int:
    return PIXELS if n == DIGITS else 1 + (rows + n) % (17 if n < 100 else 3)


@op(
    X=DenseValues("rows d"),
    W=DenseValues("d n"),
    labels=Labels("rows"),
    returns={"loss": "", "dW": "d n"},
    logits=_Products(),
    around_logits=_with_samples,
    fit=_with_logits_in_range,
    gradient_inputs=(),
    accurate=True,
    masks=False,
    nan=False,
    domain="X or W not finite, or |X|·|W| over a quarter of the dtype's largest value",
    longest=1025,
    batch_rows=_features,
    effort=4,
)
def linear_classifier(X: Bounded, W: Bounded, labels: Array) -> tuple[Bounded, Bounded]:
    W = W.tracking()
    loss = f.mean(negative_log_likelihood(X @ W, labels))
    return loss, *gradient([loss], [W.arithmetic.lift(1.0)], [W])  # type: ignore[return-value]
