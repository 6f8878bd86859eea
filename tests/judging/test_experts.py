"""Mixtures of experts, whose shapes depend on a router's near ties."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import softfuzz

EXPERTS, WIDTH = 4, 16


class Looped(nn.Module):
    """It can only be called, since the router gives its shapes."""

    def __init__(self, dtype, leak=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.gate = nn.Parameter(torch.randn(WIDTH, EXPERTS).to(dtype) / 4)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH).to(dtype) / 4)
        self.leak = leak  # into the gradient of the router's weights

    def routed(self, x):
        p, chosen = (x @ self.gate).softmax(-1).topk(2)
        return p + self.leak * (p - p.detach()), chosen

    def forward(self, x):
        (p, chosen), y = self.routed(x), torch.zeros_like(x)
        for expert, weights in enumerate(self.experts):
            tokens, rank = torch.where(chosen == expert)
            y.index_add_(0, tokens, x[tokens] @ weights * p[tokens, rank, None])
        return y


class Grouped(Looped):
    def forward(self, x):
        p, chosen = self.routed(x)
        experts, order = chosen.flatten().sort(stable=True)
        ends = (experts[:, None] <= torch.arange(EXPERTS)).sum(0, dtype=torch.int32)
        rows = F.grouped_mm(x[order // 2], self.experts, offs=ends)
        return torch.zeros_like(x).index_add(0, order // 2, rows * p.flatten()[order, None])


@pytest.fixture(autouse=True)
def _without_causes(monkeypatch):
    monkeypatch.setattr("softfuzz.judging.blaming.cause_of", lambda *given: {})
    with warnings.catch_warnings(action="ignore"):  # of the tokens that nearly tie
        yield


@pytest.mark.parametrize("reference", [Looped, Grouped])
@pytest.mark.parametrize(("dtype", "leak"), [(torch.float32, 1e-3), (torch.bfloat16, 0.5)])
def test_either_form_is_a_reference_for_the_gradients(reference, dtype, leak):
    sound, leaking = Looped(dtype), Looped(dtype, leak)
    x = torch.randn(24, WIDTH).to(dtype).requires_grad_()
    softfuzz.assert_close(sound(x), reference(dtype), x, grad=True)
    with pytest.raises(AssertionError, match=r"gate\.grad"):
        softfuzz.assert_close(leaking(x), reference(dtype), x, grad=True)


def test_a_near_tie_may_turn_in_a_model_that_takes_only_tokens():
    model = Looped(torch.bfloat16)
    table, tokens = torch.randn(2000, WIDTH).bfloat16(), torch.arange(2000)
    exact = (table.double() @ model.gate.double()).topk(2).indices
    assert not model.routed(table)[1].sort().values.equal(exact.sort().values)
    got = model(table)
    softfuzz.assert_close(got, lambda tokens: model(table[tokens]), tokens)
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close(got * 1.05, lambda tokens: model(table[tokens]), tokens)


def test_an_expert_may_get_no_token():
    def reference(x, weights, biases, chosen):
        parts = (F.linear(x[chosen == at], weights[at], biases[at]) for at in range(3))
        return torch.cat(list(parts)).softmax(-1)

    torch.manual_seed(0)
    floats = [torch.randn(shape, requires_grad=True) for shape in ((6, 8), (3, 8, 8), (3, 8))]
    arguments = *floats, torch.tensor([0, 2] * 3)
    softfuzz.assert_close(reference(*arguments), reference, *arguments, grad=True)
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close(reference(*arguments) * 1.001, reference, *arguments, grad=True)


def test_a_scan_takes_grouped_products_to_float64():
    result = softfuzz.scan(Grouped(torch.float32), torch.randn(24, WIDTH))
    assert result.passed
    assert 0 < result.output_error < 1e-6


@pytest.mark.parametrize("winner", [0, 15])
def test_every_tie_may_go_to_the_same_expert(winner):
    def load(scores, costs):
        return costs.new_zeros(16).index_add(0, scores.argmax(-1), costs)

    scores, costs = torch.zeros(1000, 16), torch.rand(1000)
    scores[:500, 7] = 1
    got = costs.new_zeros(16)
    got[7], got[winner] = costs[:500].sum(), costs[500:].sum()
    softfuzz.assert_close(got, load, scores, costs)
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close(got * 100, load, scores, costs)


@pytest.mark.parametrize(("chosen", "size"), [((0, 1), 0), ((3, 1), 0), ((0, 1), 3e-8)])
def test_a_token_near_zero_may_go_to_any_experts(chosen, size):
    def reference(x, gate, biases):
        p, experts = (x @ gate).softmax(-1).topk(2)
        y = x.clone()
        for expert, bias in enumerate(biases):
            tokens, rank = torch.where(experts == expert)
            y.index_add_(0, tokens, bias * p[tokens, rank, None])
        return y

    torch.manual_seed(0)
    x, gate, biases = (
        torch.randn(8, WIDTH),
        torch.randn(WIDTH, EXPERTS),
        torch.randn(EXPERTS, WIDTH),
    )
    x[5] *= size
    got = reference(x, gate, biases)
    got[5] = biases[chosen, :].sum(0) / EXPERTS
    softfuzz.assert_close(got, reference, x, gate, biases)
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close(got * 1.001, reference, x, gate, biases)


def test_breaking_ties_does_not_move_a_threshold():
    def reference(x):
        return x.where(x >= x.topk(3).values[-1].item(), -torch.inf).softmax(-1)

    x = torch.randn(50, generator=torch.manual_seed(0))
    softfuzz.assert_close(reference(x), reference, x)
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close(reference(x) * 1.001, reference, x)
