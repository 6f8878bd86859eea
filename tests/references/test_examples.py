"""Example arguments of every kind, for an op or for a reference."""

import jax
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F

import softfuzz

pytestmark = pytest.mark.usefixtures("one_search")


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def masked(x, keep):
    return x.masked_fill(~keep, -torch.inf).softmax(1)


def loss(x, labels):
    return F.cross_entropy(x.flatten(0, 1), labels.flatten().long(), reduction="none").view(2, 3)


OPS = {
    "attention": (F.scaled_dot_product_attention, (drawn(1, 2, 3, 4), *drawn(2, 1, 2, 5, 4)), -1),
    "masked_softmax": (masked, (drawn(2, 5, 3), torch.arange(5)[:, None] < 4), 1),
    "cross_entropy": (loss, (drawn(2, 3, 7), torch.arange(6, dtype=torch.int32).view(2, 3)), -1),
}


@pytest.mark.parametrize("op", OPS)
def test_an_op_takes_broadcast_masks_narrow_labels_and_any_axis(op):
    kernel, like, axis = OPS[op]
    options = {"op": op, "like": like, "axis": axis, "quick": True, "framework": "torch"}
    assert softfuzz.check(lambda *given: kernel(*given), grad=True, **options)
    assert softfuzz.check(lambda *given: kernel(*given) * 1.001, **options).findings


def test_examples_that_do_not_fit_the_op_are_named():
    with pytest.raises(softfuzz.UsageError, match=r"the examples are \(2, 5\), \(3,\)"):
        softfuzz.check(masked, op="masked_softmax", like=(drawn(2, 5), torch.ones(3) > 0))


def test_a_kernel_gets_the_examples_strides_and_so_does_its_snippet(run_snippet, write):
    write("k.py", "def f(x):\n    return x.as_strided(x.shape, (5, 1)).softmax(-1)")
    options = {"reference": lambda x: x.softmax(-1), "quick": True, "framework": "torch"}
    assert softfuzz.check("k.py:f", like=drawn(3, 5), **options).findings[0].cause == "layout"
    (found,) = softfuzz.check("k.py:f", like=drawn(5, 3).T, **options).findings
    assert float(run_snippet(found)) == pytest.approx(found.got)


def test_a_mask_of_ones_comes_to_end_in_zeros():
    def reference(x, mask):
        return (x.softmax(-1) * mask).sum(-1) / mask.sum(-1)

    options = {"reference": reference, "like": (drawn(3, 9), torch.ones(9))}
    assert softfuzz.check(reference, quick=True, **options)
    found = softfuzz.check(lambda x, mask: x.softmax(-1).mean(-1), quick=True, **options).findings
    assert found[0].origin.startswith("zeros in mask")


def test_a_numpy_reference_is_searched_by_calls_alone():
    def naive(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    def stable(x):
        return scipy.special.softmax(x, -1)

    options = {"reference": stable, "like": drawn(3, 9).numpy(), "quick": True}
    assert softfuzz.check(stable, **options)
    assert softfuzz.check(naive, **options).findings[0].kind == "nonfinite"


@pytest.mark.usefixtures("verdict_only")
def test_a_jax_reference_has_a_gradient():
    def detached_total(x):
        e = jax.numpy.exp(x - x.max(-1, keepdims=True))
        return e / jax.lax.stop_gradient(e.sum(-1, keepdims=True))

    options = {"reference": jax.nn.softmax, "like": drawn(3, 9).numpy(), "quick": True}
    assert softfuzz.check(jax.jit(jax.nn.softmax), grad=True, framework="jax", **options)
    report = softfuzz.check(jax.jit(detached_total), grad=True, framework="jax", **options).report
    assert list(report.summary.verdict) == ["pass", "fail"]


def test_a_table_entry_that_is_one_off_is_a_wrong_index():
    def reference(x, rows):
        return x[rows].softmax(-1)

    like = drawn(9, 6), torch.tensor([4, 0, 6, 2])
    result = softfuzz.check(
        lambda x, rows: reference(x, rows + 1), reference=reference, like=like, quick=True
    )
    assert result.findings[0].cause == "wrong-index"


def _in_two_passes(x, axis, error=0.0):
    """A norm whose gradient is so much too large."""
    x = x + error * (x - x.detach())
    centred = x - x.mean(axis, keepdim=True)
    return centred / ((centred * centred).mean(axis, keepdim=True) + 1e-5).sqrt()


@pytest.mark.usefixtures("verdict_only")
def test_a_norms_gradient_may_cancel_in_its_own_way_on_a_sparse_row():
    def reference(x):
        return F.layer_norm(x, x.shape[-1:])

    like = (torch.randn(6, 48, generator=torch.manual_seed(0)),)
    options = {"reference": reference, "like": like, "framework": "torch", "grad": True}
    assert softfuzz.check(lambda x: _in_two_passes(x, -1), **options).passed
    assert not softfuzz.check(lambda x: _in_two_passes(x, -1, 1e-4), **options).passed


def test_a_cotangent_is_not_the_input_that_a_common_seed_gives():
    def reference(x):
        return F.batch_norm(x, None, None, training=True)

    x = torch.randn(46, 4, generator=torch.manual_seed(0)).requires_grad_()
    softfuzz.assert_close(_in_two_passes(x, 0), reference, x, grad=True)
    with pytest.raises(AssertionError, match=r"1\.0001 times"):
        softfuzz.assert_close(_in_two_passes(x, 0, 1e-4), reference, x, grad=True)
