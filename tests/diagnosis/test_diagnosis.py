"""The evidence in a finding, and the causes that a list of rules once got wrong."""

import itertools
import math

import numpy as np
import pytest

import softfuzz
from softfuzz.core.dtypes import FORMATS
from softfuzz.core.records import Interrupted
from softfuzz.diagnosis.triggers import Trigger
from zoo import fused_kernels, kernels

pytestmark = pytest.mark.usefixtures("one_search")

SOFTMAX = kernels.Textbook().kernel("softmax")
LOG_SOFTMAX = kernels.Textbook().kernel("log_softmax")


def only_finding(kernel, **options):
    defaults = {"dtype": "float32", "max_n": 33, "quick": True}
    (finding,) = softfuzz.check(kernel, **defaults | options).findings
    return finding


def attend(q, k, v, offset=None, scale=0.125):
    scores = q.astype(np.float32) @ k.swapaxes(-1, -2).astype(np.float32) * np.float32(scale)
    if offset is not None:
        scores = np.where(np.tri(*scores.shape[-2:], offset, dtype=bool), scores, -np.inf)
    return np.nan_to_num(SOFTMAX(scores)) @ v


def test_a_mask_read_with_the_wrong_strides_is_a_fault_of_layout():
    def kernel(x, keep):
        return SOFTMAX(np.where(keep.ravel("K").reshape(keep.shape), x, -np.inf))

    assert only_finding(kernel, op="masked_softmax", quick=False).cause == "layout"


@pytest.mark.parametrize(
    ("variant", "op", "dtype", "params", "cause"),
    [
        ("DividesInHalf", "softmax", "float16", {"temperature": 1e-4}, "low-precision"),
        ("CapsItsPadding", "cross_entropy", "float32", {"softcap": 30.0}, "size-boundary"),
    ],
)
def test_a_mistake_with_a_parameter_is_named(variant, op, dtype, params, cause):
    kernel = getattr(fused_kernels, variant)(**params).kernel(op)
    finding = only_finding(kernel, op=op, dtype=dtype, params=params, framework="torch")
    assert finding.cause == cause


def test_a_trigger_is_found_in_the_second_row_of_a_divergence():
    def kernel(x, y):
        return (SOFTMAX(y) * (LOG_SOFTMAX(y) - LOG_SOFTMAX(x))).sum(axis=1)

    finding = only_finding(kernel, op="kl_divergence")
    assert (finding.cause, finding.triggers) == ("masking", (Trigger.MASKS,))


def test_an_onset_is_found_in_the_second_row_of_a_divergence():
    def kernel(x, y):
        p = SOFTMAX(y)
        return np.where(y == -np.inf, 0, p * (np.log(p) - LOG_SOFTMAX(x))).sum(axis=1)

    finding = only_finding(kernel, op="kl_divergence", no_masks=True)
    assert finding.cause == "log-of-softmax"
    assert finding.magnitude_onset == pytest.approx(150 * math.log(2), rel=0.01)


def test_the_onset_of_an_overflow_is_that_of_exp():
    finding = only_finding("naive")
    assert finding.magnitude_onset == pytest.approx(math.log(np.finfo(np.float32).max), rel=1e-3)
    assert finding.triggers == (Trigger.OFFSET,)
    assert finding.realistic_error == math.inf


def test_an_overflow_past_realistic_logits_does_them_no_harm():
    finding = only_finding("naive", dtype="float64")
    assert finding.magnitude_onset > 700
    assert finding.realistic_error < 1e-15


def test_absorption_costs_realistic_logits_half_a_step_at_most():
    finding = only_finding(kernels.Absorbing().kernel("log_softmax"), op="log_softmax")
    assert 1e-6 < finding.realistic_error <= np.spacing(np.float32(400))


def test_a_finding_that_realistic_logits_reach_comes_first():
    kernel = type("Both", (kernels.DeepFloor, kernels.CutOff), {})().kernel("softmax")
    result = softfuzz.check(kernel, dtype="float32", max_n=5, quick=True)
    assert [each.cause for each in result.findings] == ["epsilon-or-clip", "wrong-shift"]
    assert list(result.report.findings.triggers) == [Trigger.GAPS, Trigger.OFFSET]


def test_size_is_a_trigger_and_not_a_cause():
    def kernel(x):
        return np.log(SOFTMAX(x)) if x.shape[1] <= 8 else LOG_SOFTMAX(x)

    result = softfuzz.check(kernel, op="log_softmax", dtype="float32", max_n=33, quick=True)
    assert (result.findings[0].cause, result.findings[0].longest) == ("log-of-softmax", 8)


def test_a_second_path_is_probed_at_its_own_length():
    naive = kernels.NoShift().kernel("softmax")
    finding = only_finding(lambda x: naive(x) if x.shape[1] > 20 else SOFTMAX(x))
    assert (finding.cause, finding.onset) == ("no-shift", 21)


def test_a_path_that_fits_no_model_gets_no_cause():
    finding = only_finding(lambda x: SOFTMAX(x) ** 2 if x.shape[1] > 20 else SOFTMAX(x))
    assert (finding.cause, finding.triggers) == (None, (Trigger.LONG_ROWS,))


def test_flushed_outputs_are_one_finding():
    def kernel(x):
        y = SOFTMAX(x.astype(np.float32))
        return np.where(y < 2.0**-14, 0, y).astype(x.dtype)

    finding = only_finding(kernel, dtype="float16", max_n=None)
    assert (finding.cause, finding.longest) == ("epsilon-or-clip", None)
    assert "became 0 under" in finding.mistake


