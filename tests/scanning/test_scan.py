import copy
import linecache
import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import softfuzz
from zoo import tiny_models


class Applying(nn.Module):
    def __init__(self, function, width=16):
        super().__init__()
        self.layer, self.function = nn.Linear(16, width), function

    def forward(self, x):
        return self.function(self.layer(x))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", tiny_models.CASES)
def test_a_tiny_model_fails_at_its_line_and_passes_once_mended(name):
    make, dtype, cause, kind = tiny_models.CASES[name]
    (site,) = softfuzz.scan(*make(mended=False), dtype=dtype).sites.itertuples()
    assert (site.verdict, site.cause, site.kind, site.dtype) == ("fail", cause, kind, dtype)
    assert site.module.startswith("part")
    file, line = site.line.split(":")
    assert name in linecache.getline(file, int(line)).partition("#")[2]
    assert softfuzz.scan(*make(mended=True), dtype=dtype).passed


def test_the_figures_are_those_of_a_float64_run():
    q, k, v = (torch.randn(2, 3, 9, 16).mul(3).half() for _ in "qkv")

    class Attention(nn.Module):
        def forward(self, q, k, v):
            return (q @ k.mT).softmax(-1) @ v

    (site,) = softfuzz.scan(Attention(), (q, k, v)).sites.itertuples()
    got, true = Attention()(q, k, v), Attention()(q.double(), k.double(), v.double())
    assert site.error == pytest.approx(float((got - true).abs().sum() / true.abs().sum()))
    assert site.largest_score == pytest.approx(float((q.double() @ k.double().mT).abs().max()))
    assert (site.shape, site.calls, site.input_error) == ((2, 3, 9, 9), 1, 0)
    for factor, passed in ((site.headroom / 4, True), (site.headroom * 4, False)):
        assert softfuzz.scan(Attention(), (q * factor, k, v)).passed == passed


@pytest.mark.parametrize(("offset", "passed"), [(1024.0, True), (1000.0, False)])
def test_large_logits_fail_only_if_their_layer_has_rounded_them(offset, passed):
    model = Applying(lambda logits: {"logits": logits})
    model.layer.bias.data[:] = offset
    model.layer.weight.data = torch.eye(16) * (8 if passed else 1)
    result = softfuzz.scan(model, torch.randn(9, 16).round(), dtype="bfloat16")
    assert (result.passed, list(result.sites.kind)) == (passed, ["logits"])


def test_a_nan_in_one_row_of_a_long_sequence_is_not_sampled_away():
    x = torch.randn(5000, 16)
    x[1234] *= 100
    model = Applying(lambda z: z.exp() / z.exp().sum(-1, keepdim=True), 64)
    assert "no-shift" in set(softfuzz.scan(model, x, dtype="float16").sites.cause)
    assert softfuzz.scan(model, x[:1234], dtype="float16")


def test_only_the_step_that_makes_a_nan_is_at_fault():
    model = nn.Sequential(Applying(lambda z: z * 3e4 * 9), Applying(lambda z: z.softmax(-1)))
    sites = softfuzz.scan(model, torch.ones(2, 16), dtype="float16").sites
    assert sites[["module", "kind", "verdict"]].values.tolist() == [
        ["0", "overflow", "fail"],
        ["1", "softmax", "untested"],
    ]


def test_a_nan_that_the_model_takes_out_again_is_no_fault():
    def attend(z, cleaned):
        y = (z @ z.mT).masked_fill(torch.eye(4, 1).bool(), -math.inf).softmax(-1) @ z
        return y.nan_to_num() if cleaned else y

    assert softfuzz.scan(Applying(lambda z: attend(z, True)), torch.randn(4, 16))
    assert not softfuzz.scan(Applying(lambda z: attend(z, False)), torch.randn(4, 16))


def test_near_ties_in_a_router_are_no_fault():
    router = Applying(lambda z: z.sigmoid().topk(8).indices, 256)
    assert softfuzz.scan(router, torch.randn(100, 16), dtype="bfloat16")


@pytest.mark.parametrize("sound", [True, False])
def test_grad_covers_a_backward_pass(sound):
    def entropy(z):
        p = (z * 90).softmax(-1)
        return (p * (z * 90).log_softmax(-1) if sound else (p * p.log()).where(p > 0, 0)).sum()

    model, x = Applying(entropy), torch.randn(9, 16)
    assert softfuzz.scan(model, x)
    assert softfuzz.scan(model, x, grad=True).passed == sound
    assert model.layer.weight.grad is None


