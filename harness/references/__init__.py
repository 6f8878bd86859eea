"""Users' own references: a recorder for each framework, and the rounding noise of a record."""
