"""The real libraries. A fault is expected only while the library, called directly, still has it."""

import math

import jax
import numpy as np
import pytest
import scipy.special
import torch
from torch.nn.functional import cross_entropy

import softfuzz

pytestmark = pytest.mark.usefixtures("one_search")

INF = math.inf


def torch_logsumexp_grad():
    x = torch.tensor([1e8, 1e8], requires_grad=True)
    return torch.autograd.grad(x.logsumexp(0), x)[0][0]


def jax_softmax_vjp():
    return jax.vjp(jax.nn.softmax, np.zeros((1, 256), "f2"))[1](np.ones((1, 256), "f2"))[0][0, 0]


def onnxruntime_logsumexp():
    import onnx
    import onnxruntime

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]> m (float[2, 2] x) => (float[2, 1] y) '
        "{ y = ReduceLogSumExp <axes = [1]> (x) }"
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": np.array([[-INF, -1000], [0, 0]], "f4")})[0][0, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("cell", "options", "direct", "true", "cause"),
    [
        (
            "torch logsumexp_grad float32",
            {"max_n": 9},
            torch_logsumexp_grad,
            0.5,
            "offset-absorption",
        ),
        (
            "torch log_softmax float16",
            {},
            lambda: torch.zeros(65520).half().log_softmax(0)[0],
            -11.09,
            "narrow-accumulator",
        ),
        (
            "scipy softmax float16",
            {"axis": 0},
            lambda: scipy.special.softmax(np.zeros((4096, 2), "f2"), 0)[0, 0],
            1 / 4096,
            "narrow-accumulator",
        ),
        ("jax softmax_vjp float16", {"n": 256}, jax_softmax_vjp, 0, "narrow-accumulator"),
        ("onnxruntime logsumexp float32", {"max_n": 9}, onnxruntime_logsumexp, -1000, "masking"),
        (
            "torch mean_cross_entropy float16",
            {"max_n": 16},
            lambda: cross_entropy(torch.zeros(30000, 10).half(), torch.zeros(30000).long()),
            2.303,
            "narrow-accumulator",
        ),
        (
            "torch soft_cross_entropy float32",
            {"max_n": 9},
            lambda: cross_entropy(torch.tensor([0, 0, -INF]), torch.tensor([1.0, 0, 0])),
            0.693,
            "masking",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_known_library_faults_are_found(cell, options, direct, true, cause):
    if float(direct()) == pytest.approx(true, rel=0.01, abs=1e-5):
        pytest.skip("the library has fixed this")
    library, op, dtype = cell.split()
    findings = softfuzz.check(library, op=op, dtype=dtype, **options).findings
    assert cause in [finding.cause for finding in findings]
    assert all(len(finding.snippet) < 2000 for finding in findings)


@pytest.mark.parametrize(
    ("library", "op", "dtype", "options"),
    [
        ("scipy", "logsumexp", "float64", {}),
        ("torch", "softmax,cross_entropy", "bfloat16", {}),
        ("torch", "masked_softmax,cross_entropy", "float32", {"axis": 0, "max_n": 65}),
        ("torch", "attention", "float16", {}),
        ("torch", "attention", "float32", {"causal": True, "max_n": 129}),
        ("jax", "log_softmax", "float64", {"max_n": 9}),
        ("onnxruntime", "softmax", "float32", {}),
    ],
)
def test_sound_library_ops_pass(library, op, dtype, options):
    result = softfuzz.check(library, op=op, dtype=dtype, **options)
    assert result.passed, result


def test_what_a_library_lacks_is_untested():
    report = softfuzz.compare(["scipy", "onnxruntime"], op="softmax,attention", dtype="bfloat16")
    assert set(report.summary.verdict) == {"untested"}
