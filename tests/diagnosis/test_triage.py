import itertools
import math

import numpy as np
import pytest

import softfuzz
from zoo import kernels

pytestmark = pytest.mark.usefixtures("one_search")

SOFTMAX = kernels.Textbook().kernel("softmax")
# One cell of each mutant, and up to three mutants of a cause; benchmarks/diagnosis.py runs all.
CELLS = {mutant.variant: mutant for mutant in reversed(kernels.MUTANTS)}.values()
BY_CAUSE = itertools.groupby(reversed(CELLS), lambda mutant: mutant.cause)
SAMPLE = [mutant for _, group in BY_CAUSE for mutant in itertools.islice(group, 3)]


@pytest.mark.parametrize("mutant", SAMPLE, ids=str)
def test_each_mutant_gives_one_finding_with_its_cause(mutant):
    options = {"op": mutant.op, "dtype": mutant.dtype, "quick": True}
    (finding,) = softfuzz.check(mutant.kernel(), **options).findings
    assert finding.cause == mutant.cause
    if finding.position and not finding.before:
        got = mutant.kernel()(*finding.inputs)
        assert not softfuzz.judge(mutant.op, got, *finding.inputs).passed


def test_a_size_fault_is_shrunk_to_its_first_length_and_to_runs():
    kernel = kernels.StopsAt3000().kernel("softmax")
    (finding,) = softfuzz.check(kernel, dtype="float32", max_n=5000, quick=True).findings
    (x,) = finding.inputs
    assert (x.shape, finding.onset) == ((1, 3001), 3001)
    assert len(np.unique(x)) <= 2


@pytest.mark.parametrize(
    ("variants", "causes"),
    [
        ((kernels.NoShift, kernels.Overwrites), ["no-shift", "mutated-input"]),
        ((kernels.EpsilonInSum, kernels.NoShift), ["no-shift", "epsilon-or-clip"]),
        ((kernels.DroppedTail, kernels.Absorbing), ["size-boundary", "offset-absorption"]),
        ((kernels.CubicExp, kernels.IgnoresStrides), ["low-precision", "layout"]),
        ((kernels.ShiftByMagnitude, kernels.SkipsNan), ["wrong-shift", "nan-swallowed"]),
    ],
)
def test_two_faults_are_two_findings(variants, causes):
    kernel = type("Both", variants, {})().kernel("softmax")
    findings = softfuzz.check(kernel, dtype="float32", max_n=9, max_rows=9).findings
    assert [finding.cause for finding in findings] == causes


@pytest.mark.parametrize(
    ("kernel", "kind", "words"),
    [
        (lambda x: SOFTMAX(x).astype(np.float16), "wrong-output", "returned float16"),
        (lambda x: SOFTMAX(x).squeeze(), "wrong-output", "returned shape"),
        (lambda x: SOFTMAX(x) if x.shape[1] < 20 else x[99, 99, 99], "exception", "IndexError"),
    ],
)
def test_failures_that_are_not_about_values(kernel, kind, words):
    (finding,) = softfuzz.check(kernel, dtype="float32", max_n=33, quick=True).findings
    assert finding.kind == kind
    assert words in finding.symptom
    assert finding.inputs[0].size == (20 if words == "IndexError" else 1)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x: SOFTMAX(x)[:, 0], "pass --op logsumexp"),
        (lambda x: SOFTMAX(x)[:, :1], "returned shape"),
        (lambda x: None, "returned None"),
        (lambda x: x.softer_max(dim=1), "AttributeError"),
    ],
)
def test_a_target_that_never_answers_as_the_op_does_is_untested(kernel, words):
    result = softfuzz.check(kernel, dtype="float32", max_n=9, quick=True)
    ((verdict, reason),) = result.report.summary[["verdict", "reason"]].values
    assert (verdict, result.findings) == ("untested", [])
    assert words in reason
    assert "softmax is called as f(x): x[rows, n] -> y[rows, n]" in reason


def test_an_error_that_no_option_could_mend_gets_its_line_and_no_advice():
    (cell,) = softfuzz.check(lambda x: 1 / 0, dtype="float32", quick=True).run.cells
    assert f"ZeroDivisionError: division by zero, at {__file__}:" in cell.reason
    assert "--framework" not in cell.reason


