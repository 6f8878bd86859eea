"""Sound variants that model a GPU's arithmetic at its documented worst. None has met a GPU.

An approximate instruction is the rounded result, moved by its whole documented error. The figures
are from NVIDIA's PTX manual and CUDA programming guide, CUTLASS's split of float32 into two TF32
parts, and the exponential that FlashAttention-4 emulates.
"""

import math

import numpy as np

from zoo.kernels import Textbook, finite, row_max

F32 = np.float32
LOG2E = F32(math.log2(math.e))
CUBIC_EXP2 = (0.077119089663028717, 0.227564394474029541, 0.695146143436431885, 1.0)


def flushed(values):
    return np.where(np.abs(values) < np.finfo(F32).tiny, F32(0), values)


def tf32(values, rounding):
    pattern = np.ascontiguousarray(values, F32).view(np.uint32) + np.uint32(rounding)
    return (pattern & np.uint32(0xFFFFE000)).view(F32)


class Cuda(Textbook):
    """expf is good to 2 ULP and logf to 1. 32 lanes each add in order; a tree joins them."""

    def __init__(self, direction=None):
        """Every error is up (1) or down (−1); by default, as the result's own bits have it."""
        self.direction = direction

    def sign(self, rounded):
        return self.direction or (rounded.view(np.uint32) % 251 % 2).astype(np.int32) * 2 - 1

    def off_by(self, ulps, true, exact=False):
        rounded = np.ascontiguousarray(true, F32)
        pattern = np.abs(rounded).view(np.int32) + self.sign(rounded) * ulps
        moved = np.copysign(pattern.clip(0, 0x7F7FFFFF).astype(np.int32).view(F32), rounded)
        return np.where(np.isfinite(rounded) & (rounded != 0) & ~np.asarray(exact), moved, rounded)

    def exp(self, shifted):
        return self.off_by(2, np.exp(shifted, dtype=float), exact=shifted == 0)

    def log(self, total):
        return self.off_by(1, np.log(total, dtype=float))

    def divide(self, terms, total):
        return terms / total

    def sum(self, terms):
        terms = np.atleast_2d(terms)
        lanes = np.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % 32)])
        lanes = lanes.reshape(*terms.shape[:-1], -1, 32).cumsum(axis=-2)[..., -1, :]
        while (half := lanes.shape[-1] // 2) > 0:
            lanes = lanes[..., :half] + lanes[..., half:]
        return lanes

    def softmax(self, x):
        shift, total = self.normaliser(x)
        return self.divide(self.exp(x - shift), total)

    def log_softmax(self, x):
        shift, total = self.normaliser(x)
        return (x - shift) - self.log(total)

    def logsumexp(self, x):
        shift, total = self.normaliser(x)
        return shift + self.log(total)

    def log_softmax_vjp(self, x, g):
        return g - self.exp(self.log_softmax(x)) * self.sum(g)


class Triton(Cuda):
    """exp is a product with log2(e) and then ex2.approx; that and div.full are good to 2 ULP."""

    def exp2(self, power):
        return self.off_by(2, np.exp2(power, dtype=float), exact=power == 0)

    def exp(self, shifted):
        return self.exp2(shifted * LOG2E)

    def divide(self, terms, total):
        return self.off_by(2, terms / total.astype(float))


class FastMath(Triton):
    """__expf is good to 2 + 1.173|x| ULP; __logf to 2**-21.41 near 1, and to 3 ULP elsewhere."""

    def exp(self, shifted):
        ulps = 2 + np.nan_to_num(np.abs(shifted) * 1.173).clip(0, 200).astype(np.int32)
        return flushed(self.off_by(ulps, np.exp(shifted, dtype=float), exact=shifted == 0))

    def log(self, total):
        true = np.log(total, dtype=float)
        near_one = F32(true + self.sign(np.ascontiguousarray(total)) * 2**-21.41)
        return np.where((total >= 0.5) & (total <= 2), near_one, self.off_by(3, true))


class GpuFlash(Triton):
    """Tiles of 128 keys, last first, in base 2, with weights rounded to the dtype."""

    patience = 0  # how many powers of two the maximum may grow by before the sums are rescaled

    def kernel(self, op):
        def run(q, k, v):
            with np.errstate(all="ignore"):
                return self.tiles(q, k, v).astype(q.dtype)

        return run

    def product(self, a, b):
        return a.astype(F32) @ b.astype(F32)

    def weights(self, powers):
        return flushed(self.exp2(powers))

    def tiles(self, q, k, v):
        powers = self.product(q, k.swapaxes(-1, -2)) * F32(LOG2E / math.sqrt(q.shape[-1]))
        peak, total, output = np.full_like(powers[..., :1], -np.inf), F32(0), F32(0)
        for start in reversed(range(0, k.shape[-2], 128)):
            tile = powers[..., start : start + 128]
            previous = peak
            peak = np.where(row_max(tile) - peak > self.patience, row_max(tile), peak)
            weights = self.weights(tile - finite(peak))
            rescale = flushed(self.exp2(previous - finite(peak)))
            total = total * rescale + weights.sum(axis=-1, keepdims=True)
            values = v[..., start : start + 128, :]
            output = output * rescale + self.product(weights.astype(q.dtype), values)
        return output * self.off_by(1, 1 / total.astype(float))


class LazyFlash(GpuFlash):
    """For half types: it rescales seldom, and a quarter of its exponentials are cubics."""

    patience = 8

    def weights(self, powers):
        clamped = np.fmax(powers, -127)
        cubic = np.polyval(CUBIC_EXP2, clamped % 1) * np.exp2(np.floor(clamped))
        emulated = np.arange(powers.shape[-1]) % 4 == 3
        return np.where(emulated, flushed(cubic.astype(F32)), super().weights(powers))


class SplitFlash(GpuFlash):
    """For float32: each operand is two TF32 parts, and the small parts' product is left out."""

    def product(self, a, b):
        big_a, big_b = tf32(a, 0), tf32(b, 0)
        small_a, small_b = tf32(a - big_a, 0x1000), tf32(b - big_b, 0x1000)
        return small_a @ big_b + big_a @ small_b + big_a @ big_b


ROW_OPS = ("softmax", "log_softmax", "logsumexp", "softmax_vjp", "log_softmax_vjp")
# Each model, with its ops and dtypes.
MODELS = {
    **dict.fromkeys((Cuda, Triton, FastMath), (ROW_OPS, ("float32", "float16", "bfloat16"))),
    **dict.fromkeys((GpuFlash, LazyFlash), (("attention",), ("float16", "bfloat16"))),
    SplitFlash: (("attention",), ("float32",)),
}
