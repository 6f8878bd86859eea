import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import softfuzz
from softfuzz.core.settings import Settings
from softfuzz.implementations import isolation
from softfuzz.implementations.kernel import Spec
from softfuzz.ops import op_named

pytestmark = pytest.mark.usefixtures("one_search")

# A job in the background inherits an ignored SIGINT.
WITH_CTRL_C = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
import softfuzz.__main__
"""
KERNELS = """
import fcntl, os, time
import numpy as np

def sound(x):
    print("PASS \\x1b[2J noise")
    os.write(2, b"more noise")
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)

def exits(x):
    return os._exit(7) if x.shape[1] > 2 else sound(x)

def hangs(x):
    while x.shape[1] > 2:
        time.sleep(1)
    return sound(x)

def waits(x):
    file = open(f"{os.getpid()}.new", "w")
    fcntl.flock(file, fcntl.LOCK_EX)
    os.rename(file.name, f"{os.getpid()}.pid")
    time.sleep(600)
"""


def test_a_crash_or_a_hang_is_a_finding_and_the_rest_goes_on(cli, write):
    write("k.py", KERNELS)
    result = cli("check k.py:exits k.py:hangs k.py:sound --dtype float32 --max-n 3 --timeout 1")
    assert (result.returncode, result.stderr) == (1, "")
    assert "\x1b" not in result.stdout
    report = softfuzz.Report.read("softfuzz-report/run.json")
    assert list(report.summary.verdict) == ["fail", "fail", "pass"]
    assert list(report.findings.kind) == ["crash", "timeout"]
    assert list(report.findings.input) == ["x = [[0, 0, 0]]"] * 2
    assert "exited with 7" in report.findings.symptom[0]


def alive(pid):
    """A kernel holds a lock on its file for as long as its process lives."""
    with open(pid) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def wait_for(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


@pytest.mark.parametrize(
    ("jobs", "stop"), [(1, signal.SIGINT), (2, signal.SIGINT), (1, signal.SIGKILL)]
)
def test_an_interrupted_run_leaves_no_worker_and_the_previous_report(write, jobs, stop):
    write("k.py", KERNELS)
    Path("softfuzz-report").mkdir()
    previous = (Path(__file__).parents[1] / "reports/format_1/run.json").read_text()
    write("softfuzz-report/run.json", previous)
    with subprocess.Popen(
        [sys.executable, "-c", WITH_CTRL_C, "check", "k.py:waits", "--jobs", str(jobs)],
        stderr=subprocess.PIPE,
    ) as run:
        wait_for(lambda: len(list(Path().glob("*.pid"))) == jobs)
        run.send_signal(stop)
        assert b"Traceback" not in run.communicate()[1]
    assert run.returncode not in (0, 1)
    wait_for(lambda: not any(alive(path) for path in Path().glob("*.pid")))
    assert os.listdir("softfuzz-report") == ["run.json"]
    assert Path("softfuzz-report/run.json").read_text() == previous


def test_a_known_crash_does_not_hide_a_new_fault(cli, write):
    line = "check k.py:exits --dtype float32 --max-n 3 --quick --baseline known.json"
    write("k.py", KERNELS)
    assert cli(line, "--update-baseline").returncode == 0
    write("k.py", KERNELS.replace("x - x.max(axis=-1, keepdims=True)", "x"))
    result = cli(line)
    assert result.returncode == 1
    assert "1 failed, 1 known" in result.stdout
    assert "no-shift" in result.stdout


STICKY = """
import os
import numpy as np

poisoned = False

def k(x):
    global poisoned
    poisoned |= x.shape[1] > 2
    if poisoned:
        raise RuntimeError("an illegal memory access")
    return np.full_like(x, os.getpid() % 2**24)
"""


def call(kernel, n=1, dtype="float32"):
    return kernel([np.zeros((1, n), dtype)], ["contiguous"])


def test_a_poisoned_process_is_left_on_a_restart_and_by_the_next_cell(write):
    write("k.py", STICKY)
    with isolation.Kernels(isolate=True) as kernels:
        single, double = (
            kernels.open(Spec("k.py:k", op_named("softmax").signature, dtype, Settings()))
            for dtype in ("float32", "float64")
        )
        assert call(single, 3).failure == call(single).failure == "exception"
        assert single.restart()
        assert call(single).failure is None
        assert call(single, 3).failure == "exception"
        assert call(double, dtype="float64").failure is None
        assert not kernels.open(
            Spec("stable", op_named("softmax").signature, "float32", Settings())
        ).restart()


def test_an_idle_target_gives_up_its_process_and_loads_again_when_called(write, monkeypatch):
    monkeypatch.setattr(isolation, "MOST_CHILDREN", 1)
    write("a.py", STICKY)
    write("b.py", STICKY)
    with isolation.Kernels(isolate=True) as kernels:
        first = kernels.open(Spec("a.py:k", op_named("softmax").signature, "float32", Settings()))
        pid = int(call(first).values[0].item())
        second = kernels.open(Spec("b.py:k", op_named("softmax").signature, "float32", Settings()))
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
        assert call(first).failure is None
        assert first.traits.team != second.traits.team


def test_a_kernels_own_garbage_is_still_collected(cli, write):
    write(
        "k.py",
        """
        import gc, scipy.special
        def f(x):
            assert gc.isenabled()
            return scipy.special.softmax(x, -1)
        """,
    )
    assert cli("check k.py:f --dtype float32 --quick --no-nan").returncode == 0
