"""Each recorder against its framework's own results, whole and in pieces."""

import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F

import softfuzz
from softfuzz import UsageError
from softfuzz import formula as f
from softfuzz.core import cutting
from softfuzz.core.program import Kind, Program
from softfuzz.noise import pieces
from softfuzz.recording import torch_recorder
from softfuzz.recording.results import flattened
from softfuzz.references.reference import Reference
from zoo.reference_pairs import PAIRS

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
    *(torch.lgamma, torch.floor, torch.linalg.pinv, lambda x: torch.fft.fft(x).abs()),
    lambda x: x.clone().unsqueeze_(0).transpose_(1, 2).as_strided((3, 3), (2, 5), 1),
    lambda x: x.exp() if x.max() < 80 else x,
    lambda x: x.long() * x,
    lambda x: torch.cumsum(x, 0, out=x.new_empty(0)) + torch.sum(x, 0, out=x.new_empty(0)),
    lambda x: torch.view_as_real(torch.view_as_complex(x[:2].T.contiguous()) * 1j),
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
    lambda x: F.cross_entropy(x, LABELS, WEIGHT.to(x), label_smoothing=0.1, ignore_index=0),
    lambda x: F.binary_cross_entropy_with_logits(x, KEEP.to(x.dtype)),
    lambda x: torch.zeros_like(x).scatter_add(1, LABELS[:, None].expand(4, 2), x[:, :2]),
    lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=KEEP[:, :4]),
    lambda x: F.layer_norm(x, [7], WEIGHT.to(x.dtype)) + F.batch_norm(x, None, None, training=True),
    lambda x: F.avg_pool2d(F.group_norm(images(x), 2), 2, 1, 1, count_include_pad=False),
    lambda x: F.conv_transpose2d(images(x), weights(2, 2, 3, 3).to(x), None, 2, 1, 1, groups=2),
    lambda x: F.conv1d(x[None], weights(6, 2, 3).to(x), stride=2, dilation=2, groups=2),
]


def passes_and_a_larger_result_fails(got, reference, *arguments, factor=1.002, **options):
    softfuzz.assert_close(got, reference, *arguments, **options)
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close(got * factor, reference, *arguments, **options)


@pytest.mark.parametrize("reference", STEPS)
def test_a_record_gives_pytorchs_own_float64_result(reference):
    _, _, record = Reference.find(reference, [X.double()])
    np.testing.assert_allclose(record.run()[0], reference(X.double()), rtol=1e-6, atol=1e-12)
    passes_and_a_larger_result_fails(reference(X), reference, X)


def in_pieces(record, limit):
    """Its outputs, and the size of the largest array that was computed for them."""
    outputs = [torch.full(step.shape, math.nan, dtype=torch.float64) for step in record.outputs]
    largest = 0
    for piece in pieces.pieces(pieces.Piece.of(dict(enumerate(record.outputs))), limit):
        computed = (x for x in piece.program.steps if x.kind not in (Kind.GIVEN, Kind.VIEW))
        largest = max([largest, *(step.size for step in computed)])
        for at, values in zip(piece.steps, piece.program.run(), strict=True):
            cutting.selected(outputs[at], piece.selections[at]).copy_(values)
    return outputs, largest


def with_gradients(reference):
    def both(*given):
        given = [x.detach().requires_grad_(x.is_floating_point()) for x in given]
        y = reference(*given)
        floats = [x for x in given if x.requires_grad]
        return y, *torch.autograd.grad(y.sin().sum(), floats, materialize_grads=True)

    return both


