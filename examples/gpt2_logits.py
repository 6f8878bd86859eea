"""Real logits break a naive softmax: GPT-2's can lie wholly below exp's range in float32.

pip install torch transformers && python examples/gpt2_logits.py
"""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import softfuzz

MODEL = "openai-community/gpt2"
TEXT = "The quick brown fox jumps over the lazy dog, and then it goes home."

tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")
with torch.no_grad():
    logits = AutoModelForCausalLM.from_pretrained(MODEL)(**tokens).logits[0].numpy()
print("row maxima:", logits.max(axis=1).round())
np.save("gpt2_logits.npy", logits)

report = softfuzz.compare(["naive", "stable"], dtype="float32", inputs="gpt2_logits.npy")
print(report.summary[["implementation", "verdict", "rows", "nonfinite_rows", "max_ulp"]])
