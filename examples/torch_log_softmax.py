"""softfuzz check examples/torch_log_softmax.py:log_softmax --op log_softmax --grad

`log_softmax` passes. `via_logsumexp` fails with offset-absorption, forward and backward.
"""

import torch


def log_softmax(x, dim=-1):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True).detach()
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(x.dtype)


def via_logsumexp(x, dim=-1):
    return x - torch.logsumexp(x, dim, keepdim=True)
