"""The oracle against python-flint's ball arithmetic, and against numerical differentiation."""

import math
from fractions import Fraction

import flint
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import softfuzz
from softfuzz.core.dtypes import FORMATS
from softfuzz.implementations.builtin import function_of
from softfuzz.inputs.draw import Draw
from softfuzz.judging.judge import Judge
from softfuzz.ops import OPS
from softfuzz.oracle.precise import to_float
from zoo import kernels

INF = math.inf


@pytest.fixture(autouse=True)
def _flint_precision():
    with flint.ctx.workprec(6000):
        yield


def by_flint(op, row, side=None):
    """The defining formulas, with no care for cancellation beyond 6000 bits."""
    x = [flint.arb(value) for value in row]
    weights = [(value - max(row)).exp() for value in x]
    total = sum(weights)
    p = [weight / total for weight in weights]
    log_p = [value - max(row) - total.log() for value in x]
    g = [flint.arb(value) for value in side] if isinstance(side, list) else None
    return {
        "softmax": lambda: p,
        "logsumexp_grad": lambda: p,
        "log_softmax": lambda: log_p,
        "logsumexp": lambda: [max(row) + total.log()],
        "cross_entropy": lambda: [-log_p[side]],
        "mean_cross_entropy": lambda: [-log_p[side]],
        "cross_entropy_grad": lambda: [each - (at == side) for at, each in enumerate(p)],
        "softmax_vjp": lambda: [
            each * (own - sum(a * b for a, b in zip(p, g, strict=True)))
            for each, own in zip(p, g, strict=True)
        ],
        "log_softmax_vjp": lambda: [own - each * sum(g) for each, own in zip(p, g, strict=True)],
        "soft_cross_entropy": lambda: [-sum(a * b for a, b in zip(log_p, g, strict=True))],
    }[op]()


def assert_63_bits(op, row, side=None):
    values = softfuzz.exact(op, [row], *([] if side is None else [[side]]))
    for value, true in zip(values.flat, by_flint(op, row, side), strict=True):
        sign, mantissa, exponent, _ = value._mpf_
        ours = flint.arb(int(mantissa) * (-1) ** sign) * flint.arb(2) ** exponent
        assert true.contains(ours) if true.contains(0) else abs(ours / true - 1) < 2.0**-63


@pytest.mark.parametrize(
    ("op", "row", "side"),
    [
        ("logsumexp", [0.0, -200.0], None),
        ("log_softmax", [1e300, 1e300], None),
        ("logsumexp", [-0.6931471805599453, -0.6931471805599454, -37.97082430516641], None),
        ("cross_entropy_grad", [0.0, -100.0], 0),
        ("softmax_vjp", [0.0, 1.0, 2.5], [0.3, 0.3, 0.3]),
        ("softmax_vjp", [0.0, 0.0, 0.0], [1.0, 2.0, 3.0]),
        ("softmax", [0.3, -700.1], None),
        ("softmax", [0.0, -1e10], None),
        ("softmax", [1e-300, -1e300], None),
        ("log_softmax_vjp", [0.0, 1.0, 2.0], [1e308, 1.0, -1e308]),
        ("log_softmax", [1.7e308, -1.7e308], None),
    ],
)
def test_known_traps_are_right_to_63_bits(op, row, side):
    assert_63_bits(op, row, side)


def test_logsumexp_that_cancels_by_hundreds_of_bits():
    row = [-0.7]
    for _ in range(14):  # each term is the log of just under what is still missing from 1
        missing = 1 - sum(flint.arb(value).exp() for value in row)
        row.append(np.nextafter(float(missing.log()), -INF).item())
    assert 0 < -softfuzz.exact("logsumexp", [row])[0] < 1e-150
    assert_63_bits("logsumexp", row)


@given(st.data())
def test_every_row_op_agrees_with_flint(data):
    row = data.draw(st.lists(st.floats(-800, 800), min_size=1, max_size=5))
    g = data.draw(st.lists(st.floats(-1e6, 1e6), min_size=len(row), max_size=len(row)))
    label = data.draw(st.integers(0, len(row) - 1))
    for op in OPS.values():
        takes = op.signature.arguments
        if op.name in kernels.OPS and takes[0] == "x" and "keep" not in takes:
            assert_63_bits(op.name, row, label if "labels" in takes else g if takes[1:] else None)


