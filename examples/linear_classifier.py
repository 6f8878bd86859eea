"""softfuzz check examples/linear_classifier.py:forgets_the_mean --op linear_classifier

A softmax classifier as in CS231n's first assignment, without regularisation. softfuzz says which
of the loss and the gradient is wrong, on a case that can be worked by hand.
"""

import numpy as np


def loss_and_gradient(X, W, labels):
    samples = np.arange(len(X))
    scores = X @ W
    shifted = scores - scores.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    errors = np.exp(log_p)
    errors[samples, labels] -= 1
    return -log_p[samples, labels].mean(), X.T @ errors / len(X)


def forgets_the_mean(X, W, labels):
    loss, dW = loss_and_gradient(X, W, labels)
    return loss, dW * len(X)
