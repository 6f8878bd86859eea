"""C and C++ as written. The functions compute sums that are easy to work out by hand."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import softfuzz
from softfuzz.core.errors import UnsupportedError
from softfuzz.core.settings import parse_settings
from softfuzz.implementations.kernel import Spec
from softfuzz.implementations.loading import load
from softfuzz.ops import op_named

pytestmark = pytest.mark.usefixtures("one_search")

EXAMPLE = Path(__file__).parents[2] / "examples/softmax.cpp"
C = """
#include <stddef.h>
#include <stdint.h>
#define EACH(i, n) for (long i = 0; i < (long)(n); i++)
void in_place(float *x, int n) { EACH(i, n) x[i] *= 2; }
int count_first(size_t n, const float *x, float *y) { EACH(i, n) y[i] = 2 * x[i]; return 0; }
void out_first(float *y, const float *x, int64_t n) { EACH(i, n) y[i] = 2 * x[i]; }
void scaled(float *x, int n, float by, float *y) { EACH(i, n) y[i] = by * x[i]; }
float total(const float *x, int n) { float t = 0; EACH(i, n) t += x[i]; return t; }
float picked(const float *x, int label, int n) { return x[label]; }
void pick(float *y, float *x, int *l, int r, int n) { EACH(i, r) y[i] = x[i * n + l[i]]; }
void pick64(float *y, float *x, int64_t *l, int r, int n) { EACH(i, r) y[i] = x[i * n + l[i]]; }
void kept(float *x, const _Bool *keep, int n) { EACH(i, n) x[i] *= 2 * keep[i]; }
void kept32(float *x, const int *keep, int n) { EACH(i, n) x[i] *= 2 * keep[i]; }
float two(float *X, float *W, int *l, float *dW, int d, int rows, int n) {
    EACH(i, d * n) dW[i] = 2 * W[i];
    return X[l[1]];
}
void overruns(float *x, int n) { EACH(i, n + 1) x[i] = 0; }
void untyped(void *x, int n) {}
float step(float x) { return 2 * x; }  /* the C library has one too */
__attribute__((noinline)) float exp2f(float x) { return x; }
void own(const float *x, float *y, int n) { EACH(i, n) y[i] = step(exp2f(x[i])); }
"""
X = np.array([[1, 2, 3], [4, 5, 6]], "float32")
LABELS, KEEP = np.array([2, 1]), np.array([[True, False, True], [False, True, True]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    (folder / "k.c").write_text(C)
    subprocess.run(["cc", "-shared", "-fPIC", "k.c", "-o", "k.so"], check=True, cwd=folder)
    return folder


def kernel_for(target, op="softmax", dtype="float32", **options):
    return load(Spec(str(target), op_named(op).signature, dtype, parse_settings(options)))


def call(kernel, *arguments):
    return kernel(arguments, ["contiguous"] * len(arguments))


def from_snippet(kernel, *arguments):
    scope = {"np": np}
    exec(kernel.traits.source, scope)
    return scope["kernel"](*(array.copy() for array in arguments))


@pytest.mark.parametrize("file", ["k.c", "k.so"])
@pytest.mark.parametrize(
    ("name", "expression", "op", "others", "expected"),
    [
        ("in_place", None, "softmax", [], 2 * X),
        ("own", None, "softmax", [], 2 * X),
        ("scaled", "scaled(x, rows * n, 2.0, out)", "softmax", [], 2 * X),
        ("picked", "out[0] = picked(x, *labels, n)", "cross_entropy", [LABELS], [3, 5]),
        ("pick", "pick(out, x, labels, rows, n)", "cross_entropy", [LABELS], [3, 5]),
        ("pick64", "pick64(out, x, labels, rows, n)", "cross_entropy", [LABELS], [3, 5]),
        ("kept", "kept(x, keep, n)", "masked_softmax", [KEEP], 2 * X * KEEP),
        ("kept32", "kept32(x, keep, n)", "masked_softmax", [KEEP], 2 * X * KEEP),
    ],
)
def test_a_function_is_called_as_written(folder, file, name, expression, op, others, expected):
    target = f"{folder / file}:{name}"
    kernel = kernel_for(target, op, call=expression)
    outcome = call(kernel, X, *others)
    assert (outcome.failure, outcome.mutated) == (None, ())
    assert np.array_equal(outcome.values[0], expected)
    assert np.array_equal(from_snippet(kernel, X, *others), expected)
    with pytest.raises(UnsupportedError, match="float"):
        kernel_for(target, op, "float64", call=expression)


@pytest.mark.parametrize(
    ("name", "op", "expected"),
    [
        ("count_first", "softmax", 2 * X),
        ("out_first", "softmax", 2 * X),
        ("total", "logsumexp", [6, 15]),
    ],
)
def test_the_usual_signatures_need_no_option(folder, name, op, expected):
    assert np.array_equal(call(kernel_for(f"{folder}/k.c:{name}", op), X).values[0], expected)


def test_several_outputs_go_by_their_names(folder):
    kernel = kernel_for(
        folder / "k.c", "linear_classifier", call="two(X, W, labels, dW, d, rows, n)"
    )
    arguments = X, X.T.copy(), np.array([0, 1])
    for loss, gradient in (call(kernel, *arguments).values, from_snippet(kernel, *arguments)):
        assert loss == 2
        assert np.array_equal(gradient, 2 * X.T)


def test_canaries_guard_an_in_place_batch(folder, capsys):
    kernel = kernel_for(folder / "k.c", call="overruns(x, rows * n)")
    assert call(kernel, X).message == "wrote up to 1 values past the end of x"
    from_snippet(kernel, X)
    assert "past the end" in capsys.readouterr().out


def test_flags_neither_hide_the_function_nor_its_type(folder):
    target, options = f"{folder}/k.c:in_place", {"cflags": "-w -fvisibility=hidden"}
    assert np.array_equal(call(kernel_for(target, **options), X).values[0], 2 * X)
    with pytest.raises(UnsupportedError):
        kernel_for(target, dtype="float64", call="in_place(x, n)", **options)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("k.c:scaled", {}, r"(?s)--call 'scaled\(x, out, n\)'.*float by"),
        ("k.c:pick", {"op": "cross_entropy"}, r"--call 'pick\(x, labels, out, n\)'"),
        ("k.c", {}, "Name the function"),
        ("k.c:own", {"call": "in_place(x, n)"}, "names own"),
        ("k.c", {"call": "in_place(x, 3)"}, "does not use n"),
        ("k.c", {"call": "total(x, rows * n)", "op": "logsumexp"}, "does not use out"),
        ("k.c", {"call": "missing(x, n)"}, "Cannot compile missing"),
        ("k.c", {"call": "untyped(x, n)"}, "say which with --dtype"),
        ("k.c", {"call": "EACH(i, n) { out[i] = step(x[i]); }"}, "say which with --dtype"),
        ("k.so", {"call": "in_place(x, n, size)"}, "cannot be passed 'size'"),
        ("k.so:missing", {}, "Cannot load"),
    ],
)
def test_a_call_that_cannot_be_right_is_refused(folder, target, options, message):
    with pytest.raises(softfuzz.UsageError, match=message):
        kernel_for(folder / target, **options)


def test_a_template_runs_in_both_dtypes_with_no_option():
    for dtype in ("float32", "float64"):
        outcome = call(kernel_for(f"{EXAMPLE}:nn::softmax", dtype=dtype), np.ones((1, 4), dtype))
        assert (outcome.values[0].tolist(), outcome.mutated) == ([[0.25] * 4], ())


def test_what_cpp_throws_is_an_exception(write):
    write(
        "k.cc",
        """
        #include <exception>
        struct Odd : std::exception { const char *what() const noexcept { return "odd"; } };
        void f(float *x, int n, bool log = false) { if (n % 2) throw Odd(); }
        """,
    )
    assert call(kernel_for(Path("k.cc:f").resolve()), X).message == "RuntimeError: odd"
