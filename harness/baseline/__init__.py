"""The faults that a team knows of, and what is new beside them."""
