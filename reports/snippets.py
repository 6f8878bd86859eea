"""Plain Python that reproduces a finding, and the files from which it loads a large input."""

import hashlib
import io
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..core.dtypes import bits
from ..core.layouts import CONTIGUOUS, folded, layout_code
from ..core.records import Finding, Run, Stored
from ..core.signatures import Signature
from .array_text import array_code

LONGEST_ARRAYS = 1500  # characters; a longer input goes into a file


def with_snippet(finding: Finding, signature: Signature, source: str, mutated: str = "") -> Finding:
    """`source` defines `kernel`, and `mutated` names the arguments that it overwrites."""
    stored, file = (*finding.before, *finding.arguments), ""
    arrays = [folded(each.values(), finding.axis, finding.shape) for each in stored]
    # Each run of equal values takes a few characters, so a long one is not worth writing out.
    short = sum(len(each.bits) for each in stored) < 1000 * LONGEST_ARRAYS
    values = [array_code(each) for each in arrays] if short else []
    # NumPy marks the dtypes of other packages with 2. A file does not keep those.
    views = [f".view(ml_dtypes.{x.dtype.name})" if x.dtype.isbuiltin == 2 else "" for x in arrays]
    lines = ["import ml_dtypes"] if any(views) else []
    lines += ["import numpy as np", source, ""]
    if not short or sum(map(len, values)) > LONGEST_ARRAYS:
        file = f"input-{hashlib.sha256(repr(stored).encode()).hexdigest()[:12]}.npz"
        lines.append(f"saved = np.load({file!r})")
        values = [f'saved["arr_{at}"]{view}' for at, view in enumerate(views)]
    call, names = f"kernel({', '.join(signature.arguments)})", signature.arguments
    for at, (each, value) in enumerate(zip(stored, values, strict=True)):
        lines += _assignment(names[at % len(names)], value, each, finding.axis)
        lines += [f"{call}  # the earlier call"] * (at + 1 == len(finding.before))
    if finding.position:
        lines.append(f"{', '.join(signature.returns)} = {call}")
        lines.append(f"print({_output(finding)})  # true value: {finding.expected!r}")
    elif mutated:
        lines += [f"print({mutated})", call, f"print({mutated})  # should be unchanged"]
    else:
        lines.append(f"print({call})")
    return replace(finding, snippet="\n".join(lines) + "\n", file=file)


def _assignment(name: str, value: str, stored: Stored, axis: int) -> list[str]:
    if stored.layout == CONTIGUOUS:
        return [f"{name} = {value}"]
    turn = ".T" if axis == 0 and stored.layout == "broadcast" else ""
    laid_out = layout_code(stored.layout, name + turn, stored.shape)
    return [f"{name} = {value}", f"{name} = {laid_out}{turn}"]


def _output(finding: Finding) -> str:
    """An output may keep the reduced axis, so it is given its shape before it is indexed."""
    position, commas = finding.position, finding.position.count(",")
    if "[" not in position:
        return f"{position}.item()"
    if not commas:
        return position.replace("[", ".reshape(-1)[") + ".item()"
    if commas == len(finding.shape) - 2:
        rows = tuple(np.delete(finding.shape, finding.axis).tolist())
        return position.replace("[", f".reshape{rows}[") + ".item()"
    return f"{position}.item()"


def inputs_in(folder: Path, run: Run) -> tuple[Run, Mapping[Path, bytes]]:
    """The run, with snippets that load their large inputs from this folder; and those files."""
    files = {}

    def moved(finding: Finding) -> Finding:
        if not finding.file:
            return finding
        stored, content = (*finding.before, *finding.arguments), io.BytesIO()
        arrays = (folded(each.values(), finding.axis, finding.shape) for each in stored)
        np.savez(content, *(bits(each) if each.dtype.isbuiltin == 2 else each for each in arrays))
        files[folder / finding.file] = content.getvalue()
        line = f"saved = np.load({str(folder / finding.file)!r})"
        return replace(finding, snippet=re.sub(r"(?m)^saved = .*", lambda _: line, finding.snippet))

    for site in (site for cell in run.cells for site in cell.sites):
        if site.scores:
            np.savez(content := io.BytesIO(), scores=site.scores.values())
            files[folder / site.file] = content.getvalue()
    cells = tuple(replace(cell, findings=tuple(map(moved, cell.findings))) for cell in run.cells)
    return replace(run, cells=cells), files
