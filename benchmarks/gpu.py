"""Hunt on a real GPU: PyTorch's CUDA ops, its four attention back ends and the Triton example.

python benchmarks/gpu.py [EFFORT [DEVICE]]

It prints the share of each budget that was used, and then any findings. Those are PyTorch's own
faults or holes in a budget; a snippet tells which. The device `cpu` tries the script itself.
It exits with 1 unless every cell passes.
"""

import importlib.util
import os
import sys
from pathlib import Path

import pandas as pd
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import softfuzz

EXAMPLE = Path(__file__).parents[1] / "examples/triton_softmax.py"
ROW_OPS = (
    *("softmax", "log_softmax", "logsumexp", "cross_entropy", "mean_cross_entropy"),
    *("masked_softmax", "entropy", "logcumsumexp"),
)
HALF_TYPES = ("float16", "bfloat16")
# Each with the dtypes that it takes. FlashAttention aligns a causal mask its own way, so PyTorch
# lets it take only square ones.
BACK_ENDS = {
    SDPBackend.MATH: ("float64", "float32", *HALF_TYPES),
    SDPBackend.EFFICIENT_ATTENTION: ("float32", *HALF_TYPES),
    SDPBackend.FLASH_ATTENTION: HALF_TYPES,
    SDPBackend.CUDNN_ATTENTION: HALF_TYPES,
}


def attention_by(back_end):
    def attention(q, k, v, is_causal=False):
        with sdpa_kernel(back_end):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    return attention


def runs(device):
    """Each run's targets and options."""
    yield {"torch": "torch"}, {"op": ROW_OPS, "grad": True}
    for back_end, dtypes in BACK_ENDS.items():
        if device == "cpu" and back_end in (
            SDPBackend.EFFICIENT_ATTENTION,
            SDPBackend.CUDNN_ATTENTION,
        ):
            continue
        for causal in (False, True):
            name = back_end.name.lower() + (", causal" if causal else "")
            options = {"op": "attention", "dtype": dtypes, "causal": causal, "square": causal}
            if back_end == SDPBackend.CUDNN_ATTENTION:  # it refuses a single key
                options["min_n"] = 2
            yield {name: attention_by(back_end)}, options | {"grad": True, "framework": "torch"}
    if device != "cpu" or os.environ.get("TRITON_INTERPRET"):
        yield {"triton": f"{EXAMPLE}:softmax"}, {"dtype": ("float32", *HALF_TYPES)}


def main(effort="1", device="cuda"):
    if device != "cpu" and not torch.cuda.is_available():
        return (
            f"There is no GPU that this PyTorch ({torch.__version__}) can use, so nothing was run."
        )
    if device != "cpu" and not importlib.util.find_spec("triton"):
        return "Triton is missing. It comes with PyTorch's CUDA build for Linux."
    print(torch.cuda.get_device_name(device) if device != "cpu" else "CPU", torch.__version__)
    reports = [
        softfuzz.compare(targets, device=device, effort=effort, quick=device == "cpu", **options)
        for targets, options in runs(device)
    ]
    summary = pd.concat(report.summary for report in reports)
    shares = summary.pivot(index=["implementation", "op"], columns="dtype", values="budget_used")
    print(shares.to_string(float_format="{:.2g}".format, na_rep="-"))
    for report in reports:
        if set(report.summary.verdict) != {"pass"}:
            print(report)
    return int(set(summary.verdict) != {"pass"})


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
