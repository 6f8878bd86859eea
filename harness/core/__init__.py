"""What every other package shares: dtypes, errors, op signatures, settings and records."""
