"""Outputs against the oracle and the budget."""
