import copy
import json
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


@pytest.mark.parametrize(("offset", "passed"), [(0, True), (-100, False)])
def test_an_epsilon_may_not_swallow_a_softmax_that_is_written_by_hand(offset, passed):
    model = Applying(lambda z: (e := z.exp()) / (e.sum(-1, keepdim=True) + 1e-9))
    model.layer.bias.data += offset
    assert softfuzz.scan(model, torch.randn(4, 16)).passed == passed


@pytest.mark.parametrize("largest", [True, False])
def test_a_router_may_have_fewer_keys_in_view_than_it_takes(largest):
    def indexer(scores):
        future = torch.ones(24, 24, dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, -math.inf)
        return scores.topk(8, largest=largest).indices

    result = softfuzz.scan(Applying(indexer, 24), torch.randn(24, 16), dtype="bfloat16")
    assert list(result.sites.kind) == ["router"]
    assert result.passed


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


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_the_model_its_inputs_and_its_gradients_are_left_as_they_were(dtype):
    def train(model):
        functional.cross_entropy(model(x.mul_(2)), torch.arange(4)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    x, model = torch.ones(4, 16), nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4))
    model[2].bias.grad = torch.ones(4)
    before = copy.deepcopy(model.state_dict())
    assert softfuzz.scan(model, train, dtype, grad=True).run.cells[0].sites
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model[2].weight.grad, model[2].bias.grad.sum(), x.sum()) == (None, 4, 64)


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
    assert x.dtype == torch.float32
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
    assert Path("softfuzz-report/report.html").read_text().count("<svg") == 3
    (scores,) = Path("softfuzz-report").glob("scores-*.npz")
    assert np.load(scores)["scores"].shape == (4, 12)
    assert not softfuzz.check("naive", inputs=scores, dtype="float16")
    write("m.py", source.replace("MENDED", "True"))
    assert cli("replay softfuzz-report").returncode == 0


def test_a_folder_of_the_hubs_format_needs_no_code_and_runs_none_of_its_own(cli):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, RobertaConfig, RobertaForMaskedLM

    words = Tokenizer(models.WordLevel({"a": 0, "b": 2}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=3).save_pretrained("tiny")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = RobertaConfig(vocab_size=8, num_hidden_layers=2, max_position_embeddings=5, **sizes)
    RobertaForMaskedLM(config).save_pretrained("tiny")
    file = Path("tiny/config.json")
    named = {"attn_implementation": "nobody/kernel", "auto_map": {"AutoConfig": "own.Config"}}
    file.write_text(json.dumps(json.loads(file.read_text()) | named))
    Path("tiny/own.py").write_text("open('sprung', 'w')")
    result = cli("scan hf:tiny --dtype bfloat16 --text", "a b a b a b")
    assert (result.returncode, Path("sprung").exists()) == (0, False), result.stderr
    assert "layer.0-1.attention.self" in result.stdout
    assert "(1, 2, 3, 3)" in Path("softfuzz-report/sites.csv").read_text()


def test_a_model_can_neither_exit_for_the_command_nor_write_into_its_json(cli, write):
    source = """
        import os, time, torch
        class Model(torch.nn.Softmax):
            def forward(self, x):
                print("running", flush=True)
                if x.dtype == torch.float16:
                    os._exit(0)
                time.sleep(60 * (x.dtype == torch.bfloat16))
                return super().forward(x)
        def load():
            return Model(-1), torch.randn(4, 8)
        """
    write("m.py", source)
    result = cli("scan m.py:load --dtype float64,bfloat16,float16 --json --timeout 1")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["verdict"] for line in lines] == ["pass", "untested", "untested"]
    assert ("--timeout" in lines[1]["message"], result.returncode) == (True, 2)