def test_fused_attention_is_seen_through_both_ways():
    def attend(z):
        q = z.reshape(1, -1, 4, 16).transpose(1, 2)
        k = q[:, :2]
        return functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)

    sites = softfuzz.scan(Applying(attend, 64), torch.randn(9, 16), grad=True).sites
    assert list(sites.kind) == ["attention", "attention gradient"]
    assert 0 < sites.error.max() < 1e-5


def test_the_model_and_the_generators_are_left_as_one_plain_run_leaves_them():
    def train(model):
        functional.cross_entropy(model(x), torch.arange(4)).backward()

    x, model = torch.randn(4, 16), nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4))
    twin, states = copy.deepcopy(model), []
    for run in (lambda: train(twin), lambda: softfuzz.scan(model, train, grad=True)):
        torch.manual_seed(1)
        run()
        states.append(torch.get_rng_state())
    softfuzz.scan(model, train, dtype=["float16", "float32"])
    assert torch.equal(*states)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert torch.equal(model[2].weight.grad, twin[2].weight.grad)


def test_a_loops_calls_are_one_row_and_a_late_fault_is_found():
    def decode(model):
        for step in range(40):
            model(torch.ones(1, 16) * (1e3 if step == 36 else 1))

    model = Applying(lambda z: (e := z.exp()) / e.sum(-1, keepdim=True))
    assert softfuzz.scan(model, decode).sites[["calls", "verdict"]].values.tolist() == [
        [40, "fail"]
    ]


@torch.library.custom_op("tests::hidden_softmax", mutates_args=())
def hidden_softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (torch.relu, "no softmax"),
        (lambda z: z.exp() + 1, "no softmax"),
        (lambda z: hidden_softmax(z).softmax(-1), "can't see into"),
        (lambda z: z.softmax(-1)[99], "raised IndexError"),
    ],
)
def test_what_was_not_seen_is_never_a_pass(function, words):
    result = softfuzz.scan(Applying(function), torch.ones(2, 16))
    assert (result.passed, result.run.cells[0].verdict) == (False, "untested")
    assert words in result.run.cells[0].reason


@pytest.mark.parametrize(
    ("model", "inputs", "dtype"), [(len, (), None), (nn.ReLU(), 3, None), (nn.ReLU(), (), "int4")]
)
def test_bad_input_gets_a_message(model, inputs, dtype):
    with pytest.raises(softfuzz.UsageError):
        softfuzz.scan(model, inputs, dtype)


def test_the_command_saves_what_replay_and_inputs_take(cli, write):
    source = f"""
        import runpy
        def model():
            return runpy.run_path({tiny_models.__file__!r})["unshifted"](MENDED)
        """
    write("m.py", source.replace("MENDED", "False"))
    result = cli("scan m.py:model --dtype float16,float32 --junit junit.xml")
    assert (result.returncode, "1 failed, 1 passed" in result.stdout) == (1, True)
    assert "no-shift" in ElementTree.parse("junit.xml").find(".//failure").text
    assert Path("softfuzz-report/report.html").read_text().count("<svg") == 2
    (scores,) = Path("softfuzz-report").glob("scores-*.npz")
    assert np.load(scores)["scores"].shape == (4, 12)
    assert not softfuzz.check("naive", inputs=scores, dtype="float16")
    write("m.py", source.replace("MENDED", "True"))
    assert cli("replay softfuzz-report").returncode == 0


def test_a_folder_of_the_hubs_format_needs_no_code():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    from softfuzz.scanning.targets import loader

    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("tiny")
    config = GPT2Config(vocab_size=8, n_embd=8, n_layer=2, n_head=2)
    GPT2LMHeadModel(config).save_pretrained("tiny")
    result = softfuzz.scan(*loader("hf:tiny", "a b a")("bfloat16"))
    assert result.sites[["kind", "shape"]].values.tolist()[1:] == [
        ["attention", (1, 2, 3, 3)],
        ["logits", (1, 3, 8)],
    ]
    assert "transformer.h.0-1.attn" in repr(result)
    with pytest.raises(softfuzz.UsageError, match="Cannot load hf:"):
        loader("hf:./nowhere", None)(None)
