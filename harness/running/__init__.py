"""Whole runs: from targets and settings to records."""
