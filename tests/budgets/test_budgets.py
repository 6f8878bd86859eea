"""Each budget, pinned by an output just inside it and one just outside.

The figures are worked by hand from docs/derivation.md, for float32 and in units of u: one exp or
log is 6, the last operation and rounding 4, a fast log 6, and an exponent 7 for each unit of size.
The outputs are float64, so that they can be placed finely.
"""

import math

import numpy as np
import pytest

import softfuzz

U = 2.0**-24
LN2 = math.log(2)
TIE = 3 + 2 + 6  # the normaliser of two equal logits: the other's exp, one addition, a division
# Each p of that tie inside a gradient, where it may be rebuilt from a saved log p.
SAVED_TOP = (TIE + 4 + 7 * LN2 + 6) / 2
SAVED_OTHER = SAVED_TOP + 6 / 2
LSE = 1000 + 2 * LN2  # of four logits of 1000

# The op, its arguments, its true result, and the error allowed when all of it moves together.
PINS = {
    "a tie": ("softmax", [[0, 0]], [0.5, 0.5], [(TIE + 4) / 2] * 2),
    "the exponent's slip": (
        "softmax",
        [[0, -60]],
        [1, math.exp(-60)],
        [0, (7 * 60 + 6 + 6 + 4) * math.exp(-60)],
    ),
    "a hidden logit": ("masked_softmax", [[0, 9], [True, False]], [1, 0], [6 + 4, 0]),
    "the fast log": ("log_softmax", [[0, -100]], [0, -100], [6 + 6] * 2),
    "the result's rounding": ("logsumexp", [[1000]], [1000], [6 + 6 + 2 * 1000]),
    "two levels of a tree": (
        "logsumexp",
        [[1000] * 4],
        [LSE],
        [(4.5 + 6 + 6) + 6 + 12 * LN2 + 2 * LSE + 2 * 2 * (LSE + 2 * LN2)],
    ),
    "a loss": ("cross_entropy", [[0, -100], 1], [100], [6 + 6 + 4 * 100]),
    "a saved p": ("logsumexp_grad", [[0, 0]], [0.5, 0.5], [0, SAVED_OTHER]),
    "p less 1": ("cross_entropy_grad", [[0, 0], 1], [0.5, -0.5], [0, SAVED_OTHER + 2 * 0.5]),
    # p's error times the centred g; p times the dot product's error; the last rounding.
    "the softmax VJP": (
        "softmax_vjp",
        [[0, 0], [1.0, 0.0]],
        [0.25, -0.25],
        [SAVED_TOP / 2 + (SAVED_TOP + 1 + 2 * 1.5) / 2 + 4 * 0.25, 0],
    ),
    # p's error times the sum of g; p times that sum's error; the last rounding.
    "the log_softmax VJP": (
        "log_softmax_vjp",
        [[0, 0], [1.0, 0.0]],
        [0.5, -0.5],
        [SAVED_TOP + (2 + 2) / 2 + 2 * 0.5, 0],
    ),
}


def row(values):
    array = np.array([values])
    return array if isinstance(values, int) or array.dtype == bool else array.astype(np.float32)


def passes(op, got, *arguments, **options):
    return softfuzz.judge(op, np.array(got, ndmin=2), *map(row, arguments), **options).passed


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("op", "arguments", "true", "allowed"), PINS.values(), ids=PINS)
def test_an_output_passes_just_inside_its_budget_and_fails_just_outside(
    op, arguments, true, allowed, sign
):
    inside, outside = (true + sign * share * U * np.array(allowed) for share in (0.98, 1.02))
    assert passes(op, inside, *arguments)
    assert not passes(op, outside, *arguments)


@pytest.mark.parametrize(("share", "passed"), [(0.98, True), (1.02, False)])
def test_the_entries_of_a_long_row_must_agree_with_each_other(share, passed):
    n = 4096  # the normaliser alone may be off by 8192 u
    log_p, p = np.full(n, -math.log(n)), np.full(n, 1 / n)
    log_p[7] += share * U * 4 * 2 * math.log(n)
    p[7] *= 1 + share * U * (6 + 6 + 2 * 4 + 4 * math.log(n))
    assert passes("log_softmax", log_p, [0] * n) == passed
    assert passes("softmax", p, [0] * n) == passed


@pytest.mark.parametrize(("mass", "passed"), [(0.76, True), (0.74, False), (1.26, False)])
def test_attention_keeps_its_mass_however_far_its_scores_may_move(mass, passed):
    q, k = np.ones((1, 1, 1, 1), "f4"), np.full((1, 1, 2, 1), 1e12, "f4")
    v = np.eye(2, dtype="f4")[None, None]
    assert softfuzz.judge("attention", np.full((1, 1, 1, 2), mass / 2), q, k, v).passed == passed


@pytest.mark.parametrize(
    ("op", "x", "true"),
    [("log_softmax", [3e38, -3e38], [0, -math.inf]), ("logsumexp", [math.inf], [math.inf])],
)
def test_an_infinity_must_have_the_right_sign(op, x, true):
    assert passes(op, true, x)
    assert not passes(op, np.negative(true), x)


def test_a_logsumexp_that_rounds_at_each_level_of_a_tree_is_sound():
    def tree(x):
        while x.shape[1] > 1:
            half = (x.shape[1] + 1) // 2
            other = np.full((len(x), half), -np.inf)
            other[:, : x.shape[1] - half] = x[:, half:]
            x = np.logaddexp(x[:, :half], other)
        return x

    assert softfuzz.check(tree, op="logsumexp", dtype="float64", max_n=129).passed
