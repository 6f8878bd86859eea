"""The ways in which one step can be wrong, whatever program it is in."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.dtypes import FORMATS, TF32, Array, Format, wide
from ..core.program import MASKING, Kind, Step
from ..core.signatures import Shape

Function = Callable[..., Any]
Edit = Callable[[Function], Function]  # from what a step should do to what it does

HALVES = (FORMATS["float16"], FORMATS["bfloat16"])
SHORT_SUM = 8  # terms: so few roundings that each can be predicted
PARTIAL_SUMS = (1, 8, 64, 512)  # terms that may be added soundly before a narrow sum takes them
ROUNDING_NOISE = 0.8  # a narrower type decides the values themselves, at least now and then
COARSEST = 0.03  # relative; an exp that is built from the bits of a float is this far off
SHORTEST_CONSTANT = 5e-3  # relative; log2(e) as 1.44 is within this
FLOAT32_CONSTANT = 1e-4  # relative; elsewhere, so is one that was written with four digits
USUAL_FACTORS = {
    -1: "negated",
    2: "doubled",
    0.5: "halved",
    math.log2(math.e): "multiplied by log2(e), as by a logarithm to base 2",
    math.log(2): "multiplied by ln 2, as by exp2 with no log2(e) before it",
}
# From the right indices and their number, to those that are read.
WRONG_INDICES: tuple[tuple[str, Callable[[Array, int], Array]], ...] = (
    ("at index 0 only", lambda at, n: 0 * at),
    ("one further", lambda at, n: (at + 1) % n),
    ("one further", lambda at, n: (at + 1).clip(max=n - 1)),
    ("one earlier", lambda at, n: (at - 1) % n),
    ("one earlier", lambda at, n: (at - 1).clip(min=0)),
    ("backwards", lambda at, n: n - 1 - at),
)


@dataclass(frozen=True)
class Change:
    cause: str
    mistake: str  # completes "as if", with {} for the step
    edit: Edit
    noise: float = 0.0  # as in Suspect


def after(change: Function) -> Edit:
    return lambda function: lambda *operands: change(function(*operands))


def before(change: Function) -> Edit:
    return lambda function: lambda *operands: function(*map(change, operands))


def instead(other: Function) -> Edit:
    return lambda function: other


def _cut_to_tf32(x: Array) -> Array:
    return wide((np.asarray(x, np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32))


def roundings(name: str, narrow: Format) -> Change:
    cause = "narrow-accumulator" if name == "sum" and narrow in HALVES else "low-precision"
    cause = {"amax": "wrong-shift"}.get(name, cause)
    return Change(cause, f"{{}} were rounded to {narrow.name}", after(narrow.nearest))


def omissions(step: Step) -> Iterator[Change]:
    """A step that is left out passes one of its operands on."""
    backward = step.is_backward
    if not backward:
        yield Change("missing-step", "{} were 0", after(np.zeros_like))
    for at, operand in enumerate(step.operands):
        fits = operand.shape == step.shape or (step.size > operand.size and step.terms == 1)
        if operand.varies and operand.holds_floats and fits and step.kind is not Kind.PRODUCT:
            yield Change("missing-step", "{} were left out", functools.partial(_passing_on, at))
    if backward:
        yield Change("missing-step", "{} lacked a term", after(np.zeros_like))


def _passing_on(at: int, function: Function) -> Function:
    return lambda *operands: np.broadcast_to(operands[at], np.shape(function(*operands)))


def scaled(factor: float, in_an_exponent: bool = False) -> Change:
    """In an exponent, a factor near 1 is likely a constant with too few digits."""
    edit = after(lambda y: y * factor)
    if abs(factor - 1) < (SHORTEST_CONSTANT if in_an_exponent else FLOAT32_CONSTANT):
        return Change("low-precision", f"a factor in {{}} were off by {abs(factor - 1):.0e}", edit)
    words = USUAL_FACTORS.get(factor, f"multiplied by {factor:.5g}")
    return Change("wrong-factor", f"{{}} were {words}", edit)


def misindexings(shape: Shape) -> Iterator[Change]:
    """Of an array that is read."""

    def taking(axis: int, words: str, index: Callable[[Array, int], Array]) -> Change:
        edit = after(lambda x: x.take(index(np.arange(n := x.shape[axis]), n), axis))
        return Change("wrong-index", f"{{}} were read {words} along axis {axis}", edit)

    for axis in (axis for axis, length in enumerate(shape) if length > 1):
        yield from (taking(axis, words, index) for words, index in WRONG_INDICES)
    for axis in range(len(shape) - 1):
        if min(shape[axis : axis + 2]) > 1:
            mistake = f"{{}} were read with the strides of axes {axis} and {axis + 1} swapped"
            for swap in (_read_across, _stored_across):
                yield Change("wrong-index", mistake, after(functools.partial(swap, axis)))


def _read_across(axis: int, x: Array) -> Array:
    return x.swapaxes(axis, axis + 1).reshape(x.shape)


def _stored_across(axis: int, x: Array) -> Array:
    return x.reshape(x.swapaxes(axis, axis + 1).shape).swapaxes(axis, axis + 1)


def shifted_integers() -> Iterator[Change]:
    for by, words in ((1, "more"), (-1, "less")):
        edit = after(functools.partial(np.add, by))
        yield Change("wrong-index", f"each of {{}} were one {words}", edit)


def misgrouped() -> Change:
    """Of copies that stand side by side: as with h % groups in the place of h // size."""

    def by_turns(x: Array) -> Array:
        axis = next(at for at, stride in enumerate(x.strides) if not stride and x.shape[at] > 1)
        return x.swapaxes(axis - 1, axis)

    return Change(
        "wrong-index",
        "grouped heads read head h % groups, and not h // group_size",
        before(by_turns),
    )


