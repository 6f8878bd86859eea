"""The first sweep by itself, which spares a test the time of shrinking and diagnosis."""

import numpy as np

from softfuzz.core.settings import parse_settings
from softfuzz.implementations.isolation import Kernels
from softfuzz.running.group import SWEEP_SEED, bench_for
from softfuzz.running.job import Plan, ops_for
from softfuzz.search.sweep import sweep


def failing_ops(kernel, **options):
    chosen = parse_settings(options)
    for op in ops_for(chosen):
        plan = Plan.of("kernel", kernel, op, chosen.dtype[0], chosen)
        bench = bench_for(plan, Kernels(isolate=False))
        batches = sweep(bench.space, np.random.default_rng(SWEEP_SEED), first=True)
        with np.errstate(all="ignore"):
            if any(bench.attempt(batch.case, fresh=False).faults for batch in batches):
                yield op
