"""Check every library in every op and dtype, and write the survey page.

python benchmarks/survey.py docs/survey.md

A snippet is shown only if, run without softfuzz, it prints the wrong value again.
"""

import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import softfuzz
from softfuzz.core.dtypes import USUAL_DTYPES
from softfuzz.implementations.adapters.libraries import LIBRARIES
from softfuzz.ops import OPS

HEAD = """# Library survey

What softfuzz finds in four libraries, on a CPU. Nothing here has run on a GPU. The settings are
the defaults, but for `--quick` on attention with a mask or a parameter, and on all of JAX, which
compiles each shape. `make survey` writes this page. It runs each reproducer shown without
softfuzz, and stops unless the wrong value comes out again. Causes are softfuzz's own diagnosis;
where it names none, the symptom is shown.

{versions}; {hardware}.

A dash is an op or dtype that the library lacks. Gradients go through autograd. Under each table is
one reproducer for each cause.
"""
SCALES = (0.003, 0.1, 2)
QUANTISED = f"""## Quantised softmax

`torch.ops.quantized.softmax`, ONNX Runtime's QLinearSoftmax and
[LiteRT's](../examples/litert_softmax.py), at input scales of {", ".join(map(str, SCALES))}. Beside
each verdict is the largest error, in steps of the output's grid.
"""
ATTENTION = {"op": "attention", "quick": True}
CAUSAL = ATTENTION | {"causal": True}
# Each with what is added to its ops' names.
VARIANTS = (
    ("", {"op": [name for name in OPS if "attention" not in name]}),
    (" (axis 0)", {"op": "softmax", "axis": 0}),
    (" (label_smoothing=0.1)", {"op": "cross_entropy", "params": {"label_smoothing": 0.1}}),
    (" (ignore_index=-100)", {"op": "mean_cross_entropy", "params": {"ignore_index": -100}}),
    ("", {"op": "attention", "grad": True}),
    ("", ATTENTION | {"op": "masked_attention,biased_attention"}),
    (" (causal)", CAUSAL),
    (" (bottom-right)", CAUSAL | {"params": {"align": "bottom-right"}}),
    (" (window=20)", CAUSAL | {"params": {"window": 20}}),
    (" (group=4, head_size=80)", ATTENTION | {"params": {"group": 4, "head_size": 80}}),
)


def confirm(finding):
    code = f"import sys; sys.modules['softfuzz'] = None\n{finding.snippet}"
    printed = subprocess.check_output([sys.executable, "-Wignore", "-c", code], text=True)
    assert str(float(printed)) == str(finding.got), finding.snippet


def verdict(cell):
    causes = ", ".join(f"**{finding.cause or finding.kind}**" for finding in cell.findings)
    return causes or {"pass": "pass", "untested": "-"}[cell.verdict]


def section(library, rows):
    lines = [f"## {library}", "", f"| op | {' | '.join(USUAL_DTYPES)} |", "| --- " * 5 + "|"]
    tested = {label: cells for label, cells in rows.items() if any(cell.groups for cell in cells)}
    lines += [f"| {label} | {' | '.join(map(verdict, cells))} |" for label, cells in tested.items()]
    lines.append("")
    shown = set()
    for label, cells in tested.items():
        for finding in (finding for cell in cells for finding in cell.findings):
            # One reproducer will do for a fault that several ops, dtypes or variants share.
            fault = finding.cause or finding.kind
            if fault in shown or not finding.position or finding.file:
                continue
            shown.add(fault)
            confirm(finding)
            digits = ".16g" if f"{finding.got:.9g}" == f"{finding.expected:.9g}" else ".9g"
            values = f"{finding.got:{digits}} for {finding.expected:{digits}}"
            title = f"{label}, {finding.dtype}: {values}"
            lines += [f"<details><summary>{title}</summary>", ""]
            lines += ["```python", finding.snippet + "```", "", "</details>"]
    return "\n".join(lines)


def survey(library):
    """Its cells for each row of its table, and the last run."""
    rows = {}
    for suffix, options in VARIANTS:
        if options.get("grad") and library not in ("torch", "jax"):
            continue
        run = softfuzz.compare([library], jobs=2, **{"quick": library == "jax"} | options).run
        for cell in run.cells:
            rows.setdefault(cell.op + suffix, []).append(cell)
    return rows, run


def quantised():
    lines = [QUANTISED, "| library | int8 | uint8 |", "| --- " * 3 + "|"]
    targets = {"torch": "torch", "onnxruntime": "onnxruntime"}
    if find_spec("ai_edge_litert"):
        targets[f"LiteRT {version('ai-edge-litert')}"] = "examples/litert_softmax.py:softmax"
    for name, target in targets.items():
        shown = []
        for dtype in ("int8", "uint8"):
            runs = (softfuzz.check(target, dtype=dtype, params={"scale": s}).run for s in SCALES)
            cells = [cell for run in runs for cell in run.cells]
            steps = max(cell.statistics.max_ulp for cell in cells)
            shown.append(f"{', '.join(dict.fromkeys(map(verdict, cells)))}, {steps:.2f}")
        lines.append(f"| {name} | {' | '.join(shown)} |")
    return "\n".join(lines)


def main(page):
    results = {library: survey(library) for library in LIBRARIES}
    _, run = results[LIBRARIES[-1]]
    versions = ", ".join(f"{name} {version(name)}" for name in (*LIBRARIES, "numpy"))
    sections = [section(library, rows) for library, (rows, _) in results.items()]
    head = HEAD.format(versions=versions, hardware=run.hardware)
    Path(page).write_text("\n".join([head, "\n\n".join([*sections, quantised()])]).rstrip() + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
