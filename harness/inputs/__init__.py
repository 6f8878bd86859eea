"""Where logits come from: named regimes, and users' files."""
