"""`softfuzz explain`: one row through each kernel, beside the true values."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core.dtypes import FORMATS, Array, Format, wide
from ..core.errors import UnsupportedError, UsageError
from ..core.settings import parse_settings
from ..implementations.builtin import BUILTINS, builtins_for
from ..implementations.isolation import Kernels
from ..inputs.csv_files import parse_row
from ..judging.judgement import exact
from ..oracle.precise import to_float
from ..reports.text import printable, wrapped
from ..running.group import tester_for
from ..running.job import Plan
from ..running.resolving import ops_for
from ..search.trial import Trial
from .console import show

LONGEST = 64
LABEL = 16  # columns


def explain(row: str, targets: Sequence[str], options: dict[str, Any]) -> int:
    for word in (row, *targets):
        if word.startswith("--"):
            raise UsageError(f"explain has no option {word}.")
    settings, values = parse_settings({"dtype": "float32"} | options), parse_row(row)
    if quantised := [name for name in settings.dtype if name not in FORMATS]:
        raise UsageError(f"explain takes floats, not {quantised[0]}; use check for that.")
    if len(values) > LONGEST:
        raise UsageError(f"explain takes up to {LONGEST} values; use check --inputs for more.")
    lines: list[str] = []
    with Kernels(isolate=True) as kernels:
        for op in ops_for(settings).values():
            if not op.signature.by_rows:
                raise UsageError(f"explain takes a row of logits, which {op.name} does not.")
            for format in (FORMATS[name] for name in settings.dtype):
                case = op.plain(format, _rounded(values, format))
                lines += [f"{op.name} in {format.name}"]
                for name, part in zip(op.roles, case.arguments, strict=True):
                    lines += _line(name, part, digits=17, format=format)
                exactly = exact(op.name, *case.arguments, params=op.params)
                true = [to_float(value) for value in exactly.flat]
                lines += _line("true", np.array(true))
                for target in targets or builtins_for([op.name]):
                    lines += ["", printable(target)]
                    try:
                        plan = Plan.of(target, target, op.name, format.name, settings)
                        tester = tester_for(plan, kernels)
                    except UnsupportedError as error:
                        lines += wrapped(f"untested: {error}", "  ")
                        continue
                    if target in BUILTINS and not op.params:
                        lines += _steps(target, case["x"])
                    lines += _result(tester.attempt(case, "confirm"))
                lines.append("")
    show(lines[:-1])
    return 0


def _rounded(values: list[float], format: Format) -> Array:
    x = format.round(np.array([values]))
    for value, rounded in zip(values, wide(x[0]), strict=True):
        if math.isfinite(value) and not math.isfinite(rounded):
            raise UsageError(f"{value:g} is too large for {format.name}; choose another --dtype.")
    return x


def _line(
    label: str, values: Array, note: str = "", digits: int = 6, format: Format | None = None
) -> list[str]:
    numbers = wide(values).ravel().tolist()
    cells = [format.shortest(value) if format else f"{value:.{digits}g}" for value in numbers]
    cells = [f"{cell.replace('nan', 'NaN'):<12}" for cell in cells]
    rows = [" ".join(cells[start : start + 4]).rstrip() for start in range(0, len(cells), 4)]
    lines = [f"  {'' if at else label:{LABEL}}{row}" for at, row in enumerate(rows)]
    if note and len(lines[-1]) + len(note) > 74:
        return [*lines, f"  {'':{LABEL}}<- {note}"]
    return [*lines[:-1], f"{lines[-1]:{LABEL + 28}}  <- {note}"] if note else lines


def _steps(name: str, x: Array) -> Iterator[str]:
    with np.errstate(all="ignore"):
        shift, exponentials, total = map(wide, BUILTINS[name].steps(x))
        logits = wide(x)
        notes = {"shift": "", "exponentials": "", "sum": ""}
        if np.isfinite(logits.max()):
            if np.isinf(exponentials).any():
                notes["exponentials"] = "lost: exp overflows"
            elif np.isinf(total).any():
                notes["sum"] = "lost: the sum overflows"
            elif ((exponentials == 0) & (logits > -np.inf)).any():
                alive = exponentials.any() and logits.max() <= shift.max()
                notes["exponentials"] = (
                    "a term underflows to 0" if alive else "lost: exp underflows"
                )
            if name == "log-sum-exp" and abs(total.item() - 1) > 32 * FORMATS[x.dtype.name].unit:
                notes["shift"] = "lost: log(sum) is rounded away"
    for (label, note), values in zip(notes.items(), (shift, exponentials, total), strict=True):
        yield from _line(label, values, note)


def _result(trial: Trial) -> list[str]:
    measure = trial.measure
    if measure is None:
        return wrapped(f"{trial.outcome.failure}: {trial.outcome.message}", "  ")
    if trial.wrong == math.inf:
        verdict = "wrong"
    elif trial.wrong:
        verdict = f"wrong: {trial.wrong:.3g} times the budget"
    elif np.isinf(measure.budget).all():
        verdict = "any result is allowed for this row"
    else:
        verdict = f"within budget, {measure.ulps.max():.2g} ULP off"
    return [*_line("result", measure.got), f"  {'verdict':{LABEL}}{verdict}"]
