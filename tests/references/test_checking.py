"""--reference and --like, from the search to baselines and replay."""

import inspect
import math
from dataclasses import fields
from functools import partial

import jax
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F

import softfuzz
from softfuzz import UsageError
from softfuzz import formula as f
from softfuzz.core.settings import Settings, parse_settings
from softfuzz.implementations.isolation import Kernels
from softfuzz.reports.storage import read_run
from softfuzz.running.replay import replay
from softfuzz.running.resolving import ops_for
from zoo.reference_pairs import PAIRS

pytestmark = pytest.mark.usefixtures("one_search")

SMALL = {"dtype": "float32", "max_n": 9, "max_rows": 33}


def printed_by(finding, capsys, **names):
    exec(finding.snippet, names)
    return float(capsys.readouterr().out)


def linear_loss(h, w, labels):
    return F.cross_entropy(F.linear(h, w), labels)


def in_chunks(h, w, labels):
    chunks = zip(h.split(4), labels.split(4), strict=True)
    total = sum(F.cross_entropy(F.linear(a, w), b, reduction="sum") for a, b in chunks)
    return total / (labels != -100).sum()


def mean_of_means(h, w, labels):
    chunks = zip(h.split(4), labels.split(4), strict=True)
    return torch.stack([linear_loss(a, w, b) for a, b in chunks]).mean()


def test_a_mixture_of_probabilities_is_caught_with_its_twin_as_the_reference():
    pair = PAIRS["jensen_shannon"]
    options = {"op": "kl_divergence", "reference": pair.reference, **SMALL}
    assert softfuzz.check(pair.reference, **options)
    assert softfuzz.check(pair.mutant, **options).findings[0].kind == "nonfinite"


def test_a_chunked_linear_loss_passes_with_its_gradients():
    like = PAIRS["linear_cross_entropy"].examples(torch.bfloat16)
    cells = softfuzz.check(in_chunks, reference=linear_loss, like=like, grad=True).run.cells
    assert [(cell.dtype, cell.verdict) for cell in cells] == [("bfloat16", "pass")] * 2


def test_a_kernel_that_is_wrong_at_every_length_is_shrunk_to_one_value():
    like = (torch.rand(1, 100_000, generator=torch.manual_seed(0)),)
    result = softfuzz.check(torch.zeros_like, reference=torch.nn.Softmax(1), like=like, quick=True)
    assert result.findings[0].inputs[0].shape == (1, 1)


def test_a_mean_of_means_is_shrunk_to_few_rows_and_replays(capsys):
    like = PAIRS["linear_cross_entropy"].examples()
    options = {"reference": lambda h, w, labels: linear_loss(h, w, labels), "like": like}
    options |= {"baseline": "known.json"}
    result = softfuzz.check(mean_of_means, out="out", update_baseline=True, **options)
    finding = result.findings[0]
    assert sum(each.size for each in finding.inputs) <= 16
    inputs = [torch.tensor(each) for each in finding.inputs]
    assert float(mean_of_means(*inputs)) == pytest.approx(finding.got, nan_ok=True)
    assert float(linear_loss(*inputs)) == pytest.approx(finding.expected, rel=1e-4)
    assert softfuzz.check(mean_of_means, **options)

    def verdict(target, **more):
        with Kernels(isolate=False) as kernels:
            return replay(read_run("out/run.json"), kernels, print, target, **more).cells[0].verdict

    assert verdict(f"{__file__}:mean_of_means") == "untested"  # the reference has no name
    assert verdict(f"{__file__}:mean_of_means", reference=f"{__file__}:linear_loss") == "fail"
    assert verdict(f"{__file__}:in_chunks", reference=f"{__file__}:linear_loss") == "pass"
    assert f"--reference {__file__}:linear_loss" in capsys.readouterr().out


def test_examples_keep_their_kinds():
    calls = []

    def reference(log_q, p, weights, mask, labels, scale):
        terms = f.sum(f.xlogy(p, p) - p * log_q) - f.take(log_q, labels)
        return terms * weights * mask * scale

    def kernel(*arguments):
        calls.append(arguments)
        return np.zeros(3, np.float32)

    p = np.float32([[0.25, 0.75], [0.5, 0.5], [0.1, 0.9]])
    like = np.log(p), p, np.array([0.5, 2, 3]), np.float32([1, 0, 1]), np.int32([1, 0, 1]), 2
    # For a baseline, the search goes on past its first failures.
    recording = {"baseline": "known.json", "update_baseline": True}
    assert softfuzz.check(kernel, reference=reference, like=like, **recording).findings
    searched = (call for call in calls if call[0].shape == p.shape)  # and not yet shrunk
    log_q, p, weights, mask, labels, scale = map(np.array, zip(*searched, strict=True))
    assert np.allclose(np.exp(log_q).sum(-1), 1, atol=1e-5)
    assert np.allclose(p.sum(-1), 1, atol=1e-5)
    assert log_q[np.isfinite(log_q)].min() < -1e4
    assert p.min() == 0
    assert (weights.dtype, labels.dtype) == (np.float64, np.int32)
    assert 0 < weights.min() < 100 < weights.max()
    assert (mask == like[3]).all()
    assert (labels == like[4]).all()
    assert (scale == 2).all()


