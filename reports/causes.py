"""What is wrong, why, and what to do about it, in words."""

import math
from collections.abc import Sequence

# {} stands for the step at fault.
REMEDIES = {
    "no-shift": "Subtract each row's maximum before exp, which otherwise overflows or underflows.",
    "wrong-shift": "Subtract each row's own maximum, and start a running maximum at -inf.",
    "fused-shift": "Subtract the maximum before you scale: exp2((x - max)·c). In one fused step "
    "the two products round apart, and the exponent can be far above 0. FlashAttention has "
    "UNFUSE_FMA for this.",
    "offset-absorption": "Compute (x - max) - log(sum), and not x - (max + log(sum)), where a "
    "large maximum swallows log(sum). Fast math (-ffast-math, numba's fastmath) can undo that.",
    "log-of-softmax": "Compute log-probabilities as (x - max) - log(sum), since a small "
    "probability underflows before its log or its reciprocal is taken.",
    "epsilon-or-clip": "Take the epsilon, the clip or the cut-off out of {}. Once each row's "
    "maximum is subtracted, a softmax needs none.",
    "narrow-accumulator": "Add up in float32, and round only the total.",
    "low-precision": "Compute {} more precisely: look for a cast to a narrower dtype, a constant "
    "with few digits, or a fast approximation.",
    "masking": "Check which positions are masked. Mask with a true -inf, after any scale or cap "
    "and before the maximum, and guard against inf - inf and 0 * inf.",
    "size-boundary": "Check the last block, its padding (-inf, not 0), the rescaling between "
    "blocks and the width of indices.",
    "unscaled-float8": "Scale the weights up to float8's range before the cast, by 256 say, and "
    "divide the result by as much.",
    "missing-step": "See that the kernel computes {}, and uses it.",
    "wrong-factor": "Check the factors, signs and divisors in {}.",
    "wrong-operand": "Check which array goes into {}, and the order of the steps before it.",
    "nan-swallowed": "Use a maximum and comparisons that pass NaN on, so that a NaN logit shows.",
    "mutated-input": "Work on a copy of the argument. If overwriting it is meant, pass --in-place.",
    "layout": "Follow the arguments' strides, or make them contiguous first.",
    "stale-state": "Reset the kernel's buffers on every call.",
    "unwritten-memory": "Write every value of that array before it is read, or start it at zero.",
    "out-of-bounds": "Mask each load and store by the array's true size, in the last block too.",
    "race": "Look for blocks or threads that write one place, and for a missing barrier or atomic.",
    "index-overflow": "Work out offsets in 64 bits, as with tl.program_id(0).to(tl.int64).",
    "batch-dependence": "Choose block sizes, splits and the order of sums by a row's length alone.",
    "wrong-index": "Check the head, position, stride or table entry by which it reads there.",
}
WITHOUT_A_SOFTMAX = {
    "epsilon-or-clip": "Check the epsilon, the clip or the cut-off in {} against the reference's.",
    "masking": "Check which positions are masked, and guard against inf - inf and 0 * inf.",
    "size-boundary": "Check the last block, its padding, and what is carried between blocks.",
}
PRODUCT_SUMS = (
    "On a GPU, PyTorch adds up 16-bit products in 16 bits unless you turn off "
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction, or its bf16 twin."
)
TF32 = (
    "TF32 is a GPU's default in Triton's tl.dot (input_precision), JAX "
    "(jax_default_matmul_precision), cuDNN convolutions (torch.backends.cudnn.allow_tf32) and ONNX "
    "Runtime's CUDA provider (use_tf32). If it is meant, pass --inside tf32."
)
FAST_TANH = "A GPU's tanh.approx, as under -use_fast_math, is off by up to 5e-04."
CALLING = "If it takes tensors, one row or certain sizes, pass --framework, --rowwise or --n."
ONLY_SQUARES = "If it takes only as many queries as keys, pass --square."
ONLY_STABLE = "It meets the stable grade. For results this tiny it needs log1p and the like."
NOT_REPEATABLE = (
    "It is not repeatable: the same call passed when repeated. Look for a race, or for memory that "
    "is read before it is written."
)


def other_function(hints: Sequence[str]) -> str:
    named = (hint.split()[-1].removeprefix("--").replace("=", " ") for hint in hints)
    options = " ".join(hints)
    return f"It computes another function: {', '.join(named)}. If that is meant, pass {options}"


def remedy(cause: str, mistake: str = "", step: str = "", has_softmax: bool = True) -> str:
    """With the switch in a library that may be behind this mistake."""
    switches = {
        TF32: "were TF32" in mistake,
        FAST_TANH: "tanh" in mistake and "approximation" in mistake,
        PRODUCT_SUMS: "products of" in mistake,
    }
    remedies = REMEDIES if has_softmax else REMEDIES | WITHOUT_A_SOFTMAX
    advice = remedies.get(cause, "").replace("{}", step or "that step")
    return " ".join([advice, *(text for text, applies in switches.items() if applies)])


def behaviour(mistake: str, line: str, by_size: bool) -> str:
    """`by_size` says that only the size of the errors was predicted."""
    start = "Its errors are as large as they would be if" if by_size else "It behaves as if"
    return f"{start} {mistake} ({line})." if line else f"{start} {mistake}."


def wrong_value(position: str, got: float, true: float, allowed: float, rounding: str) -> str:
    """With enough digits to show the difference."""
    digits = 6
    if math.isfinite(got - true) and got != true and true:
        digits = min(17, max(6, math.ceil(math.log10(abs(true)) - math.log10(abs(got - true))) + 2))
    values = f"{got:.{digits}g}, should be {true:.{digits}g}".replace("nan", "NaN")
    if not math.isfinite(got - true):
        return f"for {position}, got {values}"
    if abs(got - true) <= allowed:
        return f"for {position}, got {values}; together, the values err more than rounding explains"
    return f"for {position}, got {values}; {rounding} explains {allowed:.2g}"
