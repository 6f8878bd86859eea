"""The ways in which sound kernels err, beyond a rounding of each step. `RULES` is the table.

The tests have, for each rule, a sound kernel that fails without it.
"""

import math
from collections.abc import Sequence

from ..budgets.precision import FLOAT8_CHUNK, FLOAT8_SUM_UNIT
from ..core.arrays import AnyArray, holds_floats, namespace, row_maxima, row_sums
from ..core.dtypes import TF32, Format
from ..core.program import EXACT_KINDS, MASKING, Kind, Step
from ..core.records import REALISTIC
from .rounding import (
    ARITHMETIC_LOSS,
    FUNCTION_LOSS,
    LOUD_BITS,
    Arrays,
    Rounding,
    Rule,
    loss_of_a_sum,
)

# The error of a running float32 total shows beside a 16-bit rounding only past this many terms.
LONG_FOR_16_BITS = 2**13
CHUNK = 32  # terms in such a total, on average, in a chunk of 64 tokens
SHORT_PRODUCT = 32  # terms; up to here, a running total has no error worth finding
SLOW = 2**18  # values in an operand, whose running totals the quick runs leave out
# The share of operands that a run does not cut to float8. Beside one that underflows, another's
# rounding would never show.
LEFT_UNCUT = 0.25
SMALLEST_SCALE = 1 / 16  # that a kernel folds into an operand: attention's, at a head size of 256


def rounded_on_the_way_in(run: Rounding, step: Step, operands: Arrays) -> Arrays:
    """A kernel rounds a constant, or a wider argument, as it takes it in."""
    format = run.format(step)

    def loaded(operand: Step, x: AnyArray) -> AnyArray:
        if not operand.holds_floats or step.name == "cast":
            return x
        is_wider = operand.format and operand.format.precision > format.precision
        if operand.varies and (not is_wider or operand in run.ancestry.computed):
            return x
        return run.unless_short(x, format)

    return list(map(loaded, step.operands, operands))


def scaled_for_a_fast_function(run: Rounding, step: Step, operands: Arrays) -> Arrays:
    """A fast exp rounds its exponent once more, in float32, as it scales it for exp2."""
    format = run.format(step)
    if format != run.precision.sums:
        return operands
    return run.moved(step, operands, format, ARITHMETIC_LOSS)


def from_running_totals(run: Rounding, step: Step, operands: Arrays) -> Arrays:
    """A chunked recurrence takes each decay's log as the difference of two running totals."""
    if step not in run.ancestry.decays:
        return operands
    (logs,), bits = operands, run.bits(run.precision.sums, ARITHMETIC_LOSS)
    return [logs * (1 + CHUNK * run.scatter.errors(logs, bits))]


def never_below_zero(run: Rounding, step: Step, operands: Arrays) -> Arrays:
    """Noise can take 1 − p below 0, where no rounding does. That would leave the value untested."""
    if not run.gentle:
        return operands
    first, *others = operands
    xp = namespace(first)
    return [xp.where(xp.isnan(step.function(*operands)), abs(first), first), *others]


def off_near_zero(run: Rounding, step: Step, operands: Arrays, result: AnyArray) -> AnyArray:
    """Fast versions of these are off by a few units of 1, however small their result is."""
    return run.rounded(result + 1, run.precision.sums, FUNCTION_LOSS) - 1


def approximate(run: Rounding, step: Step, operands: Arrays, result: AnyArray) -> AnyArray:
    """A quarter of what --accuracy allows, as the limit is four times the noise."""
    if not run.precision.cancels or not run.precision.accuracy:
        return result
    return result * (1 + run.scatter.errors(result) * (run.precision.accuracy / 4))


def with_unknown_steps_inside(run: Rounding, step: Step, operands: Arrays) -> Arrays:
    """A rounding within an operator does about what one of its operands does."""
    return run.moved(step, operands, run.format(step), loss_of_a_sum(step.terms))


def _loop_shows(run: Rounding, step: Step, terms: AnyArray, fewest: int = 3) -> bool:
    count = terms.shape[-1]
    shows = run.format(step) == run.precision.sums or count > LONG_FOR_16_BITS
    return shows and count >= fewest and (run.thorough or math.prod(terms.shape) < SLOW)


def in_a_plain_loop(run: Rounding, step: Step, operands: Arrays, total: AnyArray) -> AnyArray:
    """Of all orders, a plain loop loses most: tiny terms whole, and equal ones alike."""
    (terms,) = operands
    if step.name == "cumsum":
        totals, xp = run.scatter.kept_by_a_loop(terms).cumsum(-1), namespace(total)
        return xp.where(xp.isnan(totals), total, totals)
    if not _loop_shows(run, step, terms):
        return total
    return run.scatter.total_of_a_loop(terms, run.backwards)