@pytest.mark.parametrize(("guarded_first", "passed"), [(True, True), (False, False)])
def test_a_guard_against_infinities_must_not_unmask_the_future(guarded_first, passed):
    def attend(z):
        future, scores = torch.full((9, 9), -math.inf).triu(1), z @ z.mT / 4
        scores = scores if guarded_first else scores + future
        scores = torch.where(scores.isinf(), 0, scores)
        return (scores + future if guarded_first else scores).softmax(-1) @ z

    (site,) = softfuzz.scan(Applying(attend), torch.randn(9, 16)).run.cells[0].sites
    assert site.verdict == ("pass" if passed else "fail")
    assert passed or (site.cause, site.step) == (
        "masking",
        "torch.where(scores.isinf(), 0, scores)",
    )


@pytest.mark.parametrize("name", ["flash", "efficient", "flash, heads first"])
def test_a_gpus_fused_attention_has_its_causal_mask_at_the_bottom_right(name):
    q, k, v = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8), torch.randn(1, 2, 7, 8)
    true = functional.scaled_dot_product_attention(q, k, v, torch.ones(3, 7).tril(4).bool())
    if name != "flash, heads first":
        q, k, v, true = (x.transpose(1, 2) for x in (q, k, v, true))
    operator, rest = {
        "flash": ("_flash_attention_forward", (None, None, 3, 7, 0.0, True, False)),
        "efficient": ("_efficient_attention_forward", (*[None] * 5, 0.0, 2)),
        "flash, heads first": ("_scaled_dot_product_flash_attention", (0.0, True)),
    }[name]
    counted = len(getattr(torch.ops.aten, operator).default._schema.returns)

    class Model(nn.Module):
        def forward(self, q, k, v):
            return getattr(torch.ops.aten, operator)(q, k, v, *rest)[0]

    for factor, passed in ((1, True), (1.1, False)):
        library = torch.library.Library("aten", "IMPL")
        others = [
            0 if "Int" in str(x.type).title() else torch.zeros(1)
            for x in getattr(torch.ops.aten, operator).default._schema.returns
        ]
        library.impl(
            operator, lambda q, *_, f=factor, o=others, **__: (true.to(q) * f, *o[1:counted]), "CPU"
        )
        result = softfuzz.scan(Model(), (q, k, v))
        library._destroy()
        assert (list(result.sites.kind), result.passed) == (["attention"], passed)


def test_a_gate_whose_one_sum_nearly_cancels_is_no_fault():
    model = nn.Sequential(Applying(lambda x: x.softmax(-1)), nn.Linear(16, 1), nn.Sigmoid())
    x = torch.randn(1, 16)
    model[1].bias.data -= model[:2](x).item() - 1e-6
    assert softfuzz.scan(model, x, dtype="bfloat16").passed


def test_a_narrow_model_with_a_convolution_and_a_cache_has_a_wide_run():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.mixer = nn.Conv1d(4, 4, 3)
            self.register_buffer("cache", torch.zeros(4, 14))

        def forward(self, x):
            self.cache[torch.arange(4)] = self.mixer(x)
            return self.cache.softmax(-1)

    result = softfuzz.scan(Cached().bfloat16(), torch.randn(4, 16).bfloat16())
    assert result.passed
    assert 0 < result.output_error < 2**-7


def test_the_model_may_add_to_a_sites_result_in_place():
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.skip = nn.Parameter(torch.randn(4, 16)), nn.Linear(16, 16)

        def forward(self, x):
            pooled = functional.scaled_dot_product_attention(self.query, x, x)
            y = (pooled @ x.T).softmax(-1) @ x
            y += self.skip(pooled)
            return y

    result = softfuzz.scan(Pooling(), torch.randn(12, 16))
    assert result.passed
    assert result.sites.error.max() < 1e-5


def test_a_ctc_loss_is_no_code_from_outside_pytorch():
    def loss(x):
        return functional.ctc_loss(x.log_softmax(-1), torch.tensor([[1, 2, 3]]), [12], [3])

    assert softfuzz.scan(Applying(loss), torch.randn(12, 1, 16)).passed
