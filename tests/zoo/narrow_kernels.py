"""Approximate, TF32, float8 and int8 kernels: for each mode, sound ones and faulty ones."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from zoo import kernels
from zoo.gpu_kernels import tf32

F32, LOG2_E = np.float32, math.log2(math.e)
FLOAT8 = {"float8_e4m3fn": ml_dtypes.float8_e4m3fn, "float8_e5m2": ml_dtypes.float8_e5m2}


@dataclass(frozen=True)
class Mode:
    options: dict
    sound: dict
    faulty: dict


def weights(x, exp=np.exp, fault=""):
    """Exponentials and their sum, in float32."""
    x = x.astype(F32)
    top = np.nan_to_num(x.max(-1, keepdims=True), nan=np.nan, neginf=0, posinf=np.inf)
    top = {"no shift": 0, "floor at 0": np.maximum(top, 0), "first": x[..., :1]}.get(fault, top)
    shifted = {"clamped gap": np.maximum(x - top, -3), "temperature": (x - top) * 1.3}.get(
        fault, x - top
    )
    e = np.maximum(exp(shifted), 1e-30) if fault == "exp has a floor" else exp(shifted)
    e = e + F32(1e-6) * np.isinf(x) if fault == "leaking mask" else e
    summed = e[..., : max(1, x.shape[-1] // 8 * 8)] if fault == "lost tail" else e
    total = summed.sum(-1, keepdims=True, dtype=np.float64).astype(F32)
    padding = -x.shape[-1] % 16 * np.exp(-np.abs(top)) * (fault == "padding")
    return e, {"epsilon": total + F32(0.5), "a third": total * F32(1.5)}.get(fault, total + padding)


def softmax(x, **how):
    e, total = weights(x, **how)
    return e / total


def polynomial_exp(degree):
    """2^k times a Chebyshev fit of 2^f."""
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, degree, domain=[0, 1])

    def exp(x):
        power = np.maximum(x.astype(float) * LOG2_E, -200)
        return (np.exp2(np.floor(power)) * fit(power % 1)).astype(F32)

    return exp


def table_exp(x):
    return np.exp2(np.rint(x.astype(float) * LOG2_E * 2048) / 2048).astype(F32)


GROSS = (
    "no shift",
    "floor at 0",
    "first",
    "clamped gap",
    "temperature",
    "lost tail",
    "epsilon",
    "a third",
)


def _approximate():
    sound = {
        "cubic": lambda x: softmax(x, exp=polynomial_exp(3)),
        "quartic": lambda x: softmax(x, exp=polynomial_exp(4)),
        "table": lambda x: softmax(x, exp=table_exp),
        "coarse reciprocal": lambda x: weights(x)[0] * tf32(1 / weights(x)[1], 0x1000),
        "at its promise": lambda x: softmax(x) * F32(1.00095),
    }
    faults = ("no shift", "leaking mask", "lost tail", "exp has a floor", "epsilon", "padding")
    faulty = {f: lambda x, f=f: softmax(x, exp=polynomial_exp(3), fault=f) for f in faults}
    faulty["quadratic"] = lambda x: softmax(x, exp=polynomial_exp(2))
    faulty["past its promise"] = lambda x: softmax(x) * F32(1.0011)
    return Mode({"dtype": "float32", "accuracy": 1e-3}, sound, faulty)


def _stored_in(name):
    sound = {
        "to float32": softmax,
        "to float16": lambda x: softmax(x).astype(np.float16),
        "to bfloat16": lambda x: softmax(x).astype(ml_dtypes.bfloat16),
        "to float8": lambda x: softmax(x).astype(x.dtype),
        "online": lambda x: kernels.Online().kernel("softmax")(x.astype(F32)).astype(x.dtype),
    }
    faulty = {f: lambda x, f=f: softmax(x, fault=f).astype(x.dtype) for f in GROSS}
    faulty["steps in float8"] = lambda x: softmax(
        x, exp=lambda s: np.exp(s).astype(x.dtype).astype(F32)
    )
    return Mode({"dtype": name}, sound, faulty)


def attention(cut, cut_weights=None, fault="", normalised=False):
    def kernel(q, k, v):
        e, total = weights(cut(q) @ cut(k).swapaxes(-1, -2) / F32(8), fault=fault)
        p = (cut_weights or cut)(e / total if normalised else e)
        return p @ cut(v) / (1 if normalised else total)

    return kernel


def _tf32_products():
    def nearest(x):
        return tf32(x, 0x1000)

    def cut(x):
        return tf32(x, 0)

    sound = {
        "rounded": attention(nearest),
        "cut": attention(cut),
        "normalised first": attention(cut, normalised=True),
        "weights alone": attention(F32, cut),
        "float32": attention(F32),
    }
    faulty = {f: attention(cut, fault=f) for f in GROSS[:7]}
    faulty["bfloat16"] = attention(lambda x: x.astype(ml_dtypes.bfloat16).astype(F32))
    return Mode({"op": "attention", "dtype": "float32", "inside": "tf32"}, sound, faulty)


def _float8_products(name):
    kind = FLOAT8[name]
    largest = float(ml_dtypes.finfo(kind).max)

    def scaled(x, axis=None, power_of_two=False):
        wide = x.astype(float)
        scale = largest / np.maximum(np.abs(wide).max(axis, keepdims=True), 1e-300)
        scale = np.exp2(np.floor(np.log2(scale))) if power_of_two else scale
        return ((wide * scale).clip(-largest, largest).astype(kind).astype(float) / scale).astype(
            F32
        )

    sound = {
        "by tensor": attention(scaled),
        "by row": attention(lambda x: scaled(x, -1)),
        "by a power of two": attention(lambda x: scaled(x, power_of_two=True)),
        "weights alone": attention(F32, scaled),
        "normalised first": attention(scaled, normalised=True),
    }
    faulty = {
        f: attention(scaled, fault=f)
        for f in (
            "no shift",
            "floor at 0",
            "first",
            "lost tail",
            "epsilon",
            "a third",
            "clamped gap",
        )
    }
    faulty["unscaled weights"] = attention(
        scaled, lambda p: p.astype(ml_dtypes.float8_e4m3fn).astype(F32)
    )
    return Mode({"op": "attention", "dtype": "float32", "inside": name}, sound, faulty)


def _quantised(name):
    low, scale, zero = np.iinfo(name).min, 0.9, np.iinfo(name).min + 100

    def levels(p, rounding=np.rint):
        return (rounding(p * 256) + low).clip(low, low + 255).astype(name)

    def real(x):
        return (x.astype(F32) - zero) * F32(scale)

    def by_table(x):
        table = np.rint(2.0**40 * np.exp(-scale * np.arange(256))).astype(np.int64)
        e = table[x.max(1, keepdims=True).astype(int) - x]
        return levels(e / e.sum(1, keepdims=True))

    sound = {
        "float32": lambda x: levels(softmax(real(x))),
        "truncated": lambda x: levels(softmax(real(x)), np.floor),
        "integer table": by_table,
        "cubic": lambda x: levels(softmax(real(x), exp=polynomial_exp(3))),
        "real results": lambda x: softmax(real(x)).clip(max=255 / 256).astype(float),
    }
    faulty = {
        f: lambda x, f=f: levels(softmax(real(x), fault=f))
        for f in ("no shift", "first", "clamped gap", "lost tail", "temperature")
    }
    faulty["wraps at 1"] = lambda x: (np.rint(softmax(real(x)) * 256).astype(int) + low).astype(
        name
    )
    faulty["gap wraps"] = lambda x: levels(
        softmax((x - x.max(1, keepdims=True)).astype(np.int8) * F32(scale))
    )
    faulty["two steps"] = lambda x: levels(softmax(real(x)) + 1.6 / 256)
    return Mode({"dtype": name, "params": {"scale": scale, "zero_point": int(zero)}}, sound, faulty)


MODES = {
    "accuracy": _approximate(),
    "inside tf32": _tf32_products(),
    **{f"inside {name}": _float8_products(name) for name in FLOAT8},
    **{name: _stored_in(name) for name in FLOAT8},
    **{name: _quantised(name) for name in ("int8", "uint8")},
}
