import math
import subprocess
from pathlib import Path

import numpy as np
import pytest

import softfuzz

pytestmark = pytest.mark.usefixtures("one_search")

EXAMPLE = Path(__file__).parents[2] / "examples/softmax.c"
SOURCE = """
#include <math.h>
static void f(const float *z, float *out, int n) {{
    float peak = -INFINITY, total = 0;
    for (int i = 0; i < n; i++) peak = fmaxf(peak, z[i]);
    for (int i = 0; i < n; i++) total += expf(z[i] - peak);
    for (int i = 0; i < {written}; i++) out[i] = expf(z[i < n ? i : 0] - peak) / total;
    {extra}
}}
int main(void) {{ return 0; }}
"""


def test_a_source_file_is_checked_in_the_dtype_of_its_signature(run_snippet):
    sound = softfuzz.check(f"{EXAMPLE}:softmax", max_n=33)
    assert sound.passed
    assert list(sound.report.summary.dtype) == ["float64"]
    (finding,) = softfuzz.check(f"{EXAMPLE}:softmax_from_zero", max_n=4).findings
    assert finding.cause == "wrong-shift"
    assert math.isnan(float(run_snippet(finding)))


def test_a_shared_library_shows_its_dtype_by_what_it_writes():
    subprocess.run(["cc", "-shared", "-fPIC", EXAMPLE, "-o", "lib.so", "-lm"], check=True)
    result = softfuzz.check("lib.so:softmax", dtype="float32,float64", max_n=9)
    assert list(result.report.summary.verdict) == ["untested", "pass"]


@pytest.mark.parametrize(
    ("written", "extra", "kind", "words", "n"),
    [
        ("(n > 4 ? (n + 3) / 4 * 4 : n)", "", "wrong-output", "past the end", 5),
        ("(n > 6 ? 6 : n)", "", "wrong-output", "out[6] of 7 unwritten", 7),
        ("n", "((float *)z)[0] = 1;", "mutated-input", "overwrites x", 1),
        ("n", "if (n > 8) *(volatile int *)0 = 0;", "crash", "Segmentation fault", 9),
    ],
)
def test_memory_faults_are_findings(write, written, extra, kind, words, n):
    write("k.c", SOURCE.format(written=written, extra=extra))
    (finding,) = softfuzz.check("k.c:f", max_n=9).findings
    assert (finding.kind, finding.inputs[0].shape) == (kind, (1, n))
    assert words in finding.symptom


def test_fast_math_does_not_change_how_this_process_rounds():
    result = softfuzz.check(
        f"{EXAMPLE}:log_softmax", op="log_softmax", cflags="-ffast-math", max_n=4
    )
    assert result.report.summary.rows[0] > 0
    assert np.float64(2.0**-1022) / 4 > 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int f(int n) { return n; }", "must have the signature"),
        ("void g(void) {}", "Cannot compile f"),
    ],
)
def test_a_wrong_function_is_refused(write, source, message):
    write("k.c", source)
    with pytest.raises(softfuzz.UsageError, match=message):
        softfuzz.check("k.c:f")


def test_a_signature_that_does_not_match_the_dtype_is_exit_2(cli):
    result = cli("check --dtype float32", f"{EXAMPLE}:softmax")
    assert result.returncode == 2
    assert "double" in result.stdout


def test_replay_does_not_pass_on_compiler_flags_that_could_run_a_program(cli):
    softfuzz.check(f"{EXAMPLE}:softmax_from_zero", max_n=2, cflags="-O1", out=".")
    assert cli("replay run.json").returncode == 1
    Path("run.json").write_text(
        Path("run.json").read_text().replace('"cflags":"-O1"', '"cflags":"-wrapper false"')
    )
    assert "If you trust" in cli("replay run.json").stderr
