"""Hold the times of `softfuzz compare` to those of timeit, each in a process of its own.

python benchmarks/timing.py
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

TOLERANCE = 0.2
SHAPES = ((64, 4096), (16, 32000), (64, 32000))
C_FILE = Path(__file__).parents[1] / "examples" / "fast_softmax.c"
C_FLAGS = "-O3 -march=native -fopenmp-simd -fno-trapping-math"
# For each target: what a user would set up, and then time.
BY_HAND = {
    "scipy": ("import scipy.special", "scipy.special.softmax(x, axis=-1)"),
    "torch": ("import torch; x = torch.from_numpy(x)", "torch.softmax(x, -1)"),
    "jax": (
        "import jax; x = jax.device_put(x); f = jax.jit(jax.nn.softmax)",
        "f(x).block_until_ready()",
    ),
    f"{C_FILE}:softmax": (
        "import ctypes as c; f = c.CDLL('./fast.so').softmax; y = x.copy(); n = x.shape[1]\n"
        "f.argtypes = c.c_void_p, c.c_void_p, c.c_size_t\n"
        "rows = [(a.ctypes.data, b.ctypes.data) for a, b in zip(x, y)]",
        "for a, b in rows: f(a, b, n)",
    ),
}
PROGRAM = """
import numpy as np, statistics, timeit
x = np.random.default_rng(0).standard_normal({shape}).astype("float32")
{setup}
timer = timeit.Timer({statement!r}, globals=globals())
calls = max(1, timer.autorange()[0] // 4)
print(statistics.median(timer.repeat(15, calls)) / calls * 1e6)
"""


def output_of(command, folder):
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def main():
    worst = 0
    with tempfile.TemporaryDirectory() as folder:
        output_of(["cc", *C_FLAGS.split(), "-shared", "-fPIC", C_FILE, "-o", "fast.so"], folder)
        for shape in SHAPES:
            options = ["--dtype", "float32", "--quick", "--accuracy", "1e-3", "--cflags", C_FLAGS]
            bench = ["--bench", "x".join(map(str, shape))]
            output_of(
                [sys.executable, "-m", "softfuzz", "compare", *BY_HAND, *options, *bench], folder
            )
            with Path(folder, "softfuzz-report", "summary.csv").open() as file:
                rows = list(csv.DictReader(file))
            for row in rows:
                setup, statement = BY_HAND[row["implementation"]]
                program = PROGRAM.format(shape=shape, setup=setup, statement=statement)
                ours = float(row["time_us"])
                theirs = float(output_of([sys.executable, "-c", program], folder))
                worst = max(worst, abs(ours / theirs - 1))
                name = Path(row["implementation"]).name
                print(
                    f"{shape} {name}: {ours:.0f} µs, timeit {theirs:.0f}, {ours / theirs - 1:+.0%}"
                )
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
