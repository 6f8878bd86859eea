"""The time and memory that assert_close takes on logits the size of a language model's.

python benchmarks/assert_close.py [CASE [ROWS]]
"""

import resource
import subprocess
import sys
import time
import tracemalloc

import torch
import torch.nn.functional as F

import softfuzz
from softfuzz import formula as f

ROWS, VOCABULARY, HIDDEN = 4096, 32000, 64


def logits(rows):
    return torch.randn(rows, VOCABULARY)


def labels(rows):
    return torch.randint(VOCABULARY, (rows,))


def in_chunks(loss, rows):
    """So that making the result does not itself set the peak."""
    return torch.stack([loss(slice(at, at + 16)) for at in range(0, rows, 16)]).mean()


def softmax(rows):
    x = logits(rows)
    return x.softmax(-1), lambda x: x.float().softmax(-1), x


def loss_of_sequences(rows):
    x, y = logits(rows), labels(rows)

    def reference(x, y):
        return F.cross_entropy(x.flatten(0, 1), y.flatten(), label_smoothing=0.1)

    got = in_chunks(lambda part: reference(x[None, part], y[None, part]), rows)
    return got, reference, x.view(4, -1, VOCABULARY), y.view(4, -1)


def formula(rows):
    x, y = logits(rows), labels(rows)
    got = in_chunks(lambda part: F.cross_entropy(x[part], y[part]), rows)
    return got, lambda x, y: -f.mean(f.take(f.log_softmax(x), y)), x, y


def linear_loss(rows):
    h, w, y = torch.randn(rows, HIDDEN), torch.randn(VOCABULARY, HIDDEN) / 8, labels(rows)

    def reference(h, w, y):
        return F.cross_entropy(F.linear(h, w), y)

    return in_chunks(lambda part: reference(h[part], w, y[part]), rows), reference, h, w, y


CASES = {each.__name__: each for each in (softmax, loss_of_sequences, formula, linear_loss)}


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(name, rows=ROWS):
    torch.manual_seed(0)
    arguments = CASES[name](int(rows))
    before, start = peak_megabytes(), time.process_time()
    tracemalloc.start()
    softfuzz.assert_close(*arguments)
    seconds = time.process_time() - start
    # An earlier peak can hide growth from the system's count, and Python's leaves PyTorch out.
    megabytes = max(peak_megabytes() - before, tracemalloc.get_traced_memory()[1] / 1e6)
    print(f"{name}: {seconds:.0f} CPU seconds, and {megabytes:.0f} MB beyond the arguments")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:  # each in a process of its own, since the peak never falls
        for name in CASES:
            subprocess.run([sys.executable, __file__, name], check=True)
