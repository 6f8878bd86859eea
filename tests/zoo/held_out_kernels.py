"""Mutants on which the diagnosis is measured. They were written after it, and are model-labelled.

The manual gives the figure of their first run. A better one needs a new set.
"""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

F16, F32, F64, BF16 = np.float16, np.float32, np.float64, ml_dtypes.bfloat16
LOG2_E = 1.4426950408889634


@dataclass(frozen=True)
class Mutant:
    function: Callable
    op: str
    dtype: str
    cause: str | None

    def kernel(self):
        state = {}

        def run(*arguments):
            given = (state, *arguments) if self.cause == "stale-state" else arguments
            return np.asarray(self.function(*given)).astype(arguments[0].dtype)

        return run

    def __str__(self):
        return f"{self.function.__name__}-{self.op}-{self.dtype}"


MUTANTS = []


def mutant(cause, op="softmax", dtype="float32"):
    return lambda function: MUTANTS.append(Mutant(function, op, dtype, cause))


def up(x):
    return x.astype(F32 if x.itemsize == 2 else x.dtype)


def top(x):
    peak = x.max(axis=-1, keepdims=True)
    return np.where(np.isinf(peak), 0, peak)


def total(x):
    return x.sum(axis=-1, keepdims=True)


def normalised(weights):
    return weights / total(weights)


def shifted(x):
    return up(x) - top(up(x))


def softmax(x):
    return normalised(np.exp(shifted(x)))


def log_softmax(x):
    return shifted(x) - np.log(total(np.exp(shifted(x))))


def logsumexp(x):
    return top(up(x)) + np.log(total(np.exp(shifted(x))))


def at(table, labels):
    return table[np.arange(len(table)), labels]


def one_hot(x, labels):
    return np.arange(x.shape[1]) == labels[:, None]


def scores(q, k):
    return up(q) @ up(k).swapaxes(-1, -2) / 8


@mutant("no-shift", "cross_entropy")
def raw_log_sum_less_the_label(x, labels):
    return np.log(np.exp(x).sum(axis=1)) - at(x, labels)


@mutant("no-shift", dtype="bfloat16")
def sigmoid_form_for_two_columns(x):
    return normalised(np.exp(up(x))) if x.shape[1] == 2 else softmax(x)


@mutant("no-shift", "logsumexp", "float64")
def long_rows_skip_the_maximum(x):
    return np.log(total(np.exp(x))) if x.shape[1] >= 512 else logsumexp(x)


@mutant("no-shift", "masked_softmax")
def raw_exponentials_times_the_mask(x, keep):
    return normalised(np.where(keep, np.exp(x), 0))


@mutant("no-shift", "entropy")
def entropy_from_raw_exponentials(x):
    p = normalised(np.exp(x))
    return -np.where(p == 0, 0, p * log_softmax(x)).sum(axis=1)


@mutant("no-shift", "log_softmax")
def tall_batches_skip_the_maximum(x):
    return x - np.log(total(np.exp(x))) if len(x) > 100 else log_softmax(x)


@mutant("wrong-shift", "logsumexp")
def shift_by_the_median(x):
    shift = np.median(np.where(np.isinf(x), top(x), x), axis=1, keepdims=True)
    return shift + np.log(total(np.exp(x - shift)))


@mutant("wrong-shift", "cross_entropy")
def shift_by_the_labels_logit(x, labels):
    return np.log(np.exp(x - at(x, labels)[:, None]).sum(axis=1))


@mutant("wrong-shift", "log_softmax", "bfloat16")
def maximum_starts_at_minus_65504(x):
    moved = up(x) - np.maximum(top(up(x)), -65504)
    return moved - np.log(total(np.exp(moved)))


@mutant("wrong-shift", "softmax_vjp", "float64")
def one_maximum_for_the_batch_backward(x, g):
    p = normalised(np.exp(x - top(x).max()))
    return p * (g - total(p * g))


@mutant("wrong-shift")
def small_rows_start_their_maximum_at_one(x):
    return normalised(np.exp(x - np.maximum(top(x), 1))) if x.shape[1] <= 32 else softmax(x)


@mutant("wrong-shift", "attention", "float16")
def one_maximum_for_each_head(q, k, v):
    s = scores(q, k)
    return normalised(np.exp(s - s.max(axis=(-1, -2), keepdims=True))) @ up(v)


@mutant("offset-absorption", "soft_cross_entropy")
def logsumexp_less_the_weighted_logits(x, targets):
    return total(np.where(targets == 0, 0, targets * (logsumexp(x) - x)))


@mutant("offset-absorption", "cross_entropy_grad", "float16")
def backward_from_a_saved_half_logsumexp(x, labels):
    return np.exp(up(x) - up(logsumexp(x).astype(F16))) - one_hot(x, labels)


@mutant("offset-absorption", "log_softmax", "float64")
def wide_rows_go_through_logsumexp(x):
    return x - logsumexp(x) if x.shape[1] > 256 else log_softmax(x)


