"""For each rule of the noise, a sound kernel that passes with it, and that fails without it."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import softfuzz
from softfuzz.noise import rules
from zoo.sound_pairs import SOUND


def close(got, reference, *arguments, **options):
    """As a function of a factor on the result."""
    return lambda factor: softfuzz.assert_close(got * factor, reference, *arguments, **options)


def from_the_zoo(name, level, dtype):
    (pair,) = (each for each in SOUND if each.name == name)
    arguments = pair.drawn(level, dtype)
    return close(pair.kernel(*arguments), pair.reference, *arguments, grad=pair.grad)


def in_a_loop(terms):
    return torch.from_numpy(np.cumsum(terms.numpy(), -1)[..., -1])


def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def by_ring(q, k, v):
    blocks = zip((q @ k.mT).split(4, -1), v.split(4), strict=True)
    (a, lse), *rest = ((x.softmax(-1) @ y, x.logsumexp(-1, True)) for x, y in blocks)
    for b, other in rest:
        a, lse = a - (other - lse).sigmoid() * (a - b), lse - F.logsigmoid(lse - other)
    return a


def rounded_on_the_way_in():
    x, bias = torch.randn(8, 100).bfloat16() - 8, 8 + torch.randn(100)
    return close(x + bias.bfloat16(), torch.add, x, bias)


def scaled_for_a_fast_function():
    x = 60 + 20 * torch.rand(1000)
    return close(torch.exp2(x * math.log2(math.e)), torch.exp, x)


def from_running_totals():
    def by_token(x, logs):
        states = [x[0]]
        for log in logs[1:]:
            states.append(states[-1] * log.exp())
        return torch.stack(states)

    x, logs = torch.randn(8, 50), -torch.rand(8, 50) - 3
    totals = logs.cumsum(0) - 200  # at the end of a chunk
    return close(x[0] * (totals - totals[0]).exp(), by_token, x, logs)


def never_below_zero():
    def reference(x):
        return (1 - x.softmax(-1)) ** 1.5

    x = torch.tensor([[0.0, 30.0]]) + torch.randn(20, 2)
    return close(reference(x) + 0, reference, x)


def off_near_zero():
    x = torch.randn(1000) / 1000
    return close(1 - 2 / ((2 * x).exp() + 1), torch.tanh, x)


def approximate():
    def reference(x, v):
        return x.softmax(-1) @ v

    x, v = torch.randn(2, 64, 64)
    e = x.exp() * (1 + 4e-4 * torch.sin(1e3 * x))
    return close(e / e.sum(-1, True) @ v, reference, x, v, accuracy=2e-3)


def with_unknown_steps_inside():
    x = torch.randn(8, 100) + 30
    centred = x - x.mean(-1, True)
    got = centred * centred.square().mean(-1, True).add(1e-5).rsqrt()
    return close(got, lambda x: F.layer_norm(x, (100,)), x)


def in_a_plain_loop():
    x = torch.full((4, 20000), 0.1)
    return close(in_a_loop(x), lambda x: x.sum(-1), x)


def from_saved_results():
    return from_the_zoo("Flash causal attention against sdpa", 4, "float16")


def through_a_logsumexp():
    x = torch.randn(50, 20) + 150
    return close((x - x.logsumexp(-1, True)).exp(), lambda x: x.softmax(-1), x)


def in_a_matrix_unit():
    q, k = torch.randn(2, 64, 64).bfloat16()
    return close(q * 0.3 @ k.T, lambda q, k: q @ k.T * 0.3, q, k)


def products_in_a_plain_loop():
    a, b = torch.full((16, 20000), 0.1), torch.ones(20000, 16)
    return close(in_a_loop(a)[:, None].expand(16, 16), torch.matmul, a, b)


def cut_short():
    a, b = torch.randn(2, 64, 64)
    in_tf32 = ((x.view(torch.int32) & -(2**13)).view(torch.float32) for x in (a, b))
    return close(torch.matmul(*in_tf32), torch.matmul, a, b, inside="tf32")


def stored_scaled_down():
    """A key with a tiny weight is large in a channel that the queries do not use."""
    q = torch.stack([1 + torch.rand(64) / 8, torch.zeros(64)], 1).half().requires_grad_()
    k, v = torch.tensor([[0, 0], [-180, 1000]]).half(), torch.eye(2).half()
    got = (q @ k.T / 16).softmax(-1) @ v
    return close(got, lambda q, k, v: attention(q / 16, k, v), q, k, v, grad=True)


def with_terms_flushed():
    a, b = torch.rand(8, 1000) * 1e-18, torch.rand(1000, 8) * 1e-18
    terms = a[:, :, None] * b
    return close(terms.where(terms >= 2.0**-126, 0).sum(1), torch.matmul, a, b)


def in_float8_sums():
    a, b = torch.randn(2, 16, 1024).to(torch.float8_e4m3fn)
    total = torch.zeros(16, 16)
    for x, y in zip(a.float().split(32, 1), b.float().split(32, 1), strict=True):
        total = ((total + x @ y.T).view(torch.int32) + 2**9 & -(2**10)).view(torch.float32)
    return close(total, lambda a, b: a.float() @ b.float().T, a, b)


def rounded_apart():
    def through_its_log(x):
        z = x / 0.7
        top = z.amax(-1, True).detach()
        return (z - (top + (z - top).exp().sum(-1, True).log())).exp()

    def gradient(softmax, x, g):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(softmax(x), x, g)[0]

    def reference(x, g):
        return gradient(lambda x: (x / 0.7).softmax(-1), x, g)

    # Where p is a half, an error that both uses of it share cancels.
    x, g = torch.full((1, 2), 1000.0), torch.tensor([[0.0, -1.0]])
    return close(gradient(through_its_log, x, g), reference, x, g)


def merged_by_differences():
    q, k, v = torch.ones(1, 1), torch.tensor([[0.0]] * 4 + [[12.0]] * 4), torch.eye(8)
    return close(by_ring(q, k, v), attention, q, k, v, grade="fused")


def with_merged_logsumexps():
    q, k, v = torch.rand(50, 1) + 1, torch.randn(12, 1), torch.eye(12)
    k[:4] = -2000
    return close(by_ring(q, k, v), attention, q, k, v, grade="fused")


def with_ties_going_any_way():
    x, values = torch.zeros(30, 2), torch.rand(30, 2) / 10 + 1
    return close(values[:, 1:], lambda x, values: values.gather(1, x.argmax(1, True)), x, values)


def name_of(rule):
    return (rule.before or rule.after).__name__


@pytest.mark.parametrize("rule", rules.RULES, ids=name_of)
def test_a_sound_kernel_needs_the_rule_and_a_wrong_one_fails_with_it(rule, monkeypatch):
    monkeypatch.setattr("softfuzz.judging.blaming.cause_of", lambda *given: {})
    torch.manual_seed(0)
    judge = globals()[name_of(rule)]()
    with warnings.catch_warnings(action="error"):
        judge(1)
        with pytest.raises(AssertionError, match="should be"):
            judge(1.2)
        monkeypatch.setattr(rules, "RULES", [each for each in rules.RULES if each is not rule])
        with pytest.raises((AssertionError, UserWarning), match=r"should be|not tested"):
            judge(1)


@pytest.mark.parametrize(
    ("reference", "kernel"),
    [
        (F.softplus, lambda x: (1 + x.exp()).log()),
        (F.logsigmoid, lambda x: x.clamp(max=0) - (1 + (-x.abs()).exp()).log()),
        (F.elu, lambda x: x.where(x > 0, x.exp() - 1)),
    ],
)
def test_a_function_may_be_written_as_it_is_defined(reference, kernel):
    x = torch.linspace(-2.6, 2.6, 1000) ** 3
    softfuzz.assert_close(kernel(x), reference, x)
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close(kernel(x) + 1e-5, reference, x)


def test_a_reference_that_asks_for_log1p_is_held_to_it():
    x = torch.linspace(-18, 0, 100)
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close((1 + x.exp()).log(), lambda x: x.exp().log1p(), x)
