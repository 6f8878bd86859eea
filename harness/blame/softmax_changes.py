"""The mistakes that take more than one changed value to describe, all of them in a softmax."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..core.arrays import row_sums
from ..core.dtypes import FORMATS, Array, Format
from ..core.program import same
from ..core.softmax_steps import SoftmaxSteps, peak
from .changes import HALVES, SHORT_SUM, Function, after, block_edges

LOG2_E = math.log2(math.e)


class Variant(NamedTuple):
    cause: str
    mistake: str  # completes "as if", with {} for the softmax
    core: SoftmaxSteps
    noise: float = 0.0  # as in Suspect


def in_range_of(work: Function) -> SoftmaxSteps:
    """Its exponentials overflow and underflow, but it has no other rounding to be known by."""
    return SoftmaxSteps(exp=after(work)(np.exp), total=after(work)(row_sums), recomputes=True)


def no_shift(x: Array) -> Array:
    return np.zeros_like(x[..., :1])


def of_large_logits(format: Format, n: int) -> Iterator[Variant]:
    works = [each.nearest for each in dict.fromkeys((format.accumulator, format))]
    for work in (*works, same):
        for absorbed in (None, same):
            core = replace(in_range_of(work), shift=no_shift, absorbed=absorbed)
            yield Variant("no-shift", "{} did not subtract each row's maximum", core)
    sound = SoftmaxSteps(work=works[0])
    for work in works:
        mistake = "{} subtracted a rounded logsumexp from the logits"
        yield Variant("offset-absorption", mistake, replace(sound, absorbed=work), 1.0)
        # Hardware that flushes subnormal values loses a probability sooner.
        flushed = after(lambda p: np.where(p < FORMATS["float32"].tiny, 0, p))(work)
        for stored in (work, flushed):
            for skips in (False, True):
                core = replace(sound, before_log=stored, skips_zeros=skips)
                yield Variant("log-of-softmax", "{} took the log of a rounded probability", core)
        for name, shift in _shifts(n).items():
            core = replace(in_range_of(work), shift=shift)
            yield Variant("wrong-shift", f"{{}} subtracted {name}, and not the row's maximum", core)

    yield from _fused(works[0])


def of_rounding(format: Format) -> Iterator[Variant]:
    for half in HALVES:
        rounded, name = half.nearest, half.name
        core = replace(in_range_of(format.accumulator.nearest), shift=after(rounded)(peak))
        yield Variant("wrong-shift", f"the maximum in {{}} were rounded to {name}", core)
        mistake = f"{{}} worked from a logsumexp that was stored in {name}"
        for stores in (False, True):
            yield Variant(
                "low-precision", mistake, SoftmaxSteps(absorbed=rounded, stores_output=stores)
            )
        mistake = f"the gradient of {{}} squared a sum in {name}"
        yield Variant("narrow-accumulator", mistake, SoftmaxSteps(squared_total=rounded))
    for work in dict.fromkeys((format.accumulator, format)):
        for scale in (LOG2_E, 8.0):  # for exp2; and a product of 64 channels, before its scale
            core = SoftmaxSteps(load=functools.partial(_scaled_first, work.nearest, scale))
            mistake = f"{{}} scaled the logits in {work.name} before it subtracted their maximum"
            yield Variant("low-precision", mistake, core, 0.8)
    mistake = "the exp in {} built its exponent from bits, which wrap"
    yield Variant("low-precision", mistake, SoftmaxSteps(exp=_wrapping_exp), 0.8)


def _scaled_first(rounded: Function, scale: float, x: Array) -> Array:
    return np.asarray(rounded(x * scale) / scale)


def _shifts(n: int) -> dict[str, Function]:
    shifts: dict[str, Function] = {
        "a maximum that starts at 0": lambda x: np.maximum(peak(x), 0),
        "the row's mean": lambda x: row_sums(x) / x.shape[-1],
        "the row's first logit": lambda x: x[..., :1],
        "the row's last logit": lambda x: x[..., -1:],
        "the row's minimum": lambda x: -peak(-np.where(np.isinf(x), np.inf, x)),
        "the largest absolute value": lambda x: peak(np.abs(np.where(np.isinf(x), 0, x))),
        "the size of the maximum": lambda x: np.abs(peak(x)),
        "minus the maximum": lambda x: -peak(x),
        "the maximum of the whole batch": lambda x: peak(x.reshape(1, -1)) + no_shift(x),
        "the maximum of the first row": lambda x: peak(x).flat[0] + no_shift(x),
        "the maximum times log2(e)": lambda x: peak(x) * LOG2_E,
        "the maximum over log2(e)": lambda x: peak(x) / LOG2_E,
    }
    if n <= SHORT_SUM:  # if it takes a long row to show, it is a mistake at the edge of a block
        shifts["a maximum without the last logit"] = lambda x: peak(x[..., :-1])
        shifts["a maximum without the first logit"] = lambda x: peak(x[..., 1:])
    return shifts


def _fused(work: Function) -> Iterator[Variant]:
    scale = float(work(np.array(LOG2_E)))
    core = SoftmaxSteps(
        load=lambda x: x * scale,
        shift=after(work)(peak),
        exp=after(work)(np.exp2),
    )
    mistake = "{} took exp2(x·c - round(max·c)) in one fused multiply-add"
    # FlashAttention guards against a sum of 0.
    for total in (row_sums, lambda e: np.where(row_sums(e) == 0, 1, row_sums(e))):
        yield Variant("fused-shift", mistake, replace(core, total=total))


def _wrapping_exp(x: Array) -> Array:
    """2^k is put together as a float32, with no check that k is in its range."""
    power = np.maximum(x * LOG2_E, -(2**30))
    whole = np.rint(power)
    return np.asarray(np.exp2(power - whole) * ((whole.astype(np.int32) + 127) << 23).view("f4"))


def of_blocks(core: SoftmaxSteps, n: int) -> Iterator[Variant]:
    """Mistakes at the edge of a block, in rows of n."""
    for kept in block_edges(n):
        yield from _of_a_tail(core, kept)
    sizes = [2**power for power in range(1, (n - 1).bit_length())]
    for size in dict.fromkeys([n - 1, *sizes[::-1]] if n > 2 else []):
        yield from _unjoined(core, size)
    for block in (2**power for power in range(1, max(n.bit_length(), 12) + 1) if n % 2**power):
        yield padded(core, block, 0.0)


def _of_a_tail(core: SoftmaxSteps, kept: int) -> Iterator[Variant]:
    def head(x: Array) -> Array:
        return x[..., :kept]

    def dropped(is_out: np.ufunc, x: Array) -> Array:
        return np.where(is_out(np.arange(x.shape[-1]), kept), -np.inf, x)

    summed = after(row_sums)(head)
    cores = {
        "the sums in {} left out the columns from": replace(core, total=summed, other_sums=summed),
        "the maximum and the sum in {} left out the columns from": replace(core, summed=head),
    }
    for words, is_out in (("from", np.greater_equal), ("before", np.less)):
        load = functools.partial(dropped, is_out)
        cores[f"{{}} dropped the columns {words}"] = replace(core, load=load)
    if kept > 1:
        cores["the maximum in {} left out the columns from"] = replace(
            core, shift=after(peak)(head)
        )
        wrapped = replace(core, load=lambda x: x[..., np.arange(x.shape[-1]) % kept])
        cores["{} read the first columns again from"] = wrapped
    return (
        Variant("size-boundary", f"{words} {kept}{' on' * words.endswith('from')}", each)
        for words, each in cores.items()
    )


def _unjoined(core: SoftmaxSteps, size: int) -> Iterator[Variant]:
    def by_block(reduce: np.ufunc, running: bool = False) -> Function:
        def step(x: Array) -> Array:
            parts = reduce.reduceat(x, np.arange(0, x.shape[-1], size), axis=-1)
            parts = reduce.accumulate(parts, axis=-1) if running else parts
            return np.where(np.isinf(parts), 0, parts)[..., np.arange(x.shape[-1]) // size]

        return step

    unscaled = f"{{}} joined blocks of {size} without rescaling them to one maximum"
    for shift in (by_block(np.maximum, running=True), by_block(np.maximum)):
        yield Variant("size-boundary", unscaled, replace(core, term_shift=shift))
        yield Variant("size-boundary", unscaled, replace(core, shift=shift))
        yield Variant("size-boundary", unscaled, replace(core, shift=shift, term_shift=peak))
    alone = replace(core, shift=by_block(np.maximum), total=by_block(np.add))
    yield Variant("size-boundary", f"{{}} normalised each block of {size} by itself", alone)


def padded(core: SoftmaxSteps, block: int, fill: float) -> Variant:
    def pad(x: Array) -> Array:
        return np.concatenate([x, np.full((*x.shape[:-1], -x.shape[-1] % block), fill)], axis=-1)

    mistake = f"{{}} padded each row with {'a finite value' if fill else 0}, and not with -inf"
    return Variant("size-boundary", mistake, replace(core, summed=pad))


def unscaled(format: Format) -> Variant:
    """The weights lose what the sum keeps."""
    core = SoftmaxSteps(probability=lambda p: format.nearest(p / peak(p)) * peak(p))
    mistake = (
        f"the weights of {{}} were cast to {format.name} with no scale, which loses small ones"
    )
    return Variant("unscaled-float8", mistake, core)


def unshifted_with(epsilon: float) -> Variant:
    core = SoftmaxSteps(shift=no_shift, total=lambda e: row_sums(e) + epsilon)
    mistake = f"{{}} added about {epsilon:.3g} to the sum of exponentials of unshifted logits"
    return Variant("epsilon-or-clip", mistake, core)


def floored(work: Format, depth: float) -> Variant:
    core = replace(in_range_of(work.nearest), shift=lambda x: np.maximum(peak(x), -depth))
    return Variant("wrong-shift", "the maximum in {} started at a finite value, not at -inf", core)
