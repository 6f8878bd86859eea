"""The pytest plugin. Every pytest run loads it, so it imports nothing heavy until it is used."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .core.records import Run

session: Session | None = None
_OUTER: list[Session | None] = []  # pytest runs can nest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("softfuzz").addoption
    add("--softfuzz-seed", type=int, metavar="N", help="seed for softfuzz.assert_stable")
    add("--softfuzz-effort", type=int, metavar="N", help="rounds of search (default 1)")
    add("--softfuzz-baseline", metavar="FILE", help="known faults, which do not fail a test")
    add("--softfuzz-update-baseline", action="store_true", help="record the faults found")
    add("--softfuzz-out", metavar="DIR", help="write one report for the whole run")


def pytest_configure(config: pytest.Config) -> None:
    global session
    _OUTER.append(session)
    session = Session(config)
    config.pluginmanager.register(session, "softfuzz-session")


def pytest_unconfigure() -> None:
    global session
    session = _OUTER.pop() if _OUTER else None


class Session:
    """Gathers the results of `assert_stable`. Under xdist, the controller alone writes files."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.baseline, self.out = (
            path and os.path.join(config.invocation_params.dir, path)
            for path in (config.option.softfuzz_baseline, config.option.softfuzz_out)
        )
        self.updating: bool = config.option.softfuzz_update_baseline
        self.runs: list[Run] = []
        self.lines: list[str] = []
        self.test = ""

    def options(self, given: dict[str, Any], importable: bool) -> dict[str, Any]:
        """A call's keywords, with the command line's options laid over them."""
        option = self.config.option
        chosen = {
            "seed": option.softfuzz_seed,
            "effort": option.softfuzz_effort,
            "baseline": self.baseline if self.baseline and os.path.exists(self.baseline) else None,
        }
        # Lambdas and closures share their names, but tests do not.
        named = {} if importable else {"name": self.test}
        return named | given | {key: value for key, value in chosen.items() if value is not None}

    def record(self, run: Run) -> None:
        self.runs.append(run)

    def pytest_sessionstart(self) -> None:
        option = self.config.option
        if not (
            self.baseline
            or self.out
            or self.updating
            or option.softfuzz_seed
            or option.softfuzz_effort is not None
        ):
            return
        from .core.errors import UsageError
        from .core.settings import parse_settings
        from .reports.files import check_writable
        from .running.baseline import open_baseline

        try:
            parse_settings({"seed": option.softfuzz_seed, "effort": option.softfuzz_effort})
            open_baseline(self.baseline, self.updating)
            if self.out:
                check_writable(self.out)
        except UsageError as error:
            raise pytest.UsageError(re.sub(r"(?<!\S)--", "--softfuzz-", str(error))) from None

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.test = item.nodeid

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for text in getattr(node, "workeroutput", {}).get("softfuzz", ()):
            from .reports.storage import parse_run

            self.runs.append(parse_run(text, "a worker's results"))

    def pytest_sessionfinish(self) -> None:
        if not self.runs:
            return
        from dataclasses import replace

        from .reports.messages import brief_lines
        from .reports.report import Report
        from .reports.storage import run_text
        from .running.baseline import update_baseline

        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["softfuzz"] = [run_text(run) for run in self.runs]
            return
        cells = [cell for run in self.runs for cell in run.cells]
        cells.sort(key=lambda cell: (cell.implementation, cell.op, cell.dtype))
        run = replace(self.runs[0], cells=tuple(cells))
        self.lines = brief_lines(run)
        if self.baseline and self.updating:
            count = update_baseline(self.baseline, cells)
            self.lines.append(f"Recorded {count} known faults in {self.baseline}.")
        if self.out:
            Report(run).write(self.out)
            self.lines.append(f"Report: {os.path.join(self.out, 'report.html')}")
        Report(run).add_to_github_summary()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.lines:
            terminalreporter.section("softfuzz")
            terminalreporter.write_line("\n".join(self.lines))
