"""A fused linear cross-entropy, checked against the plain PyTorch that it replaces.

softfuzz check examples/fused_linear_loss.py:fused --grad \\
    --reference examples/fused_linear_loss.py:reference \\
    --like examples/fused_linear_loss.py:examples

`fused` passes. `mean_of_means` fails, as its chunks count different numbers of labels.
"""

import torch
import torch.nn.functional as F

CHUNK = 8
IGNORED = -100


def reference(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight), labels)


def examples():
    labels = torch.randint(50, (20,))
    labels[:3] = IGNORED
    return torch.randn(20, 16).requires_grad_(), torch.randn(50, 16).requires_grad_(), labels


class Fused(torch.autograd.Function):
    """It never holds more than a chunk of logits, and works out the gradients as it goes."""

    @staticmethod
    def forward(context, hidden, weight, labels):
        wide = torch.promote_types(hidden.dtype, torch.float32)
        count = (labels != IGNORED).sum()
        total, d_hidden, d_weight = 0, [], 0
        for rows, targets in zip(hidden.split(CHUNK), labels.split(CHUNK), strict=True):
            log_p = F.linear(rows, weight).log_softmax(-1, dtype=wide)
            total += F.nll_loss(log_p, targets, reduction="sum")
            d_logits = log_p.exp() - F.one_hot(targets.clamp(min=0), len(weight))
            d_logits *= (targets != IGNORED)[:, None].to(wide) / count
            d_hidden.append(d_logits @ weight.to(wide))
            d_weight += d_logits.T @ rows.to(wide)
        context.save_for_backward(torch.cat(d_hidden), d_weight)
        return (total / count).to(hidden.dtype)

    @staticmethod
    def backward(context, g):
        d_hidden, d_weight = context.saved_tensors
        return g * d_hidden, g * d_weight, None


def fused(hidden, weight, labels):
    return Fused.apply(hidden, weight, labels)


def mean_of_means(hidden, weight, labels):
    chunks = zip(hidden.split(CHUNK), labels.split(CHUNK), strict=True)
    return torch.stack([fused(rows, weight, targets) for rows, targets in chunks]).mean()


def test_fused():
    """In a test that exists already, one line changes."""
    import softfuzz

    arguments = examples()
    # torch.testing.assert_close(fused(*arguments), reference(*arguments), atol=1e-4, rtol=1e-4)
    softfuzz.assert_close(fused(*arguments), reference, *arguments)
