"""What to do about a finding, in words."""

from . import triggers
from .found import Found
from .functions import STARTS

REMEDIES = {
    "no-shift": "exp is taken of the raw logits; subtract the row's maximum first.",
    "wrong-shift": "The shift is not each row's own maximum; start a running maximum at -inf.",
    "offset-absorption": "log(sum) is added to a large maximum and subtracted again; compute "
    "(x - max) - log(sum). Fast math (gcc's -ffast-math, numba's fastmath) can undo it.",
    "log-of-softmax": "A probability underflows before its log or reciprocal is taken; work "
    "from the shifted logits.",
    "epsilon-or-clip": "An epsilon, a clip or a cut-off changes the result; after the shift by "
    "the maximum, none is needed.",
    "narrow-accumulator": "A sum is held in 16 bits; keep it in float32.",
    "low-precision": "A step is less precise than the dtype: look for a narrower type, a short "
    "constant, or an exp that is coarse in part of its range.",
    "masking": "An infinity or a masked value reaches the arithmetic; guard inf - inf and "
    "0 * inf, and mask with a true -inf before the maximum.",
    "size-boundary": "It depends on the size; check the last block, its padding (-inf, not 0), "
    "the rescale between blocks and the width of indices.",
    "nan-swallowed": "A NaN logit gives numbers; use a maximum and comparisons that pass NaN on.",
    "mutated-input": "An argument is overwritten; work on a copy, or declare --in-place.",
    "layout": "Strides are ignored; honour them, or make the arguments contiguous.",
    "stale-state": "The result depends on an earlier call; reset buffers on every call.",
}
CALLING = "If it takes tensors, one row or certain sizes: --framework, --rowwise or --n."


def remedy(found: Found) -> str:
    if found.hints:
        what = ", ".join(map(_in_words, found.hints))
        return (
            f"It computes another function: {what}. If that is meant, pass {' '.join(found.hints)}"
        )
    if found.cause:
        return f"{REMEDIES.get(found.cause, '')} {found.mistake}".strip()
    if found.kind in ("exception", "wrong-output") and triggers.NOT_SQUARE in found.triggers:
        return "If it takes only as many queries as keys, pass --square."
    return found.note or (CALLING if found.kind == "exception" else "")


def _in_words(option: str) -> str:
    name, _, value = option.split()[-1].removeprefix("--").partition("=")
    return f"{name} {float(value):.5g}" if name in STARTS else f"{name} {value}".strip()
