"""Formulas: their values and gradients against PyTorch in float64, and their rules by hand."""

import math
from fractions import Fraction

import flint
import numpy as np
import pytest
import torch

from softfuzz import formula as f
from softfuzz.budgets.bounded import Arithmetic
from softfuzz.budgets.precision import Precision
from softfuzz.budgets.reverse import gradient
from softfuzz.core.dtypes import FORMATS
from softfuzz.inputs.draw import Draw
from softfuzz.ops import op_named
from softfuzz.oracle.pairs import Pair
from softfuzz.oracle.plain import Plain
from softfuzz.oracle.precise import precise
from zoo import attention_kernels, fused_kernels

U = 2.0**-24
TIERS = {"float64": Plain, "double-double": Pair, "mpmath": precise(128)}
CALLS = [
    *((op, params, fused_kernels.Fused) for op, params in fused_kernels.SETTINGS),
    *(
        (
            op,
            params | {"head_size": 6} | ({"causal": True} if causal else {}),
            attention_kernels.Eager,
        )
        for op, params, causal in attention_kernels.SETTINGS
    ),
]


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def exact(values, dtype="float32", tier=Plain, **options):
    return Arithmetic(tier, Precision.of(FORMATS[dtype], **options)).exact(np.array(values, float))


def ordinary_case(op):
    rng = np.random.default_rng(0)
    draw = Draw(rng, FORMATS["float64"], 3, 5)
    if op.inputs.samplers:
        case = op.sampled(draw, "dense", {**op.inputs.swept_sizes[2], "rows": 3, "n": 5})
    else:
        case = op.drawn(draw, np.array(draw.noise()))
    floats = [name for name, role in op.roles.items() if not role.dtype and name != "targets"]
    case = case.with_arrays(**{name: rng.uniform(0.1, 2, case[name].shape) for name in floats})
    return op.inputs.fit(FORMATS["float64"], case, None)


@pytest.mark.parametrize("tier", TIERS.values(), ids=TIERS)
@pytest.mark.parametrize(("name", "params", "variant"), CALLS, ids=lambda value: str(value)[:40])
def test_every_op_and_its_gradient_agree_with_pytorch(name, params, variant, tier):
    given = {key: value for key, value in params.items() if key != "causal"}
    forward = op_named(name, given, "causal" in params)
    op = forward.differentiated()
    case = ordinary_case(op)
    tensors = {
        key: torch.tensor(case[key], requires_grad=key in op.gradient_inputs) for key in op.roles
    }
    outputs = variant(**params).kernel(name)(*(tensors[key] for key in forward.roles))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    cotangents = [tensors[key] for key in op.signature.cotangents]
    gradients = torch.autograd.grad(
        outputs, [tensors[key] for key in op.gradient_inputs], cotangents
    )

    arithmetic = Arithmetic(tier, Precision.of(FORMATS["float64"]))
    ours = [
        *forward.expect.bounds(forward, arithmetic, case.arrays),
        *op.expect.bounds(op, arithmetic, case.arrays),
    ]
    for mine, theirs in zip(ours, (*outputs, *gradients), strict=True):
        np.testing.assert_allclose(mine.value.rough, theirs.detach(), 1e-11, 1e-13)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("exp", [-700.5, -3.25, 1e-9, 0.7, 700.1]),
        ("log", [1e-300, 0.3, 1.5, 1e300]),
        ("tanh", [-20.5, -0.3, 0.01, 4.0]),
    ],
)
def test_double_double_functions_are_right_to_68_bits(name, values):
    result = getattr(f, name)(exact(values, "float64", Pair)).value
    with flint.ctx.workprec(200):
        for value, high, low in zip(values, result.high, result.low, strict=True):
            true = getattr(flint.arb(value), name)()
            assert abs((flint.arb(high) + flint.arb(low)) / true - 1) < 2.0**-68 + 2.0**-1074 / abs(
                true
            )


