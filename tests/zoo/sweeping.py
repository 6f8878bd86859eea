"""Ways to cover many kernels in little time."""

import zlib

import numpy as np

from softfuzz.core.dtypes import USUAL_DTYPES
from softfuzz.core.naming import name_of
from softfuzz.core.settings import parse_settings
from softfuzz.implementations.isolation import Kernels
from softfuzz.reports.report import Report
from softfuzz.running.group import SWEEP_SEED, tester_for
from softfuzz.running.job import Job, Plan
from softfuzz.running.resolving import ops_for
from softfuzz.running.runs import run_jobs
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


def side_by_side(targets, **options):
    """As `softfuzz.compare`, with no time spent on timing."""
    if not isinstance(targets, dict):
        targets = {name_of(target): target for target in targets}
    settings = parse_settings(options)
    jobs = [Job(name, target, settings) for name, target in targets.items()]
    with Kernels(isolate=False) as kernels:
        return Report(run_jobs(jobs, kernels, USUAL_DTYPES))
