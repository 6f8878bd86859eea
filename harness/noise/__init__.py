"""Imagined sound kernels: runs of a program with random rounding errors. It knows no framework."""
