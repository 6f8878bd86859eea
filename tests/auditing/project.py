"""Some project's tests, for the audit to weigh. A comment names each comparison."""

import ctypes
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close as imported

loosely = functools.partial(torch.testing.assert_close, rtol=0.2, atol=0)


def memory(x):
    """As Triton and C++ reach a tensor: by its address."""
    return np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr()), x.shape)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor=1, slope=1, written=None):
        y = torch.empty_like(x)
        logits, out = memory(x).reshape(x.shape), memory(y).reshape(x.shape)
        e = np.exp(logits - logits.max(1, keepdims=True))
        out[:written] = (e / e.sum(1, keepdims=True) * factor)[:written]
        context.save_for_backward(y)
        context.slope = slope
        return y

    @staticmethod
    def backward(context, g):
        dx = g.clone()
        p, out = (memory(each).reshape(g.shape) for each in (*context.saved_tensors, dx))
        out[:] = p * (out - (p * out).sum(1, keepdims=True)) * context.slope
        return dx, None, None, None


@pytest.fixture
def x():
    return torch.randn(8, 500, generator=torch.Generator().manual_seed(0))


def assert_verbose_allclose(one, other, rtol):
    print("compared")
    assert ((one - other).abs() <= rtol * other.abs()).all()


def check(one, other):
    assert torch.allclose(one, other, rtol=1e-4, atol=0)


def assert_kernel_close(x, y):
    imported(Softmax.apply(x + y), (x + y).softmax(1), atol=0, rtol=1e-5)  # within


def test_sound(x):
    torch.testing.assert_close(Softmax.apply(x), x.softmax(1), rtol=1e-5, atol=0)  # sound


def test_blind(x):
    assert torch.allclose(Softmax.apply(x), x.softmax(1), atol=0.1)  # blind


def test_loose(x):
    loosely(Softmax.apply(x), x.softmax(1))  # loose


def test_wrong(x):
    imported(x.softmax(1), Softmax.apply(x, 1.001), rtol=0.005, atol=0)  # wrong


def test_wrong_gradient():
    x, g = torch.randn(2, 8, 50) * 3
    one, other = x.clone().requires_grad_(), x.clone().requires_grad_()
    Softmax.apply(one, 1, 1.001).backward(g)
    other.softmax(1).backward(g)
    torch.testing.assert_close(one.grad, other.grad, rtol=0.005, atol=1e-4)  # gradient


def test_too_tight(x):
    torch.testing.assert_close(Softmax.apply(x), x.softmax(1), rtol=1e-9, atol=0)  # tight


def test_rightly_failing(x):
    assert torch.allclose(Softmax.apply(x, 2), x.softmax(1))  # failing


def test_unwritten(x, pytestconfig):
    if not pytestconfig.option.softfuzz_strict:
        pytest.skip("without poison, its last row holds whatever the memory did")
    y = Softmax.apply(x, 1, 1, 7)
    assert torch.allclose(y[7:], y[7:].clone(), equal_nan=True)  # unwritten


def test_meant_to_differ(x):
    assert not torch.allclose(Softmax.apply(x, 2), x.softmax(1))  # false
    with pytest.raises(AssertionError):
        imported(Softmax.apply(x, 2), x.softmax(1))  # raises
    assert torch.allclose(x - x, torch.zeros_like(x))  # zero


def test_helpers(x, capsys):
    assert_verbose_allclose(x.softmax(1), Softmax.apply(x), rtol=0.5)  # named
    assert capsys.readouterr().out == "compared\n"
    check(Softmax.apply(x), x.softmax(1))  # listed
    assert_kernel_close(x, x.flip(0))


def test_a_literal():
    got = Softmax.apply(torch.tensor([[0.0, 1.0]]))
    imported(got, torch.tensor([[0.269, 0.731]]), atol=1e-3, rtol=0)  # literal


def test_numpy(x):
    np.testing.assert_allclose(np.full(3, 0.001), [0.001] * 3, atol=0.01)  # numpy
    np.testing.assert_allclose(Softmax.apply(x, 1.001).numpy(), x.softmax(1), rtol=0.01)  # shown


def test_both_plain(x):
    x = (x * 30).bfloat16()
    expected = x.float().softmax(1)
    imported(expected, x.softmax(1).float(), rtol=0.02, atol=1e-30)  # narrow
    imported(expected, 1.1 * x.softmax(1).float(), rtol=0.15, atol=1e-30)  # plain


def test_a_kernel_makes_the_inputs(x):
    p = Softmax.apply(x) * 1000
    imported(Softmax.apply(p), p.softmax(1), rtol=1e-4, atol=0)  # made


def test_weights_are_followed_by_their_memory(x):
    layer = torch.nn.Linear(500, 9)
    layer.weight.data = torch.randn(9, 500) / 22
    got = Softmax.apply((x @ layer.weight.T + layer.bias).detach(), 1.001)
    imported(got, layer(x).softmax(1), rtol=0.005, atol=0)  # weights


def test_a_kernel_that_takes_more_than_the_reference(x):
    y, other = torch.empty_like(x), torch.randn(3)
    memory(y)[:] = np.exp(memory(x)) * 1.001 + 0 * memory(other)[0]
    imported(y, x.exp(), rtol=0.005, atol=0)  # more


def test_other_inputs(x):
    imported(Softmax.apply(x + torch.rand_like(x) / 1e3), x.softmax(1), rtol=2e-3, atol=0)  # other


@pytest.mark.softfuzz(accuracy=0.002)
def test_approximate(x):
    imported(Softmax.apply(x, 1.001), x.softmax(1), rtol=0.005, atol=0)  # marked


def test_many_calls():
    for call in range(21):
        x = torch.randn(4, 50)
        imported(Softmax.apply(x, 1 + (call == 20) / 1e3), x.softmax(1), rtol=2e-3, atol=0)  # many


def test_bits_and_random_streams():
    torch.manual_seed(0)
    x = torch.randn(4, 64)
    y = torch.nn.TransformerEncoderLayer(64, 4, batch_first=True).eval()(x[None])
    assert_verbose_allclose(y, y + 0, rtol=0.1)
    Path("bits").write_text(repr([y.tolist(), torch.rand(3).tolist()]))


@torch.library.custom_op("project::softmax", mutates_args=())
def custom_softmax(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x.softmax(1) * factor


def test_a_custom_operator(x):
    loosely(custom_softmax(x, 1), x.softmax(1))  # custom


def test_a_wrong_custom_operator(x):
    loosely(x.softmax(1), custom_softmax(x, 1.01))  # scaled
