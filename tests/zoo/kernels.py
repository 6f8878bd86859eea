"""Sound variants and mutants of one softmax pipeline, written for softfuzz and model-labelled.

Each class changes one step of `Textbook`, and so gives a kernel for every op.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

BF16 = ml_dtypes.bfloat16


def row_max(x):
    return x.max(axis=-1, keepdims=True)


def finite(shift):
    return np.where(np.isfinite(shift), shift, 0)


def pick(x, labels):
    return x[np.arange(len(x)), labels]


def blocks(x, size):
    return [x[..., start : start + size] for start in range(0, x.shape[-1], size)]


def in_order(terms, dtype=None):
    """Add from left to right, rounding each partial sum."""
    return np.add.accumulate(terms.astype(dtype or terms.dtype), axis=-1)[..., -1:].astype(
        terms.dtype
    )


class Textbook:
    def kernel(self, op):
        def run(first, *rest):
            with np.errstate(all="ignore"):
                result = getattr(self, op)(self.load(first), *map(self.load_other, rest))
                if isinstance(result, tuple):
                    return tuple(np.asarray(part).astype(first.dtype) for part in result)
                return np.asarray(self.store(result)).astype(first.dtype)

        return run

    # The steps.

    def load_other(self, a):
        return np.array(a, np.float32 if a.itemsize == 2 else a.dtype, order="C")

    load = load_other

    def store(self, y):
        return y

    def shift(self, x):
        return finite(row_max(x))

    def exp(self, shifted):
        return np.exp(shifted)

    def sum(self, terms):
        return terms.sum(axis=-1, keepdims=True)

    def normaliser(self, x):
        shift = self.shift(x)
        return shift, self.sum(self.exp(x - shift))

    def mask(self, x, keep):
        return np.where(keep, x, -np.inf)

    # The ops.

    def softmax(self, x):
        shift, total = self.normaliser(x)
        return self.exp(x - shift) / total

    def log_softmax(self, x):
        shift, total = self.normaliser(x)
        return (x - shift) - np.log(total)

    def logsumexp(self, x):
        shift, total = self.normaliser(x)
        return shift + np.log(total)

    def cross_entropy(self, x, labels):
        return -pick(self.log_softmax(x), labels)

    def cross_entropy_grad(self, x, labels):
        return self.softmax(x) - (np.arange(x.shape[1]) == labels[:, None])

    def logsumexp_grad(self, x):
        return self.softmax(x)

    def softmax_vjp(self, x, g):
        p = self.softmax(x)
        return p * (g - self.sum(p * g))

    def log_softmax_vjp(self, x, g):
        return g - self.softmax(x) * self.sum(g)

    def masked_softmax(self, x, keep):
        return self.softmax(self.mask(x, keep))

    def soft_cross_entropy(self, x, targets):
        return -self.sum(np.where(targets == 0, 0, targets * self.log_softmax(x)))

    def mean_cross_entropy(self, x, labels):
        return self.sum(self.cross_entropy(x, labels)) / len(x)

    def linear_classifier(self, X, W, labels):
        scores = X @ W
        gradient = X.T @ self.cross_entropy_grad(scores, labels) / len(X)
        return self.mean_cross_entropy(scores, labels), gradient

    def attention(self, q, k, v):
        return self.softmax(q @ k.swapaxes(-1, -2) / 8) @ v


# Sound variants.


class Sequential(Textbook):
    def sum(self, terms):
        return in_order(terms)


class Backwards(Textbook):
    def sum(self, terms):
        return in_order(terms[..., ::-1])


class Base2(Textbook):
    def exp(self, shifted):
        return np.exp2(shifted * 1.4426950408889634)


class Reciprocal(Textbook):
    def softmax(self, x):
        shift, total = self.normaliser(x)
        return self.exp(x - shift) * (1 / total)


class FlushToZero(Textbook):
    def exp(self, shifted):
        weights = np.exp(shifted)
        return np.where(weights < np.finfo(weights.dtype).tiny, 0, weights)


class FromLog(Textbook):
    def softmax(self, x):
        return np.exp(self.log_softmax(x))


class Online(Textbook):
    size, start = 512, -np.inf

    def running_shift(self, peak):
        return finite(peak)

    def rescale(self, previous, shift):
        return np.exp(previous - shift)

    def normaliser(self, x):
        peak, total = np.full_like(x[..., :1], self.start), 0
        for block in blocks(x, self.size):
            previous, peak = peak, np.maximum(peak, row_max(block))
            shift = self.running_shift(peak)
            total = total * self.rescale(previous, shift) + self.sum(self.exp(block - shift))
        return shift, total


class SplitK(Textbook):
    def normaliser(self, x):
        shift = self.shift(x)
        parts = [(row_max(block), Textbook.normaliser(self, block)[1]) for block in blocks(x, 2048)]
        return shift, sum(total * np.exp(peak - shift) for peak, total in parts)


class Flash(Online):
    """Blocked attention, which rescales its output as it goes."""

    size = 64

    def pad(self, scores, values):
        return scores, values

    def attention(self, q, k, v):
        peak, total, output = np.full_like(q[..., :1], self.start), 0, 0
        for start in range(0, k.shape[-2], self.size):
            keys, values = (a[..., start : start + self.size, :] for a in (k, v))
            scores, values = self.pad((q * 0.125) @ keys.swapaxes(-1, -2), values)
            previous, peak = peak, np.maximum(peak, row_max(scores))
            weights, factor = np.exp(scores - peak), self.rescale(previous, peak)
            total, output = total * factor + self.sum(weights), output * factor + weights @ values
        return output / total


# Mutants.


class NoShift(Textbook):
    def shift(self, x):
        return np.zeros_like(x[..., :1])


class NoShiftInDouble(NoShift):
    def load(self, x):
        return x.astype(np.float64)


class BatchMaximum(Textbook):
    def shift(self, x):
        return np.where(np.isfinite(x), x, -np.inf).max(initial=np.finfo(x.dtype).min)


class ShiftByLast(Textbook):
    def shift(self, x):
        return finite(x[..., -1:])


class ShiftByMinimum(Textbook):
    def shift(self, x):
        return finite(-row_max(np.where(np.isfinite(x), -x, -np.inf)))


class ShiftByMagnitude(Textbook):
    def shift(self, x):
        return row_max(np.abs(finite(x)))


class ShiftOnlyIfLarge(Textbook):
    def shift(self, x):
        return super().shift(x) * (finite(x).max() > 10)


class FiniteFloor(Online):
    start = -5e4


class DeepFloor(Online):
    start = -1e30


class Absorbing(Textbook):
    def log_softmax(self, x):
        return x - self.logsumexp(x)

    def softmax(self, x):
        return np.exp(self.log_softmax(x))


class UnshiftedLogSum(NoShift, Absorbing):
    pass


class LogOfSoftmax(Textbook):
    def log_softmax(self, x):
        return np.log(self.softmax(x))

    def log_softmax_vjp(self, x, g):
        return self.softmax_vjp(x, g / self.softmax(x))


class EpsilonInSum(Textbook):
    def normaliser(self, x):
        shift, total = super().normaliser(x)
        return shift, total + 3e-6


class ClippedProbability(Textbook):
    def log_softmax(self, x):
        return np.log(self.softmax(x).clip(1e-7, None))


class ClippedLogits(Textbook):
    def load(self, x):
        return super().load(x).clip(-1e4, 1e4)


class ClampedGap(Textbook):
    def exp(self, shifted):
        return np.exp(np.maximum(shifted, -60))


class CutOff(Textbook):
    def exp(self, shifted):
        return np.where(shifted < -70, 0, np.exp(shifted))


class HalfSum(Textbook):
    def sum(self, terms):
        return in_order(terms, np.float16)


class BfloatSum(Textbook):
    def sum(self, terms):
        return in_order(terms, BF16)


class SumStoredInHalf(Textbook):
    def sum(self, terms):
        return super().sum(terms).astype(np.float16).astype(terms.dtype)


class HiddenSingle(Textbook):
    def load(self, x):
        return x.astype(np.float32, order="C")


class HalfExp(Textbook):
    def exp(self, shifted):
        return np.exp(shifted.astype(np.float16)).astype(shifted.dtype)


class ShortConstant(Textbook):
    def exp(self, shifted):
        return np.exp2(shifted * 1.4427)


class CubicExp(Textbook):
    def exp(self, shifted):
        power = np.maximum(shifted, -800) * 1.4426950408889634
        rest = (power - np.rint(power)) * 0.6931471805599453
        return np.exp2(np.rint(power)) * (1 + rest * (1 + rest * (1 / 2 + rest / 6)))


class UnguardedOnline(Online):
    def running_shift(self, peak):
        return peak


class FiniteStandIn(Textbook):
    def load(self, x):
        return np.where(x == -np.inf, -1e9, super().load(x))


class ZeroTimesInfinity(Textbook):
    def soft_cross_entropy(self, x, targets):
        return -self.sum(targets * self.log_softmax(x))


class AdditiveMask(Textbook):
    def mask(self, x, keep):
        return np.where(keep, x, x - 1e9)


class MaximumUnderMask(Textbook):
    def masked_softmax(self, x, keep):
        weights = np.where(keep, np.exp(x - self.shift(x)), 0)
        return weights / self.sum(weights)


class DroppedTail(Textbook):
    def sum(self, terms):
        n = terms.shape[-1]
        return super().sum(terms[..., : n - n % 8 if n > 8 else n])


class VectorOnly(Textbook):
    def sum(self, terms):
        return super().sum(terms[..., : terms.shape[-1] // 4 * 4])


class ZeroPadded(Textbook):
    def normaliser(self, x):
        return super().normaliser(np.pad(x, ((0, 0), (0, -x.shape[1] % 32))))


class PaddedWithAFloor(Textbook):
    def normaliser(self, x):
        return super().normaliser(np.pad(x, ((0, 0), (0, -x.shape[1] % 8)), constant_values=-1e4))


class WrappedRows(Textbook):
    def store(self, y):
        return y[np.arange(len(y)) % 128]


class StopsAt3000(Textbook):
    def sum(self, terms):
        return super().sum(terms[..., :3000])


class StopsAt65536(Textbook):
    def normaliser(self, x):
        return super().normaliser(x[..., :65536])


class NoRescale(Online):
    def rescale(self, previous, shift):
        return 1


class UnwrittenRows(Textbook):
    def store(self, y):
        if len(y) > 256:
            y[len(y) // 256 * 256 :] = 0
        return y


class SkipsNan(Textbook):
    def exp(self, shifted):
        return np.exp(np.fmax(shifted, -np.inf))

    def shift(self, x):
        return finite(np.fmax.reduce(x, axis=-1, keepdims=True))


class Overwrites(Textbook):
    def load(self, x):
        copy = super().load(x)
        x *= x.dtype.type(0.5)
        return copy


class IgnoresStrides(Textbook):
    def load(self, x):
        return super().load(x.ravel("K").reshape(x.shape))


class IgnoresOtherStrides(Textbook):
    def load_other(self, a):
        return super().load_other(a.ravel("K").reshape(a.shape))


class NeverCleared(Textbook):
    def __init__(self):
        self.totals = {}

    def normaliser(self, x):
        shift, total = super().normaliser(x)
        self.totals[x.shape] = self.totals.get(x.shape, 0) + total
        return shift, self.totals[x.shape]


class CachedMaximum(Textbook):
    shape = None

    def shift(self, x):
        if x.shape != self.shape:
            self.shape, self.cached = x.shape, super().shift(x)
        return self.cached


class WrongAxis(Textbook):
    def softmax(self, x):
        return super().softmax(x.T).T


class Zeros(Textbook):
    def store(self, y):
        return np.zeros_like(y)


class UnscaledGradient(Textbook):
    def linear_classifier(self, X, W, labels):
        loss, gradient = super().linear_classifier(X, W, labels)
        return loss, gradient * len(X)


class FlashFloor(Flash):
    start = -1e4


class FlashNoRescale(Flash):
    def rescale(self, previous, shift):
        return 1


class FlashZeroKeys(Flash):
    def pad(self, scores, values):
        extra = self.size - scores.shape[-1]
        lead = ((0, 0), (0, 0))
        return np.pad(scores, (*lead, (0, 0), (0, extra))), np.pad(
            values, (*lead, (0, extra), (0, 0))
        )


@dataclass(frozen=True)
class Mutant:
    variant: type
    op: str
    dtype: str
    cause: str | None

    def kernel(self):
        return self.variant().kernel(self.op)

    def __str__(self):
        return f"{self.variant.__name__}-{self.op}-{self.dtype}"


OPS = (
    "softmax",
    "log_softmax",
    "logsumexp",
    "cross_entropy",
    "cross_entropy_grad",
    "logsumexp_grad",
    "softmax_vjp",
    "log_softmax_vjp",
    "linear_classifier",
    "masked_softmax",
    "soft_cross_entropy",
    "mean_cross_entropy",
    "attention",
)
SOUND = (
    Textbook,
    Sequential,
    Backwards,
    Base2,
    Reciprocal,
    FlushToZero,
    FromLog,
    Online,
    SplitK,
    Flash,
)
_DTYPES = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}
# For each cause, the mutants, and the ops and dtypes in which each is faulty.
_FAULTS = {
    "no-shift": {
        NoShift: "softmax:f16 logsumexp:f32 cross_entropy:f64 softmax_vjp:bf16 attention:f32 "
        "linear_classifier:f64",
        UnshiftedLogSum: "softmax:f32 cross_entropy_grad:bf16",
        NoShiftInDouble: "log_softmax:f32",
    },
    "wrong-shift": {
        BatchMaximum: "softmax:f32 logsumexp:f64 cross_entropy:bf16",
        ShiftByLast: "log_softmax:f32 cross_entropy_grad:f32",
        ShiftByMinimum: "log_softmax:f32",
        ShiftByMagnitude: "softmax:f16",
        ShiftOnlyIfLarge: "softmax:f32",
        FiniteFloor: "softmax:f16 logsumexp:f32",
        DeepFloor: "cross_entropy:f32",
        FlashFloor: "attention:f32 attention:bf16",
    },
    "offset-absorption": {
        Absorbing: "softmax:f64 log_softmax:f32 cross_entropy:bf16 logsumexp_grad:f32 "
        "cross_entropy_grad:f32 softmax_vjp:f32 log_softmax_vjp:f64",
    },
    "log-of-softmax": {
        LogOfSoftmax: "log_softmax:f64 cross_entropy:f32 log_softmax_vjp:f32 "
        "soft_cross_entropy:f32 mean_cross_entropy:bf16",
    },
    "epsilon-or-clip": {
        EpsilonInSum: "softmax:f32 log_softmax:f64 logsumexp:f64 cross_entropy_grad:f64",
        ClippedProbability: "cross_entropy:f32 log_softmax:bf16",
        ClippedLogits: "softmax:f32 logsumexp:f16",
        ClampedGap: "softmax:f32 softmax_vjp:f64",
        CutOff: "softmax:f32 logsumexp_grad:f64",
    },
    "narrow-accumulator": {
        HalfSum: "softmax:f16 logsumexp:f16 softmax:f32 log_softmax_vjp:f16 mean_cross_entropy:f16",
        BfloatSum: "log_softmax:bf16 cross_entropy:f32 softmax_vjp:bf16",
        SumStoredInHalf: "softmax:f16 logsumexp:bf16",
    },
    "low-precision": {
        HiddenSingle: "softmax:f64 logsumexp:f64 cross_entropy:f64",
        HalfExp: "softmax:f32 log_softmax:f32",
        ShortConstant: "softmax:f32 cross_entropy:f64",
        CubicExp: "softmax:f32 logsumexp:f32 softmax_vjp:f32",
    },
    "masking": {
        UnguardedOnline: "softmax:f32 logsumexp:bf16",
        FiniteStandIn: "softmax:f32 log_softmax:f32",
        ZeroTimesInfinity: "soft_cross_entropy:f32",
        AdditiveMask: "masked_softmax:f32 masked_softmax:bf16",
        MaximumUnderMask: "masked_softmax:f32 masked_softmax:f16",
    },
    "size-boundary": {
        DroppedTail: "softmax:bf16 cross_entropy:f32 softmax_vjp:f32",
        VectorOnly: "softmax:f32",
        ZeroPadded: "softmax:f32 logsumexp:bf16 cross_entropy_grad:f16",
        PaddedWithAFloor: "softmax:f32",
        WrappedRows: "logsumexp:f16",
        StopsAt3000: "softmax:f32 log_softmax_vjp:f32",
        StopsAt65536: "cross_entropy:bf16",
        NoRescale: "log_softmax:f16 logsumexp:f64",
        UnwrittenRows: "softmax:f32 cross_entropy:f32",
        FlashNoRescale: "attention:f16",
        FlashZeroKeys: "attention:f32",
    },
    "nan-swallowed": {SkipsNan: "softmax:f32 cross_entropy:f16"},
    "mutated-input": {Overwrites: "log_softmax:f32 attention:f32"},
    "layout": {IgnoresStrides: "logsumexp:f32", IgnoresOtherStrides: "softmax_vjp:f32"},
    "stale-state": {NeverCleared: "softmax:f32", CachedMaximum: "log_softmax:f32"},
    "wrong-factor": {UnscaledGradient: "linear_classifier:f64"},
    None: {
        WrongAxis: "softmax:f32",
        Zeros: "softmax:bf16 logsumexp:f32",
    },
}
MUTANTS = [
    Mutant(variant, op, _DTYPES[dtype], cause)
    for cause, variants in _FAULTS.items()
    for variant, cells in variants.items()
    for op, dtype in (cell.split(":") for cell in cells.split())
]
