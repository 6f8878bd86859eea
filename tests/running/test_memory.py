"""Faults of memory, races, offsets that wrap, and batches."""

import ctypes
import random

import numpy as np
import pytest
import torch

import softfuzz

pytestmark = pytest.mark.usefixtures("one_search")

SMALL = {"framework": "torch", "dtype": "float32", "max_n": 9, "max_rows": 9}
KERNELS = """
import ctypes, numpy as np, torch

def at(x, offset):
    return ctypes.c_float.from_address(x.data_ptr() + 4 * offset)

def stores(x, offset=0):
    y = torch.empty(x.shape).copy_(x.softmax(-1))
    at(y, y.numel() + offset).value = y.flatten()[-1]
    return y

def stores_before(x):
    y = torch.zeros_like(x).copy_(x.softmax(-1))
    at(y, -2).value = 0
    return y

def loads(x):
    x = x.contiguous()
    return x.softmax(-1) + 0 * at(x, x.numel()).value

def accumulates(x, make=torch.empty):
    return make(x.shape).mul_(0).add_(x.softmax(-1))

def sound(x):
    return stores(x, -1) * 0 + accumulates(x, torch.ones)

class Gradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.p = x.softmax(-1)
        return context.p.clone()

    @staticmethod
    def backward(context, g):
        dx = torch.empty(g.shape).copy_(context.p * (g - (context.p * g).sum(-1, True)))
        at(dx, dx.numel() + 2).value = 0
        return dx

in_the_gradient = Gradient.apply
"""


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("stores", "out-of-bounds", "up to 1 values past the end of the array made at k.py:8"),
        ("stores_before", "out-of-bounds", "2 values before the start"),
        ("loads", "out-of-bounds", "reads past the end of x"),
        ("accumulates", "unwritten-memory", "the array made at k.py:22"),
        ("in_the_gradient", "out-of-bounds", "3 values past the end"),
    ],
)
def test_a_fault_of_memory_is_named_with_its_array(write, name, cause, words):
    write("k.py", KERNELS)
    (finding,) = softfuzz.check(f"k.py:{name}", grad="gradient" in name, **SMALL).findings
    assert finding.cause == cause
    assert words in f"{finding.symptom} {finding.mistake}"


def test_a_kernel_that_stays_inside_passes_and_a_snippet_needs_no_luck(write, run_snippet):
    write("k.py", KERNELS)
    assert softfuzz.check("k.py:sound", **SMALL).passed
    assert "nan" in run_snippet(softfuzz.check("k.py:accumulates", **SMALL).findings[0])


def test_compiled_code_stays_compiled_and_the_report_says_what_was_not_guarded():
    def a_little_large(graph, examples):
        return lambda *given: [y * factor for y in graph(*given)]

    kernel = torch.compile(lambda x: x.softmax(-1), backend=a_little_large, dynamic=True)
    options = {"framework": "torch", "like": (torch.randn(3, 5),), "quick": True}
    factor = 1
    assert "not guarded" in repr(result := softfuzz.check(kernel, **options))
    assert result.passed
    factor = 1.01
    assert softfuzz.check(kernel, **options).findings[0].cause == "wrong-factor"


@pytest.mark.parametrize("loses_a_term", [False, True])
def test_a_rare_race_fails_but_a_sum_in_any_order_does_not(loses_a_term):
    luck = random.Random(0)

    def kernel(x):
        e = (x - x.amax(-1, True)).exp()
        terms = e.roll(luck.randrange(100), -1)
        racing = loses_a_term and len(x) > 100 and x.shape[1] > 100 and luck.random() < 1 / 30
        return e / terms[:, int(racing) :].sum(-1, True)

    result = softfuzz.check(kernel, framework="torch", dtype="float32", max_n=200, max_rows=200)
    assert [each.cause for each in result.findings] == ["race"] * loses_a_term


