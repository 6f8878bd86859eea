"""Small executable models of the mistakes behind each cause."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..budgets.cores import Change as Step
from ..budgets.cores import Core, peak, same
from ..core.dtypes import FORMATS, Array, Format, wide
from ..core.program import Kind, Program
from ..core.program import Step as ProgramStep
from ..core.program import row_sums as total
from ..core.signatures import Shape
from ..ops.op import Op
from ..search.trial import SHORT

LOG2_E = math.log2(math.e)
TF32 = Format("tf32", 11, 127)
HALVES = (FORMATS["float16"], FORMATS["bfloat16"])
PARTIAL_SUMS = (1, 8, 64, 512)  # terms that may be added soundly before a narrow sum takes them
ROUNDING_NOISE = 0.8  # a narrower type decides the values themselves, at least now and then
COARSEST_EXP = 0.03  # relative; an exp that is built from the bits of a float is this far off
SHORTEST_CONSTANT = 5e-3  # relative; log2(e) as 1.44 is within this


@dataclass(frozen=True)
class Model:
    cause: str
    mistake: str  # completes "as if"; empty if the cause says it all
    core: Core
    # Its errors are noise, of which it may predict just the size: on this share of the probes.
    noise: float = 0.0
    arguments: Step = same  # what becomes of each one
    alone: bool = True  # if not, it makes a second mistake, which is a finding of its own

    @property
    def sentence(self) -> str:
        verb = "errs as much" if self.noise else "behaves"
        return f"It {verb} as if {self.mistake}." if self.mistake else ""

    def predict(self, program: Program, format: Format) -> Array:
        """Every output value, in one flat array."""

        def evaluate(step: ProgramStep, operands: Sequence[Array]) -> Any:
            pairs = zip(step.operands, operands, strict=True)
            taken = [
                self.arguments(array) if _is_argument(each) else array for each, array in pairs
            ]
            if step.name == "mul" and not self.core.skips_zeros:
                return taken[0] * taken[-1] if len(taken) == 2 else step.function(*taken)
            return self.core.evaluate(step, taken)

        outputs = [wide(np.ravel(each)) for each in program.run(evaluate)]
        return wide(format.round(np.concatenate(outputs)))


def _is_argument(step: ProgramStep) -> bool:
    return (
        _is_argument(step.operands[0])
        if step.kind is Kind.VIEW
        else step.kind is Kind.GIVEN and step.varies
    )


@dataclass(frozen=True)
class Family:
    """A model with one positive constant, which is fitted."""

    model: Callable[[float], Model]
    mildest: float
    harshest: float


@dataclass(frozen=True)
class Evidence:
    """What a failure depends on, which rules some models out."""

    values: bool  # it passes on ordinary values
    size: bool  # it passes at some other size, or no other may be tried
    recurs: bool  # and fails again one column past a whole block
    onset: float | None  # the least size of logit at which it fails


def rounded_to(format: Format) -> Step:
    """Narrower types are made from float32's bits, as their own module is slow to import."""
    if format.max_exponent == 127 and (dropped := 24 - format.precision):
        half, kept = 2 ** (dropped - 1), 2**32 - 2**dropped
        # To nearest, and ties to even.
        return lambda x: _from_bits((_bits(x) + (half - 1) + (_bits(x) >> dropped & 1)) & kept)
    return lambda x: wide(format.round(x))


def truncated_to_tf32(x: Array) -> Array:
    return _from_bits(_bits(x) & 0xFFFFE000)


def _bits(x: Array) -> Array:
    return x.astype(np.float32).view(np.uint32)


def _from_bits(bits: Array) -> Array:
    return wide(bits.view(np.float32))


def fixed_models(op: Op, format: Format, shape: Shape, evidence: Evidence) -> Iterator[Model]:
    """Those with no constant to fit. Of two that predict as well, the earlier is named."""
    sound, n = Core(work=rounded_to(format.accumulator)), shape[-1]
    yield from _narrow_sums(sound, max(shape) if op.pooled else n)
    if evidence.recurs:  # or it could not be told from a maximum that starts at 0
        padded = replace(sound, shift=lambda x: np.maximum(peak(x), 0))
        yield _padded(sound, -n % 8 or 8, 0.0)
        yield Model("size-boundary", "the maximum takes in padding of 0", padded)
    if softcap := op.params.get("softcap"):
        yield from _capped_padding(sound, n, softcap / op.params.get("temperature", 1.0))
    if evidence.values and "temperature" in op.params:
        narrow = replace(sound, load=rounded_to(format), shift=_highest)
        mistake = f"the temperature is applied in {format.name}, before any upcast"
        yield Model("low-precision", mistake, narrow, noise=1.0)
    if evidence.values:
        works = [rounded_to(each) for each in dict.fromkeys((format.accumulator, format))]
        for work in (*works, same):
            unshifted = replace(_in_range_of(work), shift=_no_shift)
            yield Model("no-shift", "", unshifted)
            yield Model("no-shift", "", replace(unshifted, absorbed=same))
        for work in works:
            yield from _through_logs(sound, work)
            yield from _shifts(work, n, op.params.get("temperature", 1.0))
    if evidence.size:
        yield from _blocks(sound, n)
    yield from _low_precision(sound, op, format)
    for half in HALVES if evidence.values else ():
        narrow = replace(_in_range_of(sound.work), shift=_after(rounded_to(half), peak))
        yield Model("wrong-shift", f"the shift is rounded to {half.name}", narrow)


