"""References that are written with softfuzz.formula."""

import mpmath
import numpy as np
import pytest
import torch

import softfuzz
from softfuzz import formula as f


@pytest.mark.parametrize(
    "index",
    [
        np.s_[1, ::-2],
        np.s_[:, [2, 0], None, -1],
        np.s_[[0, 1], :, [[3], [1]]],
        np.s_[np.array([[True, False, True], [False, True, True]])],
    ],
)
def test_a_formula_indexes_as_numpy_does(index):
    x = np.arange(1.0, 25).reshape(2, 3, 4)
    softfuzz.assert_close(np.exp(x[index]), lambda x: f.exp(x[index]), x)


@pytest.mark.parametrize(
    ("step", "exact"),
    [
        (f.log1p, mpmath.log1p),
        (f.expm1, mpmath.expm1),
        (f.erf, mpmath.erf),
        (f.cos, mpmath.cos),
        (f.sqrt, mpmath.sqrt),
        (lambda x: (-x) ** -3, lambda x: (-x) ** -3),
        (lambda x: f.xlogy(x, x), lambda x: x * mpmath.log(x)),
        (f.sigmoid, mpmath.sigmoid),
        (lambda x: f.log_sigmoid(-x), lambda x: -mpmath.log1p(mpmath.exp(x))),
    ],
)
def test_a_step_holds_float64_to_its_last_digits(step, exact):
    x = np.array([1e-12, 0.3, 1.5, 20])
    with mpmath.workprec(100):
        true = np.array([float(exact(mpmath.mpf(each))) for each in x])
    softfuzz.assert_close(true, step, x)
    with pytest.raises(AssertionError):
        softfuzz.assert_close(true * (1 + 1e-13), step, x)


def test_log1p_is_not_log_of_one_more():
    x = np.float32([1e-6, 0.5])
    with pytest.raises(AssertionError, match=r"got\[0\]"):
        softfuzz.assert_close(np.log(1 + x), f.log1p, x)


def test_a_formula_too_large_for_its_budgets_is_judged_in_pieces():
    x = np.zeros((150, 20000), np.float32)

    def loss(x, labels):
        return -f.mean(f.take(f.log_softmax(x), labels))

    softfuzz.assert_close(np.float32(np.log(20000)), loss, x, np.arange(150))
    with pytest.raises(AssertionError):
        softfuzz.assert_close(np.float32(np.log(20100)), loss, x, np.arange(150))


# Each step of a formula, beside PyTorch's own.
TWINS = {
    "where": (lambda x, y: f.where(x > y, x * x, -y), lambda x, y: torch.where(x > y, x * x, -y)),
    "logic": (
        lambda x, y: f.where((x < 0) & ~(y >= 0) | (x > 1), x, 2 * y),
        lambda x, y: torch.where((x < 0) & ~(y >= 0) | (x > 1), x, 2 * y),
    ),
    "clamp": (lambda x, y: f.clamp(x, -0.5, 1) * abs(y), lambda x, y: x.clamp(-0.5, 1) * abs(y)),
    "extremes": (
        lambda x, y: f.amax(x, 0) * f.amin(y, 0),
        lambda x, y: x.amax(0) * y.amin(0),
    ),
    "logaddexp": (f.logaddexp, torch.logaddexp),
    "cumsum": (lambda x, y: f.cumsum(f.sin(x) * y, 0), lambda x, y: (x.sin() * y).cumsum(0)),
    "stack": (lambda x, y: f.stack([x, 2**y], 0), lambda x, y: torch.stack([x, 2**y])),
    "detach": (
        lambda x, y: (x * f.detach(y)).T @ (1 / (3 + y * y)),
        lambda x, y: (x * y.detach()).T @ (1 / (3 + y * y)),
    ),
}


@pytest.mark.parametrize(("formula", "twin"), TWINS.values(), ids=TWINS)
def test_a_step_and_its_gradient_hold_pytorchs_own(formula, twin):
    x, y = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0)).unbind()
    x, y = x.requires_grad_(), y.requires_grad_()
    softfuzz.assert_close(twin(x, y), formula, x, y, grad=True)
    with pytest.raises(AssertionError, match=r"got\["):
        softfuzz.assert_close(twin(x, y) * 1.001, formula, x, y)
    steeper = twin(x + (x - x.detach()) / 1000, y)
    with pytest.raises(AssertionError, match=r"x\.grad|input\.grad|a\.grad"):
        softfuzz.assert_close(steeper, formula, x, y, grad=True)


def test_a_comparison_that_rounding_can_turn_may_go_either_way():
    x = np.float32([0.1, 5])

    def step(x):
        return f.where(x * 3 > 0.3, x, -x)

    for first in (x[0], -x[0]):
        softfuzz.assert_close(np.float32([first, 5]), step, x)
    with pytest.raises(AssertionError, match=r"got\[1\]"):
        softfuzz.assert_close(-x, step, x)
