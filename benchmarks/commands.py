"""Wall time and peak memory of whole commands. It needs 2.3 GB of space for temporary files.

python benchmarks/commands.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KERNELS = """
import time
import numpy as np

def sound(x):
    wide = x.astype(np.result_type(np.float32, x.dtype), order="C")
    e = np.exp(wide - wide.max(axis=-1, keepdims=True))
    return (e / e.sum(axis=-1, keepdims=True)).astype(x.dtype)

def faulty(x):
    e = np.exp(x)
    return e / e.sum(axis=-1, keepdims=True)

def capped_loss(x, labels, softcap, label_smoothing):
    z = softcap * np.tanh(x / softcap)
    z = z - z.max(axis=-1, keepdims=True)
    log_p = z - np.log(np.exp(z).sum(axis=-1, keepdims=True))
    picked = log_p[np.arange(len(x)), labels]
    return -(1 - label_smoothing) * picked - label_smoothing * log_p.mean(axis=-1)

def attention(q, k, v):
    return sound(q @ k.swapaxes(-1, -2) / 8) @ v

def slow(x):
    time.sleep(0.004 * len(x))
    return sound(x)
"""
TORCH_KERNELS = """
import torch.nn.functional as F

def loss(x, labels):
    return F.cross_entropy(x, labels, reduction="none")
"""
MAKE_FILES = """
import numpy as np
block = 4 * np.random.default_rng(0).standard_normal((1000, 50257), np.float32)
np.save("200MB.npy", block)
file = np.lib.format.open_memmap("2GB.npy", "w+", np.float32, (10, *block.shape))
file[:] = block
"""
# Each command, with how many times to run it; the best time is shown.
COMMANDS = {
    "--help": 5,
    **{
        f"check k.py:sound --dtype {dtype}": 2
        for dtype in ("float32", "float64", "float16", "bfloat16")
    },
    **{f"check k.py:faulty --dtype {dtype}": 2 for dtype in ("float32", "float64", "float16")},
    "check k.py:capped_loss --dtype float32 --op cross_entropy --param softcap=30 "
    "--param label_smoothing=0.1": 2,
    "check k.py:attention --dtype float32 --op attention": 2,
    "check torch --dtype float32 --op attention --grad": 1,
    "check t.py:loss --dtype float32 --op cross_entropy --reference t.py:loss": 1,
    "check k.py:slow --dtype float32 --quick": 1,
    "check jax --dtype float32": 1,
    "compare": 1,
    "check k.py:sound --dtype float32 --effort 10": 1,
    "check k.py:sound --dtype float32 --inputs 200MB.npy": 1,
    "check k.py:sound --dtype float32 --inputs 2GB.npy": 1,
    "check k.py:sound --dtype float64 --n 1000000": 1,
}


def measure(line):
    """Seconds, and the peak megabytes of the largest process."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "softfuzz", *line.split()]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == ("faulty" in line), line
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("k.py").write_text(KERNELS)
        Path("t.py").write_text(TORCH_KERNELS)
        print("| `softfuzz ...` | Seconds | Peak MB |\n| --- | --- | --- |")
        for line, repeats in COMMANDS.items():
            if "--inputs" in line and not Path("2GB.npy").exists():
                subprocess.run([sys.executable, "-c", MAKE_FILES], check=True)
            seconds, megabytes = min(measure(line) for _ in range(repeats))
            print(f"| `{line}` | {seconds:.2f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
