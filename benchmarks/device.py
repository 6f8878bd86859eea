"""How long assert_close, a scan and --large take at production sizes, on a device.

python benchmarks/device.py [DEVICE]

Times are ratios to one float64 run of the reference there. On `cpu` the sizes are cut, which only
tries the script. It exits with 1 if a target is missed.
"""

import contextlib
import sys
import time

import torch
import torch.nn.functional as F
import transformers

import softfuzz

DEVICE = sys.argv[1] if sys.argv[1:] else "cuda"
CUT = 16 if DEVICE == "cpu" else 1
MOST_TO_FAIL, MOST_TO_SCAN, MOST_GIGABYTES, MOST_SECONDS_FOR_LARGE = 60, 20, 4, 3


def seconds(call):
    """The second of two calls."""
    for _ in range(2):
        start = time.perf_counter()
        with contextlib.suppress(AssertionError):
            call()
        torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


def normal(*shape, scale=1.0):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) * scale


def attention(q, k, v):
    later = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(later, -torch.inf).softmax(-1) @ v


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def loss(logits, labels):
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels)


def linear_loss(x, w, labels):
    return loss(x @ w.T, labels)


def workloads():
    """Each one's kernel, reference and arguments, and the most that a pass may take."""
    heads, classes = [normal(4, 32 // CUT, 4096 // min(CUT, 4), 128) for _ in "qkv"], 128256 // CUT
    yield "causal attention", fused, attention, heads, 12
    yield "with gradients", fused, attention, [x.requires_grad_() for x in heads], 12
    labels = torch.randint(classes, (8192 // CUT,), device=DEVICE)
    given = normal(4096 // CUT, 4096), normal(classes, 4096, scale=1 / 64), labels[: 4096 // CUT]
    yield "linear layer and loss", linear_loss, linear_loss, given, 12
    yield "cross-entropy", loss, loss, (normal(len(labels), classes), labels), 20


def in_float64(reference, arguments):
    """One run. Attention and cross-entropy go in parts, as they would not fit whole."""
    count = {attention: 4, loss: 8}.get(reference, 1)
    for part in zip(*(x.detach().chunk(count) for x in arguments), strict=True):
        part = [x.double() if x.is_floating_point() else x for x in part]
        if arguments[0].requires_grad:
            y = reference(*(x.requires_grad_() for x in part))
            y.backward(torch.ones_like(y))
        else:
            reference(*part)


def measured(name, kernel, reference, arguments, most):
    grad, got = arguments[0].requires_grad, kernel(*arguments)
    base, gigabytes = seconds(lambda: in_float64(reference, arguments)), 0.0
    if DEVICE != "cpu":
        torch.cuda.reset_peak_memory_stats()
        gigabytes = (
            -torch.cuda.memory_allocated() / 1e9 - grad * sum(x.nbytes for x in arguments) / 1e9
        )
    softfuzz.assert_close(got, reference, *arguments, grad=grad)
    gigabytes += torch.cuda.max_memory_allocated() / 1e9 if DEVICE != "cpu" else 0
    passing, failing = (
        seconds(lambda y=y: softfuzz.assert_close(y, reference, *arguments, grad=grad)) / base
        for y in (got, got * 1.1)
    )
    print(
        f"| {name} | {base:.3g} | {passing:.1f}× | {failing:.1f}× | {gigabytes:.1f} |", flush=True
    )
    return passing <= most and failing <= MOST_TO_FAIL and gigabytes <= MOST_GIGABYTES


@torch.no_grad()
def scanned():
    """A Llama of 1B parameters, with random weights."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=16 // CUT, vocab_size=32000, **sizes)
    with torch.device(DEVICE):
        model, ids = (
            transformers.LlamaForCausalLM(config).bfloat16(),
            torch.randint(999, (1, 1024 // CUT)),
        )
    ratio = seconds(lambda: softfuzz.scan(model.eval(), ids)) / seconds(lambda: model(ids))
    print(f"A scan takes {ratio:.1f} forward passes.")
    return ratio <= MOST_TO_SCAN


def past_two_billion():
    options = {"device": DEVICE, "dtype": "float16", "quick": True}
    more = seconds(lambda: softfuzz.check("torch", large=DEVICE != "cpu", **options))
    more -= seconds(lambda: softfuzz.check("torch", large=False, **options))
    print(f"--large adds {more:.1f} s.")
    return more <= MOST_SECONDS_FOR_LARGE


if __name__ == "__main__":
    if DEVICE != "cpu" and not torch.cuda.is_available():
        sys.exit(f"This PyTorch ({torch.__version__}) has no GPU, so nothing was run.")
    print("| Workload | float64 run, s | Pass | Failure | GB beyond its arguments |")
    met = [*(measured(*each) for each in workloads()), scanned(), past_two_billion()]
    sys.exit(not all(met))
