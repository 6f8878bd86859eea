"""`softfuzz.scan`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..core.dtypes import USUAL_DTYPES
from ..core.errors import choose, require
from ..core.records import Run
from ..core.settings import DType, File, Settings, parse_settings
from ..reports.files import check_outputs
from ..reports.messages import cell_lines
from ..reports.report import Report
from ..running.environment import run_of

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Scan:
    run: Run

    @property
    def passed(self) -> bool:
        """Whether its output, its layers and its sites were all tested, and sound."""
        return self.run.exit_status == 0

    @property
    def report(self) -> Report:
        return Report(self.run)

    @functools.cached_property
    def sites(self) -> pd.DataFrame:
        """A row for each module, line and dtype."""
        return self.report.sites

    @functools.cached_property
    def layers(self) -> pd.DataFrame:
        """A row for each module that has steps of its own, and dtype."""
        return self.report.layers

    @property
    def output_error(self) -> float:
        """How far the model's output is from its twin's, in the worst dtype. NaN if it has none."""
        return max((each.output.error for each in self.run.cells if each.output), default=math.nan)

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
    against: Any = None,
    out: File | None = None,
) -> Scan:
    """Run a PyTorch model, and judge its output, each layer, and each softmax in it.

    `inputs` is a tensor, a tuple of arguments, a dictionary of keywords, or a function that takes
    the model and runs it. With `dtype`, a copy in that dtype is run. With `grad`, the sites'
    backward passes are judged too. `against` is a trusted model that this one is a port of.
    `out` is a folder for the report.

    >>> import softfuzz, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(-1))
    >>> softfuzz.scan(model, torch.ones(2, 4), dtype="float16").sites.verdict.tolist()
    ['pass']
    """
    settings = parse_settings({"dtype": dtype, "grad": grad})
    check_outputs(out)
    dtypes, name = dtypes_of(settings), type(model).__name__
    require("torch", "torch")
    from .model_run import scan_once

    cells = tuple(scan_once(name, model, inputs, each, settings, against) for each in dtypes)
    run = run_of(cells)
    if out is not None:
        Report(run).write(out)
    return Scan(run)


def dtypes_of(settings: Settings) -> list[str | None]:
    """None stands for the model's own."""
    return [choose("dtype for a scan:", each, USUAL_DTYPES) for each in settings.dtype] or [None]
