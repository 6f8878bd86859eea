"""Sound variants and mutants of ops with parameters, in PyTorch so that they have gradients.

They were written for softfuzz and are model-labelled. Each class changes one step of `Fused`.
"""

import math
from dataclasses import dataclass, field

import torch

INF = math.inf


def weighted(weights, values):
    return weights * torch.where(weights == 0, 0, values)


class Fused:
    def __init__(self, **params):
        self.params = params

    def kernel(self, op):
        def run(*arguments):
            loaded = (self.load(a) if a.is_floating_point() else a for a in arguments)
            result = getattr(self, op)(*loaded)
            if isinstance(result, tuple):
                return tuple(part.to(arguments[0].dtype) for part in result)
            return result.to(arguments[0].dtype)

        return run

    # The steps.

    def load(self, a):
        return a.to(torch.promote_types(a.dtype, torch.float32))

    def tanh(self, x):
        return x.tanh()

    def divide(self, x, by):
        return x / by

    def cap(self, x):
        softcap = self.params.get("softcap")
        return softcap * self.tanh(self.divide(x, softcap)) if softcap else x

    def scaled(self, x):
        x, temperature = self.cap(x), self.params.get("temperature")
        return self.divide(x, temperature) if temperature else x

    def p(self, z):
        return z.softmax(-1)

    def log_p(self, z):
        return z.log_softmax(-1)

    def lse(self, z):
        top = z.detach().amax(-1, keepdim=True).nan_to_num(posinf=0, neginf=0)
        return top[..., 0] + (z - top).exp().sum(-1).log()

    def spread(self, z):
        return -self.log_p(z).mean(-1)

    def penalty(self, z):
        return self.lse(z) ** 2

    def counted(self, labels):
        return labels != self.params.get("ignore_index", -1)

    def skip(self, losses, counted):
        return torch.where(counted, losses, 0)

    # The ops.

    def softmax(self, x):
        return self.p(self.scaled(x))

    def log_softmax(self, x):
        return self.log_p(self.scaled(x))

    def logsumexp(self, x):
        return self.lse(self.scaled(x))

    def masked_softmax(self, x, keep):
        return self.p(self.scaled(x).masked_fill(~keep, -INF))

    def cross_entropy(self, x, labels):
        z, counted = self.scaled(x), self.counted(labels)
        losses = -self.log_p(z).gather(-1, (labels * counted)[:, None])[:, 0]
        if smoothing := self.params.get("label_smoothing"):
            losses = (1 - smoothing) * losses + smoothing * self.spread(z)
        if z_loss := self.params.get("z_loss"):
            losses = losses + z_loss * self.penalty(z)
        return self.skip(losses, counted)

    def mean_cross_entropy(self, x, labels):
        return self.cross_entropy(x, labels).sum() / self.counted(labels).sum()

    def soft_cross_entropy(self, x, targets):
        return -weighted(targets, self.log_softmax(x)).sum(-1)

    def entropy(self, x):
        return -weighted(self.softmax(x), self.log_softmax(x)).sum(-1)

    def kl_divergence(self, x, y):
        return weighted(self.softmax(y), self.log_softmax(y) - self.log_softmax(x)).sum(-1)

    def weighted_logsumexp(self, x, b):
        z = self.scaled(x).masked_fill(b == 0, -INF)
        top = z.detach().amax(-1, keepdim=True).nan_to_num(posinf=0, neginf=0)
        return top[:, 0] + (b * (z - top).exp()).sum(-1).log()

    def logcumsumexp(self, x):
        return self.scaled(x).logcumsumexp(-1)

    def merge_attention(self, a, lse_a, b, lse_b):
        both = torch.stack([lse_a, lse_b], -1)
        weights = self.p(both.masked_fill((both == -INF).all(-1, keepdim=True), 0))
        return weights[:, :1] * a + weights[:, 1:] * b, self.lse(both)


# Sound variants.


