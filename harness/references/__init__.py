"""A user's reference, examples or task, as an op."""
