import runpy
import subprocess
import sys
import tracemalloc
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
    with pytest.raises(AssertionError, match="1572864 of 1572864 values"):
        softfuzz.assert_close(torch.zeros_like(x), reference, x)


def test_a_failure_shows_the_worst_element_its_true_value_and_what_was_allowed():
    got = torch.full((2, 3, 4), 0.25)
    got[1, 2, 3], got[0, 0, 1] = 0.375, 0.26
    with pytest.raises(AssertionError) as raised:
        softfuzz.assert_close(got, lambda x: x.softmax(-1), torch.zeros(2, 3, 4))
    assert "got[1, 2, 3] is 0.375\n  true value: 0.25\n  allowed error: " in str(raised.value)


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


def test_a_mean_over_many_logits_needs_less_memory_than_one_float64_copy():
    x, labels = normal(4, 32, 32000), torch.arange(128).reshape(4, 32)

    def reference(x, labels):
        return F.cross_entropy(x.flatten(0, 1), labels.flatten())

    got = reference(x, labels)
    softfuzz.assert_close(got, reference, x, labels)  # so that nothing is left to import
    tracemalloc.start()
    try:
        with pytest.raises(AssertionError):
            softfuzz.assert_close(got * 1.01, reference, x, labels)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * x.numel()


def test_the_fused_loss_among_the_examples_is_told_from_its_mutant():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fused_linear_loss.py"))
    torch.manual_seed(0)
    example["test_fused"]()
    arguments = example["examples"]()
    with pytest.raises(AssertionError, match="further from the reference"):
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