class ByReciprocals(Fused):
    def divide(self, x, by):
        return x * (1 / by)

    def tanh(self, x):
        return 2 * torch.sigmoid(2 * x) - 1

    def p(self, z):
        return self.log_p(z).exp()

    def merge_attention(self, a, lse_a, b, lse_b):
        lse = torch.logaddexp(lse_a, lse_b)
        safe = lse.masked_fill(lse == -INF, 0)
        return (lse_a - safe).exp()[:, None] * a + (lse_b - safe).exp()[:, None] * b, lse


class ByHand(Fused):
    def p(self, z):
        weights = torch.exp2((z - z.detach().amax(-1, keepdim=True)) * math.log2(math.e))
        return weights / weights.sum(-1, keepdim=True)

    def log_p(self, z):
        shifted = z - z.detach().amax(-1, keepdim=True)
        return shifted - shifted.exp().sum(-1, keepdim=True).log()

    def logcumsumexp(self, x):
        """A tree: each pass doubles the stretch that a column has seen."""
        y, step = self.scaled(x), 1
        while step < y.shape[-1]:
            empty = (y[:, step:] == -INF) & (y[:, :-step] == -INF)  # whose gradient would be NaN
            joined = torch.logaddexp(y[:, step:].masked_fill(empty, 0), y[:, :-step])
            y = torch.cat([y[:, :step], joined.masked_fill(empty, -INF)], -1)
            step *= 2
        return y


class ThroughLogsumexp(Fused):
    """Sound on logits that were computed, and under the fused grade."""

    def log_p(self, z):
        return z - self.lse(z)[:, None]

    def p(self, z):
        return self.log_p(z).exp()


class InTheDtype(Fused):
    """Sound in bfloat16, which has float32's range, but not under --inside float32."""

    def load(self, a):
        return a

    def log_p(self, z):
        return z.float().log_softmax(-1).to(z.dtype)


# Mutants.


class MaximumBeforeScaling(Fused):
    def softmax(self, x):
        weights = (self.scaled(x) - x.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True)


class RoundedTemperature(Fused):
    def divide(self, x, by):
        return x * round(1 / by, 3)


class DividesInHalf(Fused):
    def divide(self, x, by):
        return (x / by).half().float()


class TemperatureInsideTheCap(Fused):
    def scaled(self, x):
        return self.cap(x / self.params["temperature"])


class ClampsForTheCap(Fused):
    def tanh(self, x):
        return torch.where(x.abs() > 4, x.sign(), x.tanh())


class TanhFromOneExp(Fused):
    def tanh(self, x):
        return ((2 * x).exp() - 1) / ((2 * x).exp() + 1)


class CapsItsPadding(Fused):
    def cross_entropy(self, x, labels):
        padded = torch.nn.functional.pad(x, (0, -x.shape[1] % 128), value=-INF)
        return super().cross_entropy(padded, labels)


class GradientSkipsTheCap(Fused):
    def tanh(self, x):
        finite = x.clamp(-1e30, 1e30)
        return x.tanh().detach() + (finite - finite.detach())


class CapsTheMask(Fused):
    def masked_softmax(self, x, keep):
        return self.softmax(x.masked_fill(~keep, -INF))


class SmoothsOverTheOthers(Fused):
    def spread(self, z):
        return -self.log_p(z).sum(-1) / max(1, z.shape[-1] - 1)


class SmoothingSummedInHalf(Fused):
    def spread(self, z):
        return -self.log_p(z).sum(-1).half().float() / z.shape[-1]


class PenalisesTheShiftedSum(Fused):
    def penalty(self, z):
        return super().penalty(z - z.amax(-1, keepdim=True))


class PenaltyWithoutGradient(Fused):
    def penalty(self, z):
        return super().penalty(z.detach())


class CountsIgnoredRows(Fused):
    def mean_cross_entropy(self, x, labels):
        return self.cross_entropy(x, labels).mean()


class MultipliesIgnoredRows(Fused):
    def skip(self, losses, counted):
        return losses * counted


class TrainsOnIgnoredRows(Fused):
    def skip(self, losses, counted):
        leak = losses.nan_to_num(0, 0, 0)
        return torch.where(counted, losses, leak - leak.detach())


