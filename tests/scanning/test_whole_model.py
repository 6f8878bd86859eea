"""A scan's output error, its layers, its twin and its fix."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import softfuzz


class Norm(nn.Module):
    def __init__(self, wide):
        super().__init__()
        self.wide, self.weight = wide, nn.Parameter(torch.ones(16))

    def forward(self, x):
        y = x.float() if self.wide else x
        return self.weight * (y * torch.rsqrt(y.pow(2).mean(-1, True) + 1e-6)).to(x.dtype)


class Block(nn.Module):
    def __init__(self, wide=True, gain=1.0):
        super().__init__()
        self.norm, self.layer, self.gain = Norm(wide), nn.Linear(16, 16), gain

    def forward(self, x):
        h = self.layer(self.norm(x * self.gain))
        return x + functional.scaled_dot_product_attention(h, h, h, is_causal=True)


class Language(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.table, self.blocks = nn.Embedding(50, 16), nn.ModuleList(blocks)
        self.head = nn.Linear(16, 50)

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = block(x)
        logits = 3 * self.head(x)
        return {"logits": logits, "loss": functional.cross_entropy(logits[0], ids[0])}


IDS = torch.arange(24)[None]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def failing(result):
    return list(result.layers.query("verdict == 'fail'").module)


def test_the_figures_are_those_of_two_plain_runs():
    model = Language(Block(), Block())
    with torch.no_grad():
        true, got = model(IDS), copy.deepcopy(model).bfloat16()(IDS)
    log_p, log_q = (each["logits"].float().log_softmax(-1) for each in (true, got))
    result = softfuzz.scan(model, IDS, "bfloat16")
    output, shares = result.run.cells[0].output, (got["logits"] - true["logits"]).norm(dim=-1)
    assert result.passed
    assert result.output_error == pytest.approx(
        float((shares / true["logits"].norm(dim=-1)).mean())
    )
    assert output.divergence == pytest.approx(
        float((log_p.exp() * (log_p - log_q)).sum(-1).mean()), 1e-3
    )
    assert (output.loss, output.true_loss) == (float(got["loss"]), float(true["loss"]))
    assert 0 < result.layers.error.max() < 0.01
    assert {"table", "blocks.1", "blocks.1.norm", "head"} < {*result.layers.module}


@pytest.mark.parametrize("already_narrow", [False, True])
def test_an_absorbed_overflow_fails_at_its_layer_and_the_printed_fix_mends_it(already_narrow):
    model = Language(Block(), Block(wide=False, gain=1000), Block(wide=False))
    narrow = copy.deepcopy(model).half()
    result = softfuzz.scan(narrow, IDS) if already_narrow else softfuzz.scan(model, IDS, "float16")
    (layer,) = result.layers.query("verdict == 'fail'").itertuples()
    assert (layer.module, layer.step, layer.cause) == ("blocks.1.norm", "y.pow(2)", "overflow")
    assert result.run.cells[0].fix.modules == ("blocks.1.norm",)
    printed = repr(result).partition("agree:\n")[2]
    exec("\n".join(line[4:] for line in printed.splitlines()), {"model": narrow})
    torch.testing.assert_close(
        narrow(IDS)["logits"].float(), model(IDS)["logits"], atol=0.02, rtol=0
    )
    assert softfuzz.scan(Language(Block(gain=1000)), IDS, "float16")


def test_a_modules_own_steps_are_judged_apart_from_its_childrens():
    class Cancelling(Block):
        def forward(self, x):
            return (super().forward(x) + 300) - 300

    assert failing(softfuzz.scan(Language(Cancelling(), Block()), IDS, "bfloat16")) == ["blocks.0"]


def test_an_output_that_is_far_off_fails_with_no_layer_to_blame():
    class Chaotic(nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = nn.Parameter(torch.tensor(3.875))

        def forward(self, x):
            return self.rate * x * (1 - x)

    def model(depth):
        return nn.Sequential(*(Chaotic() for _ in range(depth)), nn.Linear(4, 4), Weights())

    class Weights(nn.Module):
        def forward(self, x):
            return x, x.softmax(-1)

    x = torch.rand(64, 4)
    result = softfuzz.scan(model(30), x, "float16")
    assert (result.passed, failing(result)) == (False, [])
    assert "no one layer or site is to blame" in " ".join(repr(result).split())
    assert softfuzz.scan(model(3), x, "float16")


def test_a_port_is_held_to_the_model_that_it_came_from():
    trusted = Language(Block(), Block())
    port = copy.deepcopy(trusted)
    assert softfuzz.scan(port, IDS, against=trusted)
    port.blocks[1].layer.weight.data.mul_(4).round_().div_(4)
    assert softfuzz.scan(port, IDS)
    assert failing(softfuzz.scan(port, IDS, against=trusted)) == ["blocks.1.layer"]


@torch.library.custom_op("tests::norm", mutates_args=())
def custom_norm(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, True))


@pytest.mark.parametrize(("gain", "faults"), [(1, []), (1000, ["blocks.0.norm"])])
def test_a_custom_operator_is_judged_as_a_layer(gain, faults):
    model = Language(Block(gain=gain))
    model.blocks[0].norm.forward = custom_norm
    result = softfuzz.scan(model.half(), IDS)
    assert (result.passed, failing(result)) == (not faults, faults)


def test_a_kernel_that_writes_unseen_raises_no_alarm():
    class Doubling(Block):
        def forward(self, x):
            y = super().forward(x) * 1
            y.detach().numpy()[...] *= 2
            return y

    assert failing(softfuzz.scan(Language(Doubling()), IDS, "float16")) == []


def test_a_cache_moves_once_and_the_twin_gets_the_models_own_tokens():
    class Remembering(Language):
        def forward(self, ids, cache):
            cache.append(ids)
            return super().forward(torch.cat(cache, 1))

    def generate(model):
        cache, ids = [], IDS[:, :3]
        for _ in range(6):
            ids = torch.multinomial(model(ids, cache)["logits"][:, -1].softmax(-1), 1)
        lengths.append(len(cache))

    lengths = []
    result = softfuzz.scan(Remembering(Block()), generate, "float16")
    assert (result.passed, lengths) == (True, [6])
    assert 0 < result.output_error < 0.01


@pytest.mark.parametrize("factor", [1, -1])
def test_compiled_code_is_judged_by_its_own_output(factor):
    def compiler(graph, examples):
        return lambda *given: [factor * y for y in graph(*given)]

    model = Language(Block())
    model.blocks[0].norm = torch.compile(model.blocks[0].norm, backend=compiler)
    torch.compiler.reset()
    assert softfuzz.scan(model, IDS).passed == (factor == 1)


def test_a_dtype_in_which_the_model_did_not_run_is_untested():
    model, bound = Language(Block()), Language(Block())
    bound.table.forward = lambda ids: bound.table.weight[ids].half()
    for result in (
        softfuzz.scan(model, lambda _: model(IDS), "float16"),
        softfuzz.scan(bound, IDS, "float16"),
    ):
        assert result.run.cells[0].verdict == "untested"
        assert "did not run" in result.run.cells[0].reason


def test_it_casts_as_transformers_does():
    model = Language(Block(wide=False, gain=1000))
    assert not softfuzz.scan(model, IDS, "float16")
    model._keep_in_fp32_modules = ["table", "blocks", "head.w", "head.b"]
    assert "did not run" in softfuzz.scan(model, IDS, "float16").run.cells[0].reason
    assert math.isfinite(softfuzz.scan(model, IDS, "bfloat16").output_error)


def test_a_language_model_with_no_labels_gets_its_next_token_loss_without_the_padding():
    class Generating(Language):
        def can_generate(self):
            return True

        def forward(self, input_ids, attention_mask):
            return {"logits": super().forward(input_ids)["logits"]}

    model, mask = Generating(Block()), (IDS < 20).long()
    result = softfuzz.scan(model, {"input_ids": IDS, "attention_mask": mask}, dtype="bfloat16")
    true = functional.cross_entropy(model(IDS, mask)["logits"][0, :19], IDS[0, 1:20])
    assert result.run.cells[0].output.true_loss == pytest.approx(true.item(), rel=1e-5)


def test_a_model_is_copied_only_for_another_dtype_and_no_copy_outlives_its_scan():
    model, seen = Language(Block()), []
    model.head.register_forward_pre_hook(lambda layer, x: seen.append(weakref.ref(layer.weight)))
    assert softfuzz.scan(model, IDS, dtype="float32")
    assert all(each() is model.head.weight for each in seen)
    gc.disable()
    try:
        assert softfuzz.scan(model, IDS, dtype="float16")
        assert {id(each()) for each in seen} == {id(model.head.weight), id(None)}
    finally:
        gc.enable()