def _no_shift(x: Array) -> Array:
    return np.zeros_like(x[..., :1])


def _highest(x: Array) -> Array:
    """The maximum, even if it has overflowed."""
    return np.asarray(x.max(axis=-1, keepdims=True))


def _in_range_of(work: Step) -> Core:
    """Its exponentials overflow and underflow, but it has no other rounding to be known by."""
    return Core(exp=_after(work, np.exp), total=_after(work, total))


def _shifts(work: Step, n: int, temperature: float) -> Iterator[Model]:
    core = _in_range_of(work)
    shifts: dict[str, Step] = {
        "a maximum that starts at 0": lambda x: np.maximum(peak(x), 0),
        "the row's mean": lambda x: total(x) / x.shape[-1],
        "the row's first logit": lambda x: x[..., :1],
        "the row's last logit": lambda x: x[..., -1:],
        "the row's minimum": lambda x: -peak(-np.where(np.isinf(x), np.inf, x)),
        "the row's largest absolute value": lambda x: peak(np.abs(np.where(np.isinf(x), 0, x))),
        "the size of the row's maximum": lambda x: np.abs(peak(x)),
        "minus the row's maximum": lambda x: -peak(x),
        "the maximum of the whole batch": lambda x: peak(x.reshape(1, -1)) + _no_shift(x),
        "the maximum of the first row": lambda x: peak(x).flat[0] + _no_shift(x),
    }
    if n <= SHORT:  # if it takes a long row to show, it is a mistake at the edge of a block
        shifts["a maximum without the last logit"] = lambda x: peak(x[..., :-1])
        shifts["a maximum without the first logit"] = lambda x: peak(x[..., 1:])
    for name, shift in shifts.items():
        yield Model("wrong-shift", f"the shift is {name}", replace(core, shift=shift))
    for factor in {LOG2_E, 1 / LOG2_E, temperature} - {1.0}:
        rescaled = replace(core, shift=_after(functools.partial(np.multiply, factor), peak))
        yield Model("wrong-shift", "the maximum and the logits are not scaled alike", rescaled)
    scale = float(work(np.array(LOG2_E)))
    fused = Core(
        load=lambda x: x * scale,
        shift=_after(work, peak),
        exp=_after(work, np.exp2),
        total=lambda e: np.where(total(e) == 0, 1, total(e)),  # as FlashAttention guards it
    )
    mistake = "a fused multiply-add leaves the maximum's exponent above 0, as the shift is rounded"
    yield Model("wrong-shift", mistake, fused)


def _after(second: Step, first: Step) -> Step:
    return lambda x: second(first(x))


def _through_logs(core: Core, rounded: Step) -> Iterator[Model]:
    yield Model("offset-absorption", "", replace(core, absorbed=rounded), noise=1.0)
    # Hardware that flushes subnormal values loses a probability sooner.
    flushed = _after(_cut_off(FORMATS["float32"].tiny), rounded)
    for stored, skips in itertools.product((rounded, flushed), (False, True)):
        logged = replace(core, before_log=stored, skips_zeros=skips)
        yield Model("log-of-softmax", "", logged)


def _narrow_sums(core: Core, n: int) -> Iterator[Model]:
    """A short sum has so few roundings that each can be predicted."""
    noise = 1.0 if n > SHORT else 0.0
    for half in HALVES:
        sums = [
            _after(rounded_to(half), total),
            *(_in_order(half, k) for k in PARTIAL_SUMS if k < n or k == 1),
        ]
        cores = [replace(core, squared_total=rounded_to(half))]
        for narrow in sums:
            cores.append(replace(core, total=narrow, other_sums=narrow))
            cores += [replace(core, total=narrow), replace(core, other_sums=narrow)]
        for each in cores:
            yield Model("narrow-accumulator", f"a sum is held in {half.name}", each, noise)


def _in_order(format: Format, at_once: int) -> Step:
    rounded = rounded_to(format)

    def add(terms: Array) -> Array:
        partial = np.add.reduceat(terms, np.arange(0, terms.shape[-1], at_once), axis=-1)
        if partial.shape[-1] <= SHORT:
            columns = np.split(rounded(partial), partial.shape[-1], axis=-1)
            return functools.reduce(lambda so_far, term: rounded(so_far + term), columns)
        return wide(np.add.accumulate(format.round(partial), axis=-1)[..., -1:])

    return add


