"""Hold a project's tests to the tolerances that the audit suggests, under other seeds.

python benchmarks/tolerances.py SEEDS PYTEST_ARGUMENTS...

Run it in that project's folder. It exits with 1 if a suggestion fails.
"""

import contextlib
import os
import sys
from collections import Counter
from unittest import mock

import pytest
import torch

from softfuzz.auditing.weighing import Scales
from softfuzz.core.audit_rows import AuditRow, merged


class FirstRun:
    def __init__(self):
        self.rows = {}  # by test

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.rows[report.nodeid] = [AuditRow(**each) for each in report.softfuzz_audit]


class OtherSeeds:
    def __init__(self, rows, seeds):
        self.rows, self.seeds, self.outcomes = rows, seeds, Counter()
        everything = merged(row for own in rows.values() for row in own)
        self.suggested = {(x.file, x.line, x.dtype): x for x in everything if x.verdict == "pass"}

    def pytest_collection_modifyitems(self, items):
        items[:] = [x for x in items if any(row.judged for row in self.rows.get(x.nodeid, ()))]

    def weighed(self, call, *others):
        place = os.path.relpath(call.origin.file), call.origin.line
        keys = [(*place, x.dtype) for x in self.own if (x.file, x.line) == place]
        for row in filter(None, map(self.suggested.get, keys[:1])):
            for pair in call.pairs():
                got, expected = (torch.as_tensor(x).double() for x in pair)
                close = torch.allclose(got, expected, row.rtol, row.atol, equal_nan=True)
                self.outcomes["pass" if close else keys[0]] += 1
        return []

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        self.own, seed_with = self.rows[pyfuncitem.nodeid], torch.manual_seed
        given = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
        for seed in range(1, self.seeds + 1):
            seed_with(seed)
            # A test may set a seed of its own, and its own tolerances may fail.
            with (
                mock.patch("torch.manual_seed", lambda own, seed=seed: seed_with(own + seed)),
                contextlib.suppress(AssertionError),
            ):
                pyfuncitem.obj(**given)
        return (yield)


if __name__ == "__main__":
    arguments = ["-q", "--tb=no", "--softfuzz-audit", *sys.argv[2:]]
    pytest.main(arguments, [first := FirstRun()])
    second = OtherSeeds(first.rows, int(sys.argv[1]))
    with (
        mock.patch.object(Scales, "weighed", lambda scales, *given: second.weighed(*given)),
        mock.patch("softfuzz.auditing.tape.Tape", return_value=None),
    ):
        pytest.main(arguments, [second])
    print(f"{len(second.suggested)} suggestions: {dict(second.outcomes)}")
    sys.exit(len(second.outcomes) > 1)
