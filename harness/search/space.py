"""The inputs that are fair to a kernel: the op's domain, within the declared limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ..core.dtypes import Array, Format, wide
from ..core.settings import LONGEST_ROW, Settings
from ..implementations.kernel import Traits
from ..ops.case import Case
from ..ops.op import Op

ROWWISE_BATCH = 129  # each row is then a call of its own, and a taller batch shows nothing new
# Elements in a probe. Judging it takes a dozen float64 copies, which must fit in some 200 MB.
LARGEST_PROBE = 2**21


@dataclass(frozen=True)
class Extent:
    """The sizes allowed along one axis."""

    most: int = 2**31
    only: tuple[int, ...] = ()

    def nearest(self, size: int) -> int:
        if self.only:
            return min((fixed for fixed in self.only if fixed >= size), default=max(self.only))
        return min(size, self.most)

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

    @classmethod
    def of(cls, op: Op, format: Format, settings: Settings, traits: Traits) -> "Space":
        tallest = ROWWISE_BATCH if settings.rowwise else Extent.most
        return cls(
            op,
            format,
            Extent(
                min(tallest, settings.max_rows or tallest), (traits.rows,) if traits.rows else ()
            ),
            Extent(settings.max_n or LONGEST_ROW, (traits.n,) if traits.n else settings.n),
            settings.max_abs,
            not (settings.no_masks or op.finite),
            not (settings.no_nan or op.finite),
            settings.in_place,
            traits.strided,
        )

    def extent(self, axis: str) -> Extent:
        return {"rows": self.rows, "n": self.n}.get(axis, Extent())

    @property
    def specials(self) -> dict[str, float]:
        """The values that may make a row special, by regime."""
        allowed = {
            "nan": self.nan,
            "plus-inf": self.nan and not self.max_abs,
            "all-masked": self.masks,
        }
        values = {"nan": np.nan, "plus-inf": np.inf, "all-masked": -np.inf}
        return {name: value for name, value in values.items() if allowed[name]}

    def inside(self, x: Array) -> Array:
        """Which of these float64 rows are within the limits as they stand."""
        bound = np.inf if self.max_abs is None else self.max_abs
        fair = (np.abs(x) <= bound) & np.isfinite(x)
        for value in self.specials.values():
            fair |= np.isnan(x) if np.isnan(value) else x == value
        return np.asarray(fair.all(axis=1) & self.n.allows(x.shape[1]))

    def logits(self, x: Array) -> Array:
        """Cast float64 rows, and bring their values within the limits."""
        if len(self.specials) < 3 and not np.isfinite(x).all():
            largest = self.format.largest
            x = np.nan_to_num(
                x,
                nan=np.nan if self.nan else 0,
                posinf=self.specials.get("plus-inf", largest),
                neginf=self.specials.get("all-masked", -largest),
            )
        return self.format.saturate(x, self.max_abs)

    def within_domain(self, case: Case) -> Case:
        with np.errstate(all="ignore"):
            return self.op.fit(self.format, case)

    def fit(self, case: Case) -> Case:
        """The nearest fair case. Its logits may come in any float type."""
        for axis in ("rows", "n"):
            case = self.op.resize(case, axis, self.extent(axis).nearest(self.op.length(case, axis)))
        case = self.within_domain(case.with_part(0, self.logits(wide(case.x))))
        return replace(case, before=self.fit(case.before)) if case.before else case

    def plain(self, rows: ArrayLike | Sequence[Sequence[float]]) -> Case:
        """These rows, with plain labels and cotangents."""
        x = self.logits(np.array(rows, np.float64, ndmin=2))
        case = self.op.plain(self.format, x)
        if case.rows == 1 and self.op.hidden(case).any():  # causal: only a late query sees them all
            case = self.op.resize(case, "rows", min(case.n, LARGEST_PROBE // case.n) | 1)
        return self.fit(case)
