"""True values, in three tiers of arithmetic that run the same formulas.

`plain` (float64) screens the narrow dtypes, `pairs` (double-double) screens float64, and `precise`
(mpmath) settles what they cannot and confirms every finding.
"""
