"""PyTorch and JAX code as programs of steps."""