def slipped_masks() -> Iterator[Change]:
    """The edge of a causal mask or of a window is off by one."""
    for join, shift in itertools.product((np.maximum, np.minimum), (1, -1)):
        slip = functools.partial(_slipped, join, shift)
        yield Change("masking", "the edge of the mask in {} were off by one", before(slip))


def _slipped(join: np.ufunc, shift: int, x: Array) -> Array:
    if not is_mask(x):
        return x
    columns = (np.arange(x.shape[-1]) - shift).clip(0, x.shape[-1] - 1)
    return np.asarray(join(x, x[..., columns]))


def is_mask(x: Array) -> bool:
    return x.ndim > 1 and (x.dtype == bool or bool(((x == 0) | (x <= MASKING)).all()))


def narrow_sums(terms: int) -> Iterator[Change]:
    for half in HALVES:
        edits = [instead(_in_order(half, k)) for k in PARTIAL_SUMS if k < terms or k == 1]
        for edit in (after(half.nearest), *edits):
            mistake = f"{{}} were added up in {half.name}"
            yield Change("narrow-accumulator", mistake, edit, float(terms > SHORT_SUM))


def running_sums() -> Iterator[Change]:
    for half in HALVES:
        edit = instead(lambda x, half=half: wide(np.add.accumulate(half.round(x), axis=-1)))
        yield Change("narrow-accumulator", f"{{}} were added up in {half.name}", edit, 1.0)


def narrow_products() -> Iterator[Change]:
    for half in HALVES:
        mistake = f"the products of {{}} were added up in {half.name}"
        yield Change("narrow-accumulator", mistake, functools.partial(_in_blocks, half), 1.0)


def _in_blocks(format: Format, multiply: Function) -> Function:
    def product(a: Array, b: Array) -> Array:
        total, size = np.zeros(()), max(1, a.shape[-1] // 64)
        for at in range(0, a.shape[-1], size):
            part = multiply(a[..., at : at + size], b[..., at : at + size, :])
            total = format.nearest(total + part)
        return total

    return product


def _in_order(format: Format, at_once: int) -> Function:
    def add(terms: Array) -> Array:
        partial = np.add.reduceat(terms, np.arange(0, terms.shape[-1], at_once), axis=-1)
        return wide(np.add.accumulate(format.round(partial), axis=-1)[..., -1:])

    return add


def block_edges(n: int) -> list[int]:
    """Where the last block of n may start. Shrinking ends one past a limit, whatever that is."""
    sizes = [2**power for power in range(1, (n - 1).bit_length())]
    return sorted({n - 1, *sizes[-1:], *(n - n % size for size in sizes)} - {0, n}, reverse=True)


def lost_tails(terms: int, product: bool = False) -> Iterator[Change]:
    def head(kept: int, function: Function) -> Function:
        if product:
            return lambda a, b: function(a[..., :kept], b[..., :kept, :])
        return lambda x: function(x[..., :kept])

    for kept in block_edges(terms):
        mistake = f"{{}} left out its terms from index {kept} on"
        yield Change("size-boundary", mistake, functools.partial(head, kept))


def narrow_operands() -> Iterator[Change]:
    """Of a matrix product. Hardware may round them, or cut them."""
    for cut in (TF32.nearest, _cut_to_tf32):
        yield Change("low-precision", "the operands of {} were TF32", before(cut), ROUNDING_NOISE)
    for half in HALVES:
        mistake = f"the operands of {{}} were rounded to {half.name}"
        yield Change("low-precision", mistake, before(half.nearest), ROUNDING_NOISE)


def approximations(format: Format) -> Iterator[Change]:
    """Of a function: off by some share in one direction or the other, but exact at 0."""

    def coarse(error: float, function: Function) -> Function:
        return lambda x: function(x) * (1 + error * np.sign(np.sin(1e3 * x.clip(-1e3, 1e3))))

    for thirds in range(math.ceil(math.log(COARSEST / format.unit, 3))):
        error = COARSEST / 3**thirds
        mistake = f"{{}} were an approximation that is off by about {error:.0e}"
        yield Change("low-precision", mistake, functools.partial(coarse, error), 1.0)


# Changes with a positive constant c, which is fitted: what they do, and what they give.
Bound = tuple[str, Callable[[Array, float], Array]]
EPSILONS: tuple[Bound, ...] = (
    ("about {c} were added to {}", lambda y, c: y + c),
    ("{} had a floor of {c}", np.maximum),
    ("{} became 0 under {c}", lambda y, c: np.where(y < c, 0, y)),
)
CLIPS: tuple[Bound, ...] = (
    ("{} were clipped to ±{c}", lambda y, c: y.clip(-c, c)),
    ("{} were at most {c}", np.minimum),
    ("{} had a floor of -{c}", lambda y, c: np.maximum(y, -c)),
    (
        "{} were at most {c} below its row's maximum",
        lambda y, c: np.maximum(y, np.atleast_1d(y).max(-1, keepdims=True) - c).reshape(y.shape),
    ),
)
FINITE_MASK: Bound = (
    "{} held -{c} where it is masked, and not -inf",
    lambda y, c: np.where(y == -np.inf, -c, y),
)


def bounded(cause: str, bound: Bound, c: float) -> Change:
    mistake, function = bound
    return Change(cause, mistake.replace("{c}", f"{c:.3g}"), after(lambda y: function(y, c)))