def from_saved_results(run: Rounding, step: Step, operands: Arrays, total: AnyArray) -> AnyArray:
    """A flash kernel takes Σ p·g from its rounded output, so the error need not cancel."""
    if step not in run.true or run.random.random() < 0.5:
        return total
    return namespace(total).astype(2 * run.true[step][0] - total, total.dtype)


def _slip(run: Rounding, logits: Step, peaks: AnyArray) -> AnyArray:
    xp, sizes, is_computed = namespace(peaks), abs(peaks), logits in run.ancestry.computed
    if run.precision.grade != "fused" and not is_computed:
        sizes = sizes.clip(max=REALISTIC)
    most = 1 + math.log(max(logits.shape[-1:], default=1))  # it may lose all of log(sum)
    bits = run.bits(run.precision.sums, FUNCTION_LOSS if is_computed else 0)
    return xp.exp(xp.nan_to_num(run.scatter.errors(sizes, bits) * sizes).clip(-most, most))


def through_a_logsumexp(run: Rounding, step: Step, operands: Arrays, total: AnyArray) -> AnyArray:
    """A fused kernel rounds max + log(sum) to float32, which puts a whole row off by a factor.

    Under the stable grade, that is allowed on realistic logits, and on computed ones, which have
    lost as much already.
    """
    logits, peaks = run.peaks.get(step, (step, None))
    if peaks is None or math.prod(peaks.shape) != math.prod(total.shape):
        return total
    return total * _slip(run, logits, peaks.reshape(total.shape))


def rounded_apart(run: Rounding, step: Step, operands: Arrays, result: AnyArray) -> AnyArray:
    """Autograd's gradient of exp(log p) is g·p − p·Σ g·p, with each p rounded by itself."""
    if run.format(step) != run.precision.sums or not run.thorough:
        return result
    (x, g), (logits, peaks) = operands, run.peaks[step]
    softmax = run.softmax_steps(step, peaks).softmax
    return result + g * (softmax(x) * _slip(run, logits, peaks) - softmax(x))


def _taken_in(run: Rounding, step: Step) -> Format:
    formats = [run.format(step), run.precision.inputs][: 2 if step.varies else 1]
    return min(formats, key=lambda each: each.precision)


def in_a_matrix_unit(run: Rounding, step: Step, operands: Arrays) -> Arrays:
    """It takes its operands in the inputs' dtype, perhaps with a scale folded in."""
    return run.moved(step, operands, _taken_in(run, step), loss_of_a_sum(step.terms))


def products_in_a_plain_loop(run: Rounding, step: Step, operands: Arrays) -> Arrays:
    """Each row is off by as much as a running total of its sizes is."""
    a, b = operands
    if not _loop_shows(run, step, a, SHORT_PRODUCT + 1):
        return operands
    xp, sizes = namespace(a), abs(a)
    factor = run.scatter.total_of_a_loop(sizes, run.backwards) / row_sums(sizes)
    return [a * xp.where(xp.isfinite(factor), factor, 1.0), b]


def cut_short(run: Rounding, step: Step, operands: Arrays) -> Arrays:
    """To TF32, or to float8 under some scale that nearly fills its range."""
    format = run.precision.operands or (TF32 if step.in_tf32 else None)
    if not format:
        return operands
    return [_cut(run, x, format) if holds_floats(x) else x for x in operands]


def _cut(run: Rounding, x: AnyArray, format: Format) -> AnyArray:
    xp, bits = namespace(x), format.precision - LOUD_BITS * run.loud
    if not format.is_a_byte:
        # Hardware may cut the last bits off, which takes a unit off each value on average.
        return run.scatter(x * (1 - run.random.choice((0, 1, 2)) * 2.0**-bits), bits, format)
    if run.loud:
        return run.scatter(x, bits, run.precision.sums)
    if run.random.random() < LEFT_UNCUT:
        return x
    largest = abs(x).max()
    unit = xp.where(largest > 0, largest, 1.0) / (format.largest * run.random.uniform(0.5, 1))
    binades = xp.floor(xp.log2(abs(x / unit).clip(min=format.tiny)))
    spacing = unit * 2 ** (binades + 1 - format.precision)
    return xp.round(x / spacing) * spacing


def in_float8_sums(run: Rounding, step: Step, operands: Arrays, result: AnyArray) -> AnyArray:
    """Each cut of the total errs towards 0. Among terms of one sign, those errors add up."""
    if not run.ancestry.in_float8.issuperset(step.operands):
        return result
    (a, b), xp, cuts = operands, namespace(result), math.ceil(step.terms / FLOAT8_CHUNK)
    typical = xp.sqrt(step.function(a * a, b * b))  # of a total, if its terms' signs are random
    agreement = xp.nan_to_num(abs(result) / (typical * math.sqrt(step.terms)))
    drift = result * agreement * (cuts * run.random.random() / 2)
    return result + FLOAT8_SUM_UNIT * (
        2 * math.sqrt(cuts) * typical * run.scatter.errors(result) - drift
    )


