"""Find the one changed step of a program that gives what a kernel gave."""
