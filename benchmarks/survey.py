"""Check every library in every op and dtype, and write the survey page.

python benchmarks/survey.py docs/survey.md

A fault is listed only if its snippet, run without softfuzz, prints the wrong value again.
"""

import subprocess
import sys
from pathlib import Path

import softfuzz
from softfuzz.core.dtypes import FORMATS
from softfuzz.core.signatures import SIGNATURES
from softfuzz.implementations.adapters.libraries import LIBRARIES

HEAD = """# Library survey

What default settings find in four libraries, on a CPU. Nothing here has run on a GPU.
`make survey` writes this page. It runs each reproducer without softfuzz, and stops unless the
wrong value comes out again. Causes are softfuzz's own diagnosis.

{versions}; {hardware}.

A dash is an op or dtype that the library lacks. Gradients go through autograd.
"""


def confirm(finding):
    code = f"import sys; sys.modules['softfuzz'] = None\n{finding.snippet}"
    printed = subprocess.check_output([sys.executable, "-Wignore", "-c", code], text=True)
    assert str(float(printed)) == str(finding.got), finding.snippet


def verdict(cell):
    causes = ", ".join(f"**{finding.cause or finding.kind}**" for finding in cell.findings)
    return causes or {"pass": "pass", "untested": "-"}[cell.verdict]


def section(library, rows):
    lines = [f"## {library}", "", f"| op | {' | '.join(FORMATS)} |", "| --- " * 5 + "|"]
    tested = {label: cells for label, cells in rows.items() if any(cell.groups for cell in cells)}
    lines += [f"| {label} | {' | '.join(map(verdict, cells))} |" for label, cells in tested.items()]
    lines.append("")
    for label, cells in tested.items():
        for finding in (finding for cell in cells for finding in cell.findings):
            confirm(finding)
            title = f"{label}, {finding.dtype}: {finding.got:.9g} for {finding.expected:.9g}"
            lines += [f"<details><summary>{title}</summary>", ""]
            lines += ["```python", finding.snippet + "```", "", "</details>"]
    return "\n".join(lines)


def main(page):
    variants = {
        "": {"op": list(SIGNATURES)},
        " (axis 0)": {"op": "softmax", "axis": 0},
        " (causal)": {"op": "attention", "causal": True},
    }
    rows = {library: {} for library in LIBRARIES}
    for suffix, options in variants.items():
        run = softfuzz.compare(LIBRARIES, jobs=2, **options).run
        for cell in run.cells:
            rows[cell.implementation].setdefault(cell.op + suffix, []).append(cell)
    versions = ", ".join(f"{name} {run.versions[name]}" for name in (*LIBRARIES, "numpy"))
    sections = [section(library, rows[library]) for library in LIBRARIES]
    head = HEAD.format(versions=versions, hardware=run.hardware)
    Path(page).write_text("\n".join([head, "\n\n".join(sections)]).rstrip() + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
