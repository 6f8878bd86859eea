import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import softfuzz

KERNELS = """
import os, pathlib, sys, time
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
    pathlib.Path(f"{os.getpid()}.pid").touch()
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
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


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
    write("softfuzz-report/run.json", "previous")
    with subprocess.Popen(
        [sys.executable, "-m", "softfuzz", "check", "k.py:waits", "--jobs", str(jobs)],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        wait_for(lambda: len(list(Path().glob("*.pid"))) == jobs)
        run.send_signal(stop)
        assert b"Traceback" not in run.communicate()[1]
    assert run.returncode not in (0, 1)
    wait_for(lambda: not any(alive(path.stem) for path in Path().glob("*.pid")))
    assert os.listdir("softfuzz-report") == ["run.json"]
    assert Path("softfuzz-report/run.json").read_text() == "previous"
