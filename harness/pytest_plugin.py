"""The pytest plugin. Every pytest run loads it, so it imports nothing heavy until it is used."""

from __future__ import annotations

import functools
import itertools
import os
import re
import shlex
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .core.records import Run
    from .implementations.kernel import Target
    from .running.config import Config
    from .running.names import Names

session: Session | None = None
_OUTER: list[Session | None] = []  # pytest runs can nest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("softfuzz").addoption
    add("--softfuzz-seed", type=int, metavar="N", help="seed for softfuzz.assert_stable")
    add("--softfuzz-effort", type=int, metavar="N", help="rounds of search (default 1)")
    add("--softfuzz-baseline", metavar="FILE", help="known faults, which do not fail a test")
    add("--softfuzz-update-baseline", action="store_true", help="record the faults found")
    add("--softfuzz-out", metavar="DIR", help="write one report for the whole run")
    add("--softfuzz-audit", action="store_true", help="weigh the tests' comparisons of arrays")
    add("--softfuzz-strict", action="store_true", help="the same, and fail wrong or blind tests")


def pytest_configure(config: pytest.Config) -> None:
    global session
    _OUTER.append(session)
    session = Session(config)
    config.pluginmanager.register(session, "softfuzz-session")
    config.addinivalue_line("markers", "softfuzz(grade, inside, accuracy): what the audit allows")


def pytest_unconfigure() -> None:
    global session
    session = _OUTER.pop() if _OUTER else None


class Session:
    """Gathers the results of `assert_stable`. Under xdist, the controller alone writes files."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.updating: bool = config.option.softfuzz_update_baseline
        self.runs: list[Run] = []
        self.lines: list[str] = []
        self.test = ""
        self.names: Names | None = None

    @functools.cached_property
    def table(self) -> Config:
        """[tool.softfuzz], from the nearest pyproject.toml."""
        from .running.config import read_config

        return read_config(
            self.config.invocation_params.dir
            if self.config.inipath is None
            else self.config.rootpath
        )

    def _path(self, key: str) -> str | None:
        if given := getattr(self.config.option, f"softfuzz_{key}", None):
            return os.path.join(self.config.invocation_params.dir, given)
        return str(self.table.folder / self.table.run[key]) if key in self.table.run else None

    @property
    def baseline(self) -> str | None:
        return self._path("baseline")

    @property
    def out(self) -> str | None:
        return self._path("out")

    def options(self, target: Target, given: dict[str, Any]) -> dict[str, Any]:
        """A call's keywords override pyproject.toml's, and the command line overrides both."""
        option = self.config.option
        given = {"baseline": self.baseline} | self.table.options_for(target) | given
        chosen = {
            "seed": option.softfuzz_seed,
            "effort": None if given.get("inputs") else option.softfuzz_effort,
            "baseline": option.softfuzz_baseline and self.baseline,
            "name": self._name(target, given),
            "update_later": self.updating,
        }
        return given | {key: value for key, value in chosen.items() if value is not None}

    def _name(self, target: Target, given: dict[str, Any]) -> str:
        from .baseline.store import namesake_error
        from .core.naming import name_of, target_of
        from .core.settings import OPTIONS, parse_settings
        from .running.names import Names

        names = self.names = self.names or Names()
        settings = parse_settings({key: given[key] for key in given.keys() & OPTIONS})
        if given.get("name") or target_of(target):
            name = given.get("name") or name_of(target)
            if self.baseline and not names.claim(name, target, settings):
                raise namesake_error(name)
            return name
        # Lambdas and closures share their names, but tests do not. Within one, they are numbered.
        numbered = (f"{self.test} #{number}" for number in itertools.count(2))
        free = itertools.chain([self.test], numbered)
        return next(name for name in free if names.claim(name, target, settings))

    def update_command(self, own_baseline: Any) -> str:
        """The command that adds the running test's faults to its baseline."""
        file, _, name = self.test.partition("::")
        start, words = self.config.invocation_params.dir, ["--softfuzz-update-baseline"]
        if baseline := self.config.option.softfuzz_baseline or own_baseline:
            words.append(f"--softfuzz-baseline={baseline}")
        for option in ("seed", "effort"):
            if value := getattr(self.config.option, f"softfuzz_{option}"):
                words.append(f"--softfuzz-{option}={value}")
        test = f"{os.path.relpath(self.config.rootpath / file, start)}::{name}"
        return shlex.join(["pytest", test, *words])

    def record(self, run: Run) -> None:
        self.runs.append(run)

    def pytest_sessionstart(self) -> None:
        option = self.config.option
        audits = option.softfuzz_audit or option.softfuzz_strict
        if not (
            audits
            or option.softfuzz_baseline
            or option.softfuzz_out
            or self.updating
            or option.softfuzz_seed
            or option.softfuzz_effort is not None
        ):
            return
        from .baseline.store import open_baseline
        from .core.errors import UsageError
        from .core.settings import parse_settings
        from .reports.files import check_outputs

        try:
            parse_settings({"seed": option.softfuzz_seed, "effort": option.softfuzz_effort})
            open_baseline(self.baseline, self.updating)
            check_outputs(out=self.out, baseline=self.baseline)
            if audits:
                from .auditing.plugin import Audit

                self.config.pluginmanager.register(Audit(self.config, self.table, self.out))
        except UsageError as error:
            raise pytest.UsageError(re.sub(r"(?<!\S)--", "--softfuzz-", str(error))) from None

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.test = item.nodeid
        if self.names and not self.baseline:
            self.names = None  # only names within a test can clash, so let earlier kernels go

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        """A worker sends its results with each report, so that a later crash cannot lose them."""
        report = (yield).get_result()
        if self.runs and hasattr(self.config, "workeroutput"):
            report.softfuzz = self._hand_over()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(self.config, "workeroutput"):
            self._take(getattr(report, "softfuzz", ()))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._take(getattr(node, "workeroutput", {}).get("softfuzz", ()))

    def _hand_over(self) -> list[str]:
        from .reports.storage import run_text

        runs, self.runs = self.runs, []
        return [run_text(run) for run in runs]

    def _take(self, texts: Iterable[str]) -> None:
        for text in texts:
            from .reports.storage import parse_run

            self.runs.append(parse_run(text, "a worker's results"))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self.runs:
            return
        from dataclasses import replace

        from .baseline.store import update_baseline
        from .core.errors import UsageError
        from .reports.messages import brief_lines
        from .reports.report import Report

        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["softfuzz"] = self._hand_over()
            return
        cells = [cell for run in self.runs for cell in run.cells]
        cells.sort(key=lambda cell: (cell.implementation, cell.op, cell.dtype))
        run = replace(self.runs[0], cells=tuple(cells))
        self.lines = brief_lines(run)
        if self.baseline and self.updating:
            try:
                count = update_baseline(self.baseline, cells)
                self.lines.append(f"Recorded {count} known faults in {self.baseline}.")
            except UsageError as error:
                self.lines.append(f"The baseline is as it was. {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR
        try:
            if self.out:
                Report(run).write(self.out)
                self.lines.append(f"Report: {os.path.join(self.out, 'report.html')}")
            Report(run).add_to_github_summary()
        except UsageError as error:
            self.lines.append(f"No report was written. {error}")
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.lines:
            terminalreporter.section("softfuzz")
            terminalreporter.write_line("\n".join(self.lines))