def test_like_gives_an_op_any_axis(capsys):
    def stable(x, axis):
        weights = np.exp(x - x.max(axis, keepdims=True))
        return weights / weights.sum(axis, keepdims=True)

    def unshifted(x):
        return np.log(np.exp(x).sum(1, keepdims=True))

    like = (np.zeros((2, 5, 3), np.float32),)
    assert softfuzz.check(stable, like=like, axis=-3)
    assert not softfuzz.check(lambda x: stable(x, -1), like=like, axis=1)
    finding = softfuzz.check(unshifted, op="logsumexp", like=like, axis=1).findings[0]
    assert finding.inputs[0].shape == (2, 5, 3)
    with np.errstate(all="ignore"):
        assert math.isinf(printed_by(finding, capsys, f=unshifted))


def test_a_parameter_reaches_the_reference_and_the_kernel_once():
    def reference(x, labels, temperature, shift=0):
        return shift - f.take(f.log_softmax(x / temperature), labels)

    def built_in(x, labels):
        return 3 + F.cross_entropy(x / 2, labels, reduction="none")

    params = ["temperature=2", "shift=3"]
    assert softfuzz.check(built_in, op="cross_entropy", reference=reference, params=params, **SMALL)


def test_shapes_that_the_reference_refuses_are_untested():
    def top_two(x):
        return x.topk(2).values.softmax(-1)[:, 0]

    (cell,) = softfuzz.check(
        top_two, reference=top_two, quick=True, n=(1, 5), dtype="float32"
    ).run.cells
    assert cell.verdict == "pass"
    assert any("the reference refuses" in note for note in cell.untested)


def test_a_constructor_gets_its_parameters():
    options = {"op": "cross_entropy", "params": {"label_smoothing": 0.25}, "quick": True, **SMALL}
    result = softfuzz.check(F.nll_loss, reference=torch.nn.CrossEntropyLoss, **options)
    x, labels = map(torch.tensor, result.findings[0].inputs)
    true = F.cross_entropy(x.double(), labels, reduction="none", label_smoothing=0.25)
    assert result.findings[0].expected in map(pytest.approx, true.tolist())


