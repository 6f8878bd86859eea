import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import softfuzz


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_zeros_pass_allclose_on_long_rows_but_not_here():
    x, reference = normal(4, 393216).sigmoid(), torch.nn.Softmax(dim=1)
    assert torch.allclose(torch.zeros_like(x), reference(x), atol=1e-4, rtol=1e-4)
    softfuzz.assert_close(reference(x), reference, x)
    with pytest.raises(AssertionError, match="1572864 of 1572864 values are wrong"):
        softfuzz.assert_close(torch.zeros_like(x), reference, x)


def test_a_failure_shows_the_worst_element_its_true_value_and_what_was_allowed():
    got = torch.full((2, 3, 4), 0.25)
    got[1, 2, 3], got[0, 0, 1] = 0.375, 0.26
    with pytest.raises(AssertionError) as raised:
        softfuzz.assert_close(got, lambda x: x.softmax(-1), torch.zeros(2, 3, 4))
    assert "got[1, 2, 3] is 0.375, and should be 0.25; float32 rounding explains" in str(
        raised.value
    )


def test_inputs_on_which_zeros_would_pass_do_not_pass():
    def divergence(x, y):
        return F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="sum")

    x = normal(3, 50).bfloat16()
    with pytest.raises(AssertionError, match=r"can't tell.*What would tell"):
        softfuzz.assert_close(divergence(x, x * 1.01), divergence, x, x * 1.01)


def test_values_where_the_reference_is_nan_are_reported_as_untested():
    x = torch.tensor([[0.0, 1], [-torch.inf, -torch.inf]])
    with pytest.warns(UserWarning, match="2 of the 4 values of got were not tested"):
        softfuzz.assert_close(x.softmax(-1).nan_to_num(), lambda x: x.softmax(-1), x)


def test_inside_float32_holds_a_wide_result_to_its_width():
    x, labels = normal(5, 9).bfloat16(), torch.arange(5)
    params = {"reduction": "none"}
    late = F.cross_entropy(x, labels, **params).float()
    softfuzz.assert_close(late, F.cross_entropy, x, labels, params=params)
    early = F.cross_entropy(x.float(), labels, **params)
    softfuzz.assert_close(early, F.cross_entropy, x, labels, params=params, inside="float32")
    with pytest.raises(AssertionError):
        softfuzz.assert_close(late, F.cross_entropy, x, labels, params=params, inside="float32")


def test_several_results_are_each_judged():
    x = normal(3, 5)

    def reference(x):
        return x.softmax(-1), x.logsumexp(-1)

    with pytest.raises(AssertionError, match=r"got\[1\]\[\d\] is"):
        softfuzz.assert_close((x.softmax(-1), x.amax(-1)), reference, x)
    with pytest.raises(AssertionError, match=r"Got shape \(3, 1\)"):
        softfuzz.assert_close((x.softmax(-1), x.logsumexp(-1, True)), reference, x)


def test_the_result_in_place_of_the_reference_is_explained():
    x = normal(3)
    with pytest.raises(softfuzz.UsageError, match="the function itself"):
        softfuzz.assert_close(x.softmax(0), x.softmax(0), x)


def softmax(x):
    return x.softmax(-1)


def failure(got, reference, *arguments, **options):
    with pytest.raises(AssertionError) as raised:
        softfuzz.assert_close(got, reference, *arguments, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    ("place", "pattern"),
    [
        ((..., slice(64, None)), "the last 3 of 67 along axis 2"),
        ((slice(None), slice(24, None)), "every position from 24 on along axis 1"),
        (2, "position 2 along axis 0"),
        ((..., slice(3, None, 8)), "one position in 8, from 3 on"),
        (..., "All 10720 values are 1.5 times the true value"),
    ],
)
def test_a_failure_tells_where(place, pattern):
    x = normal(4, 40, 67)
    got = softmax(x)
    got[place] *= 1.5
    assert pattern in failure(got, softmax, x)


def test_results_go_by_key_and_none_skips_one():
    def reference(x):
        return {"p": softmax(x), "more": (x.logsumexp(-1), x.mean())}

    x = normal(3, 5)
    softfuzz.assert_close({"more": (None, x.mean()), "p": softmax(x)}, reference, x)
    got = {"more": (x.amax(-1), None), "p": softmax(x)}
    assert failure(got, reference, x).startswith("got['more'][0][")
    assert "keys" in failure({"q": softmax(x), "more": None}, reference, x)