@mutant("offset-absorption", "mean_cross_entropy")
def mean_of_logsumexp_less_the_label(x, labels):
    return (logsumexp(x)[:, 0] - at(x, labels)).mean(dtype=F64)


@mutant("log-of-softmax", "cross_entropy", "float64")
def log_of_the_labels_probability(x, labels):
    return -np.log(at(softmax(x), labels))


@mutant("log-of-softmax", "log_softmax", "bfloat16")
def log2_of_a_stored_softmax(x):
    return np.log2(up(softmax(x).astype(BF16))) / F32(LOG2_E)


@mutant("log-of-softmax", "kl_divergence", "float64")
def student_probabilities_before_the_log(x, y):
    p = softmax(y)
    return total(np.where(p == 0, 0, p * (log_softmax(y) - np.log(softmax(x)))))


@mutant("log-of-softmax", "cross_entropy")
def odd_lengths_take_a_log(x, labels):
    return -at(np.log(softmax(x)) if x.shape[1] % 2 else log_softmax(x), labels)


@mutant("epsilon-or-clip", "cross_entropy")
def probabilities_clipped_at_both_ends(x, labels):
    return -np.log(at(softmax(x), labels).clip(1e-7, 1 - 1e-7))


@mutant("epsilon-or-clip", "logsumexp", "float64")
def epsilon_inside_the_log(x):
    return top(x) + np.log(total(np.exp(shifted(x))) + 1e-10)


@mutant("epsilon-or-clip", dtype="bfloat16")
def gaps_clamped_at_30(x):
    return normalised(np.exp(shifted(x).clip(-30, 0)))


@mutant("epsilon-or-clip", "cross_entropy", "float16")
def loss_capped_at_100(x, labels):
    return np.minimum(-at(log_softmax(x), labels), 100)


@mutant("epsilon-or-clip", "attention")
def epsilon_under_the_weights(q, k, v):
    weights = np.exp(shifted(scores(q, k)))
    return weights / (total(weights) + F32(1e-4)) @ v


@mutant("epsilon-or-clip", "log_softmax_vjp")
def long_rows_drop_small_probabilities(x, g):
    p = softmax(x)
    return g - (np.where(p < 1e-9, 0, p) if x.shape[1] > 64 else p) * total(g)


@mutant("narrow-accumulator", dtype="float16")
def four_half_lanes(x):
    weights = np.exp(shifted(x))
    lanes = np.pad(weights, ((0, 0), (0, -x.shape[1] % 4))).astype(F16).reshape(len(x), -1, 4)
    return weights / total(up(lanes.cumsum(axis=1, dtype=F16)[:, -1]))


@mutant("narrow-accumulator", "logsumexp", "bfloat16")
def blocks_of_16_joined_in_bfloat16(x):
    parts = np.add.reduceat(np.exp(shifted(x)), np.arange(0, x.shape[1], 16), axis=1)
    return top(up(x)) + np.log(up(np.add.accumulate(parts.astype(BF16), axis=1)[:, -1:]))


@mutant("narrow-accumulator", "log_softmax_vjp", "bfloat16")
def cotangents_summed_in_bfloat16(x, g):
    return up(g) - softmax(x) * up(np.add.accumulate(g, axis=1)[:, -1:])


@mutant("narrow-accumulator", "cross_entropy", "float16")
def summed_in_half_from_the_far_end(x, labels):
    weights = np.exp(shifted(x)).astype(F16)[:, ::-1]
    return np.log(up(weights.cumsum(axis=1, dtype=F16)[:, -1])) - at(shifted(x), labels)


@mutant("low-precision", dtype="float64")
def single_precision_reciprocal(x):
    weights = np.exp(shifted(x))
    return weights * (1 / total(weights)).astype(F32)


@mutant("low-precision", "log_softmax")
def exp_as_a_repeated_square(x):
    weights = np.maximum(1 + shifted(x).astype(F64) / 4096, 0) ** 4096
    return shifted(x) - np.log(total(weights))


@mutant("low-precision")
def exp_from_a_table_of_256(x):
    return normalised(np.exp2(np.rint(shifted(x).astype(F64) * LOG2_E * 256) / 256))


@mutant("low-precision", "logsumexp")
def log_of_two_to_four_digits(x):
    return top(x) + np.log2(total(np.exp(shifted(x)))) * F32(0.6931)


@mutant("low-precision", "cross_entropy_grad")
def long_rows_keep_bfloat16_probabilities(x, labels):
    p = softmax(x)
    return (up(p.astype(BF16)) if x.shape[1] >= 100 else p) - one_hot(x, labels)


@mutant("low-precision", "attention")
def weights_in_half_before_the_values(q, k, v):
    return up(softmax(scores(q, k)).astype(F16)) @ v


