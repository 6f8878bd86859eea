"""A user's file, with a place for its shift and for one more line."""

SOFTMAX = """
import numpy as np

def softmax(x):
    e = np.exp(x - {shift})
    {extra}
    return e / e.sum(axis=-1, keepdims=True)
"""
MAXIMUM = "x.max(axis=-1, keepdims=True)"
