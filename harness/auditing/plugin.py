"""pytest --softfuzz-audit and --softfuzz-strict."""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Generator
from typing import Any

import pytest

from ..core.audit_rows import AuditRow, merged
from ..core.errors import UsageError
from ..core.origins import is_the_users, origin_of
from ..core.settings import Settings, parse_settings
from ..reports import audits
from ..reports.files import check_audit_outputs
from ..running.config import Config
from .comparisons import Compared, is_false
from .watching import Watchers
from .weighing import Scales, are_near

SETTINGS = ("grade", "inside", "accuracy")  # that [tool.softfuzz] and the mark may give


class Audit:
    """Under xdist, each test's rows travel with its report."""

    def __init__(self, config: pytest.Config, table: Config, out: str | None) -> None:
        if out:
            check_audit_outputs(out)
        self.config, self.out, self.strict = config, out, config.option.softfuzz_strict
        self.options = {key: table.shared[key] for key in SETTINGS if key in table.shared}
        self.watchers, self.scales = Watchers(self._watched, table.audit_helpers), Scales()
        self.rows: list[AuditRow] = []  # of the whole run
        self.lines: list[str] = []
        # Of the test that is running:
        self.thread: int | None = None
        self.settings, self.own_rows = Settings(), list[AuditRow]()
        self.last_failed: Compared | None = None
        self.within: list[list[tuple[Compared, bool]]] = []  # for each open helper, its own calls

    def _watched(self, function: Any) -> Any:
        @functools.wraps(function)
        def comparison(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            torch = sys.modules.get("torch")
            if (torch and torch.compiler.is_compiling()) or self.thread != threading.get_ident():
                return function(*args, **kwargs)
            frame, passed = sys._getframe(1), False
            origin = origin_of(frame.f_code.co_filename, frame.f_code, frame.f_lasti)
            self.within.append([])
            try:
                outcome = function(*args, **kwargs)
                with contextlib.suppress(Exception):  # a JAX tracer has no truth value
                    passed = not is_false(outcome)
                return outcome
            finally:
                self._met(Compared(function, args, kwargs, origin), passed, self.within.pop())

        return comparison

    def _met(self, call: Compared, passed: bool, inner: list[tuple[Compared, bool]]) -> None:
        """A helper counts in the place of the comparisons within it, if it is one itself."""
        thread, self.thread = self.thread, None
        with contextlib.suppress(Exception):
            is_one = is_the_users(call.origin.file) and (not inner or are_near(call))
            for each, has_passed in [(call, passed)] if is_one else inner:
                if self.within:
                    self.within[-1].append((each, has_passed))
                elif has_passed:
                    self.own_rows += self.scales.weighed(
                        each, True, self.watchers.tape, self.settings
                    )
                self.last_failed = None if has_passed else each
        self.thread = thread

    def pytest_collection_finish(self) -> None:
        try:
            self.watchers.look_around()
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        mark = item.get_closest_marker("softfuzz")
        self.settings = parse_settings(self.options | dict(mark.kwargs if mark else {}))
        self.watchers.look_around()
        self.own_rows, self.last_failed, self.thread = [], None, threading.get_ident()
        if "torch" in sys.modules:
            from .tape import Tape

            self.watchers.tape = Tape(poisons=self.strict)
        try:
            with self.watchers.tape or contextlib.nullcontext():
                return (yield)
        finally:
            self.thread = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if report.when != "call":
            return report
        # In a test that passes, a comparison that fails was meant to.
        if report.failed and self.last_failed:
            self.own_rows += self.scales.weighed(
                self.last_failed, False, self.watchers.tape, self.settings
            )
        self.watchers.tape = self.last_failed = None
        start = self.config.rootpath
        rows = merged(
            dataclasses.replace(x, file=os.path.relpath(x.file, start)) for x in self.own_rows
        )
        report.softfuzz_audit = [dataclasses.asdict(row) for row in rows]
        if report.failed and (
            explained := [row for row in rows if row.failed and row.verdict != "untested"]
        ):
            report.sections.append(("softfuzz", "\n".join(audits.lines_of(explained))))
        faulty = [row for row in rows if row.verdict == "fail" or row.zeros_pass]
        if self.strict and faulty and report.passed:
            report.outcome, report.longrepr = "failed", "\n".join(audits.lines_of(faulty))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.rows += [AuditRow(**fields) for fields in getattr(report, "softfuzz_audit", ())]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.watchers.undo()
        if hasattr(self.config, "workeroutput") or self.config.option.collectonly:
            return
        self.rows = merged(self.rows)
        self.lines = audits.summary(self.rows)
        try:
            if self.out:
                self.lines.append(f"Report: {audits.write(self.rows, self.out)}")
        except UsageError as error:
            self.lines.append(f"No report was written. {error}")
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("softfuzz audit")
        terminalreporter.write_line("\n".join(self.lines))
