"""Ways to cover many kernels in little time."""

import zlib

import numpy as np

from softfuzz.core.settings import parse_settings
from softfuzz.implementations.isolation import Kernels
from softfuzz.running.group import SWEEP_SEED, tester_for
from softfuzz.running.job import Plan, ops_for
from softfuzz.search.sweep import sweep

# Factors that are a few times what each dtype's rounding can explain.
SLIGHTLY = {"float64": 1 + 1e-12, "float32": 1 + 1e-4, "float16": 1.03, "bfloat16": 1.25}


def slightly_large(kernel, dtype):
    """The same kernel, but for a factor on its first result."""

    def large(*arguments):
        result = kernel(*arguments)
        first, *others = result if isinstance(result, tuple) else (result,)
        scaled = first * SLIGHTLY[dtype]
        scaled = scaled.astype(first.dtype) if isinstance(first, np.ndarray) else scaled
        return (scaled, *others) if others else scaled

    return large


def picked(choices, key):
    """One of the choices, by the key alone, so that a new case changes no other's."""
    return choices[zlib.crc32(repr(key).encode()) % len(choices)]


def failing_ops(kernel, **options):
    """Those that the first sweep catches, with no time spent on shrinking or diagnosis."""
    chosen = parse_settings(options)
    for op in ops_for(chosen):
        plan = Plan.of("kernel", kernel, op, chosen.dtype[0], chosen)
        tester = tester_for(plan, Kernels(isolate=False))
        batches = sweep(tester.space, np.random.default_rng(SWEEP_SEED), first=True)
        with np.errstate(all="ignore"):
            if any(tester.attempt(batch.case, fresh=False).faults for batch in batches):
                yield op
