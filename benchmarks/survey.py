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

## On a GPU, and in test suites

With softfuzz 0.3.0 on an H100, PyTorch 2.11, CUDA 13.0 and cuDNN 9.19:

| Where | Fault |
| --- | --- |
| cuDNN attention, PyTorch's default there | After a backward pass with a contiguous cotangent, one with a transposed cotangent is off by 1.3 to 1.9. |
| The same | Gradients are NaN when all 64 scores are −25. |
| `torch.cumsum` in bfloat16 | Two rows of 50,257 probabilities add up to 0.953. |
| FlashAttention in bfloat16 | On 257 equal scores beyond 1.35e8, it gives 2 for 1. |
| Eleven of Liger-Kernel's test files | Zeros would pass 133 of 1,295 comparisons, and an error of 10% half of the 415 in 16 bits. |

This script is written from the first row, and has not itself run on a GPU:

```python
import torch

q, k, v, g = torch.randn(4, 2, 3, 128, 64, device="cuda", dtype=torch.float16)
q.requires_grad_()
attend = torch.nn.functional.scaled_dot_product_attention
(first,) = torch.autograd.grad(attend(q, k, v), q, g)
(second,) = torch.autograd.grad(attend(q, k, v), q, g.transpose(1, 2).contiguous().transpose(1, 2))
print((first - second).abs().max())  # should be near 0
```

With 0.4.0 on a CPU, [the audit](accuracy.md#audits) finds 14 blind comparisons in Liger-Kernel 0.8.7. To see one, put
`torch.zeros_like(x1.grad)` for `x1.grad` in `test/transformers/test_swiglu.py:401`; bfloat16 still passes. In LitGPT 0.5.13,
`tests/test_model.py:288` passes though its two Llama 3.1 models differ: only one has RoPE scaling.

## On a CPU

`make survey` writes these tables with default settings, but `--quick` for JAX and for attention
with a mask or a parameter. A dash is an op or dtype that the library lacks. Each reproducer has been run without softfuzz.

{versions}; {hardware}.
"""
SCALES = (0.003, 0.1, 2)
QUANTISED = f"""### Quantised softmax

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
    lines = [f"### {library}", "", f"| op | {' | '.join(USUAL_DTYPES)} |", "| --- " * 5 + "|"]
    tested = {label: cells for label, cells in rows.items() if any(cell.groups for cell in cells)}
    alike = {}
    for label, cells in tested.items():
        alike.setdefault(" | ".join(map(verdict, cells)), []).append(label)
    lines += [f"| {', '.join(labels)} | {verdicts} |" for verdicts, labels in alike.items()]
    lines.append("")
    found = ((label, x) for label, cells in tested.items() for cell in cells for x in cell.findings)
    for label, finding in [(label, x) for label, x in found if x.position and not x.file][:1]:
        confirm(finding)
        title = f"{label}, {finding.dtype}: {finding.got:.9g} for {finding.expected:.9g}"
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
    versions = ", ".join(f"{name} {version(name)}" for name in ("softfuzz", *LIBRARIES, "numpy"))
    sections = [section(library, rows) for library, (rows, _) in results.items()]
    head = HEAD.format(versions=versions, hardware=run.hardware)
    Path(page).write_text("\n".join([head, "\n\n".join([*sections, quantised()])]).rstrip() + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
