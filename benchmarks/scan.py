"""Scan public models, which it downloads; or time the scan against a float32 forward pass.

python benchmarks/scan.py models [PATTERN] [grad]
python benchmarks/scan.py time
"""

import multiprocessing
import re
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers

import softfuzz

TEXTS = [
    "The sum of many small numbers is not small, and the order in which they are added matters. "
    "A model that is sound in one dtype may be quietly worse in another, with no warning at all.",
    "A short sentence gets padding.",
]
MODELS = (
    *("openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"),
    *("HuggingFaceTB/SmolLM2-135M", "openai/whisper-tiny", "google/vit-base-patch16-224"),
    "EleutherAI/pythia-70m",
)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def loaded(name, attention):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation=attention).eval()


def padded_batch(name):
    torch.manual_seed(0)
    if "vit" in name:
        return {"pixel_values": torch.rand(2, 3, 14, 14).kron(torch.ones(16, 16)) * 2 - 1}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, return_tensors="pt", padding=True))
    if "whisper" in name:
        features = torch.randn(2, 80, 3000) / 2
        return {"input_features": features, **{f"decoder_{k}": x for k, x in inputs.items()}}
    labels = inputs["input_ids"].where(inputs["attention_mask"] > 0, -100)
    return inputs | {"labels": labels}


def models(pattern="", grad=""):
    print("| Model | Attention | dtype | Verdict | Sites | Error | From inputs |")
    for name in (each for each in MODELS if re.search(pattern, each)):
        for attention in ("eager", "sdpa"):
            model, inputs = loaded(name, attention), padded_batch(name)
            for dtype in ("float32", "float16", "bfloat16"):
                result = softfuzz.scan(model, inputs, dtype=dtype, grad=bool(grad))
                sites, (cell,) = result.sites, result.run.cells
                figures = f"{len(sites)} | {sites.error.max():.2g} | {sites.input_error.max():.2g}"
                print(
                    f"| {name} | {attention} | {dtype} | {cell.verdict} | {figures} |", flush=True
                )
                print(*[result] * (not result), end="\n" * (not result), file=sys.stderr)


def measure(name, attention, tokens, scans):
    """Seconds, and the peak megabytes of a fresh process."""
    model, ids = loaded(name, attention), torch.randint(1000, (1, tokens))
    times = []
    for _ in range(5 if tokens < 1000 else 2):
        start = time.perf_counter()
        with torch.no_grad():
            softfuzz.scan(model, ids) if scans else model(ids)
        times.append(time.perf_counter() - start)
    return min(times), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def timings():
    print("| Model | Attention | Tokens | Forward, s | Scan | Peak memory |")
    for name in MODELS[3::3]:
        for attention in ("eager", "sdpa"):
            for tokens in (128, 2048):
                found = []
                for scans in (False, True):
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                        found.append(pool.submit(measure, name, attention, tokens, scans).result())
                (plain, memory), (scan, peak) = found
                ratios = f"{scan / plain:.1f}× | {peak / memory:.2f}×"
                print(f"| {name} | {attention} | {tokens} | {plain:.2f} | {ratios} |", flush=True)


if __name__ == "__main__":
    {"models": models, "time": timings}[sys.argv[1]](*sys.argv[2:])
