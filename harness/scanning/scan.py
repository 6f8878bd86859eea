"""`softfuzz.scan`, and the scan of a target that the command line names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..core.dtypes import USUAL_DTYPES
from ..core.errors import choose, require
from ..core.records import Cell, Run
from ..core.settings import DType, File, Settings, parse_settings
from ..reports.files import check_outputs
from ..reports.messages import cell_lines
from ..reports.report import Report
from ..running.environment import hardware, versions

if TYPE_CHECKING:
    import pandas as pd

# From a dtype, or None for its own: a model, its inputs, and any dtype that it must be cast to.
Loader = Callable[[str | None], tuple[Any, Any, str | None]]


@dataclass(frozen=True, repr=False)
class Scan:
    run: Run

    @property
    def passed(self) -> bool:
        """Whether it found sites, and every one was tested and sound."""
        return self.run.exit_status == 0

    @property
    def report(self) -> Report:
        return Report(self.run)

    @functools.cached_property
    def sites(self) -> pd.DataFrame:
        """A row for each module, line and dtype."""
        return self.report.sites

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n".join(line for cell in self.run.cells for line in cell_lines(cell))


def scan(
    model: Any,
    inputs: Any,
    dtype: DType | Sequence[DType] | None = None,
    grad: bool = False,
    *,
    out: File | None = None,
) -> Scan:
    """Run a PyTorch model once, and judge each softmax in it with the steps around it.

    `inputs` is a tensor, a tuple of arguments, a dictionary of keywords, or a function that takes
    the model and runs it. With `dtype`, a copy in that dtype is run. With `grad`, the sites'
    backward passes are judged too. `out` is a folder for the report.

    >>> import softfuzz, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(-1))
    >>> softfuzz.scan(model, torch.ones(2, 4), dtype="float16").sites.verdict.tolist()
    ['pass']
    """
    settings = parse_settings({"dtype": dtype, "grad": grad})
    check_outputs(out)
    run = scan_each(type(model).__name__, None, lambda each: (model, inputs, each), settings)
    if out is not None:
        Report(run).write(out)
    return Scan(run)


def scan_each(
    name: str,
    target: str | None,
    load: Loader,
    settings: Settings,
    progress: Callable[[float], None] = lambda share: None,
    on_cell: Callable[[Cell], None] = lambda cell: None,
) -> Run:
    for asked in settings.dtype:
        choose("dtype for a scan:", asked, USUAL_DTYPES)
    torch = require("torch", "torch")
    from .model_run import scan_once

    dtypes, cells = settings.dtype or (None,), list[Cell]()

    def advance(share: float) -> None:
        progress((len(cells) + share) / len(dtypes))

    for dtype in dtypes:
        # The generators are left as one run leaves them.
        with contextlib.nullcontext() if dtype == dtypes[-1] else torch.random.fork_rng():
            cells.append(scan_once(name, target, *load(dtype), settings, advance))
        on_cell(cells[-1])
    return Run(versions(), hardware(), tuple(cells))
