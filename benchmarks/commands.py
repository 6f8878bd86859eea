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
import numpy as np

def sound(x):
    wide = x.astype(np.result_type(np.float32, x.dtype), order="C")
    e = np.exp(wide - wide.max(axis=-1, keepdims=True))
    return (e / e.sum(axis=-1, keepdims=True)).astype(x.dtype)

def faulty(x):
    e = np.exp(x)
    return e / e.sum(axis=-1, keepdims=True)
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
        f"check k.py:sound --dtype {dtype}": 3
        for dtype in ("float32", "float64", "float16", "bfloat16")
    },
    **{f"check k.py:faulty --dtype {dtype}": 3 for dtype in ("float32", "float64", "float16")},
    **{f"check stable --dtype float64 --op {op}": 3 for op in ("softmax_vjp", "attention")},
    "check jax --dtype float32": 3,
    "compare": 2,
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
        print("| `softfuzz ...` | Seconds | Peak MB |\n| --- | --- | --- |")
        for line, repeats in COMMANDS.items():
            if "--inputs" in line and not Path("2GB.npy").exists():
                subprocess.run([sys.executable, "-c", MAKE_FILES], check=True)
            seconds, megabytes = min(measure(line) for _ in range(repeats))
            print(f"| `{line}` | {seconds:.2f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
