"""One fault, and which later failures it accounts for."""

from dataclasses import dataclass

from ..search.trial import VALUE_KINDS, Trial

SIZE_CAUSES = ("size-boundary", "narrow-accumulator")
# Faults with one narrow trigger, which cannot explain a failure that lacks it.
STRUCTURAL = ("size-boundary", "layout", "stale-state", "nan-swallowed")
# What a fault that spoils ordinary rows may look like on other rows.
LOOKALIKES = {
    "low-precision": {
        "epsilon-or-clip",
        "log-of-softmax",
        "narrow-accumulator",
        "offset-absorption",
    },
    "narrow-accumulator": {"low-precision"},
    "epsilon-or-clip": {"low-precision"},
}


@dataclass(frozen=True)
class Found:
    kind: str
    cause: str | None
    trial: Trial  # shrunk, and judged by mpmath
    unshrunk: Trial
    origin: str
    onset: int | None = None
    note: str = ""
    repeatable: bool = True

    def explains(self, kind: str, cause: str | None, everywhere: bool) -> bool:
        """Whether a later failure may well be this fault, which perhaps spoils every row."""
        if cause == self.cause:
            return cause is not None or kind == self.kind or self._covers(kind)
        if kind not in VALUE_KINDS or self.kind not in VALUE_KINDS:
            return False
        if everywhere or self.cause == "low-precision":
            if kind == "special-value" and cause == "masking":
                return True  # an epsilon or an approximate exp turns an infinity into a number
            return cause is None or cause in LOOKALIKES.get(self.cause or "", ())
        return cause is None and self.cause not in STRUCTURAL and self._covers(kind)

    def _covers(self, kind: str) -> bool:
        return self.kind in VALUE_KINDS and kind in VALUE_KINDS[VALUE_KINDS.index(self.kind) :]