@pytest.mark.parametrize(
    ("reference", "pooled"),
    [
        (lambda x, labels: F.cross_entropy(x, labels, reduction="none"), False),
        (lambda x, labels: F.cross_entropy(x, labels), True),
        (lambda x, labels: F.cross_entropy(x - x.max(), labels, reduction="none"), True),
        (lambda x, labels: F.cross_entropy(x, labels, reduction="none") / len(x), True),
        (lambda x, labels: F.cross_entropy(x, labels.roll(1), reduction="none"), True),
    ],
)
def test_rows_are_judged_alone_only_if_they_are_independent(reference, pooled):
    (op,) = ops_for(parse_settings({"op": "cross_entropy", "reference": reference})).values()
    assert op.pooled == pooled


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": f.softmax, "params": {"beta": 1}}, "no keyword beta"),
        ({"reference": f.softmax, "op": "cross_entropy"}, "The reference raised"),
        ({"reference": lambda x: x[:, 1:]}, "--like"),
        ({"reference": "softmax"}, "file.py:function"),
        ({"axis": 2}, "--like"),
        ({"like": np.zeros((2, 3)), "axis": 2}, "has 2 axes"),
        ({"like": np.zeros((2, 3)), "max_n": 2}, "fixes the shapes"),
        ({"like": (np.zeros((2, 3)),) * 2}, "takes 1 arrays"),
        ({"like": (np.zeros(3), print), "reference": f.softmax}, "functools.partial"),
        ({"like": np.zeros((2, 3)), "reference": f.softmax, "range": {"y": (0, 1)}}, "range"),
        ({"range": {"x": (0, 1)}}, "--max-abs"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(UsageError, match=message):
        softfuzz.check(lambda x: x, **options)


def test_the_command_line_takes_both_by_name_in_several_jobs(write, cli):
    write(
        "kernels.py",
        """
        import numpy as np
        from softfuzz import formula as f

        def examples():
            return np.random.randn(2, 3, 5), 0.5

        def reference(x, temperature):
            return f.logsumexp(x / temperature)

        def kernel(x, temperature):
            return np.log(np.exp(x / temperature).sum(-1))
        """,
    )
    names = "kernels.py:kernel --reference kernels.py:reference --like kernels.py:examples"
    result = cli(f"check {names} --dtype float32,float64 --jobs 2")
    assert (result.returncode, result.stdout.count("FAIL")) == (1, 2), result.stderr


def test_every_option_is_a_keyword_that_help_shows():
    for function in (softfuzz.check, softfuzz.assert_stable, softfuzz.compare):
        keywords = inspect.signature(function).parameters
        assert {"out", "jobs", *(field.name for field in fields(Settings))} <= keywords.keys()
        assert "max_abs: No finite logit" in function.__doc__


def attend(p, v, used):
    return p[:, :used].softmax(-1) @ v[:used]


def attend_by_masks(p, v, used, cleared):
    live = torch.arange(len(v)) < used
    return torch.where(live, p, -torch.inf).softmax(-1) @ (
        v.where(live[:, None], 0) if cleared else v
    )


@pytest.mark.parametrize("cleared", [True, False])
def test_slots_past_a_length_may_hold_nan(cleared):
    kernel, like = (
        partial(attend_by_masks, cleared=cleared),
        (torch.randn(2, 9), torch.randn(9, 4), 5),
    )
    assert softfuzz.check(kernel, reference=attend, like=like, quick=True).passed == cleared


def test_ones_may_end_in_zeros_and_arguments_may_be_equal():
    def reference(x, y, keep):
        return ((x - y) * keep).sigmoid()

    options = {
        "reference": reference,
        "like": (torch.randn(3, 6), torch.randn(3, 6), torch.ones(6)),
    }
    assert softfuzz.check(reference, **options, quick=True)
    assert not softfuzz.check(lambda x, y, keep: (x - y).sigmoid(), **options, quick=True)
    assert not softfuzz.check(
        lambda x, y, keep: reference(x, y, keep) * (x != y).any(), **options, quick=True
    )


class Head(torch.nn.Module):
    def __init__(self, share=1.0):
        super().__init__()
        self.weight, self.share = torch.nn.Parameter(torch.randn(5, 7)), share

    def forward(self, x):
        weight = self.weight.lerp(self.weight.detach(), 1 - self.share)
        return (x @ weight.T).log_softmax(-1)


class Halved(Head):
    def __init__(self):
        super().__init__(0.5)


def test_a_modules_parameters_get_a_cell_of_their_own():
    def verdicts(kernel):
        result = softfuzz.check(
            kernel, reference=Head, like=torch.randn(3, 7), grad=True, quick=True
        )
        return [cell.verdict for cell in result.run.cells]

    assert verdicts(Head) == ["pass"] * 3
    assert verdicts(Halved) == ["pass", "pass", "fail"]


@pytest.mark.usefixtures("verdict_only")
def test_a_router_is_searched_with_its_experts():
    def router(x):
        return tuple(x.softmax(-1).topk(2))

    def reversed_experts(x):
        weights, experts = router(x)
        return weights, experts.flip(-1)

    options = {"reference": router, "like": lambda: torch.randn(3, 6), "grad": True, "quick": True}
    assert softfuzz.check(router, **options)
    assert not softfuzz.check(reversed_experts, **options)


@pytest.mark.parametrize(
    "reference", [partial(scipy.special.log_softmax, axis=-1), jax.nn.log_softmax]
)
def test_a_search_takes_numpy_and_jax_references(reference):
    options = {
        "op": "log_softmax",
        "reference": reference,
        "quick": True,
        "n": 5,
        "dtype": "float32",
    }
    assert softfuzz.check("stable", **options)
    assert softfuzz.check("log-sum-exp", **options).findings


def calm_if_large(x):
    return x / 2 if x.abs().max() > 100 else x * 3


def rewrites_its_first_row(x):
    x[0] = x[0] * 2
    return x + 1


@pytest.mark.parametrize(
    "reference",
    [calm_if_large, rewrites_its_first_row, lambda x: x.as_strided((6,), (2,)) * 3],
)
def test_a_record_is_used_again_only_where_other_values_give_the_same_steps(reference):
    options = {"like": torch.randn(3, 4), "dtype": "float32", "framework": "torch", "quick": True}
    options |= {"reference": reference, "max_abs": 1e6, "no_nan": True, "no_masks": True}
    assert softfuzz.check(lambda x: reference(x.contiguous().clone()), **options).passed
    assert not softfuzz.check(lambda x: reference(x.contiguous().clone()) * 1.001, **options)
