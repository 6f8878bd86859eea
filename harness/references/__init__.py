"""Users' own references: PyTorch code or a formula, traced so that its budget can be derived."""
