"""A norm whose epsilon is not the reference's."""

import pytest
import torch
import torch.nn.functional as F

import softfuzz

pytestmark = pytest.mark.usefixtures("one_search")


def rms(x, epsilon=1e-5):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)


def after_the_root(x):
    return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-5)


def layer_norm(x, epsilon=1e-5):
    return F.layer_norm(x, x.shape[-1:], eps=epsilon)


def check(kernel, reference):
    like = (torch.randn(4, 24, generator=torch.manual_seed(0)).bfloat16(),)
    options = {"reference": reference, "like": like, "framework": "torch", "quick": True}
    return softfuzz.check(lambda x: kernel(x.double()).to(x.dtype), **options)


@pytest.mark.parametrize(
    ("kernel", "reference", "words"),
    [
        (after_the_root, rms, "added after the root"),
        (rms, after_the_root, "added under the root"),
        (lambda x: layer_norm(x, 1e-4), layer_norm, "multiplied by about 10"),
        (F.normalize, lambda x: F.normalize(x, eps=1e-6), "the epsilon in"),
    ],
)
def test_it_fails_in_bfloat16_and_is_named(kernel, reference, words):
    (finding,) = check(kernel, reference).findings
    assert finding.cause == "epsilon-or-clip"
    assert words in finding.mistake


def test_the_same_epsilon_passes():
    assert check(lambda x: rms(x - x.mean(-1, keepdim=True)), layer_norm).passed


def test_assert_close_tells_an_epsilon_from_a_factor():
    x = torch.randn(8, 96, generator=torch.manual_seed(0))
    with pytest.raises(AssertionError, match="likely cause: epsilon-or-clip"):
        softfuzz.assert_close(layer_norm(x, 1e-6), layer_norm, x)
    with pytest.raises(AssertionError, match="likely cause: wrong-factor"):
        softfuzz.assert_close(0.96 * rms(x).bfloat16(), rms, x.bfloat16())
