"""The kernel, reference, examples and model from which the files beside this one were written."""

import torch
from torch.nn import functional


def reference(h, w, labels):
    return functional.cross_entropy(h @ w.T, labels)


def kernel(h, w, labels):
    return functional.cross_entropy(h @ w.T, labels, reduction="none").mean()


def examples():
    return torch.randn(4, 8), torch.randn(10, 8), torch.tensor([7, -100, 3, 9])


class Attention(torch.nn.Module):
    def forward(self, x):
        return (x @ x.mT / 8).softmax(-1) @ x


def model():
    return Attention(), 40 * torch.randn(4, 64, generator=torch.manual_seed(0))
