"""What only an accelerator does, with stand-ins on the CPU."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

import softfuzz
from softfuzz.core.errors import UnsupportedError
from softfuzz.implementations import isolation
from softfuzz.inputs.logit_files import read_logits
from zoo import attention_kernels, kernels
from zoo.softmax_source import MAXIMUM, SOFTMAX
from zoo.sweeping import failing_ops

pytestmark = pytest.mark.usefixtures("one_search")

SOUND = kernels.Textbook().kernel("softmax")
QUICK = {"dtype": "float32", "quick": True, "max_n": 9}
ON_A_MOCK_DEVICE = """
import sys
sys.path.insert(0, {tests!r})
import softfuzz, torch
from zoo import mock_device

def verdict(kernel, **options):
    (cell,) = softfuzz.check(kernel, quick=True, **options).run.cells
    return " ".join([cell.verdict, *(each.kind for each in cell.findings)])

def with_a_fallback(x):
    return x.softmax(-1) * (1 if x.device.type == "cpu" else 1.001)

def late_error(x):
    if x.shape[1] > 3:
        mock_device.late_errors.append(RuntimeError("CUDA error: misaligned address"))
    return x.softmax(-1)

like, weight = (torch.randn(3, 5).to("mock"),), torch.randn(5, 5).to("mock")
holding = lambda x: (x @ weight).softmax(-1)
print(verdict(lambda x: x.softmax(-1), like=like, framework="torch"))
print(verdict(with_a_fallback, like=like, framework="torch"))
print(verdict(late_error, device="mock", framework="torch", dtype="float32", max_n=5))
print(verdict(holding, reference=holding, like=like, framework="torch"))
print(verdict(lambda x: holding(x) * 1.01, reference=holding, like=like, framework="torch"))

from softfuzz.core.program import Program
runs, run = [], Program.run
Program.run = lambda *given: runs.append(1) or run(*given)
attention = lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v
on_host = torch.randn(3, 4, 1024, 64)
got, given = attention(*on_host).to("mock"), [x.to("mock") for x in on_host]
mock_device.traffic.clear()
softfuzz.assert_close(got, attention, *given)
bytes_home, waits = mock_device.traffic["bytes"], mock_device.traffic["waits"]
print(bytes_home < got.nbytes / 100, 0 < waits <= 10 * len(runs))
try:
    softfuzz.assert_close(got * 1.001, attention, *given)
except AssertionError as error:
    print("wrong-factor" in str(error), mock_device.traffic["bytes"] < 2**20)
