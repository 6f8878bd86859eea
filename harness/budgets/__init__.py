"""Arrays that carry a true value and the error that a sound kernel may have there."""

from . import bounded as bounded  # first, as the rules of its operators are built on it
