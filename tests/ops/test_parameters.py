"""Ops with parameters, gradients, attention's variants, --inside and the fused grade."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import softfuzz
from softfuzz.core.dtypes import USUAL_DTYPES
from softfuzz.implementations.builtin import function_of
from softfuzz.ops import OPS
from zoo import attention_kernels, fused_kernels, gpu_kernels, kernels
from zoo.sweeping import failing_ops, picked, side_by_side, slightly_large

HALF_TYPES = ("float16", "bfloat16")


@pytest.mark.parametrize("mutant", [*fused_kernels.MUTANTS, *attention_kernels.MUTANTS], ids=str)
def test_each_mutant_is_caught_and_one_of_a_gradient_only_there(mutant):
    failed = next(failing_ops(mutant.kernel(), **mutant.options))
    assert (failed != mutant.op) == ("grad" in mutant.more)


@pytest.mark.parametrize("setting", fused_kernels.SETTINGS, ids=str)
def test_sound_variants_pass_with_their_gradients(setting):
    (op, params), dtype = setting, picked(USUAL_DTYPES, setting)
    variants = fused_kernels.sound_variants(params, dtype)
    targets = {"s": "stable", "v": picked(variants, params)(**params).kernel(op)}
    options = {"op": op, "params": params, "dtype": dtype, "framework": "torch"}
    report = side_by_side(targets, grad=True, quick=True, max_n=33, **options)
    assert list(report.summary.verdict) == ["pass"] * 4, report
    assert any(failing_ops(slightly_large(targets["v"], dtype), **options))


@pytest.mark.parametrize("setting", attention_kernels.SETTINGS, ids=str)
def test_flash_attention_passes_with_its_gradients(setting):
    op, params, causal = setting
    flash = attention_kernels.Flash(**params, causal=causal).kernel(op)
    options = {
        "op": op,
        "params": params,
        "causal": causal,
        "dtype": picked(USUAL_DTYPES[1:], setting),
    }
    few_shapes = {"n": [1, 33, 129], "max_rows": 33}  # the last has two tiles of keys
    targets = {"s": "stable", "f": flash}
    report = side_by_side(
        targets, grad=True, quick=True, framework="torch", **few_shapes, **options
    )
    assert list(report.summary.verdict) == ["pass"] * 4, report
    assert any(failing_ops(slightly_large(flash, options["dtype"]), framework="torch", **options))


@pytest.mark.parametrize(
    ("model", "op", "dtype"),
    [
        (gpu_kernels.FastMath, "log_softmax_vjp", "float32"),
        (gpu_kernels.FastMath, "softmax", "float32"),
        (gpu_kernels.SplitFlash, "attention", "float32"),
        (gpu_kernels.LazyFlash, "attention", "float16"),
    ],
)
def test_a_gpu_at_its_documented_worst_leaves_a_quarter_of_the_budget(model, op, dtype):
    result = softfuzz.check(model().kernel(op), op=op, dtype=dtype, max_n=33, quick=True)
    assert 0.05 < result.report.summary.budget_used[0] <= 0.75


def test_a_function_is_passed_the_parameters_that_it_names():
    seen = set()

    def loss(x, labels, *, softcap, ignore_index=-100, label_smoothing=0.0):
        seen.add((softcap, ignore_index, label_smoothing, bool((labels == -1).any())))
        capped = softcap * (x / softcap).tanh()
        return torch.nn.functional.cross_entropy(
            capped / 2, labels, ignore_index=ignore_index, reduction="none"
        )

    params = {"softcap": "30", "ignore_index": -1, "temperature": 2}
    assert softfuzz.check(loss, op="cross_entropy", params=params, dtype="float32", quick=True)
    assert seen == {(30.0, -1, 0.0, False), (30.0, -1, 0.0, True)}


def test_parameters_come_from_the_command_line_and_the_config_file(cli, write):
    table = 'targets = ["stable"]\nparams = { temperature = 0.5 }\nquick = true\ndtype = "float32"'
    write("pyproject.toml", f"[tool.softfuzz]\n{table}")
    assert cli("check").returncode == 0
    saved = softfuzz.Report.read("softfuzz-report/run.json").run.cells[0].settings
    assert dict(saved.params) == {"temperature": 0.5}
    shown = cli("explain 0,1 stable --param temperature=0.5 --param softcap=1e6").stdout
    assert "0.119203" in shown  # 1 / (1 + e²)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"temprature": 2}}, "Choose from: softcap, temperature"),
        ({"params": {"temperature": 0}}, "temperature is 0; it must be a finite number above 0"),
        ({"params": "temperature"}, "NAME=VALUE"),
        ({"op": "cross_entropy", "params": {"label_smoothing": 2}}, "from 0 to 1"),
        ({"op": "attention", "params": {"window": 4}}, "pass --causal"),
        ({"op": "attention", "params": {"layout": "bdsh"}}, "Choose from: bhsd, bshd"),
        ({"op": "merge_attention", "params": {"scale": 1}}, "has no parameters"),
        ({"params": {"softcap": 5}, "grade": "accurate"}, "no accurate grade under parameters"),
        ({"inside": "float16"}, "Choose from: float32"),
        ({"square": True}, "applies to attention"),
    ],
)
def test_a_bad_parameter_is_named(options, message):
    with pytest.raises(softfuzz.UsageError, match=message):
        softfuzz.check("stable", **options)


def test_the_fused_grade_allows_a_logsumexp_but_no_missing_shift():
    options = {"op": "cross_entropy", "dtype": "float32", "quick": True}
    for variant, grade, failed in (
        (kernels.Absorbing, "stable", True),
        (kernels.Absorbing, "fused", False),
        (kernels.NoShift, "fused", True),
    ):
        assert any(failing_ops(variant().kernel("cross_entropy"), grade=grade, **options)) == failed


def gradient(x, labels, rounded=False):
    p = kernels.Textbook().softmax(x.astype(np.float32))
    p = p.astype(x.dtype).astype(np.float32) if rounded else p
    return (p - (np.arange(x.shape[1]) == labels[:, None])).astype(x.dtype)


def rounded_gradient(x, labels):
    return gradient(x, labels, rounded=True)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.usefixtures("verdict_only")
def test_a_pass_says_whether_the_steps_were_float32(dtype):
    options = {"op": "cross_entropy_grad", "dtype": dtype, "quick": True, "max_n": 8}
    summary = side_by_side([gradient, rounded_gradient], **options).summary
    assert summary[["verdict", "inside"]].values.tolist() == [["pass", "float32"], ["pass", dtype]]
    strict = side_by_side([gradient, rounded_gradient], inside="float32", **options)
    assert list(strict.summary.verdict) == ["pass", "fail"]


def test_a_baseline_holds_a_kernel_to_float32_steps():
    options = {"op": "cross_entropy_grad", "dtype": "bfloat16", "quick": True, "max_n": 8}
    options |= {"name": "mine", "baseline": "known.json"}
    softfuzz.check(gradient, update_baseline=True, **options)
    assert json.loads(Path("known.json").read_text())["faults"][0]["inside"] == "float32"
    assert softfuzz.check(gradient, seed=3, **options).passed
    (finding,) = softfuzz.check(rounded_gradient, **options).findings
    assert (finding.status, finding.change) == ("new", "its steps were in float32")
    softfuzz.check(rounded_gradient, update_baseline=True, **options)
    assert softfuzz.check(rounded_gradient, **options).passed


def test_under_inside_a_wide_result_is_held_to_its_own_width():
    x, labels = np.zeros((1, 2), kernels.BF16), np.array([0])
    rounded = np.log([2]).astype(kernels.BF16)
    assert softfuzz.judge("cross_entropy", rounded, x, labels, inside="float32")
    assert softfuzz.judge("cross_entropy", rounded.astype("f4"), x, labels)
    assert not softfuzz.judge("cross_entropy", rounded.astype("f4"), x, labels, inside="float32")


def test_a_query_that_sees_no_key_is_free_but_must_not_harm_the_others():
    q, k, v = np.zeros((1, 1, 2, 4)), np.zeros((1, 1, 1, 4)), np.ones((1, 1, 1, 4))
    options = {"causal": True, "params": {"align": "bottom-right"}}
    for first, second, passed in ((np.nan, 1, True), (0, 1, True), (np.nan, np.nan, False)):
        got = np.array([[first] * 4, [second] * 4], float)[None, None]
        assert softfuzz.judge("attention", got, q, k, v, **options).passed == passed


def test_two_empty_states_merge_to_finite_values_and_minus_infinity():
    zeros, empty = np.zeros((1, 2), "f4"), np.full(1, -np.inf, "f4")
    for y, lse, passed in (
        (zeros + 7, empty, True),
        (zeros * np.nan, empty, False),
        (zeros, zeros[0, :1], False),
    ):
        assert (
            softfuzz.judge("merge_attention", (y, lse), zeros, empty, zeros, empty).passed == passed
        )


def test_square_and_the_row_limit_hold_for_attention():
    shapes = set()

    def attention(q, k, v):
        shapes.add((q.shape[2], k.shape[2]))
        return function_of("stable", "attention")(q, k, v)

    options = {"square": True, "max_rows": 20, "params": {"head_size": 4}}
    assert softfuzz.check(attention, op="attention", dtype="float32", **options)
    assert all(queries == keys <= 20 for queries, keys in shapes)
    assert (20, 20) in shapes


@pytest.mark.parametrize("op", ["linear_classifier", "attention"])
def test_the_limit_on_logits_bounds_those_that_an_op_computes(op):
    largest = []

    def kernel(*arguments):
        first, second = (array.astype(float) for array in arguments[:2])
        scores = first @ second if second.ndim == 2 else first @ second.swapaxes(2, 3) / 8
        largest.append(np.abs(scores).max())
        return function_of("stable", op)(*arguments)

    assert softfuzz.check(kernel, op=op, dtype="float32", max_abs=5, max_n=9, quick=True)
    assert 2 < max(largest) <= 5


@pytest.mark.parametrize("op", OPS)
@given(data=st.data())
@settings(max_examples=8)
def test_the_strategy_gives_whole_calls_on_which_a_sound_kernel_passes(op, data):
    dtype = picked(USUAL_DTYPES, op)
    arguments = data.draw(softfuzz.strategies.arguments(op, dtype, max_n=20))
    assert arguments[0].dtype.name == dtype
    with np.errstate(all="ignore"):
        got = function_of("stable", op)(*arguments)
    assert softfuzz.judge(op, got, *arguments).passed


def test_a_quick_search_reaches_past_a_window():
    options = {"op": "attention", "causal": True, "params": {"window": 20}, "quick": True}
    assert softfuzz.check("stable", dtype="float32", **options).passed
    ignoring = attention_kernels.Flash(causal=True).kernel("attention")
    assert any(failing_ops(ignoring, dtype="float32", framework="torch", **options))
