"""References of the kinds that kernel tests use, each with example arguments and a mutant.

A reference takes `fault=True` to become its mutant.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

ROWS, CLASSES, HIDDEN = 10, 37, 8


@dataclass(frozen=True)
class Pair:
    reference: Callable
    makers: tuple

    @property
    def mutant(self):
        return partial(self.reference, fault=True)

    def examples(self, dtype=torch.float32):
        generator = torch.Generator().manual_seed(0)
        made = [make(generator) for make in self.makers]
        return tuple(
            each.detach().to(dtype).requires_grad_(each.requires_grad)
            if each.is_floating_point()
            else each
            for each in made
        )


PAIRS: dict[str, Pair] = {}


def pair(*makers):
    def register(reference):
        PAIRS[reference.__name__] = Pair(reference, makers)
        return reference

    return register


def normal(*shape, scale=1.0, grad=True):
    return lambda rng: (scale * torch.randn(shape, generator=rng)).requires_grad_(grad)


def integers(*shape, ignored=0):
    def make(rng):
        labels = torch.randint(CLASSES, shape, generator=rng)
        labels.view(-1)[1 : 1 + ignored] = -100
        return labels

    return make


def positive(*shape):
    return lambda rng: 0.1 + torch.rand(shape, generator=rng)


def kept(*shape):
    """Sequences that are padded at the end, and never empty."""
    return lambda rng: (
        torch.arange(shape[-1]) <= torch.randint(shape[-1], (*shape[:-1], 1), generator=rng)
    )


def after(function, make):
    return lambda rng: function(made := make(rng)).detach().requires_grad_(made.requires_grad)


LOGITS, TEACHER = normal(ROWS, CLASSES), normal(ROWS, CLASSES, grad=False)
LABELS, SOME_IGNORED = integers(ROWS), integers(ROWS, ignored=3)
SEQUENCES, TOKENS = normal(2, 5, CLASSES), integers(2, 5)
QUERIES, KEYS = normal(1, 4, 5, HIDDEN), normal(1, 2, 7, HIDDEN)


def picked(x, labels):
    return x.gather(-1, labels.unsqueeze(-1)).squeeze(-1)


@pair(normal(ROWS, HIDDEN), normal(CLASSES, HIDDEN, scale=0.3), SOME_IGNORED)
def linear_cross_entropy(h, w, labels, fault=False):
    if fault:  # ignored rows are counted
        return F.cross_entropy(F.linear(h, w), labels, reduction="none").mean()
    return F.cross_entropy(F.linear(h, w), labels)


@pair(normal(ROWS, HIDDEN), normal(CLASSES, HIDDEN, scale=0.3), normal(CLASSES), SOME_IGNORED)
def capped_linear_loss_with_z_loss(h, w, bias, labels, fault=False):
    logits = F.linear(h, w, bias).float()
    capped = 30 * torch.tanh(logits / 30)
    normaliser = (logits if fault else capped).logsumexp(-1)
    counted = labels != -100
    z_loss = torch.where(counted, 1e-2 * normaliser**2, 0.0).sum() / counted.sum()
    return (F.cross_entropy(capped, labels) + z_loss).to(h.dtype)


@pair(LOGITS, SOME_IGNORED, positive(CLASSES))
def weighted_cross_entropy(x, labels, weight, fault=False):
    if fault:  # divided by the count, and not by the weights
        return F.cross_entropy(x, labels, weight, reduction="sum") / (labels >= 0).sum()
    return F.cross_entropy(x, labels, weight)


@pair(LOGITS, SOME_IGNORED)
def smoothed_cross_entropy(x, labels, fault=False):
    smoothing = 0.2 if fault else 0.1
    return F.cross_entropy(x.float(), labels, label_smoothing=smoothing, reduction="sum")


@pair(LOGITS, LABELS)
def smoothing_by_scatter(x, labels, fault=False):
    targets = torch.full_like(x, 0.1 / (x.shape[1] - 1))
    targets.scatter_(1, labels[:, None], 1.0 if fault else 0.9)
    return (-targets * x.log_softmax(1)).sum(1)


@pair(LOGITS, after(lambda x: x.softmax(-1), TEACHER))
def soft_targets(x, targets, fault=False):
    if fault:
        return -(targets * (x.softmax(-1) + 1e-12).log()).sum(-1)
    return F.cross_entropy(x, targets, reduction="none")


@pair(SEQUENCES, TOKENS)
def shifted_language_model_loss(x, labels, fault=False):
    shifted = F.pad(labels, (0, 1), value=0 if fault else -100)[..., 1:]
    return F.cross_entropy(x.float().view(-1, x.shape[-1]), shifted.reshape(-1))


@pair(normal(2, CLASSES, 3, 2), integers(2, 3, 2))
def segmentation_loss(x, labels, fault=False):
    return F.cross_entropy(x.clamp(min=-100) if fault else x, labels, reduction="none")


@pair(LOGITS, LABELS)
def focal_loss(x, labels, fault=False):
    log_p = picked(x.log_softmax(-1), labels)
    return -0.25 * (1 - log_p.exp()) ** (2 if fault else 1.5) * log_p


@pair(LOGITS, TEACHER)
def distillation(x, y, fault=False):
    log_q, log_p = F.log_softmax(x / 2, -1), F.log_softmax(y / 2, -1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True) * (2 if fault else 4)


@pair(after(lambda x: x.log_softmax(-1), LOGITS), after(lambda x: x.softmax(-1), TEACHER))
def divergence_of_distributions(log_q, p, fault=False):
    if fault:
        return (p * (p.log() - log_q)).sum(-1)
    return F.kl_div(log_q, p, reduction="none").sum(-1)


@pair(LOGITS, TEACHER)
def jensen_shannon(x, y, fault=False):
    a, b = x.log_softmax(-1), y.log_softmax(-1)
    middle = ((a.exp() + b.exp()).log() if fault else torch.logaddexp(a, b)) - math.log(2)
    return (a.exp() * (a - middle) + b.exp() * (b - middle)).sum(-1) / 2


@pair(SEQUENCES, normal(2, 5, CLASSES, grad=False), integers(2, 5, ignored=3))
def skewed_divergence_of_kept_tokens(x, y, labels, fault=False):
    a, b = x.float().log_softmax(-1), y.float().log_softmax(-1)
    share = torch.tensor(0.3)
    middle = torch.stack([a + torch.log1p(-share), b + share.log()]).logsumexp(0)
    terms = [F.kl_div(middle, each, reduction="none", log_target=True) for each in (a, b)]
    both = torch.lerp(*terms, 0.7 if fault else 0.3)[labels != -100]
    return both.sum() / len(both)


@pair(SEQUENCES)
def entropy_in_chunks(x, fault=False):
    parts = []
    for chunk in x.reshape(-1, x.shape[-1]).split(4):
        log_p = chunk.softmax(-1).log() if fault else chunk.log_softmax(-1)
        parts.append(-(log_p.exp() * log_p).sum(-1))
    return torch.cat(parts).reshape(x.shape[:-1])


@pair(SEQUENCES, TOKENS)
def selected_log_probabilities(x, tokens, fault=False):
    rows = [row.exp().sum(-1).log() if fault else row.logsumexp(-1) for row in x]
    return picked(x, tokens) - torch.stack(rows)


@pair(SEQUENCES, normal(2, 5, CLASSES), TOKENS, kept(2, 5))
def preference_loss(chosen, rejected, tokens, mask, fault=False):
    good, bad = ((picked(x.log_softmax(-1), tokens) * mask).sum(-1) for x in (chosen, rejected))
    margin = 0.1 * (good - bad)
    return -(margin.sigmoid().log() if fault else F.logsigmoid(margin)).mean()


@pair(
    SEQUENCES,
    TOKENS,
    after(lambda x: x / 4 - 4, normal(2, 5, grad=False)),
    normal(2, grad=False),
    kept(2, 5),
)
def clipped_policy_loss(x, tokens, old, advantages, mask, fault=False):
    ratio = (picked(x.log_softmax(-1), tokens) - old).exp()
    plain, clipped = (each * advantages[:, None] for each in (ratio, ratio.clamp(0.8, 1.2)))
    losses = -(clipped if fault else torch.min(plain, clipped))
    return (losses * mask).sum() / mask.sum().clamp(min=1)


@pair(LOGITS, LABELS)
def odds_of_the_label(x, labels, fault=False):
    log_p = picked(x.log_softmax(-1), labels).clamp(max=-0.05)
    return log_p - torch.log1p(log_p.exp() if fault else -log_p.exp())


@pair(normal(2, 6, 3, 4))
def softmax_over_channels(x, fault=False):
    e = (x - x.amax((1, 2) if fault else 1, keepdim=True)).exp()
    return e / e.sum(1, keepdim=True)


@pair(QUERIES, KEYS, KEYS)
def causal_grouped_attention(q, k, v, fault=False):
    if fault:  # the groups are interleaved
        k, v = k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@pair(normal(2, 3, 2, HIDDEN), normal(2, 7, 2, HIDDEN), normal(2, 7, 2, HIDDEN), kept(2, 7))
def capped_attention_in_place(q, k, v, keep, fault=False):
    scores = torch.einsum("bthd,bshd->bhts", q.float() / math.sqrt(q.shape[-1]), k.float())
    scores /= 20
    scores = scores.tanh() * 20
    scores.masked_fill_(~keep[:, None, None], -20 if fault else -math.inf)
    return torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v.float()).to(q.dtype)


@pair(QUERIES, normal(1, 4, 7, HIDDEN), normal(1, 4, 7, HIDDEN), normal(4))
def attention_with_sinks(q, k, v, sinks, fault=False):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    sink = sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
    weights = torch.cat([scores, 0 * sink if fault else sink], -1).softmax(-1)
    return weights[..., :-1] @ v


@pair(LOGITS)
def top_two_routing(x, fault=False):
    if fault:  # it is not normalised again
        return x.softmax(-1).topk(2).values
    return x.topk(2).values.softmax(-1)


@pair(normal(ROWS, HIDDEN), normal(CLASSES, HIDDEN, scale=0.3))
def linear_gelu_softmax(h, w, fault=False):
    return (F.relu if fault else F.gelu)(F.linear(h, w)).softmax(1)


@pair(normal(1, 2, 6, 6), normal(5, 2, 3, 3, scale=0.3))
def convolution_softmax_pooling(x, w, fault=False):
    y = F.conv2d(x, w.flip(-1) if fault else w, padding=1)
    return F.max_pool2d(y.softmax(1), 2)


@pair(normal(6, HIDDEN), normal(6, HIDDEN))
def contrastive_loss(a, b, fault=False):
    logits = F.normalize(a) @ F.normalize(b).T / 0.5
    matching = torch.arange(len(a))
    return F.cross_entropy(logits.T if fault else logits, matching, reduction="none")
