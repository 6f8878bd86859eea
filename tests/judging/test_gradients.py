import copy

import pytest
import torch
from torch import nn

import softfuzz


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(6, 8, requires_grad=True)


def mixed(a, b):
    return (a @ b.T).softmax(-1), a.logsumexp(-1)


def test_each_argument_is_an_input_of_its_own(x):
    for other in (x, x / 2):
        softfuzz.assert_close(mixed(x, other), mixed, x, other, grad=True)
    with pytest.raises(AssertionError, match="grad"):
        softfuzz.assert_close(mixed(x, x.detach()), mixed, x, x, grad=True)


def test_a_detached_result_fails(x):
    weights, totals = mixed(x, x)
    with pytest.raises(AssertionError):
        softfuzz.assert_close((weights, totals.detach()), mixed, x, x, grad=True)


def test_buffers_and_gradients_stay_as_they_were(x):
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Softmax(-1))
    got = model(x)
    before = copy.deepcopy(model.state_dict())
    softfuzz.assert_close(got, model, x, grad=True)
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
    assert [each.grad for each in (x, *model.parameters())] == [None] * 3


@pytest.mark.parametrize("swapped", [False, True])
def test_parameters_with_equal_values_are_told_apart(x, swapped):
    reference = nn.Sequential(nn.LayerNorm(8), nn.Softmax(-1), nn.LayerNorm(8))
    first, _, last = copy.deepcopy(reference)
    hidden = first.bias + first.weight * nn.functional.layer_norm(x, (8,))
    scale = last.weight.detach() + 2 * (last.weight - last.weight.detach())
    got = nn.functional.layer_norm(
        hidden.softmax(-1), (8,), scale if swapped else last.weight, last.bias
    )
    if not swapped:
        return softfuzz.assert_close(got, reference, x, grad=True)
    with pytest.raises(AssertionError, match="weight"):
        softfuzz.assert_close(got, reference, x, grad=True)


def test_a_mistake_in_the_call_gets_a_message(x):
    got = x.softmax(-1)
    with pytest.raises(softfuzz.UsageError, match="takes no atol"):
        softfuzz.assert_close(got, nn.Softmax(-1), x, atol=1e-3)
    got.sum().backward()
    with pytest.raises(softfuzz.UsageError, match="backward"):
        softfuzz.assert_close(got, nn.Softmax(-1), x, grad=True)
    with pytest.raises(softfuzz.UsageError, match="give the kernel a copy"):
        softfuzz.assert_close(x.detach().exp_(), torch.exp, x.detach())
