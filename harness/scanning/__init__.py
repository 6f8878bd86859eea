"""Find and judge the softmax sites of a whole PyTorch model."""
