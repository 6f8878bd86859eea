"""From failing inputs to findings: shrink each, name its cause, and count each fault once."""
