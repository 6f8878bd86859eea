import math

import numpy as np
import pytest
from hypothesis import given

import softfuzz
from softfuzz.core.dtypes import FORMATS
from softfuzz.implementations.builtin import accurate, stable
from zoo import kernels

INF, NAN = math.inf, math.nan


def f32(values):
    return np.array(values, np.float32, ndmin=2)


def test_zeros_fail_where_allclose_passes_them():
    x = np.zeros((1, 131072), np.float16)
    assert np.allclose(np.zeros_like(x), 1 / x.size, rtol=1e-3, atol=1e-5)
    assert not softfuzz.judge("softmax", np.zeros_like(x), x).passed


@pytest.mark.parametrize(
    ("dtype", "x", "got", "ulps"),
    [
        ("float32", [0, 0], [0.5 + 2**-23, 0.5], [2, 0]),
        ("float32", [0, -200], [1 - 2**-24, 0], [1, 0]),  # the true value is just below 1
        ("float32", [0, -INF], [1 - 2**-24, 2**-149], [0.5, 1]),
        ("float64", [0, -200], [1 - 2**-53, math.exp(-200)], [1, 0.5]),
        ("float64", [0, -745], [1, 0], [0, math.exp(1074 * math.log(2) - 745)]),
    ],
)
def test_ulps_use_the_spacing_at_the_true_value(dtype, x, got, ulps):
    judged = softfuzz.judge("softmax", np.array([got], dtype), np.array([x], dtype))
    assert judged.ulps[0, 0] == pytest.approx(ulps[0], abs=1e-3)
    assert judged.ulps[0, 1] == pytest.approx(ulps[1], abs=0.5 if ulps[1] == 0.5 else 1e-3)


def test_the_budget_of_a_tie_follows_the_documented_formula():
    u = 2.0**-24
    call, last = 6 * u, 4 * u
    normaliser = 0.5 * call + 2 * u + call
    judged = softfuzz.judge("softmax", f32([0.5 + 2 * u] * 2), f32([7, 7]))
    budgets = [0.5 * (normaliser + last), 0.5 * (call + normaliser + last)]
    assert judged.budget_used[0] == pytest.approx([2 * u / budget for budget in budgets], 1e-4)


@pytest.mark.parametrize(
    ("op", "arguments", "right", "wrong"),
    [
        ("softmax", [[0, -INF]], [1, 0], [1, 1e-30]),
        ("log_softmax", [[0, -INF]], [0, -INF], [0, -3e38]),
        ("log_softmax", [[3e38, -3e38]], [0, -INF], [0, NAN]),
        ("softmax", [[0, NAN]], [NAN, NAN], [1, NAN]),
        ("logsumexp", [[-INF, -INF]], [-INF], [NAN]),
        ("logsumexp", [[0, INF]], [INF], [NAN]),
        ("logsumexp", [[INF, NAN]], [NAN], [INF]),
        ("cross_entropy", [[0, -INF], 1], [INF], [3e38]),
        ("cross_entropy_grad", [[0, -INF], 1], [1, -1], [1, 0]),
        ("soft_cross_entropy", [[0, 0, -INF], [1, 0, 0]], [math.log(2)], [NAN]),
        ("masked_softmax", [[-2e9, 3e38], [True, False]], [1, 0], [0, 1]),
    ],
)
def test_special_values_are_enforced(op, arguments, right, wrong):
    arrays = [f32(arguments[0]), *(np.array([side]) for side in arguments[1:])]
    assert softfuzz.judge(op, f32(right), *arrays).passed
    assert not softfuzz.judge(op, f32(wrong), *arrays).passed


@pytest.mark.parametrize("row", [[-INF, -INF], [0, INF]])
def test_a_special_row_is_free_but_its_neighbour_is_not(row):
    x = f32([row, [0, 0]])
    assert softfuzz.judge("softmax", f32([[NAN, NAN], [0.5, 0.5]]), x).passed
    assert softfuzz.judge("softmax", f32([[0, 0], [0.5, 0.5]]), x).passed
    assert not softfuzz.judge("softmax", f32([[0, 0], [NAN, NAN]]), x).passed


def test_a_long_row_may_be_scaled_but_not_reshaped():
    x = np.zeros((1, 131072), np.float32)
    scaled = np.full_like(x, 1.005 / x.size)
    assert softfuzz.judge("softmax", scaled, x).passed
    scaled[0, 5] = 1 / x.size
    assert not softfuzz.judge("softmax", scaled, x).passed


