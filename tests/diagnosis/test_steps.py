"""The step at fault, in ops and in references."""

import linecache
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import softfuzz
from zoo.reported_faults import FAULTS, local, local_attention

pytestmark = pytest.mark.usefixtures("one_search")

SAMPLE = (
    *("capped logits in bfloat16", "no derivative of the cap", "gradient in ignored rows"),
    *("dq is unscaled", "sees one later key", "not renormalised", "bias leaks into the weights"),
    *("epsilon in the renormalisation", "slopes' sign"),
)


@pytest.mark.parametrize("fault", [each for each in FAULTS if each.name in SAMPLE], ids=str)
def test_the_cause_and_the_step_are_named(fault):
    like = {"like": fault.options["like"]()} if "like" in fault.options else {"max_n": 9}
    options = fault.options | like | {"quick": True}
    (finding,) = softfuzz.check(fault.make(fault.name), dtype="float32", **options).findings
    assert finding.cause in fault.causes
    assert fault.step in finding.mistake
    if "reference" in options:
        file, line = finding.line.split(":")
        assert finding.step in linecache.getline(file, int(line))
        assert sum(each.size for each in finding.inputs) <= 20


def test_a_fault_that_is_no_one_step_gets_no_cause():
    (fault,) = (each for each in FAULTS if each.name == "softmax twice")
    options = fault.options | {"like": fault.options["like"](), "quick": True}
    assert [each.cause for each in softfuzz.check(fault.make(fault.name), **options).findings] == [
        None
    ]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("window is one too wide", "masking. .* mask in `scores.masked_fill"),
        ("sinks get no gradient", "missing-step. .*gradient of `sinks"),
    ],
)
def test_assert_close_names_the_step_in_a_large_call(fault, words):
    torch.manual_seed(0)
    arguments = [torch.randn(each).requires_grad_() for each in [(4, 3, 40, 16)] * 3 + [(3,)]]
    softfuzz.assert_close(local("")(*arguments), local_attention, *arguments, grad=True)
    with pytest.raises(AssertionError, match=rf"likely cause: {words}.*reported_faults.py:\d+"):
        softfuzz.assert_close(local(fault)(*arguments), local_attention, *arguments, grad=True)


def test_one_wrong_number_is_not_enough_to_fit_a_cause_to():
    x = torch.linspace(-3, 3, 50)
    with pytest.raises(AssertionError) as raised:
        softfuzz.assert_close(x.logsumexp(0) * 1.0123, lambda x: x.logsumexp(0), x)
    assert "cause" not in str(raised.value)


def test_a_jax_reference_has_its_steps_named():
    def reference(q, k):
        scores = q @ k.T
        return jax.nn.softmax(scores)

    q, k = np.random.default_rng(0).standard_normal((2, 6, 8), np.float32)
    got = jax.nn.softmax((q @ k.T).astype(np.float16).astype(np.float32))
    with pytest.raises(AssertionError, match=re.escape("`q @ k.T` were rounded to float16")):
        softfuzz.assert_close(got, reference, q, k)


ONE_SHAPE = """
import torch

def reference(x):
    return x.softmax(-1)

def kernel(x):
    assert x.shape == (40, 50)
    return reference(x) * (1.01 if x.unique().numel() > 1500 else 1)

def wrong_on_other_shapes(x):
    return x.exp() / x.exp().sum(-1, True) if x.shape == (4, 6) else x * 0
"""


def test_a_large_input_goes_into_a_file_beside_the_report(write, run_snippet):
    write("k.py", ONE_SHAPE)
    options = {"reference": "k.py:reference", "like": (torch.randn(40, 50),), "quick": True}
    (finding,) = softfuzz.check("k.py:kernel", out="out", **options).findings
    assert len(finding.snippet) < 1000
    assert np.array_equal(np.load(Path("out", finding.file))["arr_0"], finding.inputs[0])
    assert float(run_snippet(finding)) == finding.got


def test_shapes_that_the_kernel_gets_wrong_for_another_reason_are_not_kept(write):
    write("k.py", ONE_SHAPE)
    options = {"reference": "k.py:reference", "like": (torch.randn(4, 6),), "quick": True}
    (finding,) = softfuzz.check("k.py:wrong_on_other_shapes", **options).findings
    assert (finding.cause, finding.inputs[0].shape) == ("no-shift", (4, 6))


@pytest.mark.parametrize("share", [0.2, 0.8])
def test_a_kernel_that_errs_at_random_has_no_onset_or_trigger(share):
    random = np.random.default_rng(0)

    def kernel(x):
        return torch.softmax(x, 1) * (1.01 if random.random() < share else 1)

    (finding,) = softfuzz.check(kernel, dtype="float32", max_n=9, max_rows=9).findings
    assert (finding.repeatable, finding.magnitude_onset, finding.triggers) == (False, None, ())
    assert finding.cause == "race"