def test_a_failure_that_cannot_be_repeated_is_still_a_fault():
    calls = itertools.count()
    result = softfuzz.check(lambda x: SOFTMAX(x) * (next(calls) != 40), dtype="float32", max_n=4)
    (finding,) = result.findings
    assert finding.cause is None
    assert "passed when repeated" in finding.remedy


@pytest.mark.parametrize("step", ["shrink", "diagnose"])
def test_a_failure_is_reported_unshrunk_if_triage_breaks(step, monkeypatch):
    def broken(*arguments):
        raise MemoryError

    monkeypatch.setattr(f"softfuzz.diagnosis.triage.{step}", broken)
    (finding,) = softfuzz.check("naive", dtype="float32", max_n=4, quick=True).findings
    assert finding.kind == "nonfinite"
    assert "not shrunk" in finding.remedy


def test_diagnosis_of_a_tall_batch_builds_no_huge_probe():
    sizes = []

    def tall(x):
        sizes.append(x.size)
        return SOFTMAX(x) * (np.arange(len(x)) < 65535)[:, None]

    (finding,) = softfuzz.check(tall, dtype="float32", max_n=9).findings
    assert len(finding.inputs[0]) == 65536
    assert max(sizes) <= 2**21


STICKY = """
import numpy as np

spoilt = []

def softmax(x):
    if spoilt or (x.dtype == np.float32 and x.shape[1] > 3):
        spoilt.append(True)
        raise RuntimeError("an illegal memory access")
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)
"""


def test_a_kernel_that_spoils_its_process_gets_a_fresh_one(cli, write):
    write("k.py", STICKY)
    assert cli("check k.py:softmax --max-n 4 --max-rows 1").returncode == 1
    report = softfuzz.Report.read("softfuzz-report/run.json")
    assert list(report.summary.verdict) == ["fail", "pass"]
    assert list(report.findings.input) == ["x = [[0 × 4]]"]


def test_a_kernel_that_spoils_this_process_leaves_its_other_cells_untested(write):
    write("k.py", STICKY)
    result = softfuzz.check("k.py:softmax", max_n=4)
    assert list(result.report.summary.verdict) == ["fail", "untested"]
    assert result.findings[0].inputs[0].shape[1] == 4


def test_a_student_learns_which_output_is_wrong():
    kernel = kernels.UnscaledGradient().kernel("linear_classifier")
    (finding,) = softfuzz.check(kernel, op="linear_classifier", dtype="float64", max_n=4).findings
    assert finding.symptom.startswith("loss is right and dW is wrong")
    assert finding.got == pytest.approx(2 * finding.expected)
    assert sum(array.size for array in finding.inputs) <= 6
    assert all((array == np.rint(array)).all() for array in finding.inputs)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("log-sum-exp", {"op": "softmax_vjp", "dtype": "bfloat16", "axis": 0}),
        ("naive", {"op": "attention", "causal": True}),
        ("naive", {"op": "linear_classifier"}),
        ("k.py:ignores_strides", {"op": "logsumexp"}),
        ("k.py:no_rescale", {"op": "attention", "max_n": 129}),
        ("k.py:cached", {}),
        ("k.py:additive", {"op": "masked_softmax"}),
    ],
)
def test_a_snippet_reproduces_its_finding_without_softfuzz(target, options, write, run_snippet):
    write(
        "k.py",
        f"""
        import runpy
        k = runpy.run_path({kernels.__file__!r})
        ignores_strides = k["IgnoresStrides"]().kernel("logsumexp")
        no_rescale = k["FlashNoRescale"]().kernel("attention")
        cached = k["CachedMaximum"]().kernel("softmax")
        additive = k["AdditiveMask"]().kernel("masked_softmax")
        """,
    )
    finding = softfuzz.check(
        target, **{"dtype": "float32", "max_n": 5, "quick": True} | options
    ).findings[0]
    printed = float(run_snippet(finding))
    assert printed == finding.got or (math.isnan(printed) and math.isnan(finding.got))
