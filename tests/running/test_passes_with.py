import numpy as np
import pytest

import softfuzz
from zoo import kernels
from zoo.command_lines import keywords

SOFTMAX = kernels.Textbook().kernel("softmax")
SMALL = {"dtype": "float32", "max_n": 9, "max_rows": 2}


def passes_with(kernel, **options):
    result = softfuzz.check(kernel, **SMALL | options)
    assert not result.passed
    (text,) = result.report.summary.passes_with
    assert ("passes with: " in repr(result)) == bool(text)
    return text


def overwriting(x):
    x[:] = SOFTMAX(x)
    return x


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (kernels.ClippedLogits().kernel("softmax"), "--max-abs 10000 --no-masks"),
        (kernels.Absorbing().kernel("softmax"), "--grade fused"),
        (kernels.DroppedTail().kernel("softmax"), "--max-n 8"),
        (overwriting, "--in-place"),
        (lambda x: SOFTMAX(x * np.float32(2)), "--param temperature=0.5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mutant_passes_with_the_loosest_options(kernel, options):
    assert passes_with(kernel) == options
    assert softfuzz.check(kernel, **SMALL | keywords(options)).passed


def test_there_are_none_for_a_fault_on_ordinary_rows():
    assert passes_with(lambda x: SOFTMAX(x) / np.float32(2), max_n=4) == ""


def test_an_approximate_kernel_is_offered_the_least_round_accuracy():
    kernel = kernels.CubicExp().kernel("softmax")
    assert passes_with(kernel, max_n=4) == "--accuracy 1e-3"
    assert not softfuzz.check(kernel, **SMALL | {"max_n": 4, "accuracy": 5e-4})


def test_options_that_uncover_another_fault_are_not_given():
    def kernel(x):
        # Only the second search meets this, as the first has no logit of exactly 70.
        return kernels.NoShift().kernel("softmax")(x) * ~((x == 70).any() & (x.shape[1] == 7))

    assert passes_with(kernels.NoShift().kernel("softmax")) == "--max-abs 70"
    options = passes_with(kernel)
    assert options == "--max-abs 50"
    assert softfuzz.check(kernel, **SMALL | keywords(options)).passed
