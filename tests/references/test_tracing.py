"""The tracer against PyTorch itself: values in float32, and gradients in float64."""

import functools
import math
import random

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import softfuzz
from reference_pairs import PAIRS
from softfuzz import UsageError
from softfuzz import formula as f
from softfuzz.formula import evaluation
from softfuzz.references.reference import Reference

X = torch.randn(4, 7, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([6, 0, 2, 2])
KEEP = X.flip(0) > -0.5
WEIGHT = torch.linspace(0.5, 2, 7)


def through_views(x):
    y = x * 2
    columns = y[:, 1:3]
    columns.mul_(3)
    y[0] = 0
    y.t()[2].add_(1)
    y.view(-1)[::5] = 1.5
    return y + columns.sum()


def not_through_copies(x):
    y = x * 2
    return y + y.t().contiguous().mul_(2).t()


def filled_in_chunks(x):
    out = torch.empty_like(x)
    for start in range(0, 4, 3):
        out[start : start + 3] = x[start : start + 3].softmax(-1)
    return out


def assigned_by_masks(x):
    y = x.clone()
    y[y < -0.5] = 0
    y[~KEEP] = -math.inf
    y[torch.arange(4), LABELS] = 2 * x[:, 0]
    return y.softmax(1)


def weighed_without_gradient(x):
    with torch.no_grad():
        weights = x.softmax(-1)
    return (weights * x.log_softmax(-1)).sum(-1)


def routed(x):
    values, columns = x.topk(3)
    return torch.zeros_like(x).scatter(1, columns, values.softmax(-1))


def images(x):
    return x.reshape(1, 2, 2, 7)


def weights(*shape):
    return torch.linspace(-1, 1, math.prod(shape)).reshape(shape)


STEPS = [
    *(through_views, not_through_copies, filled_in_chunks, assigned_by_masks, routed),
    weighed_without_gradient,
    *(torch.sigmoid, torch.expm1, torch.erf, torch.sin, torch.std, torch.max, torch.tril),
    *(F.softplus, F.silu, F.mish, F.gelu, F.elu, F.leaky_relu, F.hardswish, F.logsigmoid),
    lambda x: x.abs().sqrt() + x.abs().rsqrt() + x**3 + 2**x + x.abs().log1p(),
    lambda x: x.cumsum(0) + x.logcumsumexp(1),
    lambda x: F.cosine_similarity(x, x.flip(0)),
    lambda x: x.gather(1, x.argmax(1, keepdim=True)) + x.min(0).values + x.sort(1).values,
    lambda x: x.roll(1, 1).repeat(2, 1).triu(-1)[None, ..., 1::2],
    lambda x: F.pad(x, (1, -2, 2, 0), value=0.5).movedim(0, 1).flatten(),
    lambda x: x[KEEP] * x[:, [0, 0, 3]].sum(),
    lambda x: torch.where(torch.isfinite(x), x, 0) * ((x > 0) & KEEP).any(1, keepdim=True),
    lambda x: F.one_hot(LABELS, 7) * x / KEEP.float().sum().item() + torch.arange(7) * 0.1,
    lambda x: F.cross_entropy(x, LABELS, WEIGHT, label_smoothing=0.1, ignore_index=0),
    lambda x: F.binary_cross_entropy_with_logits(x, KEEP.to(x.dtype)),
    lambda x: torch.zeros_like(x).scatter_add(1, LABELS[:, None].expand(4, 2), x[:, :2]),
    lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=KEEP[:, :4]),
    lambda x: F.layer_norm(x, [7], WEIGHT.to(x.dtype)) + F.batch_norm(x, None, None, training=True),
    lambda x: F.avg_pool2d(F.group_norm(images(x), 2), 2, 1, 1, count_include_pad=False),
    lambda x: F.conv_transpose2d(images(x), weights(2, 2, 3, 3).to(x), None, 2, 1, 1, groups=2),
    lambda x: F.conv1d(x[None], weights(6, 2, 3).to(x), stride=2, dilation=2, groups=2),
]


@pytest.mark.parametrize("reference", STEPS)
def test_a_trace_agrees_with_pytorch_whole_and_in_pieces(reference, monkeypatch):
    Reference(reference).verify([X], by=[0])
    got = reference(X)
    softfuzz.assert_close(got, reference, X)
    monkeypatch.setattr(evaluation, "PIECE", 9)
    monkeypatch.setattr(evaluation, "PRODUCT_PIECE", 100)
    softfuzz.assert_close(got, reference, X)
    with pytest.raises(AssertionError, match="further from the reference"):
        softfuzz.assert_close(got * 1.002, reference, X)


@pytest.mark.parametrize("name", PAIRS)
def test_each_kind_of_reference_is_traced_with_its_gradient(name):
    reference, examples = PAIRS[name].reference, PAIRS[name].examples()
    softfuzz.assert_close(reference(*examples), reference, *examples)
    Reference(reference).verify(examples, [at for at, x in enumerate(examples) if x.requires_grad])


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: torch.lgamma(x), "uses lgamma"),
        (lambda x: x.floor(), "uses floor"),
        (lambda x: x.long() * x, "rounds floats to torch.int64"),
        (lambda x: x.exp() if x.max() < 80 else x, "branches on a tensor's values"),
        (lambda x: x - x.max().item(), "branches on a tensor's values"),
        (lambda x: x[x > 0].sum(), "computes an index from floats"),
        (lambda x: torch.from_numpy(np.exp(x.numpy())), "out of PyTorch"),
        (lambda x: F.dropout(x, 0.5), "random"),
        (lambda x: x.argmax(1), "only float tensors"),
        (lambda x: torch.ones(4), "does not depend"),
        (lambda x: x.view(5, -1), "raised ValueError"),
        (lambda x: x * random.random(), "own float64 result is"),
        (lambda x: np.exp(x - x.max(-1, keepdims=True)), "uses numpy"),
        (lambda x: np.exp(f.softmax(x)), "calls np.exp"),
        (lambda x: x if f.amax(x, None) > 0 else -x, "branches on a tensor's values"),
    ],
)
def test_what_cannot_be_bounded_is_refused_by_name(reference, message):
    with pytest.raises(UsageError, match=message):
        softfuzz.assert_close(X, reference, X)


def test_a_backward_pass_that_is_not_the_derivative_is_refused():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.softmax(-1))
        backward = staticmethod(lambda context, g: g)

    with pytest.raises(UsageError, match="own float64 gradient"):
        Reference(StraightThrough.apply).verify([X], by=[0])


def test_a_comparison_that_rounding_can_turn_allows_either_branch():
    def reference(x):
        return torch.where(x * 3 > 1, x + 5, x)

    x = torch.tensor([1 / 3, 0.25, 2.0])
    for first in (x[0], x[0] + 5):
        softfuzz.assert_close(torch.tensor([first, 0.25, 7]), reference, x)
    with pytest.raises(AssertionError, match=r"got\[1\] is 5.25"):
        softfuzz.assert_close(x + 5, reference, x)


def test_tracing_leaves_a_module_and_a_cached_mask_usable():
    layer = torch.nn.Linear(7, 4)
    future = functools.cache(lambda: torch.full((4, 4), -math.inf).triu(1))

    def reference(x):
        return (layer.to(x.dtype)(x) + future()).softmax(-1)

    Reference(reference).traced([X.double()])
    softfuzz.assert_close(reference(X), reference, X)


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