def _blocks(core: Core, n: int) -> Iterator[Model]:
    """Mistakes at the edge of a block, in rows of n."""
    sizes = [2**power for power in range(1, max(n.bit_length(), 10) + 1)]
    inner = [size for size in sizes if size < n]
    # Shrinking ends one past a limit, whatever that is.
    for kept in sorted({n - 1, *inner[-1:], *(n - n % size for size in sizes)} - {n})[::-1]:
        yield from _tail(core, kept)
    for size in dict.fromkeys([n - 1, *inner[::-1]] if n > 2 else []):
        yield from _unjoined(core, size)
    for extra in sorted({-n % size for size in sizes} - {0}):
        yield _padded(core, extra, 0.0)


def _tail(core: Core, kept: int) -> Iterator[Model]:
    def head(x: Array) -> Array:
        return x[..., :kept]

    def wrapped(x: Array) -> Array:
        return x[..., np.arange(x.shape[-1]) % kept]

    tail, summed = f"the columns from {kept} on", _after(total, head)
    cores = [
        (f"the sum leaves out {tail}", replace(core, total=summed)),
        (f"the sums leave out {tail}", replace(core, total=summed, other_sums=summed)),
        (f"a sum leaves out {tail}", replace(core, other_sums=summed)),
        (f"the maximum and the sum leave out {tail}", replace(core, summed=head)),
    ]
    if kept > 1:
        cores.append((f"the maximum leaves out {tail}", replace(core, shift=_after(peak, head))))
        cores.append((f"a column's index wraps at {kept}", replace(core, load=wrapped)))
    return (Model("size-boundary", *each) for each in cores)


