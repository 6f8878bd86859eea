"""Sound variants and mutants of attention, in PyTorch; written for softfuzz and model-labelled."""

import math

import torch

from zoo.fused_kernels import GRAD, INF, Entry


class Eager:
    """float32 scores, and probabilities rounded to the dtype for their product with v."""

    def __init__(self, **params):
        self.params = params

    def kernel(self, op):
        turn = self.params.get("layout") == "bshd"

        def run(q, k, v, added=None):
            if turn:
                return self.attend(*(a.transpose(1, 2) for a in (q, k, v)), added).transpose(1, 2)
            return self.attend(q, k, v, added)

        return run

    def widen(self, a):
        return a.to(torch.promote_types(a.dtype, torch.float32))

    def share(self, a, q):
        return self.widen(a).repeat_interleave(q.shape[1] // a.shape[1], 1)

    def scale(self, q):
        return self.params.get("scale") or q.shape[-1] ** -0.5

    def products(self, q, k):
        return self.widen(q) @ self.share(k, q).mT

    def cap(self, scores):
        softcap = self.params.get("softcap")
        return softcap * (scores / softcap).tanh() if softcap else scores

    def window(self):
        return self.params.get("window", INF)

    def mask(self, scores, added):
        if added is not None:
            scores = (
                scores.masked_fill(~added, -INF) if added.dtype == torch.bool else scores + added
            )
        if not self.params.get("causal"):
            return scores
        queries, keys = scores.shape[-2:]
        back = torch.arange(queries)[:, None] - torch.arange(keys)
        if self.params.get("align") == "bottom-right":
            back += keys - queries
        return scores.masked_fill((back < 0) | (back >= self.window()), -INF)

    def scores(self, q, k, added):
        return self.mask(self.cap(self.products(q, k) * self.scale(q)), added)

    def attend(self, q, k, v, added):
        p = self.scores(q, k, added).softmax(-1).to(q.dtype)
        return (self.widen(p) @ self.share(v, q)).to(q.dtype)


class Tiles(torch.autograd.Function):
    @staticmethod
    def forward(context, q, k, v, added, flash):
        out, lse = flash.forward(q, k, v, added)
        context.saved = flash, q, k, v, added, out.detach(), lse
        return out

    @staticmethod
    def backward(context, g):
        flash, *saved = context.saved
        return *flash.backward(*saved, g), None, None


class Flash(Eager):
    """As Dao's FlashAttention-2: tiles of keys, a saved logsumexp, and rounded P, dS and output."""

    tile = 128

    def attend(self, q, k, v, added):
        return Tiles.apply(q, k, v, added, self)

    def forward(self, q, k, v, added):
        scores = self.scores(q, k, added) * math.log2(math.e)
        peak = torch.full_like(scores[..., :1], -INF)
        total, out = torch.zeros_like(peak), 0
        tiles = zip(scores.split(self.tile, -1), self.share(v, q).split(self.tile, -2), strict=True)
        for tile, values in tiles:
            previous, peak = peak, torch.maximum(peak, tile.amax(-1, keepdim=True))
            shift = peak.masked_fill(peak == -INF, 0)
            weights, rescale = (tile - shift).exp2(), (previous - shift).exp2()
            total = total * rescale + weights.sum(-1, keepdim=True)
            out = self.accumulate(out * rescale + self.widen(weights.to(q.dtype)) @ values, q)
        lse = ((shift + total.log2()) * math.log(2)).masked_fill(total == 0, INF)
        return (out / total.masked_fill(total == 0, 1)).to(q.dtype), lse

    def accumulate(self, out, q):
        return out

    def row_term(self, g, out):
        return (g * self.widen(out)).sum(-1, keepdim=True)

    def backward(self, q, k, v, added, out, lse, g):
        g, p = self.widen(g), (self.scores(q, k, added) - lse).exp()
        of_scores = p * (g @ self.share(v, q).mT - self.row_term(g, out))
        if softcap := self.params.get("softcap"):
            of_scores *= 1 - (self.products(q, k) * self.scale(q) / softcap).tanh() ** 2
        p, of_scores = (self.widen(a.to(q.dtype)) for a in (p, of_scores))
        dq = of_scores @ self.share(k, q) * self.scale(q)
        dk, dv = of_scores.mT @ self.widen(q) * self.scale(q), p.mT @ g
        dk, dv = (a.unflatten(1, (k.shape[1], -1)).sum(2) for a in (dk, dv))
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


class ScalesQueriesFirst(Eager):
    def scores(self, q, k, added):
        return self.mask(self.cap(self.products(self.widen(q) * self.scale(q), k)), added)


# Mutants.


class DropsSigns(Eager):
    def attend(self, q, k, v, added):
        return super().attend(q.abs(), k, v, added)


class ProductInTheDtype(Eager):
    def products(self, q, k):
        return self.widen(super().products(q, k).to(q.dtype))


class OutputInTheDtype(Flash):
    def accumulate(self, out, q):
        return self.widen(out.to(q.dtype))


class AveragesItsSplits(Eager):
    def attend(self, q, k, v, added):
        if q.shape[2] > 1:
            return super().attend(q, k, v, added)
        splits = zip(k.split(512, 2), v.split(512, 2), strict=True)
        return torch.stack([Eager.attend(self, q, *split, None) for split in splits]).mean(0)


class TilesItsGroups(Eager):
    def share(self, a, q):
        return self.widen(a).repeat(1, q.shape[1] // a.shape[1], 1, 1)


class ScaleOfAPaddedHead(Eager):
    def scale(self, q):
        return (1 << (q.shape[-1] - 1).bit_length()) ** -0.5


class DropsChannelsPast64(Eager):
    def products(self, q, k):
        return super().products(q[..., :64], k[..., :64])


class WindowOneTooWide(Eager):
    def window(self):
        return super().window() + 1


class CapAfterTheMask(Eager):
    def scores(self, q, k, added):
        return self.cap(self.mask(self.products(q, k) * self.scale(q), added))


class ScalesTheBias(Eager):
    def scores(self, q, k, added):
        return self.mask(self.products(q, k), added) * self.scale(q)


class FiniteMask(Eager):
    def mask(self, scores, added):
        return scores - 1e4 * ~added


class BatchSharesAMask(Eager):
    def mask(self, scores, added):
        return super().mask(scores, added[:1])


class Tf32Products(Eager):
    def products(self, q, k):
        q, k = ((a.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for a in (q, k))
        return super().products(q, k)


class NoRowTerm(Flash):
    def row_term(self, g, out):
        return 0


class LogsumexpSavedInTheDtype(Flash):
    def forward(self, q, k, v, added):
        out, lse = super().forward(q, k, v, added)
        return out, self.widen(lse.bfloat16())


class BackwardScoresPaddedKeys(Flash):
    def backward(self, q, k, v, added, out, lse, g):
        keys = k.shape[2]
        padded = (torch.nn.functional.pad(a, (0, 0, 0, -keys % self.tile)) for a in (k, v))
        dq, dk, dv = super().backward(q, *padded, added, out, lse, g)
        return dq, dk[:, :, :keys], dv[:, :, :keys]


class FirstHeadOfAGroup(Flash):
    def backward(self, q, k, v, added, out, lse, g):
        dq, dk, _ = super().backward(q, k, v, added, out, lse, g)
        q, out, lse, g = (a[:, :: self.params["group"]] for a in (q, out, lse, g))
        return dq, dk, super().backward(q, k, v, added, out, lse, g)[2]


CAUSAL = {"causal": True}
MUTANTS = [
    Entry(DropsSigns, "attention", dtype="bfloat16"),
    Entry(ProductInTheDtype, "attention", dtype="float16"),
    Entry(OutputInTheDtype, "attention", dtype="float16"),
    Entry(AveragesItsSplits, "attention", dtype="bfloat16"),
    Entry(TilesItsGroups, "attention", {"group": 4}, "bfloat16"),
    Entry(ScaleOfAPaddedHead, "attention", {"head_size": 80}, "bfloat16"),
    Entry(DropsChannelsPast64, "attention", {"head_size": 80, "layout": "bshd"}, "float16"),
    Entry(WindowOneTooWide, "attention", {"window": 100}, "bfloat16", CAUSAL),
    Entry(CapAfterTheMask, "attention", {"softcap": 50.0}, more=CAUSAL),
    Entry(ScalesTheBias, "biased_attention", dtype="bfloat16"),
    Entry(FiniteMask, "masked_attention"),
    Entry(BatchSharesAMask, "masked_attention", dtype="float16"),
    Entry(Tf32Products, "attention"),
    Entry(NoRowTerm, "attention", dtype="bfloat16", more=GRAD),
    Entry(LogsumexpSavedInTheDtype, "attention", more=GRAD),
    Entry(BackwardScoresPaddedKeys, "attention", dtype="float16", more=GRAD),
    Entry(FirstHeadOfAGroup, "attention", {"group": 2}, "bfloat16", GRAD),
]
SOUND = (Eager, Flash, ScalesQueriesFirst)
# The ops, parameters and causal masks on which those are hunted.
SETTINGS = [
    ("attention", {}, False),
    ("attention", {"head_size": 80, "group": 2, "scale": 0.3, "layout": "bshd"}, True),
    ("attention", {"window": 20, "softcap": 50.0, "align": "bottom-right"}, True),
    ("masked_attention", {"head_size": 32}, False),
    ("biased_attention", {"head_size": 128}, False),
]
