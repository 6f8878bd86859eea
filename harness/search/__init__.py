"""Look for inputs that break a kernel: sweep, then fuzz, then climb."""
