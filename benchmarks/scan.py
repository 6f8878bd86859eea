"""Scan public models, which it downloads; or time the scan against a float32 forward pass.

python benchmarks/scan.py models [PATTERN] [grad]
python benchmarks/scan.py fix
python benchmarks/scan.py time
"""

import argparse
import inspect
import itertools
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
    *("EleutherAI/pythia-70m", "FacebookAI/roberta-base", "facebook/wav2vec2-base-960h"),
    *("microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"),
)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def loaded(name, attention=None, dtype="float32"):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    return kind.from_pretrained(name, dtype=dtype, attn_implementation=attention).eval()


def padded_batch(name):
    torch.manual_seed(0)
    if "wav2vec2" in name:
        return {"input_values": torch.randn(2, 16000)}
    if "vit" in name or "resnet" in name:
        return {"pixel_values": torch.rand(2, 3, 14, 14).kron(torch.ones(16, 16)) * 2 - 1}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, return_tensors="pt", padding=True))
    if "whisper" in name:
        features = torch.randn(2, 80, 3000) / 2
        return {"input_features": features, **{f"decoder_{k}": x for k, x in inputs.items()}}
    if "MiniLM" in name:
        return inputs
    labels = inputs["input_ids"].where(inputs["attention_mask"] > 0, -100)
    return inputs | {"labels": labels}


@torch.no_grad()
def by_hand(name, dtype, wide, inputs):
    """With no softfuzz: the mean KL divergence of logits, or else the output's relative error."""
    narrow = loaded(name, dtype=dtype)
    cast = {key: x.to(narrow.dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    got, true = narrow(**cast), wide(**inputs)
    if "logits" not in true:
        return f"{(got[0] - true[0]).norm() / true[0].norm():.2%} off"
    q, p = (each.logits.double().log_softmax(-1) for each in (got, true))
    loss = f"; loss {true.loss:.2f} to {got.loss:.2f}" if "loss" in true else ""
    return f"KL {(p.exp() * (p - q)).sum(-1).mean():.1g}{loss}"


def models(pattern="", grad=""):
    print("| Model | dtype | Measured apart | Verdict | Output's error | Worst layer or site |")
    for name in (each for each in MODELS if re.search(pattern, each)):
        model, inputs = loaded(name), padded_batch(name)
        for dtype in ("float16", "bfloat16"):
            result = softfuzz.scan(model, inputs, dtype=dtype, grad=bool(grad))
            worst = max(*result.layers.error, *result.sites.error, *result.sites.input_error)
            figures = f"{result.run.cells[0].verdict} | {result.output_error:.2%} | {worst:.2%}"
            apart = by_hand(name, dtype, model, inputs)
            print(f"| {name.partition('/')[2]} | {dtype} | {apart} | {figures} |", flush=True)
            print(*[result] * (not result), end="\n" * (not result), file=sys.stderr)


@torch.no_grad()
def fix(name="EleutherAI/pythia-70m"):
    """Perplexities on other text than the scan's: in float32, in bfloat16, and with its fix."""
    tokenizer, wide = transformers.AutoTokenizer.from_pretrained(name), loaded(name)
    result = softfuzz.scan(wide, tokenizer(TEXTS[0], return_tensors="pt").data, dtype="bfloat16")
    ids = tokenizer(inspect.getdoc(argparse), return_tensors="pt").input_ids[:, :512]
    narrow, mended = (loaded(name, dtype="bfloat16") for _ in range(2))
    exec(result.run.cells[0].fix.code, {"model": mended})
    print(result)
    true, *others = (float(each(ids, labels=ids).loss.exp()) for each in (wide, narrow, mended))
    print(f"float32: {true:.2f}; bfloat16: {others[0]:.2f}; mended: {others[1]:.2f}")
    sys.exit(others[1] > 1.05 * true)


def measure(name, attention, tokens, scans):
    """Seconds, and the peak megabytes of a fresh process."""
    model, ids = loaded(name, attention), torch.randint(1000, (1, tokens))
    times = []
    for _ in range(5 if tokens < 1000 else 2):
        start = time.perf_counter()
        with torch.no_grad():
            model(ids) if not scans else softfuzz.scan(model, ids, dtype=scans)
        times.append(time.perf_counter() - start)
    return min(times), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def timings():
    print("| Model | Tokens | Forward, s | float32: time, memory | bfloat16: time, memory |")
    for name, tokens in itertools.product((MODELS[3], MODELS[0]), (128, 2048)):
        found, tokens = (
            [],
            min(tokens, transformers.AutoConfig.from_pretrained(name).max_position_embeddings),
        )
        for scans in (None, "float32", "bfloat16"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found.append(pool.submit(measure, name, None, tokens, scans).result())
        (plain, memory), *scanned = found
        ratios = " | ".join(f"{time / plain:.1f}×, {peak / memory:.1f}×" for time, peak in scanned)
        print(f"| {name.partition('/')[2]} | {tokens} | {plain:.2f} | {ratios} |", flush=True)


if __name__ == "__main__":
    {"models": models, "fix": fix, "time": timings}[sys.argv[1]](*sys.argv[2:])