def _unjoined(core: Core, size: int) -> Iterator[Model]:
    def by_block(reduce: np.ufunc, running: bool = False) -> Step:
        def step(x: Array) -> Array:
            parts = reduce.reduceat(x, np.arange(0, x.shape[-1], size), axis=-1)
            parts = reduce.accumulate(parts, axis=-1) if running else parts
            return np.where(np.isinf(parts), 0, parts)[..., np.arange(x.shape[-1]) // size]

        return step

    unscaled = f"blocks of {size} are joined without a rescale"
    for shift in (by_block(np.maximum, running=True), by_block(np.maximum)):
        yield Model("size-boundary", unscaled, replace(core, term_shift=shift))
        yield Model("size-boundary", unscaled, replace(core, shift=shift))
    alone = replace(core, shift=by_block(np.maximum), total=by_block(np.add))
    yield Model("size-boundary", f"each block of {size} is normalised by itself", alone)


def _padded(core: Core, extra: int, fill: float) -> Model:
    def pad(x: Array) -> Array:
        return np.concatenate([x, np.full((*x.shape[:-1], extra), fill)], axis=-1)

    mistake = f"the row is padded with {'a finite value' if fill else 0}"
    return Model("size-boundary", mistake, replace(core, summed=pad))


def _capped_padding(core: Core, n: int, cap: float) -> Iterator[Model]:
    mistake = "the row is padded with -inf before the soft cap, which makes the padding finite"
    for extra in sorted({-n % 2**power for power in range(1, 16)} - {0}):
        yield replace(_padded(core, extra, -cap), mistake=mistake)


def _low_precision(core: Core, op: Op, format: Format) -> Iterator[Model]:
    def noisy(mistake: str, core: Core, arguments: Step = same) -> Model:
        return Model("low-precision", mistake, core, ROUNDING_NOISE, arguments)

    if not op.signature.by_rows and format.name == "float32":
        products = "the operands of a matrix product keep 11 bits, as under TF32"
        for operand in (rounded_to(TF32), truncated_to_tf32):
            yield noisy(products, core, operand)
    for narrow in (FORMATS["float32"], *HALVES):
        rounded, name = rounded_to(narrow), narrow.name
        yield noisy(f"the steps are in {name}", replace(core, work=rounded), rounded)
        yield noisy(f"the logits are rounded to {name}", replace(core, load=rounded))
        yield noisy(
            f"exp is in {name}", replace(core, exp=_after(rounded, _after(np.exp, rounded)))
        )
        yield noisy(f"the exponentials are {name}", replace(core, exp=_after(rounded, np.exp)))
        in_log = replace(core, log=_after(rounded, _after(np.log, rounded)))
        yield noisy(f"log is in {name}", in_log)
        stored = replace(core, probability=rounded, log_probability=rounded)
        yield noisy(f"the result is rounded to {name}", stored)
    single = _after(rounded_to(FORMATS["float32"]), total)
    yield noisy("a sum is in float32", replace(core, total=single, other_sums=single))
    for work in dict.fromkeys((format.accumulator, format)):
        for scale in (LOG2_E, 8.0):  # for exp2; and a product of 64 channels, before its scale
            mistake = f"the logits are scaled in {work.name} before the shift"
            yield noisy(mistake, replace(core, load=_scaled_first(work, scale)))
    yield noisy("exp builds its exponent from bits, which wrap", replace(core, exp=_wrapping_exp))
    error = COARSEST_EXP
    while error > format.unit:
        coarse = replace(core, exp=_coarse_exp(error))
        yield Model("low-precision", f"exp is off by about {error:.0e}", coarse, noise=1.0)
        error /= 3


def _scaled_first(format: Format, scale: float) -> Step:
    return lambda x: wide(format.round(x * scale)) / scale


def _coarse_exp(error: float) -> Step:
    """Off by this share in one direction or the other, as if at random; but exact at 0."""
    return lambda x: np.exp(x) * (1 + error * np.sign(np.sin(1e3 * x.clip(-1e3, 1e3))))


def _wrapping_exp(x: Array) -> Array:
    """2^k is put together as a float32, with no check that k is in its range."""
    power = np.maximum(x * LOG2_E, -(2**30))
    whole = np.rint(power)
    return np.asarray(np.exp2(power - whole) * ((whole.astype(np.int32) + 127) << 23).view("f4"))


def _cut_off(least: float) -> Step:
    return lambda x: np.where(x < least, 0, x)


def families(format: Format, n: int, evidence: Evidence) -> Iterator[Family]:
    core, largest = Core(work=rounded_to(format.accumulator)), format.largest

    def clip(mistake: str, **steps: Any) -> Model:
        return Model("epsilon-or-clip", mistake, replace(core, **steps))

    def unshifted(epsilon: float) -> Core:
        return replace(core, shift=_no_shift, total=lambda e: total(e) + epsilon)

    def floor(work: Format) -> Family:
        def model(depth: float) -> Model:
            floored = replace(
                _in_range_of(rounded_to(work)), shift=lambda x: np.maximum(peak(x), -depth)
            )
            return Model("wrong-shift", "the maximum starts at 0 or at a finite floor", floored)

        return Family(model, largest, format.unit)

    if evidence.values:
        yield from map(floor, dict.fromkeys((format.accumulator, format)))
    epsilons: list[Callable[[float], Model]] = [
        lambda c: clip(f"about {c:.0e} is added to the sum", total=lambda e: total(e) + c),
        lambda c: clip(f"about {c:.0e} is added to p before its log", before_log=lambda p: p + c),
        lambda c: clip("p is clipped before its log", before_log=lambda p: np.maximum(p, c)),
        lambda c: clip("small probabilities are raised", probability=lambda p: np.maximum(p, c)),
        lambda c: clip(f"about {c:.0e} is added to p", probability=lambda p: p + c),
        lambda c: clip("exp has a floor", exp=lambda x: np.maximum(np.exp(x), c)),
        lambda c: clip(f"about {c:.0e} is added to each exp", exp=lambda x: np.exp(x) + c),
        lambda c: clip("small outputs become 0", probability=_cut_off(c)),
        lambda c: clip("small exponentials become 0", exp=_after(_cut_off(c), np.exp)),
    ]
    epsilons.append(lambda c: replace(epsilons[0](c), core=unshifted(c), alone=False))
    yield from (Family(model, FORMATS["float64"].tiny, 0.1) for model in epsilons)
    bounds: list[Callable[[float], Model]] = [
        lambda c: clip("the logits are clipped", load=lambda x: x.clip(-c, c)),
        lambda c: clip("high logits are clipped", load=lambda x: np.minimum(x, c)),
        lambda c: clip("low logits are clipped", load=lambda x: np.maximum(x, -c)),
        lambda c: clip("the gaps are clipped", load=lambda x: np.maximum(x, peak(x) - c)),
        lambda c: clip("log p is clipped", log_probability=lambda y: np.maximum(y, -c)),
    ]
    if evidence.values:
        yield from (Family(model, largest, 1.0) for model in bounds)
    if evidence.values and evidence.size:
        yield Family(lambda depth: _padded(core, -n % 8 or 8, -depth), largest, 1.0)
    for sign in (1, -1):
        for step, function in (("exp", np.exp), ("load", same)):
            short = functools.partial(_short_constant, core, step, function, sign)
            yield Family(short, format.unit / 8, SHORTEST_CONSTANT)


def _short_constant(core: Core, step: str, function: Step, sign: int, error: float) -> Model:
    changed: dict[str, Any] = {step: lambda x: function(x * (1 + sign * error))}
    mistake = f"a constant factor is off by about {error:.0e}"
    return Model("low-precision", mistake, replace(core, **changed))