class MeanOfChunks(Fused):
    def mean_cross_entropy(self, x, labels):
        chunks = zip(x.split(64), labels.split(64), strict=True)
        return torch.stack([Fused.mean_cross_entropy(self, *chunk) for chunk in chunks]).nanmean()


class Cotangent(torch.autograd.Function):
    @staticmethod
    def forward(context, y, change):
        context.change = change
        return y.clone()

    @staticmethod
    def backward(context, g):
        return context.change(g), None


class IgnoresItsCotangent(Fused):
    def change(self, g):
        return torch.ones_like(g)

    def kernel(self, op):
        sound = super().kernel(op)
        return lambda *arguments: Cotangent.apply(sound(*arguments), self.change)


class FirstRowsCotangent(IgnoresItsCotangent):
    def change(self, g):
        return g[:1].expand_as(g)


class UnsignedCotangent(IgnoresItsCotangent):
    def change(self, g):
        return g.abs()


class CotangentReadAsContiguous(IgnoresItsCotangent):
    def change(self, g):
        return g.as_strided(g.shape, (1,)) if g.stride(0) > 1 else g


class EntropyOfMasks(Fused):
    def entropy(self, x):
        return -(self.softmax(x) * self.log_softmax(x)).sum(-1)


class EpsilonInTheLog(Fused):
    def log_p(self, z):
        return (self.p(z) + 1e-6).log()


class UnshiftedEntropy(Fused):
    def entropy(self, x):
        return self.lse(x) - weighted(self.p(x), x).sum(-1)


class ReversedKl(Fused):
    def kl_divergence(self, x, y):
        return super().kl_divergence(y, x)


class LogOfARatio(Fused):
    def kl_divergence(self, x, y):
        return weighted(self.p(y), (self.p(y) / self.p(x)).log()).sum(-1)


class TeacherWithoutTemperature(Fused):
    def kl_divergence(self, x, y):
        return super().kl_divergence(x, y * self.params["temperature"])


class ShiftsByAnUnweightedLogit(Fused):
    def weighted_logsumexp(self, x, b):
        top = x.amax(-1, keepdim=True).nan_to_num(posinf=0, neginf=0)
        return top[:, 0] + (b * (x - top).exp()).sum(-1).log()


class LogOfTheWeights(Fused):
    def weighted_logsumexp(self, x, b):
        return self.lse(x + b.abs().log())


class OneMaximum(Fused):
    def logcumsumexp(self, x):
        top = x.amax(-1, keepdim=True).nan_to_num(posinf=0, neginf=0)
        return (x - top).exp().cumsum(-1).log() + top


class ForgetsEarlierBlocks(Fused):
    def logcumsumexp(self, x):
        return torch.cat([block.logcumsumexp(-1) for block in x.split(1024, -1)], -1)


class MergesEmptyStates(Fused):
    def merge_attention(self, a, lse_a, b, lse_b):
        weights = torch.stack([lse_a, lse_b], -1).softmax(-1)
        return weights[:, :1] * a + weights[:, 1:] * b, torch.logaddexp(lse_a, lse_b)


class MergesInBaseTwo(Fused):
    def p(self, z):
        return (z * math.log(2)).softmax(-1)


@dataclass(frozen=True)
class Entry:
    variant: type
    op: str
    params: dict = field(default_factory=dict)
    dtype: str = "float32"
    more: dict = field(default_factory=dict)  # other options of `check`

    def kernel(self):
        causal = {"causal": True} if self.more.get("causal") else {}
        return self.variant(**self.params, **causal).kernel(self.op)

    @property
    def options(self):
        named = {"op": self.op, "params": self.params, "dtype": self.dtype}
        return named | {"framework": "torch"} | self.more

    def __str__(self):
        return "-".join([self.variant.__name__, self.op, self.dtype, *self.params, *self.more])


