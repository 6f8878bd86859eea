"""Sound kernels pass the noise test, and each fails it once it is slightly wrong."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import softfuzz
from zoo import kernels
from zoo.plain_references import reference_of
from zoo.sound_pairs import SOUND

pytestmark = pytest.mark.usefixtures("one_search")

SLIGHTLY = {"float32": 1.0002, "float16": 1.02, "bfloat16": 1.1}
SAMPLED = [
    ("Sequential softmax", 3, "float32"),  # a plain loop loses tiny terms whole
    ("Backwards log_softmax_vjp", 4, "float32"),
    ("FastMath up softmax", 1, "float32"),
    ("Online cross_entropy", 2, "bfloat16"),
    ("LazyFlash mixed attention", 1, "float16"),
    ("SplitFlash up attention", 0, "float32"),
    ("Flash causal attention against sdpa", 3, "bfloat16"),
    ("Flash attention against steps", 4, "float32"),
    ("WrittenOut causal attention against sdpa", 0, "bfloat16"),
    ("Recomputed linear loss", 4, "float32"),
    ("InChunks linear loss", 0, "float16"),
    ("InTheDtype linear loss", 0, "float16"),
    ("OnePass kl_divergence", 0, "bfloat16"),
]


@pytest.mark.parametrize(("name", "level", "dtype"), SAMPLED)
def test_a_sound_kernel_passes_and_a_slightly_large_one_fails(name, level, dtype):
    (pair,) = (each for each in SOUND if each.name == name)
    torch.manual_seed(0)
    arguments = pair.drawn(level, dtype)
    got = pair.kernel(*arguments)
    softfuzz.assert_close(got, pair.reference, *arguments, grad=pair.grad)
    factor = 1.01 if level == 3 and dtype == "float32" else SLIGHTLY[dtype]
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close(got * factor, pair.reference, *arguments)


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [(torch.bfloat16, 1.02), (torch.float32, 1 + 1e-5), (torch.float64, 1 + 1e-13)],
)
def test_the_least_factor_seen_in_dense_attention(dtype, factor):
    torch.manual_seed(0)
    arguments = torch.randn(3, 1, 2, 256, 64).to(dtype)
    true = F.scaled_dot_product_attention(*arguments.double())
    softfuzz.assert_close(
        F.scaled_dot_product_attention(*arguments), F.scaled_dot_product_attention, *arguments
    )
    with pytest.raises(AssertionError, match="times the true value"):
        softfuzz.assert_close((true * factor).to(dtype), F.scaled_dot_product_attention, *arguments)


def test_tiny_values_have_noise_of_their_own():
    torch.manual_seed(0)
    x = (torch.randn(64, 200) * 5).bfloat16()
    got = x.softmax(-1)
    with pytest.raises(AssertionError, match="is 0, and should be"):
        softfuzz.assert_close(got * (got > 1e-12), reference_of("softmax"), x)


def test_a_float32_logsumexp_passes_on_realistic_logits_only():
    def absorbing(x):
        return (x - x.logsumexp(-1, True)).exp()

    torch.manual_seed(0)
    x = torch.randn(200, 9)
    softfuzz.assert_close(absorbing(x - 160), reference_of("softmax"), x - 160)
    softfuzz.assert_close(absorbing(x + 1e5), reference_of("softmax"), x + 1e5, grade="fused")
    with pytest.raises(AssertionError):
        softfuzz.assert_close(absorbing(x + 1e5), reference_of("softmax"), x + 1e5)


def test_a_search_sees_an_epsilon_and_confirms_no_fluke():
    options = {
        "reference": reference_of("softmax"),
        "dtype": "float32",
        "max_n": 5,
        "max_rows": 300,
    }
    sound = kernels.Sequential().kernel("softmax")
    (cell,) = softfuzz.check(sound, **options).run.cells
    assert (cell.verdict, cell.statistics.budget_used <= 1) == ("pass", True)
    assert softfuzz.check(lambda x: sound(x) * np.float32(1 - 1.5e-6), **options).findings


def test_dense_attention_as_an_op_is_held_to_its_noise_too():
    torch.manual_seed(0)
    arguments = torch.randn(3, 1, 2, 256, 64).bfloat16()
    got = F.scaled_dot_product_attention(*arguments)
    assert softfuzz.judge("attention", got, *arguments)
    assert not softfuzz.judge("attention", got * 1.04, *arguments)


@pytest.mark.parametrize(("seed", "level"), [(1, 0), (11, 3), (12, 3)])
def test_runs_that_cancel_exactly_by_luck_fail_no_flash_gradient(seed, level):
    """The first query sees one key, so its gradient is 0, and a flash kernel's nearly so."""
    (pair,) = (each for each in SOUND if each.name == "Flash causal attention against sdpa")
    torch.manual_seed(seed)
    q, k, v = pair.drawn(level, "float32")
    softfuzz.assert_close(pair.kernel(q, k, v), pair.reference, q, k, v, grad=True)
    leak = torch.zeros_like(q).index_fill(2, torch.tensor(0), 1e-3) * (q - q.detach())
    with pytest.raises(AssertionError, match=r"q\.grad.* should be 0"):
        softfuzz.assert_close(pair.kernel(q, k, v) + leak, pair.reference, q, k, v, grad=True)


def test_a_long_product_may_be_added_up_in_a_plain_loop():
    """Equal terms are each rounded the same way, so their errors do not cancel."""
    weights, values = torch.full((8, 200000), 1 / 200000), torch.ones(200000, 8)
    got = torch.from_numpy(np.cumsum(weights.numpy(), axis=1)[:, -1:]).expand(8, 8)
    assert (got - 1).abs().max() > 1e-3
    softfuzz.assert_close(got, torch.matmul, weights, values)
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close(got * 1.2, torch.matmul, weights, values)


@pytest.mark.parametrize(("least", "passes"), [(1.2e-38, True), (1e-30, False)])
@pytest.mark.usefixtures("verdict_only")
def test_a_gradient_may_flush_only_what_is_subnormal_before_its_cotangent(least, passes):
    class Flushing(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x.double())
            return x.logcumsumexp(-1)

        @staticmethod
        def backward(context, g):
            (x,) = context.saved_tensors
            slopes = (x[:, None, :] - x.logcumsumexp(-1)[:, :, None]).exp().tril()
            return (g[:, :, None] * slopes.where(slopes > least, 0)).sum(1).float()

    options = {"op": "logcumsumexp", "dtype": "float32", "max_n": 3, "max_abs": 100, "grad": True}
    limits = {"no_masks": True, "no_nan": True, "max_rows": 60, "framework": "torch"}
    reference = reference_of("logcumsumexp")
    assert softfuzz.check(Flushing.apply, reference=reference, **options, **limits).passed == passes