def with_terms_flushed(run: Rounding, step: Step, operands: Arrays, result: AnyArray) -> AnyArray:
    if run.gentle or not (run.thorough or step.size < SLOW):
        return result
    flushed = run.scatter.errors(result) * (step.terms * run.precision.sums.tiny)
    return result + flushed * (result != 0)


def stored_scaled_down(run: Rounding, step: Step, operands: Arrays, result: AnyArray) -> AnyArray:
    """A float16 gradient may take attention's scale before it is stored, and so underflow."""
    format, xp = _taken_in(run, step), namespace(result)
    if format.name != "float16" or not step.is_backward or run.gentle or not run.thorough:
        return result

    def stored(operand: Step, x: AnyArray) -> AnyArray:
        if operand not in run.ancestry.multiplied or not operand.holds_floats:
            return x
        grid = format.smallest / SMALLEST_SCALE
        kept = xp.round(x / grid) * grid
        # A value that is lost at that scale may also be a subnormal step off.
        return xp.where((kept == 0) & (x != 0), run.scatter.errors(x) * format.smallest, kept)

    return result + xp.nan_to_num(step.function(*map(stored, step.operands, operands)) - result)


def merged_by_differences(run: Rounding, step: Step, operands: Arrays, y: AnyArray) -> AnyArray:
    """Ring attention's a − w·(a − b) rounds at the size of a, however little weight that keeps."""
    if run.precision.grade != "fused" or step.operands[0] not in run.ancestry.weights:
        return y
    largest = namespace(y).max(abs(operands[1]), axis=-2, keepdims=True)
    return y + largest * run.scatter.errors(y, run.bits(run.precision.sums, FUNCTION_LOSS))


def with_merged_logsumexps(run: Rounding, step: Step, operands: Arrays) -> Arrays:
    """It merges logsumexps so too, which then err as the largest score does, however low."""
    (scores, *others), xp = operands, namespace(operands[0])
    if run.precision.grade != "fused" or step not in run.ancestry.multiplied:
        return operands
    largest = row_maxima(xp.where(scores > MASKING, abs(scores), 0.0))
    bits = run.bits(run.precision.sums, ARITHMETIC_LOSS)
    return [scores + largest * run.scatter.own_errors(scores) * 2.0**-bits, *others]


def with_ties_going_any_way(run: Rounding, step: Step, operands: Arrays) -> Arrays:
    return [run.scatter.untied(x, run.precision.sums) if holds_floats(x) else x for x in operands]


ROUNDED_KINDS = tuple(kind for kind in Kind if kind not in EXACT_KINDS)
SUMS = ("sum", "sum of exponentials", "sum in a gradient")  # the last two are within a softmax
FAST_FUNCTIONS = ("log", "log2", "log10", "tanh", "erf", "sin", "cos")
# Kernels write these as they are defined, with log(1 + exp(x)) or exp(x) − 1.
THROUGH_ONE = ("softplus", "log_sigmoid_forward", "logaddexp", "logaddexp2", "elu", "celu")
RULES = [
    Rule(ROUNDED_KINDS, before=rounded_on_the_way_in),
    Rule((Kind.FUNCTION,), before=scaled_for_a_fast_function),
    Rule(("exp",), before=from_running_totals),
    Rule(("pow", "sqrt", "rsqrt", "log"), before=never_below_zero),
    Rule((*FAST_FUNCTIONS, *THROUGH_ONE), after=off_near_zero),
    Rule(("exp", "exp2"), after=approximate),
    Rule((Kind.COMPOSITE,), before=with_unknown_steps_inside),
    Rule((*SUMS, "cumsum"), after=in_a_plain_loop),
    Rule(("sum", "sum in a gradient"), after=from_saved_results),
    Rule(("sum", "sum of exponentials"), after=through_a_logsumexp),
    Rule(("softmax_backward",), after=rounded_apart),
    Rule((Kind.PRODUCT,), before=in_a_matrix_unit),
    Rule(("matmul",), before=products_in_a_plain_loop),
    Rule((Kind.PRODUCT,), before=cut_short),
    Rule((Kind.PRODUCT,), after=stored_scaled_down),
    Rule((Kind.PRODUCT,), after=with_terms_flushed),
    Rule(("matmul",), after=in_float8_sums),
    Rule(("matmul",), after=merged_by_differences),
    Rule(("softmax",), before=with_merged_logsumexps),
    Rule((Kind.RANKING,), before=with_ties_going_any_way),
]


def rules_for(name: str, kind: Kind | None) -> Sequence[Rule]:
    return [rule for rule in RULES if name in rule.steps or kind in rule.steps]