WARM, CAPPED = {"temperature": 0.7}, {"softcap": 30.0}
SMOOTH, IGNORING, Z_LOSS = {"label_smoothing": 0.1}, {"ignore_index": -100}, {"z_loss": 1e-4}
GRAD = {"grad": True}
MUTANTS = [
    Entry(MaximumBeforeScaling, "softmax", WARM),
    Entry(RoundedTemperature, "log_softmax", WARM),
    Entry(DividesInHalf, "softmax", {"temperature": 1e-4}, "float16"),
    Entry(TemperatureInsideTheCap, "logsumexp", WARM | CAPPED, "bfloat16"),
    Entry(ClampsForTheCap, "softmax", CAPPED),
    Entry(TanhFromOneExp, "cross_entropy", CAPPED, "float64"),
    Entry(CapsItsPadding, "cross_entropy", CAPPED),
    Entry(GradientSkipsTheCap, "cross_entropy", CAPPED, more=GRAD),
    Entry(CapsTheMask, "masked_softmax", CAPPED),
    Entry(SmoothsOverTheOthers, "cross_entropy", SMOOTH),
    Entry(SmoothingSummedInHalf, "cross_entropy", SMOOTH, "float16"),
    Entry(PenalisesTheShiftedSum, "cross_entropy", Z_LOSS),
    Entry(PenaltyWithoutGradient, "mean_cross_entropy", Z_LOSS, more=GRAD),
    Entry(CountsIgnoredRows, "mean_cross_entropy", IGNORING, "bfloat16"),
    Entry(MultipliesIgnoredRows, "cross_entropy", IGNORING),
    Entry(TrainsOnIgnoredRows, "cross_entropy", IGNORING, more=GRAD),
    Entry(MeanOfChunks, "mean_cross_entropy", IGNORING),
    Entry(IgnoresItsCotangent, "mean_cross_entropy", more=GRAD),
    Entry(FirstRowsCotangent, "logsumexp", dtype="bfloat16", more=GRAD),
    Entry(UnsignedCotangent, "entropy", dtype="float16", more=GRAD),
    Entry(CotangentReadAsContiguous, "cross_entropy", more=GRAD),
    Entry(EntropyOfMasks, "entropy"),
    Entry(EpsilonInTheLog, "entropy"),
    Entry(UnshiftedEntropy, "entropy"),
    Entry(ReversedKl, "kl_divergence", dtype="bfloat16"),
    Entry(LogOfARatio, "kl_divergence"),
    Entry(EpsilonInTheLog, "kl_divergence", dtype="float16"),
    Entry(TeacherWithoutTemperature, "kl_divergence", {"temperature": 2}),
    Entry(ShiftsByAnUnweightedLogit, "weighted_logsumexp"),
    Entry(LogOfTheWeights, "weighted_logsumexp", dtype="float64"),
    Entry(OneMaximum, "logcumsumexp"),
    Entry(ForgetsEarlierBlocks, "logcumsumexp", dtype="bfloat16"),
    Entry(MergesEmptyStates, "merge_attention"),
    Entry(MergesInBaseTwo, "merge_attention", dtype="float16"),
    Entry(ThroughLogsumexp, "cross_entropy"),
    Entry(InTheDtype, "cross_entropy", CAPPED, "bfloat16", {"inside": "float32"}),
]
# The ops and parameters on which the sound variants are hunted.
SETTINGS = [
    *((op, {}) for op in ("entropy", "kl_divergence", "weighted_logsumexp", "logcumsumexp")),
    *((op, {}) for op in ("masked_softmax", "soft_cross_entropy", "merge_attention")),
    *((op, WARM) for op in ("softmax", "log_softmax", "kl_divergence", "logcumsumexp")),
    *((op, CAPPED) for op in ("softmax", "logsumexp", "cross_entropy", "entropy")),
    ("masked_softmax", WARM | CAPPED),
    ("cross_entropy", SMOOTH | IGNORING),
    ("mean_cross_entropy", IGNORING),
    ("mean_cross_entropy", CAPPED | SMOOTH | IGNORING | Z_LOSS),
    ("cross_entropy", Z_LOSS),
]


def sound_variants(params, dtype):
    computed = params.keys() & {"temperature", "softcap"}
    extra = [ThroughLogsumexp] if computed else []
    return [Fused, ByReciprocals, ByHand, *extra, *([InTheDtype] if dtype == "bfloat16" else [])]
