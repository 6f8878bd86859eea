"""Run some project's tests with and without the audit, from that project's folder.

python benchmarks/audit.py PYTEST_ARGUMENTS...

It exits with 1 if an outcome differs, if the audit takes over 5 times as long beside the noise
test, or if it takes over twice the memory.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import pytest


class Log:
    def __init__(self):
        self.outcomes, self.seconds, self.judging = {}, 0.0, 0.0

    def pytest_collection_finish(self):
        from softfuzz.auditing import verdicts

        def timed(*given, judged=verdicts.judged):
            start = time.perf_counter()
            try:
                return judged(*given)
            finally:
                self.judging += time.perf_counter() - start

        verdicts.judged = timed

    def pytest_runtest_logreport(self, report):
        self.outcomes[report.nodeid, report.when] = report.outcome
        self.seconds += report.duration


def run(arguments):
    pytest.main(["-q", "--tb=no", *arguments], [log := Log()])
    return log, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    runs = []
    for flags in ([], ["--softfuzz-audit"]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            runs.append(pool.submit(run, [*sys.argv[1:], *flags]).result())
    (plain, memory), (audited, peak) = runs
    changed = {test for test, _ in plain.outcomes.items() ^ audited.outcomes.items()}
    slowdown = (audited.seconds - audited.judging) / plain.seconds
    print(
        f"{len(changed)} outcomes differ. Alone it takes {plain.seconds:.0f} s. Audited, it takes "
        f"{slowdown:.1f} times that, and {audited.judging:.0f} s for the noise test; and "
        f"{peak / memory:.1f} times the memory."
    )
    sys.exit(bool(changed) or slowdown > 5 or peak > 2 * memory)