@pytest.mark.parametrize("name", PAIRS)
def test_a_record_in_pieces_gives_what_it_gives_whole(name, monkeypatch):
    reference, examples = PAIRS[name].reference, PAIRS[name].examples(torch.float64)
    if all(map(torch.is_tensor, examples)) and "weighted" not in name:  # its weights have none
        reference = with_gradients(reference)
    monkeypatch.setattr(torch_recorder, "HUGE", 20)
    outputs, _ = in_pieces(Reference.find(reference, examples)[2], 80)
    for found, own in zip(outputs, flattened(reference(*examples))[1], strict=True):
        torch.testing.assert_close(found, own.double(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("reference", STEPS)
def test_each_operator_is_cut_only_where_it_can_be(reference):
    (found,), _ = in_pieces(Reference.find(reference, [X.double()])[2], 4)
    torch.testing.assert_close(found, reference(X.double()).double(), rtol=1e-6, atol=1e-12)


def shifted_loss(h, w, labels):
    logits = (h @ w.T)[:, :-1].float().contiguous()
    return F.cross_entropy(logits.view(-1, len(w)), labels[:, 1:].flatten())


@pytest.mark.parametrize(
    ("reference", "shapes"),
    [
        (lambda h, w: shifted_loss(h, w, torch.arange(66).view(2, 33)), [(2, 33, 4), (300, 4)]),
        (F.scaled_dot_product_attention, [(1, 1, 128, 4)] * 3),
        (
            functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
            [(2, 4, 32, 4), (2, 2, 32, 4), (2, 2, 32, 4)],
        ),
    ],
)
def test_no_piece_holds_the_logits_whole_nor_their_gradient(reference, shapes):
    examples, both = [torch.randn(shape).double() for shape in shapes], with_gradients(reference)
    outputs, largest = in_pieces(Reference.find(both, examples)[2], 2048)
    assert largest <= 2 * 2048
    torch.testing.assert_close(outputs, [y.double() for y in both(*examples)], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", PAIRS)
def test_each_kind_of_reference_passes_with_its_gradient_and_its_mutant_does_not(name):
    pair, examples = PAIRS[name], PAIRS[name].examples()
    softfuzz.assert_close(pair.reference(*examples), pair.reference, *examples, grad=True)
    got = pair.reference(*examples)
    with pytest.raises(AssertionError, match=r"\.grad"):
        softfuzz.assert_close(
            got + (got - got.detach()) / 100, pair.reference, *examples, grad=True
        )


def scanned(x):
    return jax.lax.scan(lambda total, row: (total + row, jax.nn.softmax(total + row)), 0 * x[0], x)[
        1
    ]


@pytest.mark.parametrize(
    "reference",
    [
        jax.jit(jax.nn.log_softmax),
        jax.nn.gelu,
        scanned,
        jax.grad(lambda x: jax.nn.logsumexp(x @ x.T)),
        lambda x: jax.lax.top_k(jax.nn.softmax(x), 2)[0],
        lambda x: jax.nn.dot_product_attention(*[x[None, :, None]] * 3, is_causal=True),
        lambda x: jnp.take_along_axis(x, jnp.asarray(LABELS)[:, None], 1).at[0].add(1),
    ],
)
def test_jax(reference):
    x = jnp.asarray(X)
    passes_and_a_larger_result_fails(reference(x), reference, x)


def in_place_log_softmax(x):
    x -= x.max(-1, keepdims=True)
    x -= np.log(np.exp(x).sum(-1, keepdims=True))
    return x


@pytest.mark.parametrize(
    ("reference", "argument"),
    [
        (in_place_log_softmax, X.numpy()),
        (lambda x: scipy.special.softmax(x.astype(np.float64), -1).astype(x.dtype), X.numpy()),
        (lambda x: x.var(-1), X.numpy()),  # PyTorch's has another divisor
        (lambda x: x - x.max().item(), X),
        (lambda x: x[x > 0].logsumexp(0), X),
        (lambda x: torch.from_numpy(np.exp(x.numpy())), X),
    ],
)
def test_code_that_can_only_be_called(reference, argument):
    before = np.array(argument.tolist())
    got = reference(argument * 1)
    assert not isinstance(Reference.find(reference, [argument])[2], Program)
    passes_and_a_larger_result_fails(got, reference, argument)
    assert argument.tolist() == before.tolist()


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: F.dropout(x, 0.5), "random: it calls bernoulli"),
        (lambda x: x * random.random(), "random, or keeps state"),
        (lambda x: x.view(5, -1), "raised RuntimeError"),
        (lambda x: (x.view(torch.int32) & -256).view(torch.float32), "bits of floats"),
        (lambda x: x.to_sparse().to_dense(), "sparse"),
        (lambda x: f.exp(x) if f.amax(x, None) > 0 else -x, "raised"),
    ],
)
def test_what_cannot_be_judged_is_refused_by_name(reference, message):
    with pytest.raises(UsageError, match=message):
        softfuzz.assert_close(X, reference, X)


def test_a_reference_leaves_its_arguments_and_its_caches_as_they_were():
    future, cache, x = functools.cache(lambda: torch.full((4, 7), -math.inf).triu(1)), X * 2, X * 1

    def reference(x):
        cache[1] += x[0]
        return x.add_(future() + cache).softmax(-1)

    got = (
        X + torch.full((4, 7), -math.inf).triu(1) + (X * 2).index_add(0, torch.tensor([1]), X[:1])
    ).softmax(-1)
    passes_and_a_larger_result_fails(got, reference, x)
    assert torch.equal(x, X)
    assert torch.equal(cache, X * 2)
    assert future()[0, 1] == -math.inf
