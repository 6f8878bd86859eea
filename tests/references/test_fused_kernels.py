"""The search against a reference, on the kernels that stand beside a softmax."""

import math

import pytest
import torch
import torch.nn.functional as F

import softfuzz


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def cause(got, reference, *arguments):
    with pytest.raises(AssertionError) as failure:
        softfuzz.assert_close(got, reference, *arguments)
    return str(failure.value).partition("likely cause: ")[2]


@pytest.mark.parametrize("in_one_pass", [False, True])
def test_what_meets_a_variance_gets_a_common_offset(in_one_pass):
    def kernel(x, w):
        centred = x - x.mean(-1, True)
        squares = x.square() - x.mean(-1, True).square() if in_one_pass else centred.square()
        return centred * (squares.mean(-1, True) + 1e-5).rsqrt() * w

    like = torch.randn(3, 60), torch.randn(60)
    result = softfuzz.check(
        kernel, reference=lambda x, w: F.layer_norm(x, (60,), w), like=like, quick=True
    )
    assert result.passed != in_one_pass


def test_an_exponent_keeps_its_sign_and_a_range_bounds_the_rest():
    seen = []

    def gated(x, w, gate):
        return x * gate.exp() @ w

    def kernel(*arguments):
        seen.append([(float(each.min()), float(each.max())) for each in arguments])
        return gated(*arguments)

    like = torch.randn(4, 6).half(), torch.randn(6, 3).half(), -3 * torch.rand(4, 6).half()
    options = {"reference": gated, "like": like, "range": {"w": (-0.1, math.inf)}}
    assert softfuzz.check(kernel, framework="torch", **options).passed
    (least_x, least_w, _), (_, most_w, most_gate) = (
        torch.tensor(seen).aminmax(dim=0)[0][:, 0],
        torch.tensor(seen).amax(0)[:, 1],
    )
    assert least_x < -10 < -0.1 <= least_w
    assert most_gate <= 0 < 10 < most_w


def test_a_wrong_index_is_named():
    def lookup(x, table, at):
        return x * table[at]

    x, table, at = torch.randn(4, 8), torch.randn(9, 8), torch.tensor([1, 5, 2, 7])
    assert cause(lookup(x, table, at + 1), lookup, x, table, at).startswith("wrong-index")
    assert "`x` were read at index 0" in cause(lookup(x[:1], table, at), lookup, x, table, at)


def test_a_rescale_that_the_output_lacks_is_named():
    def reference(x, v):
        return x.softmax(-1) @ v

    x, v = torch.randn(6, 48) * 3, torch.randn(48, 5)
    running = x.view(6, 3, 16).amax(-1).cummax(-1).values.repeat_interleave(16, 1)
    got = (x - running).exp() @ v / (x - x.amax(-1, True)).exp().sum(-1, True)
    assert "blocks of 16 without rescaling" in cause(got, reference, x, v)
    assert "log2(e)" in cause(x.logsumexp(-1) / math.log(2), lambda x: x.logsumexp(-1), x)


def test_a_remedy_speaks_of_a_softmax_only_if_there_is_one():
    def reference(x):
        return x * x.square().mean(-1, True).rsqrt()

    x = torch.randn(8, 30) * torch.logspace(-2, 0, 8)[:, None]
    said = cause(x * (x.square().mean(-1, True) + 1e-5).rsqrt(), reference, x)
    assert said.startswith("epsilon-or-clip")
    assert "softmax" not in said


def by_splits(q, k, v, merge):
    blocks = zip((q @ k.mT / q.shape[-1] ** 0.5).split(4, -1), v.split(4, -2), strict=True)
    return merge([(x.softmax(-1) @ y, x.logsumexp(-1, True)) for x, y in blocks])


def at_once(parts):
    outputs, totals = map(torch.stack, zip(*parts, strict=True))
    return (outputs * (totals - totals.logsumexp(0)).exp()).sum(0)


def by_ring(parts):
    (a, total), *rest = parts
    for b, other in rest:
        a, total = a - (other - total).sigmoid() * (a - b), total - F.logsigmoid(total - other)
    return a


@pytest.mark.parametrize("merge", [at_once, by_ring])
def test_merged_attention_is_offered_the_fused_grade_which_still_sees_a_fault(merge):
    options = {"op": "attention", "framework": "torch", "dtype": "float32", "max_n": 17}
    options |= {"max_rows": 3, "quick": True}
    (cell,) = softfuzz.check(lambda *x: by_splits(*x, merge), **options).run.cells
    assert (cell.verdict, cell.passes_with) == ("fail", "--grade fused")
    assert not softfuzz.check(lambda *x: by_splits(*x, merge) * 1.001, grade="fused", **options)


def test_a_terminal_shows_the_progress_of_a_long_judgement(monkeypatch, capsys):
    monkeypatch.setattr("softfuzz.judging.comparison.PATIENCE", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    x = torch.randn(4, 8)
    softfuzz.assert_close(x.softmax(-1), torch.nn.Softmax(-1), x)
    assert "judging" in capsys.readouterr().err
