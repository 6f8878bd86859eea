"""Tiny models, each with one fault that `mended` takes away. A comment marks the line to blame."""

import math

import torch
from torch import nn

CASES = {}


def case(dtype, cause, kind="attention"):
    def register(make):
        CASES[make.__name__] = make, dtype, cause, kind
        return make

    return register


class Attention(nn.Module):
    """Sound as it stands. Its projections have a bias, which sets the size of the scores."""

    def __init__(self, mended, q=0.0, k=0.0):
        super().__init__()
        self.mended, self.q, self.k, self.v = mended, *(nn.Linear(16, 16) for _ in "qkv")
        self.q.bias.data += q
        self.k.bias.data += k

    def scores(self, q, k):
        return q.float() @ k.float().mT / 4

    def weights(self, scores, keep):
        return scores.softmax(-1)

    def forward(self, x, keep=None):
        p = self.weights(self.scores(self.q(x), self.k(x)), keep)
        return p.to(x.dtype) @ self.v(x)


def around(module, *more, length=12):
    """In a model, between two layers."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.part, self.out = module, nn.Linear(16, 4)

        def forward(self, *given):
            y = self.part(*given)
            return self.out(y) if y.shape[-1:] == (16,) else y

    return Model().eval(), (torch.randn(2, length, 16), *more)


class Whole(Attention):
    """q and k are whole numbers, which every dtype holds, so only their product is rounded."""

    def forward(self, x):
        q, k = x.round() + 100, x.flip(-1).round() + 100
        return self.scores(q, k).softmax(-1).to(x.dtype) @ self.v(x)

    def scores(self, q, k):
        if self.mended:
            return q.float() @ k.float().mT / 400
        return q @ k.mT / 400  # product_overflows product_is_rounded


@case("float16", "overflow")
def product_overflows(mended):
    model, (x,) = around(Whole(mended))
    return model, (x.round(),)


@case("bfloat16", "low-precision")
def product_is_rounded(mended):
    return product_overflows(mended)


PADDING = torch.arange(12) < torch.tensor([[12], [7]])
PADDED_ROWS = PADDING[:, :, None] & PADDING[:, None, :]


@case("float16", "masking")
def mask_overflows(mended):
    class Masked(Attention):
        def weights(self, scores, keep):
            scores = scores.to(self.q.weight.dtype)
            mask = (~keep).to(scores.dtype) * torch.finfo(scores.dtype).min
            if self.mended:
                return scores.masked_fill(~keep, torch.finfo(scores.dtype).min).softmax(-1)
            scores = scores + mask  # mask_overflows
            return scores.softmax(-1)

    return around(Masked(mended, 3, -3), PADDED_ROWS)


@case("float16", "no-shift")
def unshifted(mended):
    class Unshifted(Attention):
        def weights(self, scores, keep):
            scores = scores.to(self.q.weight.dtype)
            scores = scores - scores.amax(-1, keepdim=True) if self.mended else scores
            e = scores.exp()  # unshifted
            return e / e.sum(-1, keepdim=True)

    return around(Unshifted(mended, 2, 2))


@case("bfloat16", "low-precision")
def coarse_position(mended):
    class Sloped(Attention):
        def weights(self, scores, keep):
            n, dtype = scores.shape[-1], torch.float32 if self.mended else self.q.weight.dtype
            positions = torch.arange(n, dtype=dtype)  # coarse_position
            return (scores + 0.5 * positions).softmax(-1)

    return around(Sloped(mended), length=1000)


@case("bfloat16", "low-precision")
def coarse_buffer(mended):
    class Sloped(Attention):
        def weights(self, scores, keep):
            return (scores + self.bias).softmax(-1)  # coarse_buffer

    module = Sloped(mended)
    module.register_buffer("bias", 0.5 * (torch.arange(1000.0) - 999 * mended))
    return around(module, length=1000)


@case("bfloat16", "low-precision")
def coarse_rotation(mended):
    class Rotary(Attention):
        def scores(self, q, k):
            dtype = torch.float32 if self.mended else q.dtype
            positions = torch.arange(q.shape[1]).to(dtype)  # coarse_rotation
            angles = (positions.float()[:, None] * 0.5 ** torch.arange(8)).repeat(1, 2)
            q, k = (
                x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()
                for x in (q, k)
            )
            return q @ k.mT

    return around(Rotary(mended), length=1000)


@case("bfloat16", "low-precision", "router")
def router_ties(mended):
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(16, 32, bias=False)

        def forward(self, x):
            logits = self.gate(x).float() + 7
            scores = (logits if mended else logits.to(x.dtype)).sigmoid()  # router_ties
            return scores.topk(2).indices

    return around(Router())


@case("bfloat16", "narrow-accumulator", "sampler")
def running_sum(mended):
    class Sampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(16, 4000)

        def forward(self, x):
            p = self.head(x[:, -1]).softmax(-1, dtype=torch.float32 if mended else None)
            totals = p.cumsum(-1)  # running_sum
            return (totals < torch.rand(len(p), 1)).sum(-1)

    return around(Sampler())


@case("float16", "narrow-accumulator", "loss")
def summed_loss(mended):
    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(16, 300)

        def forward(self, x, labels):
            logits = self.head(x).flatten(0, 1)
            logits = logits.float() if mended else logits
            total = nn.functional.cross_entropy(logits, labels, reduction="sum")  # summed_loss
            return total / len(labels)

    return around(Loss(), torch.randint(300, (16000,)), length=8000)


@case("float32", "masking")
def leaking_mask(mended):
    class Leaking(Attention):
        def weights(self, scores, keep):
            scores = scores.masked_fill(~keep, -math.inf if mended else -1e4)  # leaking_mask
            return scores.softmax(-1)

    return around(Leaking(mended, 60, -60), torch.ones(12, 12, dtype=torch.bool).tril())


@case("float32", "masking")
def fused_empty_row(mended):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

        def forward(self, x, padding):
            return self.layer(x, src_key_padding_mask=padding)  # fused_empty_row

    return around(Encoder(), torch.arange(12) >= torch.tensor([[12], [int(mended)]]))