@pytest.mark.parametrize("spread", [0, 30])
def test_a_dense_double_double_product_is_far_finer_than_float64(spread):
    rng = np.random.default_rng(0)
    a, b = (
        rng.standard_normal(s) * np.exp(spread * rng.standard_normal(s)) for s in ((3, 40), (40, 2))
    )
    product = Pair(a) @ Pair(b)
    for i, j in np.ndindex(3, 2):
        terms = [Fraction(x) * Fraction(y) for x, y in zip(a[i], b[:, j], strict=True)]
        miss = Fraction(product.high[i, j]) + Fraction(product.low[i, j]) - sum(terms)
        assert abs(miss) < 2.0**-60 * sum(map(abs, terms))


# Worked by hand from docs/derivation.md, in units of float32's u.
@pytest.mark.parametrize(
    ("formula", "units"),
    [
        (lambda x: x + 0.0, 0),
        (lambda x: x + x, 2 * 6),
        (lambda x: x + 2.0**-30, 2 * 2.0**-6),
        (lambda x: x * 0.5, 2 * 1.5),
        (lambda x: x * 0.1, (2 + 2) * 0.3),
        (lambda x: x / 2, (4 + 2) * 1.5),
        (f.exp, (6 + 4 * 3) * math.exp(3)),
        (lambda x: f.exp(x * 0.5), (3 + 6 + 4 * 1.5) * math.exp(1.5)),
        (f.log, 6 * math.log(3) + 6),
        (f.tanh, (6 + 8) * math.tanh(3) + 8),
        (lambda x: f.sum(f.concatenate([x, x])), 2 * 2 * 6 + 2 * 6),
        (lambda x: x @ x, (2 * (2 + 16) + 2 + 2) * 9),
    ],
)
def test_each_step_allows_what_the_manual_says(formula, units):
    assert np.ravel(formula(exact([[3]])).error)[0] == pytest.approx(units * U, rel=1e-4)


def test_a_zero_weight_silences_an_infinity_but_one_that_underflowed_does_not():
    y, x = exact([[0, -np.inf], [0, -200]]), exact([[0, -np.inf]] * 2)
    loss = f.sum(f.softmax(y) * f.log_softmax(x))
    assert loss.value.rough[0] == pytest.approx(0, abs=1e-100)
    assert np.isfinite(loss.error).tolist() == [True, False]


def test_overflow_of_the_accumulator_is_outside_the_domain_but_that_of_a_half_type_is_not():
    assert np.isinf(f.softmax(exact([[3e38, 0]]) / 0.5).error).all()
    assert np.isfinite(f.softmax(exact([[-3e38, 0]]) / 0.5).error).all()
    assert np.isfinite(f.softmax(exact([[10, 0]], "float16") / 1e-4).error).all()


def test_the_gradient_of_a_repeated_entry_adds_up():
    x = exact([1, 2, 3]).tracking()
    (dx,) = gradient([x[[2, 0, 2]]], [exact([10, 20, 30])], [x])
    assert dx.value.rough.tolist() == [20, 0, 40]


def test_a_product_that_underflows_float64_itself_keeps_an_error_beside_a_nan():
    tiny = exact([1e-300, np.nan], "float64")
    with np.errstate(all="ignore"):
        restored = tiny * tiny * 1e300
    assert restored.error[0] >= 1e-300


@pytest.mark.parametrize(("dtype", "gap", "g"), [("float64", 1000, 1e300), ("float32", 110, 1e30)])
def test_a_prefix_sums_gradient_may_lose_a_factor_that_underflows(dtype, gap, g):
    x = exact([[-gap, 0]], dtype).tracking()
    with np.errstate(all="ignore"):
        (dx,) = gradient([f.logcumsumexp(x)], [exact([[0, g]], dtype)], [x])
    assert dx.error[0, 0] >= math.exp(math.log(g) - gap)