def test_absorption_keeps_its_name_under_a_limit():
    def kernel(x, labels):
        top = x.max(axis=1)
        return top + np.log(np.exp(x - top[:, None]).sum(axis=1)) - kernels.pick(x, labels)

    assert only_finding(kernel, op="cross_entropy", max_abs=20, quick=False, max_n=4).cause == (
        "offset-absorption"
    )


@pytest.mark.parametrize(
    ("kernel", "options", "hint"),
    [
        (lambda x: SOFTMAX(x * np.float32(0.8)), {}, "--param temperature=1.25"),
        (lambda x: SOFTMAX(30 * np.tanh(x / 30)), {}, "--param softcap=30.0"),
        (LOG_SOFTMAX, {}, "--op log_softmax"),
        (
            lambda x, labels: (
                -0.9 * kernels.pick(LOG_SOFTMAX(x), labels) - 0.1 * LOG_SOFTMAX(x).mean(axis=1)
            ),
            {"op": "cross_entropy", "max_abs": 1000, "no_masks": True},
            "--param label_smoothing=0.1",
        ),
        (lambda q, k, v: attend(q, k, v, scale=1), {"op": "attention"}, "--param scale=1.0"),
        (lambda q, k, v: attend(q, k, v, 0), {"op": "attention"}, "--causal"),
        (
            lambda q, k, v: attend(q, k, v, k.shape[2] - q.shape[2]),
            {"op": "attention", "causal": True},
            "--param align=bottom-right",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_function_is_recognised(kernel, options, hint):
    finding = only_finding(kernel, max_n=5, **options)
    assert (finding.cause, finding.hints) == (None, (hint,))
    assert f"pass {hint}" in finding.remedy


def test_a_kernel_that_takes_only_squares_is_told_the_option():
    def kernel(q, k, v):
        assert q.shape == k.shape
        return attend(q, k, v, 0)

    assert "pass --square" in only_finding(kernel, op="attention", causal=True, max_n=5).remedy


def test_tf32_products_are_named_and_shrunk_to_one_channel():
    def kernel(q, k, v):
        return attend(*((a.copy().view(np.int32) & -(2**13)).view(np.float32) for a in (q, k)), v)

    finding = only_finding(kernel, op="attention", max_n=5, quick=False)
    assert finding.cause == "low-precision"
    assert "TF32" in finding.remedy
    q, k, _ = finding.inputs
    assert (q.shape, k.shape) == ((1, 1, 1, 64), (1, 1, 2, 64))
    assert not k[..., 1:].any()
    assert "scores" in finding.shown


@pytest.mark.parametrize("variant", [kernels.NoShift, kernels.CubicExp, kernels.StopsAt3000])
def test_a_quick_run_shrinks_within_its_rows(variant, one_search):
    rows, kernel = [], variant().kernel("softmax")
    finding = only_finding(lambda x: rows.append(len(x)) or kernel(x), max_n=None)
    assert sum(rows) <= 1500
    assert finding.cause
    assert len(finding.inputs[0]) == 1


def test_an_interrupted_run_shows_the_failing_row_and_says_why():
    calls = itertools.count()

    def kernel(x):
        if x.shape[1] > 20 and next(calls):
            raise KeyboardInterrupt
        return SOFTMAX(x) * (x.shape[1] <= 20)

    with pytest.raises(Interrupted) as raised:
        softfuzz.check(kernel, dtype="float32", n=(2, 3, 33))
    (finding,) = raised.value.run.cells[0].findings
    assert finding.inputs[0].shape == (1, 33)
    assert "not shrunk, as the run was interrupted" in finding.remedy


def test_a_reference_of_ones_own_gets_a_cause_too():
    def reference(x):
        return 2 * softfuzz.formula.softmax(x)

    naive = kernels.NoShift().kernel("softmax")
    assert only_finding(lambda x: 2 * naive(x), reference=reference, max_n=5).cause == "no-shift"


def test_examples_without_logits_are_shrunk_and_get_their_triggers():
    def reference(h, w):
        return softfuzz.formula.softmax(h @ w)

    def kernel(h, w):
        return SOFTMAX(h.ravel("K").reshape(h.shape) @ w)

    like = tuple(np.random.default_rng(0).standard_normal((2, 3, 3), np.float32))
    (finding,) = softfuzz.check(kernel, reference=reference, like=like).findings
    assert (finding.cause, finding.triggers) == ("layout", (Trigger.STRIDES,))


def test_half_precision_is_modelled_as_its_own_library_rounds_it():
    x = np.random.default_rng(0).standard_normal(1000).astype(np.float32)
    x[:4] = 1 + 2.0**-8, 1 + 3 * 2.0**-8, np.inf, np.finfo(np.float32).max
    with np.errstate(all="ignore"):
        for name, values in (("bfloat16", x), ("float16", x * np.logspace(-9, 6, 1000))):
            cast = values.astype(FORMATS[name].dtype).astype(float)
            assert np.array_equal(FORMATS[name].nearest(values), cast)


def test_a_half_precision_sum_is_named_though_two_threads_overflow_a_term_sooner():
    def kernel(x):
        top = x.max(-1, keepdims=True)
        parts = np.array_split(np.exp(x.astype(np.float32) - top), 2, axis=-1)
        first, second = (part.sum(-1).astype(np.float16) for part in parts)
        return (top[:, 0] + np.log((first + second).astype(np.float32))).astype(np.float16)

    (finding,) = softfuzz.check(kernel, op="logsumexp", dtype="float16", max_rows=1).findings
    assert (finding.cause, finding.onset) == ("narrow-accumulator", 65519)