@pytest.mark.parametrize(
    "op", ["cross_entropy_grad", "logsumexp_grad", "softmax_vjp", "log_softmax_vjp"]
)
def test_gradients_match_numerical_differentiation(op):
    x, g = [0.5, -1.25, 3.0], [2.0, -0.5, 0.25]

    def forward(*z):
        log_total = mpmath.log(sum(map(mpmath.exp, z)))
        return {
            "cross_entropy_grad": log_total - z[1],
            "logsumexp_grad": log_total,
            "softmax_vjp": mpmath.fdot(g, [mpmath.exp(value - log_total) for value in z]),
            "log_softmax_vjp": mpmath.fdot(g, [value - log_total for value in z]),
        }[op]

    sides = {"cross_entropy_grad": [[1]], "logsumexp_grad": []}.get(op, [[g]])
    with mpmath.workprec(200):
        for at, value in enumerate(softfuzz.exact(op, [x], *sides)[0]):
            assert abs(value - mpmath.diff(forward, x, np.eye(3, dtype=int)[at].tolist())) < 1e-30


def test_classifier_gradient_matches_numerical_differentiation():
    X, W, labels = [[1.0, 2.0], [-0.5, 0.25], [3.0, 0.0]], [[0.5, -1.0], [0.75, 2.0]], [1, 0, 1]

    def loss(*weights):
        scores = (mpmath.matrix(X) * mpmath.matrix([weights[:2], weights[2:]])).tolist()
        rows = zip(scores, labels, strict=True)
        return sum(mpmath.log(sum(map(mpmath.exp, row))) - row[label] for row, label in rows) / 3

    value, gradient = softfuzz.exact("linear_classifier", X, W, labels)
    with mpmath.workprec(200):
        assert abs(value.item() - loss(*W[0], *W[1])) < 1e-30
        for entry, order in zip(gradient.flat, np.eye(4, dtype=int).tolist(), strict=True):
            assert abs(entry - mpmath.diff(loss, W[0] + W[1], order)) < 1e-30


@pytest.mark.parametrize("causal", [False, True])
def test_attention_on_dense_arguments_matches_pytorch(causal):
    import torch

    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 2, 4, 5))
    tensors = map(torch.from_numpy, (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal)
    true = softfuzz.exact("attention", q, k, v, causal=causal).astype(float)
    np.testing.assert_allclose(true, expected, atol=1e-14)
    assert softfuzz.judge("attention", expected, q, k, v, causal=causal).passed


def test_special_rows_do_not_depend_on_order():
    rows = [[INF, math.nan], [math.nan, INF], [0, INF], [-INF, -INF], [-INF, 3]]
    assert [str(value) for value in softfuzz.exact("logsumexp", rows)] == [
        *("nan", "nan", "+inf", "-inf", "3.0")
    ]


def test_the_users_precision_is_neither_read_nor_changed():
    with mpmath.workprec(10):
        (third, *_) = softfuzz.exact("softmax", [0, 0, 0])
        assert mpmath.mp.prec == 10
    with mpmath.workprec(200):
        assert abs(3 * third - 1) < 2.0**-63


def test_a_subnormal_is_rounded_once():
    # Just above half way between 2 and 3 subnormals; rounding first to 53 bits makes it a tie.
    with mpmath.workprec(200):
        value = mpmath.ldexp(mpmath.mpf(2.5) + mpmath.ldexp(1, -80), -1074)
    assert Fraction(to_float(value)) == Fraction(3, 2**1074)


def test_bfloat16_is_rounded_once():
    assert float(FORMATS["bfloat16"].round(1 + 2.0**-8 + 2.0**-40)) == 1 + 2.0**-7


@pytest.mark.parametrize("dtype", FORMATS)
@given(data=st.data())
@settings(max_examples=12)
def test_fast_tiers_agree_with_mpmath(dtype, data):
    """To a thousandth of the budget; and of an ULP, where the op is a single step."""
    format = FORMATS[dtype]
    x = data.draw(softfuzz.strategies.logits(dtype, max_n=9))[:3]
    draw = Draw(np.random.default_rng(data.draw(st.integers(0, 99))), format, *x.shape)
    for op in OPS.values():
        with np.errstate(all="ignore"):
            rows = x if op.inputs.masks else np.where(np.isinf(x), x.dtype.type(0), x)
            case = op.inputs.fit(format, op.drawn(draw, rows), None)
            got = function_of("stable", op.name)(*case.arguments)
        if case.rows > 16:
            continue
        judge, values = Judge(op, format, "stable"), got if isinstance(got, tuple) else [got]
        fast, slow = (judge.measure(case, values, depth) for depth in ("settle", "confirm"))
        if op.accurate and not op.pooled:
            np.testing.assert_allclose(fast.ulps, slow.ulps, 1e-3, 1e-3, err_msg=op.name)
        screened = judge.measure(case, values, "screen")
        # A bias and a score can lie so far apart that a fast tier's sum drops one. Any rounding of
        # that sum moves the probabilities wholly, so neither tier has a verdict to give there.
        told = (slow.budget < np.abs(slow.true)) | ("bias" not in op.roles)
        np.testing.assert_allclose(
            screened.used[told], slow.used[told], 1e-3, 1e-3, err_msg=op.name
        )
