"""A run's tables, and its files."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import UsageError
from ..core.records import Run
from . import pages, storage, terminal
from .files import File, check_outputs, same_file, write_files
from .interface import COMMAND_LINE, Interface
from .junit import junit_text
from .snippets import inputs_in
from .tables import LAYERS, SITES, TABLES

if TYPE_CHECKING:
    import pandas as pd


class Report:
    def __init__(self, run: Run) -> None:
        self.run = run

    @classmethod
    def read(cls, path: File) -> Report:
        """From a run.json."""
        return cls(storage.read_run(path))

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each implementation, op and dtype."""
        return TABLES["summary"].frame(self.run)

    @cached_property
    def errors(self) -> pd.DataFrame:
        """A row for each of those, regime and row length."""
        return TABLES["errors"].frame(self.run)

    @cached_property
    def overflow(self) -> pd.DataFrame:
        """Where each implementation starts to lose finite answers."""
        return TABLES["overflow"].frame(self.run)

    @cached_property
    def findings(self) -> pd.DataFrame:
        """A row for each distinct fault."""
        return TABLES["findings"].frame(self.run)

    @cached_property
    def sites(self) -> pd.DataFrame:
        """Of a scan: a row for each module, line and dtype."""
        return SITES.frame(self.run)

    @cached_property
    def layers(self) -> pd.DataFrame:
        """Of a scan: a row for each module and dtype."""
        return LAYERS.frame(self.run)

    def write(self, folder: File, *, keep: File | None = None) -> None:
        """The tables as CSV, report.md, report.html and run.json; unless that is `keep`."""
        check_outputs(folder, reads=self._inputs())
        run, inputs = inputs_in(Path(folder), self.run)
        contents = {f"{name}.csv": table.csv(run) for name, table in TABLES.items()} | {
            "report.md": pages.render("report.md", run),
            "report.html": pages.render("report.html", run),
            "run.json": storage.run_text(run),
        }
        of_a_scan = {"sites.csv": SITES, "layers.csv": LAYERS}
        contents |= {name: table.csv(run) for name, table in of_a_scan.items() if run.is_a_scan}
        if keep is not None and same_file(keep, Path(folder, "run.json")):
            del contents["run.json"]
        write_files({**inputs, **{Path(folder, name): text for name, text in contents.items()}})
        for name in of_a_scan.keys() - contents.keys():  # check_outputs has seen that it is ours
            Path(folder, name).unlink(missing_ok=True)

    def write_junit(self, path: File, interface: Interface = COMMAND_LINE) -> None:
        check_outputs(junit=path, reads=self._inputs())
        write_files({Path(path): junit_text(self.run, interface)})

    def _inputs(self) -> set[str | None]:
        return {cell.settings.inputs for cell in self.run.cells}

    def add_to_github_summary(self) -> None:
        if path := os.environ.get("GITHUB_STEP_SUMMARY"):
            try:
                with open(path, "a", encoding="utf-8") as summary:
                    summary.write(pages.render("report.md", self.run, brief=True))
            except OSError as error:
                raise UsageError(f"Cannot write GITHUB_STEP_SUMMARY: {error}.") from None

    def __repr__(self) -> str:
        return "\n".join(terminal.comparison_lines(self.run))

    def _repr_html_(self) -> str:
        return pages.render("body.html", self.run)
