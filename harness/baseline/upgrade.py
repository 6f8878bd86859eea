"""Entries of earlier formats, in today's terms.

Format 1 holds only reproducers, from which regions follow. Those tell only that a kernel has newly
gone wrong on ordinary rows, or in a new way. Format 2 measured all errors against derived budgets.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from ..core.records import Known, Region, Reproducer
from ..search.trial import VALUE_KINDS
from .regions import LENGTHS, ORDINARY_GAP, ORDINARY_OTHERS, ORDINARY_SIZE, family

LONG = 257  # from about here on, a sum of ordinary terms can overflow 16 bits
FAINT = 100.0  # budgets; a fault of large logits may reach this far on ordinary ones
ONSET_MARGIN = 4  # a fault of size may start this many times sooner than its reproducer shows
NEEDS_ODD_ROWS = (
    *("no-shift", "wrong-shift", "offset-absorption", "log-of-softmax"),
    *("masking", "nan-swallowed", "layout"),
)


def upgraded(entry: Known, today: Known) -> Known:
    """`today` is the same cell's blank entry."""
    if entry.limits is None:
        regions = (region for fault in entry.reproducers for region in _regions(fault, entry.dtype))
        entry = replace(entry, regions=tuple(dict.fromkeys(regions)))
    if today.by_noise and not entry.by_noise:  # where it failed still holds, but not by how much
        return replace(
            entry,
            inputs="",
            regions=tuple(replace(each, budgets=math.inf) for each in entry.regions),
            reproducers=tuple(replace(each, budget_used=math.inf) for each in entry.reproducers),
        )
    return entry


def _regions(fault: Reproducer, dtype: str) -> Iterator[Region]:
    anywhere = Region(family(fault.kind))
    yield from (replace(anywhere, high=ORDINARY_SIZE), replace(anywhere, low=ORDINARY_SIZE))
    yield from (replace(anywhere, gap=ORDINARY_GAP), replace(anywhere, strided=True))
    yield replace(anywhere, others=ORDINARY_OTHERS)
    if fault.cause == "size-boundary":
        longest = max(length for each in fault.arguments for length in (1, *each.shape))
        yield replace(anywhere, n=max(n for n in LENGTHS if n * ONSET_MARGIN <= longest))
    elif fault.cause not in NEEDS_ODD_ROWS:
        yield anywhere
    elif fault.kind in VALUE_KINDS:
        yield replace(anywhere, budgets=FAINT)
        if fault.kind == "nonfinite" and dtype == "float16":
            yield replace(anywhere, n=LONG)