def test_nan_beside_a_finite_true_value_fails_though_the_reference_gives_it_too():
    def unshifted(x):
        return x.exp() / x.exp().sum(-1, keepdim=True)

    x = normal(3, 5) + 100
    softfuzz.assert_close(softmax(x), unshifted, x)
    assert "is NaN" in failure(unshifted(x), unshifted, x)
    assert "should be" in failure(softmax(x) * 1.001, unshifted, x)


def test_mostly_nan_is_no_pass():
    x = normal(4, 5).index_fill(0, torch.arange(3), -math.inf)
    assert "can't tell" in failure(softmax(x), softmax, x)


def test_an_integer_is_exact_unless_rounding_can_turn_it():
    def expert(x):
        return (x * 1.1).argmax(-1)

    x = torch.tensor([[1.0, 0.9961, -3], [0, 1, 2]]).bfloat16()
    softfuzz.assert_close(torch.tensor([1, 2]), expert, x)
    assert "got[0] is 2, and should be 0" in failure(torch.tensor([2, 2]), expert, x)
    assert "got[1] is 1, and should be 2" in failure(torch.tensor([0, 1]), expert, x)
    assert "got[0] is 1" in failure(torch.tensor([1, 2]), expert, x.float())


def test_a_comparison_that_rounding_can_turn_allows_either_branch():
    def reference(x):
        return torch.where(x * 3 > 1, x + 5, x)

    x = torch.tensor([1 / 3, 0.25, 2.0])
    for first in (x[0], x[0] + 5):
        softfuzz.assert_close(torch.tensor([first, 0.25, 7]), reference, x)
    assert "got[1] is 5.25" in failure(x + 5, reference, x)


def test_the_kernels_dtype_is_that_of_its_values_and_not_of_a_mask():
    def biased(x, bias):
        return softmax(x + bias)

    x, bias = normal(8, 100), torch.zeros(8, 100).bfloat16()
    assert "float32 rounding" in failure(softmax(x) * 1.003, biased, x, bias)
    w = normal(100, 9)
    with torch.autocast("cpu", torch.bfloat16):
        got = softmax((x @ w / 9).float())
        softfuzz.assert_close(got, lambda x, w: softmax((x @ w / 9).float()), x, w)
    assert "float32 rounding" in failure(got, lambda x, w: softmax(x @ w / 9), x, w)


class Head(torch.nn.Module):
    def __init__(self, share=1.0):
        super().__init__()
        self.weight, self.share = torch.nn.Parameter(normal(5, 7)), share

    def forward(self, x):
        weight = self.weight * self.share + self.weight.detach() * (1 - self.share)
        return (x @ weight.T).log_softmax(-1)


def test_gradients_of_arguments_and_of_another_instances_parameters():
    x, reference, kernel = normal(3, 7).requires_grad_(), Head(), Head()
    got = kernel(x)
    softfuzz.assert_close(got, reference, x, grad=True)
    assert x.grad is None
    assert kernel.weight.grad is None
    got.sum().backward()  # the graph is still there
    assert failure(Head(0.99)(x), reference, x, grad=True).startswith("weight.grad[")
    assert failure(kernel(x.detach()), reference, x, grad=True).startswith("x.grad[")
    assert "detached" in failure(got.detach(), reference, x, grad=True)


def test_an_unstable_backward_pass_of_the_reference_excuses_nothing():
    x = torch.full((1, 37), -1e8, requires_grad=True)
    top = x.detach().amax()
    softfuzz.assert_close((x - top).logsumexp(-1) + top, lambda x: x.logsumexp(-1), x, grad=True)
    assert "x.grad" in failure(x.logsumexp(-1), lambda x: x.logsumexp(-1), x, grad=True)


def test_the_fused_loss_among_the_examples_is_told_from_its_mutant():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fused_linear_loss.py"))
    torch.manual_seed(0)
    example["test_fused"]()
    arguments = example["examples"]()
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close(
            example["mean_of_means"](*arguments), example["reference"], *arguments
        )


def test_a_formula_needs_no_pytorch():
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import numpy as np, softfuzz
        x = np.array([[0, np.log(3)]], np.float32)
        softfuzz.assert_close(np.float32([[0.25, 0.75]]), softfuzz.formula.softmax, x)
    """
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


def test_a_factor_shows_in_one_value_whose_noise_is_under_its_floor():
    torch.manual_seed(0)
    h, w = torch.randn(64, 256).bfloat16(), (torch.randn(2048, 256) / 16).bfloat16()

    def loss(h, w):
        return torch.nn.functional.cross_entropy(h @ w.T, torch.arange(64))

    true = loss(h.double(), w.double())
    softfuzz.assert_close(true.bfloat16(), loss, h, w)
    with pytest.raises(AssertionError, match="times the true value"):
        softfuzz.assert_close((true * 1.015).bfloat16(), loss, h, w)