@mutant("masking", "log_softmax", "float64")
def infinities_become_minus_1e30(x):
    return log_softmax(np.where(x == -np.inf, -1e30, x))


@mutant("masking", "masked_softmax")
def mask_by_multiplying_the_logits(x, keep):
    return softmax(np.where(keep, x, 0))


@mutant("masking", "logsumexp")
def pairs_joined_without_a_guard(x):
    while x.shape[1] > 1:
        even = x.shape[1] // 2 * 2
        a, b = x[:, :even:2].astype(F64), x[:, 1:even:2]
        x = np.c_[np.maximum(a, b) + np.log1p(np.exp(-np.abs(a - b))), x[:, even:]]
    return x


@mutant("masking", "softmax_vjp")
def gradient_through_p_log_p(x, g):
    p = softmax(x)
    return p * (g - total(p * g)) + 0 * np.where(np.isinf(x), x, 0)


@mutant("size-boundary", "logsumexp")
def last_vector_overlaps(x):
    n, weights = x.shape[1], np.exp(shifted(x))
    if n > 16 and n % 16:
        weights = np.c_[weights[:, : n - n % 16], weights[:, -16:]]
    return top(x) + np.log(total(weights))


@mutant("size-boundary", dtype="float16")
def index_clamped_to_the_last_column(x):
    n = x.shape[1]
    return softmax(x[:, np.minimum(np.arange(n + -n % 4), n - 1)])[:, :n]


@mutant("size-boundary", "log_softmax")
def grid_of_whole_row_blocks(x):
    y = log_softmax(x)
    y[max(len(x) // 32 * 32, 32) :] = 0
    return y


@mutant("size-boundary", "cross_entropy", "bfloat16")
def label_as_a_byte(x, labels):
    return -at(log_softmax(x), labels % 256)


@mutant("size-boundary", "cross_entropy_grad")
def tail_is_never_divided(x, labels):
    p, whole = softmax(x), max(x.shape[1] // 128 * 128, 128)
    p[:, whole:] = np.exp(shifted(x))[:, whole:]
    return p - one_hot(x, labels)


@mutant("size-boundary", "attention", "bfloat16")
def last_tile_of_keys_is_dropped(q, k, v):
    whole = max(k.shape[2] // 32 * 32, 32)
    return softmax(scores(q, k[:, :, :whole])) @ up(v[:, :, :whole])


@mutant("size-boundary", dtype="float64")
def second_half_is_not_rescaled(x):
    if x.shape[1] <= 200:
        return softmax(x)
    halves = np.array_split(x, 2, axis=1)
    return np.exp(shifted(x)) / sum(total(np.exp(shifted(half))) for half in halves)


@mutant("nan-swallowed", "log_softmax")
def nan_becomes_zero(x):
    return log_softmax(np.where(np.isnan(x), 0, x))


@mutant("mutated-input", "cross_entropy")
def labels_become_offsets(x, labels):
    labels += np.arange(len(x)) * x.shape[1]
    return -log_softmax(x).ravel()[labels]


@mutant("layout", "masked_softmax")
def mask_read_in_memory_order(x, keep):
    return softmax(np.where(keep.ravel("K").reshape(keep.shape), x, -np.inf))


@mutant("stale-state", "logsumexp")
def sum_carried_from_the_last_call(state, x):
    carried, state[x.shape] = state.get(x.shape, 0), total(np.exp(shifted(x)))
    return top(x) + np.log(state[x.shape] + np.nan_to_num(carried) / 100)


@mutant(None)
def normalised_by_the_norm(x):
    weights = np.exp(shifted(x))
    return weights / np.sqrt(total(weights**2))


@mutant("wrong-factor", "log_softmax")
def logarithm_to_base_ten(x):
    return log_softmax(x) / F32(np.log(10))


@mutant("wrong-factor", "cross_entropy_grad")
def gradient_of_the_wrong_sign(x, labels):
    return one_hot(x, labels) - softmax(x)


@mutant(None, "cross_entropy", "float64")
def focal_weighting(x, labels):
    return -((1 - at(softmax(x), labels)) ** 2) * at(log_softmax(x), labels)


@mutant(None, dtype="bfloat16")
def long_rows_come_back_sorted(x):
    return np.sort(softmax(x), axis=1) if x.shape[1] > 300 else softmax(x)


@mutant(None, "softmax_vjp")
def row_term_without_its_weights(x, g):
    return softmax(x) * (g - g.mean(axis=1, keepdims=True))


@mutant("wrong-factor", "mean_cross_entropy")
def mean_over_one_row_more(x, labels):
    return -at(log_softmax(x), labels).sum(dtype=F64) / (len(x) + 1)


@mutant(None, "logsumexp")
def only_the_five_largest(x):
    return logsumexp(np.sort(x, axis=1)[:, -5:])


@mutant("wrong-index", "attention")
def values_of_the_next_key(q, k, v):
    return softmax(scores(q, k)) @ np.roll(v, 1, axis=2)
