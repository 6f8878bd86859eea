"""Watch a test, and weigh its comparisons."""