@pytest.mark.parametrize("offsets", [np.int16, np.int64])
def test_an_offset_that_wraps_lands_in_a_band(monkeypatch, offsets):
    def kernel(x):
        x, (rows, n) = x.contiguous(), x.shape
        starts = (np.arange(rows) * n).astype(offsets) if n == 129 else np.arange(rows) * n
        read = ((ctypes.c_float * n).from_address(x.data_ptr() + 4 * int(at)) for at in starts)
        return torch.from_numpy(np.array([np.ctypeslib.as_array(row) for row in read])).softmax(-1)

    monkeypatch.setattr("softfuzz.running.overflowing_offsets.WRAP", 2**15)
    options = {"reference": torch.nn.Softmax(-1), "like": (torch.randn(4, 129),), "quick": True}
    assert "not tried: over 2^31" in repr(softfuzz.check(kernel, framework="torch", **options))
    result = softfuzz.check(kernel, framework="torch", large=True, **options)
    assert [each.cause for each in result.findings] == ["index-overflow"] * (offsets is np.int16)
    assert result.passed == (offsets is np.int64)


@pytest.mark.parametrize("unsigned", ["uint16_t", "size_t"])
def test_so_does_one_in_c(write, monkeypatch, unsigned):
    write(
        "k.c",
        f"""
        #include <math.h>
        #include <stddef.h>
        #include <stdint.h>
        void f(const float *x, float *y, int rows, int n) {{
            for (size_t row = 0; row < rows; row++) {{
                const float *in = x + (n == 4099 && rows > 16 ? ({unsigned})(row * n) : row * n);
                double m = -INFINITY, s = 0;
                for (int i = 0; i < n; i++) m = in[i] > m ? in[i] : m;
                for (int i = 0; i < n; i++) s += exp(in[i] - m);
                for (int i = 0; i < n; i++) y[row * n + i] = exp(in[i] - m) / s;
            }}
        }}
        """,
    )
    monkeypatch.setattr("softfuzz.running.overflowing_offsets.WRAP", 2**16)
    result = softfuzz.check("k.c:f", call="f(x, out, rows, n)", large=True, quick=True)
    assert [each.cause for each in result.findings] == ["index-overflow"] * (unsigned != "size_t")


class Model(torch.nn.Module):
    def __init__(self, splits_from):
        super().__init__()
        self.splits_from, self.table = splits_from, torch.nn.Parameter(torch.randn(20, 300))

    def forward(self, tokens):
        x = self.table[tokens]
        order = torch.arange(300).roll(7 * (len(x) >= self.splits_from))
        total = x.gather(-1, order.expand_as(x)).sum(-1, True)
        return x * total


def test_invariant_gives_the_least_batch_and_the_first_line_that_differs():
    options = {"like": (torch.arange(12).view(4, 3),), "invariant": True}
    assert softfuzz.check(Model(splits_from=10**6), **options).passed
    (finding,) = softfuzz.check(Model(splits_from=23), **options).findings
    assert (finding.cause, "a batch of 23 " in finding.symptom) == ("batch-dependence", True)
    assert "Both results are sound" in finding.mistake
    assert "order.expand_as(x)" in finding.mistake


def test_invariant_tells_when_a_rows_neighbours_matter():
    def kernel(x):
        e = (x.double() - x.amax(-1, True)).exp()
        return (e / e.sum(-1, True)).float() * (1 + 2**-23 * (x != x[:1]).any())

    result = softfuzz.check(kernel, framework="torch", dtype="float32", quick=True, invariant=True)
    assert "its neighbours" in result.findings[0].mistake


@pytest.mark.parametrize(
    ("name", "cause"),
    [("loads", "out-of-bounds"), ("accumulates", "unwritten-memory"), ("sound", None)],
)
def test_large_examples_are_guarded_too(write, monkeypatch, name, cause):
    monkeypatch.setattr("softfuzz.references.examples.LARGEST_ON_THE_HOST", 64)
    write("k.py", KERNELS)
    options = {"reference": lambda x: x.softmax(-1), "like": torch.randn(8, 32), "no_masks": True}
    result = softfuzz.check(f"k.py:{name}", framework="torch", **options)
    assert (result.passed, [each.cause for each in result.findings][:1]) == (
        not cause,
        [cause] * bool(cause),
    )
    assert not cause or result.findings[0].stage == "own size"
