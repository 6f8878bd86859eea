"""The code that runs is the code that was named, and each of its calls is seen."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import softfuzz
from softfuzz.core.errors import UnsupportedError
from softfuzz.core.settings import parse_settings
from softfuzz.implementations.kernel import Spec
from softfuzz.implementations.loading import load
from softfuzz.ops import op_named


def kernel_for(target, op="softmax", dtype="float32", **options):
    return load(Spec(target, op_named(op).signature, dtype, parse_settings(options)))


def call(kernel, n=2, dtype="float32"):
    return kernel([np.zeros((1, n), dtype)], ["contiguous"])


def first(outcome):
    return outcome.values[0].flat[0]


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_the_first_call_of_a_function_is_the_first_outcome(framework):
    calls = []
    function = {
        "numpy": lambda x: calls.append(x) or np.exp(x) * len(calls),
        "torch": lambda x: calls.append(x) or torch.exp(x) * len(calls),
        "jax": lambda x: calls.append(x) or jax.numpy.exp(x) * len(calls),
    }[framework]
    kernel = kernel_for(function)
    assert [first(call(kernel)), first(call(kernel))] == [1, 2]


def test_an_exception_on_the_first_call_is_not_taken_for_the_wrong_framework():
    errors = [RuntimeError("not ready")]

    def function(x):
        if errors:
            raise errors.pop()
        return x + 1

    kernel = kernel_for(function)
    assert call(kernel).message == "RuntimeError: not ready"
    assert first(call(kernel)) == 1


def test_jax_behind_a_helper_keeps_float64():
    def helper(x):
        return jax.numpy.exp(x)

    kernel = kernel_for(lambda x: helper(x), dtype="float64")
    assert [call(kernel, dtype="float64").values[0].dtype for _ in range(2)] == [np.float64] * 2


def test_a_numpy_function_has_no_gradient_to_test_though_torch_is_loaded():
    result = softfuzz.check(
        lambda x: np.exp(x.astype(x.dtype)),
        op="softmax_vjp",
        grad=True,
        dtype="float32",
        n=1,
        quick=True,
    )
    assert list(result.report.summary.verdict) == ["untested"]


def compiled_marker(**options):
    """Returns 1 from compiled code, and 0 from eager code."""
    torch._dynamo.reset()
    return torch.compile(
        lambda x: x + torch.compiler.is_compiling(), backend="eager", dynamic=False, **options
    )


def test_compiled_code_stays_compiled_at_any_number_of_shapes():
    compiled, limit = compiled_marker(), torch._dynamo.config.recompile_limit
    eager = [compiled(torch.zeros(1, n))[0, 0] == 0 for n in range(1, limit + 2)]
    assert eager[-1]
    kernel = kernel_for(lambda x: compiled(x))
    assert {first(call(kernel, n)) for n in range(1, limit + 3)} == {1}
    assert torch._dynamo.config.recompile_limit == limit
    assert "torch.from_numpy" in kernel_for(compiled).traits.source


def test_compiled_code_that_would_still_fall_back_cannot_be_tested():
    kernel = kernel_for(compiled_marker(recompile_limit=1))
    assert first(call(kernel, 2)) == 1
    with pytest.raises(UnsupportedError, match="eager"):
        call(kernel, 3)


def test_a_gradient_is_taken_under_inference_mode():
    with torch.inference_mode():
        kernel = kernel_for(torch.logsumexp, "logsumexp_grad", grad=True)
        assert first(call(kernel, 4)) == pytest.approx(0.25)


def test_a_module_class_is_put_in_eval_and_moved():
    moves = []

    class Dropping(torch.nn.Module):
        def to(self, device):
            moves.append(device)
            return super().to(device)

        def forward(self, x):
            return torch.nn.functional.dropout(x + 1, 1.0, self.training)

    assert first(call(kernel_for(Dropping, device="cpu:0"))) == 1
    assert moves == ["cpu:0"]


def test_a_snippet_keeps_the_strides_and_the_device():
    scope = {"np": np, "f": lambda x: x.stride()}
    exec(kernel_for(lambda x: x, framework="torch", device="cpu:0").traits.source, scope)
    assert scope["kernel"](np.zeros((2, 6), "float32")[:, ::2]) == (6, 2)
    source = kernel_for("jax", device="cpu:0").traits.source
    assert "jax.devices('cpu')[0]" in source
    exec(source, scope)
    assert scope["kernel"](np.zeros((1, 2), "float32"))[0, 0] == 0.5


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("device", ["cuda", "tensorrt:1"])
def test_an_onnx_provider_that_does_not_start_is_refused(monkeypatch, device):
    installed = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: installed)
    text = '<ir_version: 8, opset_import: ["" : 13]> m (float[a, b] x) => (float[a, b] y)'
    onnx.save(onnx.parser.parse_model(text + "{ y = Softmax(x) }"), "model.onnx")
    with pytest.raises(softfuzz.UsageError, match="would run on the CPU"):
        softfuzz.check("model.onnx", device=device)


@pytest.mark.parametrize(
    "source",
    [
        "import steps\ndef k(x): return x + steps.VALUE",
        "def k(x):\n    import steps\n    return x + steps.VALUE",
    ],
)
def test_each_file_imports_its_own_neighbours(write, source):
    kernels = []
    for value, folder in enumerate("ab"):
        Path(folder).mkdir()
        write(f"{folder}/steps.py", f"VALUE = {value}")
        write(f"{folder}/k.py", source)
        kernels.append(kernel_for(f"{folder}/k.py:k"))
    assert [first(call(kernel)) for kernel in kernels * 2] == [0, 1, 0, 1]


def test_an_exception_that_cannot_be_printed_is_still_an_outcome():
    class MuteError(Exception):
        def __str__(self):
            raise ValueError

    def function(x):
        raise MuteError

    assert call(kernel_for(function, framework="numpy")).message.startswith("MuteError")


def test_a_kernel_runs_in_process_without_what_only_posix_has():
    code = """
import os, signal, sys
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
del os.killpg, os.fork, os.RTLD_NOW, signal.SIGKILL
import numpy as np
from softfuzz.core.settings import Settings
from softfuzz.implementations.isolation import Kernels, Spec
from softfuzz.ops import op_named
with Kernels(isolate=False) as kernels:
    kernel = kernels.open(Spec(np.exp, op_named("softmax").signature, "float64", Settings()))
    assert kernel([np.zeros((1, 1))], ["contiguous"]).values[0] == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)
