import ml_dtypes
import numpy as np
import pytest
import torch

import softfuzz
from zoo.narrow_kernels import MODES, softmax
from zoo.sweeping import failing_ops, side_by_side

X = np.random.default_rng(0).normal(0, 3, (16, 40)).astype(np.float32)


@pytest.mark.parametrize("name", MODES)
def test_sound_kernels_pass_in_each_mode_and_faulty_ones_fail(name):
    mode = MODES[name]
    report = side_by_side(mode.sound, quick=True, max_n=33, **mode.options)
    assert set(report.summary.verdict) == {"pass"}, report
    missed = [key for key, f in mode.faulty.items() if not any(failing_ops(f, **mode.options))]
    assert not missed


@pytest.mark.parametrize("library", ["torch", "onnxruntime"])
def test_a_librarys_quantised_softmax_is_half_a_step_off(library):
    result = softfuzz.check(library, dtype="uint8", params={"scale": 0.1}, quick=True, max_n=33)
    assert result.passed
    assert result.report.summary.max_ulp[0] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("error", "passes"), [(9e-4, True), (1.1e-3, False)])
def test_an_accuracy_is_kept_to_in_one_line(error, passes):
    got = softmax(X) * np.float32(1 + error)
    assert softfuzz.judge("softmax", got, X, accuracy=1e-3).passed == passes
    try:
        softfuzz.assert_close(got, lambda x: torch.softmax(x, -1), X, accuracy=1e-3)
    except AssertionError:
        assert not passes
    else:
        assert passes


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8_results_may_be_rounded_and_no_more(dtype):
    x = X.astype(dtype)
    true = torch.softmax(torch.from_numpy(x.astype(np.float32)), -1).numpy()
    softfuzz.assert_close(true.astype(dtype), lambda x: torch.softmax(x.float(), -1), x)
    with pytest.raises(AssertionError):
        softfuzz.assert_close((true * 1.6).astype(dtype), lambda x: torch.softmax(x.float(), -1), x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "needs the scale"),
        ({"dtype": "int8", "params": {"scale": 0}}, "parameter scale"),
        ({"dtype": "uint8", "params": {"scale": 1, "zero_point": -1}}, "parameter zero_point"),
        ({"dtype": "int8", "params": {"scale": 1}, "op": "entropy"}, "no entropy"),
        ({"accuracy": 0}, "--accuracy"),
        ({"inside": "float16"}, "--inside"),
    ],
)
def test_a_bad_mode_is_refused_by_name(options, message):
    with pytest.raises(softfuzz.UsageError, match=message):
        softfuzz.check(softmax, **options)


def test_commands_that_have_no_8_bit_mode_say_so(cli):
    assert "takes floats, not int8" in cli("explain 1,2 --dtype int8 --param scale=1").stderr
    with pytest.raises(softfuzz.UsageError, match="float8_e5m2"):
        softfuzz.scan(torch.nn.Softmax(-1), torch.ones(2, 3), dtype="float8_e5m2")
