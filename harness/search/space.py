"""The inputs that are fair to a kernel: the op's domain, within the declared limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ..core.dtypes import Array, Format, wide
from ..core.errors import UsageError
from ..core.settings import LONGEST_ROW, Settings
from ..implementations.kernel import Traits
from ..inputs.case import Case
from ..inputs.source import Sizes
from ..ops.op import Op

ROWWISE_BATCH = 129  # each row is then a call of its own, and a taller batch shows nothing new
# Elements in a probe. Judging it takes a dozen float64 copies, which must fit in some 200 MB.
LARGEST_PROBE = 2**21
LARGEST_GROWN = LARGEST_PROBE // 8  # scores, where rows are added or a length is raised for a limit
LARGEST_IN_SEVERAL_HEADS = LARGEST_PROBE // 32  # scores in one square head
LONGEST_SQUARE = 513  # in a sweep, as the scores grow with its square
LONGEST_FIXED_SQUARE = 2051
MOST_KEY_VALUES = 2**23  # in one head's k; judging them takes about a gigabyte
# Under --quick, the rows that a kernel is sent in all, and those of them that the sweep may use.
QUICK_ROWS, QUICK_SWEEP_ROWS = 1500, 1100


@dataclass(frozen=True)
class Extent:
    """The sizes allowed along one axis."""

    most: int = 2**31
    only: tuple[int, ...] = ()
    least: int = 1

    def nearest(self, size: int) -> int:
        if self.only:
            return min((fixed for fixed in self.only if fixed >= size), default=max(self.only))
        return max(min(size, self.most), self.least)

    def allows(self, size: int) -> bool:
        return size > 0 and self.nearest(size) == size


@dataclass(frozen=True)
class Space:
    op: Op
    format: Format
    rows: Extent
    n: Extent
    max_abs: float | None
    masks: bool
    nan: bool
    in_place: bool
    strided: bool
    square: bool = False
    quick: bool = False
    rounds: int = 1
    axis: int = -1  # along which the kernel gets its rows

    @classmethod
    def of(cls, op: Op, format: Format, settings: Settings, traits: Traits) -> "Space":
        tallest = ROWWISE_BATCH if settings.rowwise else Extent.most
        tallest = min(tallest, settings.max_rows or tallest)
        longest = settings.max_n or LONGEST_ROW
        if settings.square and max(settings.n, default=0) > min(LONGEST_FIXED_SQUARE, tallest):
            limit = min(LONGEST_FIXED_SQUARE, tallest)
            raise UsageError(f"--n {max(settings.n)} is past the limit under --square, {limit}.")
        asked = max((*settings.n, settings.min_n or 0))
        if asked * op.values.get("head_size", 0) > MOST_KEY_VALUES:
            limit = MOST_KEY_VALUES // op.values["head_size"]
            raise UsageError(f"{asked} keys are past the limit at this head size, {limit}.")
        return cls(
            op,
            format,
            Extent(tallest, (traits.rows,) if traits.rows else ()),
            Extent(
                min(longest, tallest) if settings.square else longest,
                (traits.n,) if traits.n else settings.n,
                settings.min_n or 1,
            ),
            settings.max_abs,
            op.inputs.masks and not settings.no_masks,
            op.inputs.nan and not settings.no_nan,
            settings.in_place,
            traits.strided,
            settings.square,
            settings.quick,
            settings.effort,
            settings.axis if op.signature.by_rows else -1,
        )

    @property
    def longest(self) -> int:
        """Of the rows that a sweep tries, unless longer ones are asked for."""
        longest = LONGEST_SQUARE if self.square else self.op.inputs.longest
        past_the_window = self.op.params.get("window", 0) + 3
        return max(longest, past_the_window if past_the_window <= LONGEST_FIXED_SQUARE else 0)

    def extent(self, axis: str) -> Extent:
        return {"rows": self.rows, "n": self.n}.get(axis, Extent())

    def fair_sizes(self, sizes: Sizes) -> Sizes:
        """The nearest that the limits allow."""
        fair = dict(sizes)
        if "n" in fair and "n" not in self.op.inputs.fixed_axes:
            fair["n"] = self.n.nearest(min(fair["n"], self.longest))
            if fair["n"] > sizes["n"]:  # the others were chosen for a shorter length
                fair["rows"] = min(fair["rows"], max(1, LARGEST_GROWN // fair["n"]))
            fair["rows"] = fair["n"] if self.square else self.rows.nearest(fair["rows"])
            if self.square and fair["n"] ** 2 > LARGEST_IN_SEVERAL_HEADS:
                fair |= {
                    "batch": 1,
                    "heads": 1,
                    "query_heads": fair["query_heads"] // fair["heads"],
                }
        return fair

    @property
    def specials(self) -> dict[str, float]:
        """The values that may make a row special, by regime."""
        allowed = {
            "nan": self.nan,
            "plus-inf": self.nan and not self.max_abs and not self.format.top,
            "all-masked": self.masks and not self.format.top,
        }
        values = {"nan": np.nan, "plus-inf": np.inf, "all-masked": -np.inf}
        return {name: value for name, value in values.items() if allowed[name]}

    @property
    def bars_a_special_value(self) -> bool:
        return self.specials.keys() != {"nan", "plus-inf", "all-masked"}

    def inside(self, x: Array) -> Array:
        """Which of these float64 rows are within the limits as they stand."""
        bound = np.inf if self.max_abs is None else self.max_abs
        fair = (np.abs(x) <= bound) & np.isfinite(x)
        for value in self.specials.values():
            fair |= np.isnan(x) if np.isnan(value) else x == value
        return np.asarray(fair.all(axis=1) & self.n.allows(x.shape[1]))

    def logits(self, x: Array) -> Array:
        """Cast float64 rows, and bring their values within the limits."""
        if self.bars_a_special_value and not np.isfinite(x).all():
            largest = self.format.largest
            x = np.nan_to_num(
                x,
                nan=np.nan if self.nan else 0,
                posinf=self.specials.get("plus-inf", largest),
                neginf=self.specials.get("all-masked", -largest),
            )
        return self.format.saturate(x, self.max_abs)

    def fit(self, case: Case) -> Case:
        """The nearest fair case."""
        if "n" not in self.op.inputs.fixed_axes:
            case = case.resize("n", self.n.nearest(case.n))
            case = case.resize("rows", case.n if self.square else self.rows.nearest(case.rows))
        with np.errstate(all="ignore"):
            if self.max_abs or self.bars_a_special_value:
                limited = (name for name, role in case.roles.items() if role.limited)
                case = case.with_arrays(**{name: self.logits(wide(case[name])) for name in limited})
            case = self.op.inputs.fit(self.format, case, self.max_abs)
        return replace(case, before=self.fit(case.before)) if case.before else case

    def with_logits(self, case: Case, x: Array) -> Case:
        """The case with another float64 table of logits, of the same shape; not yet fitted."""
        return self.op.view.replaced(self.format, case, wide(self.logits(x)))

    def plain(self, rows: ArrayLike | Sequence[Sequence[float]]) -> Case:
        """These rows of logits, with plain labels and cotangents."""
        with np.errstate(all="ignore"):
            case = self.op.plain(self.format, self.logits(np.array(rows, np.float64, ndmin=2)))
        if case.rows == 1 and self.op.logits and self.op.logits.hides_later_keys:
            # Only a late query sees all the keys. The count is made odd, and so is never 0.
            case = case.resize("rows", min(case.n, LARGEST_GROWN // case.n) | 1)
        return self.fit(case)