"""


def test_values_are_judged_on_their_device_and_few_come_home():
    script = ON_A_MOCK_DEVICE.format(tests=str(Path(kernels.__file__).parents[1]))
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    expected = ["pass", "fail inaccurate", "fail exception", "pass", "fail inaccurate"]
    assert result.stdout.splitlines() == [*expected, "True True", "True True"], result.stderr


def test_a_reference_that_may_use_tf32_itself_gets_that_noise(monkeypatch):
    a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))
    got = a.half().float() @ b.half().float()  # float16 has TF32's eleven bits
    with pytest.raises(AssertionError, match='inside="tf32"'):
        softfuzz.assert_close(got, torch.matmul, a, b)
    monkeypatch.setattr("softfuzz.recording.torch_calls.may_use_tf32", lambda *given: True)
    softfuzz.assert_close(got, torch.matmul, a, b)
    with pytest.raises(AssertionError, match="the reference's own TF32"):
        softfuzz.assert_close(got * 1.02, torch.matmul, a, b)


def test_an_array_that_has_only_dlpack_is_taken():
    class Foreign:
        def __init__(self, x):
            self.shape, self.dtype = x.shape, x.dtype
            self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    x = np.float32([[0, 1, 2]])
    softfuzz.assert_close(Foreign(SOUND(x)), torch.nn.Softmax(-1), Foreign(x))
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close(Foreign(SOUND(x) * 1.01), torch.nn.Softmax(-1), Foreign(x))


@pytest.mark.parametrize("way", ["flex", "flash"])
def test_a_reference_may_ask_for_a_fused_attention(way):
    def reference(q, k, v):
        if way == "flex":
            return flex_attention(q, k, v, lambda score, b, h, i, j: score + (i - j) / 4)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    q, k, v = torch.randn(3, 1, 2, 16, 16, generator=torch.Generator().manual_seed(0))
    bias = (torch.arange(16)[:, None] - torch.arange(16)) / 4 * (way == "flex")
    got = (q @ k.mT / 4 + bias).softmax(-1) @ v
    softfuzz.assert_close(got, reference, q, k, v)
    with pytest.raises(AssertionError, match="should be"):
        softfuzz.assert_close(got * 1.001, reference, q, k, v)


def test_an_error_that_kills_the_process_is_no_refusal_of_nan():
    dead = []

    def kernel(x):
        if dead or np.isnan(x).any():
            dead.append(True)
            raise RuntimeError("CUDA error: device-side assert triggered")
        return SOUND(x)

    assert [each.kind for each in softfuzz.check(kernel, **QUICK).findings] == ["crash"]


def test_weights_that_are_drawn_on_a_device_are_seeded(monkeypatch):
    device = np.random.default_rng()
    seed = torch.manual_seed

    def seed_every_device(number):
        device.bit_generator.state = np.random.default_rng(number).bit_generator.state
        return seed(number)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.from_numpy(device.standard_normal((5, 5), np.float32))

        def forward(self, x):
            return (x @ self.weight).softmax(-1)

    monkeypatch.setattr(torch, "manual_seed", seed_every_device)
    assert softfuzz.check(Model, reference=Model, like=(torch.randn(3, 5),), quick=True)


def test_a_build_on_the_first_call_is_no_hang(cli, write):
    building = "import time; time.sleep(0 if hasattr(np, 'built') else 1.5); np.built = True"
    write("k.py", SOFTMAX.format(shift=MAXIMUM, extra=building))
    assert cli("check k.py:softmax --timeout 1 --quick --max-n 3 --dtype float32").returncode == 0


@pytest.mark.parametrize(
    ("message", "verdict"),
    [("RESOURCE_EXHAUSTED: Out of memory", "untested"), ("INTERNAL", "fail")],
)
def test_running_out_of_memory_in_jax_is_no_fault(message, verdict):
    def kernel(x):
        if len(x) > 2000:
            raise RuntimeError(message)
        return SOUND(x)

    assert softfuzz.check(kernel, dtype="float32", max_n=2).run.cells[0].verdict == verdict


def test_a_kernel_that_refuses_one_key_can_say_so():
    def kernel(x):
        assert x.shape[1] > 1
        return SOUND(x)

    options = {"dtype": "float32", "max_n": 3, "max_rows": 2}
    assert not softfuzz.check(kernel, **options)
    assert softfuzz.check(kernel, min_n=2, **options)


def test_an_approximate_tanh_is_named():
    def kernel(x, labels):
        slope = torch.tanh(x / 30)
        coarse = slope * (1 + 1e-4 * torch.sin(997 * slope))
        return torch.nn.functional.cross_entropy(30 * coarse, labels, reduction="none")

    options = QUICK | {"op": "cross_entropy", "params": {"softcap": 30.0}}
    assert "tanh.approx" in softfuzz.check(kernel, **options).findings[0].remedy


def test_apples_gpus_are_not_asked_for_float64(monkeypatch):
    asked = []

    def load(self, spec):
        asked.append(spec.dtype)
        raise UnsupportedError("there is no such device here")

    monkeypatch.setattr(isolation.Kernels, "open", load)
    softfuzz.check(lambda x: x.softmax(-1), device="mps", framework="torch")
    assert asked == ["float32"]


def test_a_flash_backward_pass_may_work_from_its_stored_output():
    options = {"op": "attention", "dtype": "bfloat16", "inside": "float32", "grad": True}
    options |= {"quick": True, "max_n": 9, "framework": "torch"}

    class Stored(attention_kernels.Flash):
        def forward(self, q, k, v, added):
            out, lse = super().forward(q, k, v, added)
            return self.widen(out.bfloat16()), lse

    assert softfuzz.check(Stored().kernel("attention"), **options)
    assert any(failing_ops(attention_kernels.NoRowTerm().kernel("attention"), **options))


def test_a_shift_in_a_fused_multiply_add_has_its_own_cause():
    def kernel(x):
        wide, scale = x.astype(np.float64), float(np.float32(np.log2(np.e)))
        shift = (wide.max(1, keepdims=True) * scale).astype(np.float32)
        e = np.exp2((wide * scale - shift).astype(np.float32))
        return e / e.sum(1, keepdims=True)

    options = {"dtype": "float32", "max_n": 4, "max_rows": 4, "max_abs": 1e30, "no_masks": True}
    assert softfuzz.check(kernel, **options).findings[0].cause == "fused-shift"


def test_a_file_that_pytorch_cannot_load_safely_is_refused(monkeypatch):
    torch.save(torch.ones(2, 3), "new.pt", pickle_protocol=4)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.10.0"))
    with pytest.raises(softfuzz.UsageError, match="pickle protocol 4"):
        read_logits("new.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    with pytest.raises(softfuzz.UsageError, match=r"Upgrade to 2\.10"):
        read_logits("new.pt")


def test_an_array_that_cannot_be_read_does_not_stop_an_archive():
    np.savez("x.npz", logits=np.float32([[1, 2]]), about={"step": 3})
    assert softfuzz.check("stable", inputs="x.npz", dtype="float32")
