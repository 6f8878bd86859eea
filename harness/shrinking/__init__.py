"""Make a failing case small and plain."""
