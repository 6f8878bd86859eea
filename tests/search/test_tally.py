import math

import numpy as np
import pytest

import softfuzz

EPSILON = np.finfo(np.float32).eps
SMALL = {"dtype": "float32", "n": 3, "quick": True}


def stable(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def cell(target, **options):
    return softfuzz.compare({"kernel": target}, **SMALL | options).run.cells[0]


def on_rows(target, rows):
    np.save("rows.npy", np.array(rows, np.float32))
    return softfuzz.compare({"kernel": target}, inputs="rows.npy", dtype="float32").run.cells[0]


def test_a_row_is_as_large_as_its_furthest_finite_logit():
    found = on_rows(stable, [[0.5, -60], [3, -np.inf], [-1000, -1001]])
    assert [size for size, _ in found.by_size] == [4, 64, 1024]


def test_the_gap_between_logits_does_not_count_as_an_error_of_size():
    found = cell(stable)
    assert found.statistics.max_ulp > 10
    assert max(error for _, error in found.by_size) < 2


def test_only_realistic_rows_give_the_realistic_error():
    def drifting(x):
        return stable(x) + np.float32(1e-4) * np.abs(x[:, -1:])

    assert on_rows(drifting, [[0, -200], [0, -201]]).realistic_error == pytest.approx(0.02, 1e-4)
    assert on_rows(stable, [[0, -201]]).realistic_error is None


def test_nan_on_realistic_logits_is_an_infinite_error():
    assert on_rows("naive", [[100, -np.inf]]).realistic_error == math.inf
    assert on_rows("naive", [[1000, 0], [1, 0]]).realistic_error < EPSILON


@pytest.mark.parametrize("op", ["softmax_vjp", "merge_attention"])
def test_huge_cotangents_and_values_do_not_swell_the_realistic_error(op):
    found = cell("stable", op=op)
    assert found.statistics.max_abs_error > 1
    assert 0 < found.realistic_error < 200 * EPSILON
