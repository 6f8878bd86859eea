import sys

import jax
import numpy as np
import onnx
import pytest
import scipy.special
import torch

import softfuzz

pytestmark = pytest.mark.usefixtures("one_search")

QUICK = {"dtype": "float32", "max_n": 5, "max_rows": 65}


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("torch.nn.functional:log_softmax", {"op": "log_softmax", "grad": True}),
        ("torch:softmax", {"axis": 0, "dtype": "bfloat16"}),
        ("torch.nn:Softmax", {}),
        (torch.nn.Softmax(dim=-1), {}),
        (torch.nn.functional.cross_entropy, {"op": "cross_entropy", "grad": True}),
        (lambda x: x.softmax(-1), {}),
        (lambda x: torch.from_numpy(x.copy()).softmax(-1).numpy(), {}),
        (
            lambda row: row.logsumexp(0),
            {"op": "logsumexp", "rowwise": True, "n": 300, "max_n": None},
        ),
        (scipy.special.softmax, {"axis": 0}),
        (jax.jit(lambda x: jax.nn.softmax(x)), {"dtype": "float64", "max_n": 2, "grad": True}),
        (lambda x: jax.nn.log_softmax(x), {"op": "log_softmax", "dtype": "float64", "max_n": 1}),
    ],
)
def test_a_sound_function_passes_with_no_wrapper(target, options):
    result = softfuzz.check(target, **QUICK | options)
    assert result.passed, result
    assert len(result.run.cells) == 1 + options.get("grad", 0)
    assert not jax.config.jax_enable_x64


def test_torch_gets_the_bits_and_strides_and_its_writes_are_seen():
    strides = set()

    def overwrites(x):
        strides.add(x.stride())
        assert x.dtype == torch.bfloat16
        return x.copy_(x.softmax(-1))

    result = softfuzz.check(overwrites, framework="torch", dtype="bfloat16", n=3)
    assert [finding.cause for finding in result.findings] == ["mutated-input"]
    assert {(3, 1), (6, 2), (6, 1), (1, 2), (0, 1)} <= strides


def test_grad_finds_a_fault_that_only_the_gradient_has(write, run_snippet):
    write(
        "k.py",
        """
        def softmax(x):
            e = (x - x.amax(-1, keepdim=True).detach()).exp()
            return e / e.sum(-1, keepdim=True).detach()
        """,
    )
    result = softfuzz.check("k.py:softmax", grad=True, **QUICK)
    assert list(result.report.summary.verdict) == ["pass", "fail"]
    assert float(run_snippet(result.findings[0])) == result.findings[0].got


def test_a_missing_framework_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(softfuzz.UsageError, match="pip install jax"):
        softfuzz.check("jax")


def test_an_unusable_device_is_refused():
    with pytest.raises(softfuzz.UsageError, match="cannot use --device cuda:99"):
        softfuzz.check("torch", device="cuda:99")


def save_model(shape, body):
    head = '<ir_version: 8, opset_import: ["" : 13]>'
    text = f"{head} m (float{shape} x) => (float{shape} y) {{ {body} }}"
    onnx.save(onnx.parser.parse_model(text), "model.onnx")


@pytest.mark.parametrize("shape", ["[a, b]", "[4, 10]", "[1, s, 7]", "[2, 3, 7]", "[9]"])
def test_a_sound_onnx_model_passes_in_its_own_dtype(shape):
    save_model(shape, "y = Softmax <axis = -1> (x)")
    result = softfuzz.check("model.onnx", max_n=10)
    assert result.passed, result
    assert list(result.report.summary.dtype) == ["float32"]


def test_a_faulty_onnx_model_fails_at_its_fixed_shape(run_snippet):
    save_model(
        "[4, 10]",
        "e = Exp(x) axes = Constant <value = int64[1] {1}> () s = ReduceSum(e, axes) y = Div(e, s)",
    )
    (finding,) = softfuzz.check("model.onnx").findings
    assert (finding.cause, finding.inputs[0].shape) == ("no-shift", (4, 10))
    assert not np.isfinite(float(run_snippet(finding)))
    assert not softfuzz.check("model.onnx", dtype="float64").passed