def test_a_sum_that_absorbs_every_term_is_stable_but_not_accurate():
    x = f32([0] + [-16.65] * 131071)
    got = kernels.Sequential().kernel("softmax")(x)
    assert got[0, 0] == 1
    assert softfuzz.judge("softmax", got, x).passed
    assert not softfuzz.judge("softmax", got, x, grade="accurate").passed


def test_the_accurate_grade_wants_tiny_results_right():
    x = f32([0, -50])
    assert not softfuzz.judge("log_softmax", stable.log_softmax(x), x, grade="accurate").passed
    assert softfuzz.judge("log_softmax", accurate.log_softmax(x), x, grade="accurate").passed


class Clamped(kernels.Textbook):
    def exp(self, shifted):
        return np.exp(np.maximum(shifted, -87.3))


class ExpInHalf(kernels.Textbook):
    def exp(self, shifted):
        return np.exp(shifted).astype(np.float16).astype(np.float32)


def torch_vjp(x, g):
    import torch

    logits = torch.tensor(x, requires_grad=True)
    return torch.autograd.grad(logits.softmax(-1), logits, torch.tensor(g))[0]


def jax_vjp(name):
    def run(x, g):
        import jax

        return jax.vjp(getattr(jax.nn, name), x)[1](g)[0]

    return run


@pytest.mark.parametrize(
    ("kernel", "op", "dtype", "x", "g"),
    [
        (torch_vjp, "softmax_vjp", "f4", [0, -0.05, -103.9], [0, 0, 1e10]),
        (ExpInHalf().kernel("softmax_vjp"), "softmax_vjp", "f2", [0, -0.05, -17.3], [0, 0, 1024]),
        (Clamped().kernel("softmax_vjp"), "softmax_vjp", "f4", [0, -200], [0, 4]),
        (
            Clamped().kernel("log_softmax_vjp"),
            "log_softmax_vjp",
            "f4",
            [0, 0, 0, 0, -200],
            [2**30, 64, -(2**30), -64, 0],
        ),
        (jax_vjp("softmax"), "softmax_vjp", "f4", [0] * 8 + [-83.2] * 16, [0] * 8 + [1] * 16),
        (jax_vjp("log_softmax"), "log_softmax_vjp", "f4", [0] + [-50] * 3, [0] + [1e-38] * 3),
    ],
)
def test_sound_gradients_pass_at_the_edge_of_underflow(kernel, op, dtype, x, g):
    x, g = np.array([x], dtype), np.array([g], dtype)
    assert softfuzz.judge(op, kernel(x, g), x, g).budget_used.max() <= 1


@pytest.mark.parametrize("dtype", FORMATS)
@given(data=softfuzz.strategies.st.data())
def test_the_strategies_give_valid_rows_on_which_a_sound_kernel_passes(dtype, data):
    x = data.draw(softfuzz.strategies.logits(dtype))
    assert (x.dtype.name, x.ndim) == (dtype, 2)
    assert np.isfinite(x.astype(float).max(axis=1)).all()
    stored_only = x.itemsize == 1  # nothing is computed in float8
    got = kernels.Textbook().kernel("softmax")(x.astype(np.float32) if stored_only else x)
    assert softfuzz.judge("softmax", got.astype(x.dtype), x).passed
    assert not softfuzz.judge("softmax", np.full_like(x, 2), x).passed


def test_any_rank_is_judged_over_its_last_axis():
    x = np.random.default_rng(0).standard_normal((2, 3, 4))
    assert softfuzz.judge("softmax", stable.softmax(x), x).ulps.shape == (2, 3, 4)
    assert softfuzz.judge("logsumexp", np.log(np.exp(x).sum(-1)), x).passed


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("softmax", [1.0], [[0.0]], [0]), r"takes \(x\)"),
        (("softmax", [1.0, 1.0], [[0.0], [0.0]]), "pass --op logsumexp"),
        (("cross_entropy", [1.0], [[0.0, 0.0]], [2]), "labels run from 2 to 2"),
        (("softmax_vjp", [[1.0]], [[0.0]], [[0.0, 1.0]]), r"but got x \(1, 1\), g \(1, 2\)"),
        (("sofmax", [[1.0]], [[0.0]]), "Did you mean 'softmax'"),
        (("softmax", [[]], [[]]), "0 values"),
        (("softmax", [[1.0]], [[1.0], [1.0, 2.0]]), "not an array"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(softfuzz.UsageError, match=message):
        softfuzz.judge(*call)
