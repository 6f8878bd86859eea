"""Batches from the user's own logits, and what a verdict on them covers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.dtypes import Array, wide
from ..inputs.case import Case
from ..inputs.draw import Draw
from ..inputs.logit_files import LogitsFile, Tensor
from .batches import Batch
from .space import Space

ROWS_HELD = 16  # in one call of an op that computes its logits from other arguments
MOST_LISTED = 8  # parts of a file that are named; a checkpoint may have hundreds


class _Rows(NamedTuple):
    rounded: Array
    # One value for each row:
    peak: Array
    fair: Array  # it is within the limits
    overflows: Array  # a finite logit became +inf
    masked: Array  # a finite logit became −inf


def _sorted_out(space: Space, chunk: Array) -> _Rows:
    x = chunk if chunk.dtype == np.float32 else wide(chunk)
    rounded, none = space.format.round(x), np.zeros(len(x), bool)
    peak, bound = x.max(axis=1), space.format.at_most(space.max_abs or np.inf)
    if -bound <= float(x.min()) and float(peak.max()) <= bound:  # as nearly all real logits are
        return _Rows(rounded, peak, none | space.n.allows(x.shape[1]), none, none)
    x = wide(rounded)
    overflows, masked = _becomes(np.inf, chunk, x), _becomes(-np.inf, chunk, x)
    return _Rows(rounded, x.max(axis=1), space.inside(x) & ~overflows, overflows, masked)


def file_batches(
    space: Space, rng: np.random.Generator, tensors: Iterable[Tensor], skipped: Counter[str]
) -> Iterator[Batch]:
    """The rows as they are, but for rounding. `skipped` counts those left out, by reason.

    A logit that overflows downward is a mask, as a wider dtype's lowest value is meant to be.
    """
    for tensor in tensors:
        for start, chunk in tensor.chunks():
            rounded, peak, fair, overflows, _ = _sorted_out(space, chunk)
            skipped[f"overflow {space.format.name}"] += int(overflows.sum())
            skipped["lie outside the limits"] += int((~fair & ~overflows).sum())
            # Special rows go apart, as a kernel may refuse them.
            ordinary = np.isfinite(peak)
            for chosen in (np.flatnonzero(fair & ordinary), np.flatnonzero(fair & ~ordinary)):
                most = max(1, len(chosen)) if space.op.signature.by_rows else ROWS_HELD
                step = space.rows.nearest(most)
                for first in range(0, len(chosen), step):
                    rows = chosen[first : first + step]
                    case = _case(
                        space, rng, rounded[np.resize(rows, space.rows.nearest(len(rows)))]
                    )
                    if case is None:
                        skipped["lie outside the op's domain"] += len(rows)
                    else:
                        yield Batch(case, ((tensor.name, len(rows)),), start + rows)


def _case(space: Space, rng: np.random.Generator, x: Array) -> Case | None:
    """A call with these logits, unless the op's domain would change them."""
    op = space.op
    if op.signature.by_rows:
        case = op.drawn(Draw(rng, space.format, *x.shape), x)
    else:
        case = op.plain(space.format, x)
    fitted = space.fit(case)
    held = op.view.holding(x, {})
    changed = (name for name in held if fitted[name] is not held[name])
    same = (np.array_equal(wide(fitted[key]), wide(held[key]), equal_nan=True) for key in changed)
    return fitted if all(same) else None


@dataclass(frozen=True)
class Coverage:
    """What a file holds once it is rounded to a dtype."""

    notes: tuple[str, ...]  # what was read and skipped, and the rows that are out of the ordinary
    rows: int
    telling_rows: int  # those with a finite largest logit, and more than one

    def untestable(self, left_out: int) -> str | None:
        """Why a search that left out so many rows and found no fault is still no pass."""
        if 2 * left_out > self.rows:
            return f"{left_out:,} of the file's {self.rows:,} rows could not be tested"
        if not self.telling_rows:
            return "no row that was tested has two logits or more, the largest of them finite"
        return None


def coverage(space: Space, file: LogitsFile) -> Coverage:
    counts: Counter[str] = Counter()
    rows = telling_rows = 0
    for tensor in file:
        for _, chunk in tensor.chunks():
            x, peak, fair, _, masked = _sorted_out(space, chunk)
            kinds = {
                "holding NaN": np.isnan(peak),
                "holding +inf": peak == np.inf,
                "fully masked": peak == -np.inf,
                "with a logit that overflows downward, as a mask": masked,
            }
            counts.update({kind: int((found & fair).sum()) for kind, found in kinds.items()})
            rows += len(x)
            if x.shape[1] > 1:
                telling_rows += int((np.isfinite(peak) & fair).sum())

    notes = [f"read: {_listed([f'{tensor.name}, shape {tensor.shape}' for tensor in file])}"]
    if file.skipped:
        notes.append(f"skipped in {file.name}: {_listed(file.skipped)}")
    if odd := [f"{count:,} of {rows:,} {kind}" for kind, count in counts.items() if count]:
        notes.append(f"rows: {'; '.join(odd)}")
    return Coverage(tuple(notes), rows, telling_rows)


def _becomes(infinity: float, given: Array, rounded: Array) -> Array:
    """The rows in which a finite logit rounds to this infinity."""
    return np.asarray(((rounded == infinity) & np.isfinite(given)).any(axis=1))


def _listed(parts: Sequence[str]) -> str:
    more = [f"and {len(parts) - MOST_LISTED:,} more"] if len(parts) > MOST_LISTED else []
    return "; ".join([*parts[:MOST_LISTED], *more])
